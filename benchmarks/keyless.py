"""Voice-to-voice time of bot 003 on the local models, as a caller on loopback hears it.

TURNTAPE_LOCAL_* in the environment choose the models. The caller shares the machine with the bot.
"""

import argparse
import asyncio
import itertools
import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from turntape.testing import LINES, BotProcess, Caller
from turntape.turns.records import STAGE_LABELS

BOT = Path(__file__).parent.parent / "bots" / "003-bot-sqlite.py"
LOCAL = {f"TURNTAPE_{stage}": "local" for stage in ("STT", "LLM", "TTS")}
QUESTIONS = [line for line in LINES if "long story" not in line]
TURNS_PER_CALL = 2


async def hold_call(url: str, lines: list[str]) -> list[tuple[float | None, float]]:
    """Each reply's latency and its longest silence: an early start is worth little if the voice runs dry."""
    results = []
    async with Caller(url) as caller:
        await caller.listen()
        for line in lines:
            spoken = await caller.say(line)
            await caller.wait_for_reply()
            await caller.wait_for_quiet(0.9, work_s=10)
            sounds = [sound for sound in caller.tape.bot.sounds if sound[0] > spoken.end_s]
            silences_s = [after[0] - before[1] for before, after in itertools.pairwise(sounds)]
            results.append((caller.exchanges[-1].latency_s, max(silences_s, default=0)))
    return results


def hold_short_calls(url: str, turns: int) -> list[tuple[float | None, float]]:
    """In one long call the model falls to repeating one short reply."""
    lines = list(itertools.islice(itertools.cycle(QUESTIONS), turns))
    calls = [lines[start : start + TURNS_PER_CALL] for start in range(0, turns, TURNS_PER_CALL)]
    return [turn for call in calls for turn in asyncio.run(hold_call(url, call))]


def measure_bot(name: str, turns: int, fast: bool) -> float:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, ".env").touch()
        started_at = time.monotonic()
        with BotProcess(BOT, env=LOCAL | {"TURNTAPE_FAST": str(fast)}, cwd=directory, timeout_s=900) as bot:
            ready_s = time.monotonic() - started_at
            latencies, silences_s = zip(*hold_short_calls(bot.url, turns), strict=True)
            memory_mb = psutil.Process(bot.pid).memory_info().rss / 1e6
        answered = [wait for wait in latencies if wait is not None]
        median_s, p95_s = np.percentile(answered, [50, 95])
        print(f"{name}: median {median_s:.2f} s, p95 {p95_s:.2f} s, {len(answered)} of {turns} answered")
        print(f"  ready in {ready_s:.1f} s, {memory_mb:.0f} MB; latencies: {np.round(answered, 2).tolist()}")
        print(f"  longest silence in each reply: {np.round(silences_s, 2).tolist()}")
        with closing(
            sqlite3.connect(Path(directory, "db-and-recordings", "conversation_turns.db"))
        ) as database:
            for stage, label in STAGE_LABELS.items():
                (mean_s,) = database.execute(f"SELECT avg({stage}) FROM conversation_turn").fetchone()
                print(f"  {label:22}{'unknown' if mean_s is None else f'{mean_s * 1000:5.0f} ms (mean)'}")
    return float(median_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=18)
    parser.add_argument("--compare", action="store_true", help="also with TURNTAPE_FAST=false")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("TURNTAPE_") and "_LOCAL_" not in name]:
        del os.environ[name]  # Above all, the user's own store.
    turntape_s = measure_bot("bot 003", options.turns, fast=True)
    if options.compare:
        print(f"ratio {turntape_s / measure_bot('stock pipeline', options.turns, fast=False):.2f}")


if __name__ == "__main__":
    main()
