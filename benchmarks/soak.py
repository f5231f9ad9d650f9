"""Eight callers ring bot 003 for twenty minutes, through hang-ups, provider faults and kill -9.

What they said is then reconciled with the rows, WAVs and spans. There are two bot processes on one store.
One is killed at random; the other never is, so that its memory can be watched.

    python benchmarks/soak.py [--minutes 20] [--calls 8] [--seed 0] [--directory KEEP_IT_HERE]
"""

import argparse
import asyncio
import hashlib
import os
import pickle
import random
import secrets
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from soak_check import ANSWERS, CallRecord, SpokenLine, reconcile_calls

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.jobs.recovery import recover_calls
from turntape.jobs.trace_backfill import backfill_traces
from turntape.store import Store
from turntape.testing import LINES, BotProcess, Caller, OtlpReceiver, Rig, speak
from turntape.turns.prices import BUILT_IN_PRICES

BOT = Path(__file__).resolve().parent.parent / "bots" / "003-bot-sqlite.py"
ENDINGS = ("hang up", "hang up", "hang up while speaking", "hang up during the reply", "vanish")
MAX_GROWTH_MB_PER_MINUTE = 1.0


class Soak:
    def __init__(self, rig, env, seconds, seed):
        self.rig, self.env, self.seed = rig, env, seed
        self.bots = [BotProcess(BOT, env=env), BotProcess(BOT, env=env)]
        for bot in self.bots:
            bot.wait_until_ready()
        self.seconds, self.until = seconds, time.time() + seconds
        self.call_record, self.faults, self.kills, self.usage, self.logs = [], [], [], [], []

    @property
    def running(self):
        return time.time() < self.until

    async def rest(self, seconds):
        await asyncio.sleep(min(seconds, self.until - time.time()))
        return self.running

    async def run(self, calls):
        await asyncio.gather(*map(self.line, range(calls)), self.break_providers(), self.kill(), self.watch())

    async def line(self, number):
        generator = random.Random(f"{self.seed} line {number}")
        await asyncio.sleep(number)
        while self.running:
            try:
                await self.call(number % 2, generator)
            except TurntapeError:  # The bot is starting again.
                await asyncio.sleep(0.5)

    async def call(self, which, generator):
        secret, bot = secrets.token_hex(16), self.bots[which]
        call_record = CallRecord(hashlib.sha256(secret.encode()).hexdigest()[:32], generator.choice(ENDINGS))
        self.call_record.append(call_record)
        caller = Caller(bot.url, request_data={"caller_id": secret}, timeout_s=10)
        await caller.connect()
        call_record.connected_at = time.time()

        async def say(line):
            call_record.said.append(spoken := SpokenLine(line, time.time()))
            await caller.say(speak(line))
            spoken.ended_at = time.time()

        async def talk():
            await caller.listen()
            for _ in range(generator.randint(2, 12)):
                if not (caller.connected and self.running):
                    return
                await say(generator.choice(LINES))
                if generator.random() < 0.15:  # The next line cuts in.
                    await caller.wait_for_reply()
                    await asyncio.sleep(0.5)
                else:
                    await caller.listen()
            if call_record.ending == "hang up while speaking":
                with suppress(TimeoutError):
                    await asyncio.wait_for(say(generator.choice(LINES)), 0.6)
            elif call_record.ending == "hang up during the reply":
                await say(generator.choice(LINES))
                await caller.wait_for_reply()

        talking = asyncio.create_task(talk())
        while not talking.done() and bot.returncode is None and caller.connected:
            await asyncio.wait([talking], timeout=0.1)
        call_record.ended_at = time.time()
        if talking.done():
            talking.result()
        else:
            talking.cancel()
            call_record.ending = "ended by the bot" if bot.returncode is None else "killed"
        call_record.transcripts = [
            message["data"]["text"]
            for message in caller.messages
            if message.get("type") == "user-transcription" and message["data"]["final"]
        ]
        await (caller.drop() if call_record.ending == "vanish" else caller.hang_up())

    async def break_providers(self):
        generator = random.Random(f"{self.seed} faults")
        while await self.rest(generator.uniform(15, 45)):
            stage, fault = (
                generator.choice(["stt", "llm", "tts"]),
                generator.choice(["error", "hang", "drop"]),
            )
            began_at = time.time()
            self.rig.fail(stage, fault, times=generator.randint(1, 3))
            await asyncio.sleep(4)
            self.rig.heal()
            self.faults.append((stage, fault, began_at, time.time()))

    async def kill(self):
        generator = random.Random(f"{self.seed} kills")
        while await self.rest(generator.uniform(0.5, 1.5) * min(100, self.seconds / 3)):
            self.kills.append(time.time())
            self.stop(self.bots[1], kill=True)
            self.bots[1] = BotProcess(BOT, env=self.env)
            await asyncio.to_thread(self.bots[1].wait_until_ready)

    def stop(self, bot, kill=False):
        if kill:
            bot.kill()
        bot.close()
        self.logs.append(bot.output)

    async def watch(self):
        while await self.rest(2):
            self.usage.append(self.measure())

    def measure(self):
        steady = psutil.Process(self.bots[0].pid)
        return time.time(), steady.memory_info().rss / 1e6, steady.num_threads(), len(steady.open_files())

    def wait_for_rest(self):
        """A caller who vanished is given up on only after a while."""
        deadline = time.time() + 90
        while list(Path("db-and-recordings/live").glob("*.lock")) and time.time() < deadline:
            recover_calls(Store.open(), BUILT_IN_PRICES)
            time.sleep(1)
        time.sleep(2)


def report_memory(usage):
    """Prints each quarter of the run, and gives the growth over the second half in MB a minute."""
    for number, quarter in enumerate(np.array_split(np.array(usage), 4), 1):
        _, megabytes, threads, files = np.median(quarter, axis=0)
        print(f"  quarter {number}: {megabytes:.0f} MB, {threads:.0f} threads, {files:.0f} open files")
    times, megabytes = np.array(usage)[len(usage) // 2 :, :2].T
    return np.polyfit((times - times[0]) / 60, megabytes, 1)[0]


def main(minutes, calls, seed, directory):
    directory.mkdir(parents=True, exist_ok=True)
    os.chdir(directory)
    Path(".env").touch()
    for name in [name for name in os.environ if name.startswith(("TURNTAPE_", "LANGFUSE_", "OTEL_"))]:
        del os.environ[name]
    timing = {"stt_s": (0.05, 0.2), "llm_s": (0.2, 0.6), "tts_s": (0.05, 0.2)}
    with Rig(seed=seed, process=True, **timing) as rig, OtlpReceiver() as otlp:
        for line, answer in ANSWERS.items():
            rig.answer(line[:-1], answer)
        os.environ.update(otlp.env)
        soak = Soak(rig, rig.env, minutes * 60, seed)
        try:
            asyncio.run(soak.run(calls))
            soak.wait_for_rest()
            at_rest = soak.measure()
        finally:
            for bot in soak.bots:
                soak.stop(bot)
            Path("bots.log").write_text("\n".join(soak.logs), "utf-8")
        recover_calls(store := Store.open(), BUILT_IN_PRICES)
        sent_live = len(otlp.spans)
        # What `turntape export --to otlp` does, for the turns that a kill cut off.
        backfill_traces(store, Settings.load(), "otlp")
        evidence = soak.call_record, soak.faults, otlp.spans
    Path("evidence.pickle").write_bytes(pickle.dumps(evidence))
    counts, problems = reconcile_calls(store, *evidence)
    counts["spans sent afterwards, by export"] = len(evidence[2]) - sent_live
    counts |= {"provider faults": len(soak.faults), "kills": len(soak.kills)}
    held_s = sum(
        call_record.ended_at - call_record.connected_at
        for call_record in soak.call_record
        if call_record.connected_at
    )
    print(f"{minutes:g} minutes, {calls} lines, {held_s / soak.seconds:.1f} calls at once on average")
    print(
        "Endings:",
        dict(Counter(call_record.ending for call_record in soak.call_record if call_record.connected_at)),
    )
    for name, count in counts.items():
        print(f"{count:7} {name}")
    print("The bot that was never killed:")
    growth = report_memory(soak.usage)
    print("  with no call, at the end: {1:.0f} MB, {2} threads, {3} open files".format(*at_rest))
    print(f"  {growth:+.2f} MB a minute over the second half")
    if minutes >= 10 and growth > MAX_GROWTH_MB_PER_MINUTE:  # A shorter run is all warm-up.
        problems.append("Memory is not flat.")
    print("\n".join(problems) or "Nothing is missing, doubled or crossed.")
    return bool(problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--calls", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        sys.exit(main(given.minutes, given.calls, given.seed, (given.directory or Path(scratch)).resolve()))
