"""How true are bot 003's figures, and what does recording them cost? docs/benchmarks.md has the method.

python benchmarks/accuracy.py browser | caller DATA_DIRECTORY
python benchmarks/accuracy.py stages | overhead
"""

import argparse
import asyncio
import json
import re
import sqlite3
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, closing
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

from turntape.testing import (
    LINES,
    BotProcess,
    Browser,
    Caller,
    Network,
    OtlpReceiver,
    Reply,
    Rig,
    Tape,
    ToolCall,
    speak,
)
from turntape.turns.records import STAGES

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import real_speech

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
BOT = BENCHMARKS_DIRECTORY.parent / "bots/003-bot-sqlite.py"
PROBE = {"PIPECAT_SETUP_FILES": str(BENCHMARKS_DIRECTORY / "accuracy_probe.py")}
PIPELINES = {"default": {}, "stock": {"TURNTAPE_FAST": "false"}}
REPLY = "Yes, of course."
VARIED = {"stt_s": (0.05, 0.3), "llm_s": (0.2, 0.8), "tts_s": (0.05, 0.3), "leading_silence_s": (0, 0.25)}
STEADY = {"stt_s": 0.15, "llm_s": 0.4, "tts_s": 0.12, "leading_silence_s": 0}
INJECTED_S = 0.2
PHONE_CALL_COUNT = 6
PAUSE_S = 6  # Long enough for Smart Turn's 3 s timeout and the reply.


@asynccontextmanager
async def run_bot(timing, env, file=BOT):
    """A bot in a project of its own, on a rig of its own. `rows()` ends it, and gives the caller's turns."""
    with tempfile.TemporaryDirectory() as name, Rig(process=True, tokens_per_s=60, **timing) as rig:
        directory = Path(name)
        (directory / ".env").touch()
        rig.answer("", REPLY)
        bot = BotProcess(
            file, env=rig.env | {"TURNTAPE_DATA_DIR": name, "TURNTAPE_DATABASE_URL": ""} | env, cwd=directory
        )

        async def rows():
            await asyncio.to_thread(bot.interrupt)
            with closing(sqlite3.connect(directory / "conversation_turns.db")) as database:
                database.row_factory = sqlite3.Row
                query = "SELECT * FROM conversation_turn WHERE turn_number > 1 ORDER BY turn_start_time"
                return database.execute(query).fetchall()

        with bot:
            yield SimpleNamespace(bot=bot, rig=rig, directory=directory, rows=rows)


def get_lines(count, first=0):
    return [speak(text) for text in islice(cycle(LINES), first, first + count)]


def print_table(*rows):
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    print("", head, "|---" * len(rows[0]) + "|", *body, sep="\n", flush=True)


def format_error_row(label, errors_s):
    """A turn with no figure is left out, which shows in the count."""
    errors_ms = 1000 * np.array([error for error in errors_s if error is not None])
    if not len(errors_ms):
        return label, 0, "", "", "", ""
    sizes = np.percentile(np.abs(errors_ms), [50, 90, 100])
    return label, len(errors_ms), *(f"{size:.1f}" for size in sizes), f"{errors_ms.mean():+.1f}"


def subtract_optional(figure, truth):
    return None if figure is None or truth is None else figure - truth


def load_utterances(data_directory, count):
    """Return the questions, then one utterance of each phone channel that was not used for tuning."""
    utterances = real_speech.load_questions(data_directory)
    for recording in real_speech.load_phone_recordings(data_directory, slice(1, None, 2)):
        spans = [span for span in recording.spans if 1 < span[1] - span[0] < 4]
        if spans:
            longest = max(spans, key=lambda span: span[1] - span[0])
            utterances.append(real_speech.cut_utterance(recording, longest))
    return utterances[:count]


async def measure_in_chromium(env, data_directory, utterances):
    microphone = real_speech.join_in_room(data_directory, utterances, PAUSE_S)
    async with run_bot(VARIED, env | PROBE) as run:
        run.rig.learn(*utterances)
        async with Browser(microphone, record=True, reduced_motion="reduce") as browser:
            await browser.page.goto(run.bot.url)
            await browser.page.click("#call")
            await asyncio.sleep(microphone.duration_s + 1)
            displayed = await browser.page.locator(".wait").all_inner_texts()
            await browser.page.click("#call")
            browser_tape = await browser.tape()
        rows = [row for row in await run.rows() if row["voice_to_voice_response_time"] is not None]
        server_tape = Tape.read(next(run.directory.glob("*.wav")))
        pipecat = list(map(json.loads, (run.directory / "pipecat.jsonl").read_text().splitlines()))

    def get_pipecat_figure(figure, row):
        replied_at = row["turn_start_time"] - row["audio_start_s"] + row["bot_start_s"]
        near = [note for note in pipecat if note["figure"] == figure and abs(note["at"] - replied_at) < 1]
        return near[0]["seconds"] if near else None

    browser_ends_s = real_speech.locate_ends_s(utterances, browser_tape.caller.samples, PAUSE_S)
    server_ends_s = real_speech.locate_ends_s(utterances, server_tape.caller.samples, PAUSE_S)
    errors = defaultdict(list)
    true_latencies_s = []
    for browser_end_s, server_end_s in zip(browser_ends_s, server_ends_s, strict=True):
        # The row is chosen by its reply, so that a wrong end of speech cannot exclude it.
        row = next((row for row in rows if 0 < row["bot_start_s"] - server_end_s < PAUSE_S), None)
        true_s = browser_tape.bot.exchange(
            "", (browser_end_s, browser_end_s), browser_end_s + PAUSE_S
        ).latency_s
        if row is None or true_s is None:
            continue
        true_latencies_s.append(true_s)
        errors["`voice_to_voice_response_time`"].append(row["voice_to_voice_response_time"] - true_s)
        errors["`caller_end_s`"].append(row["caller_end_s"] - server_end_s)
        errors["Pipecat's `UserBotLatencyObserver`"].append(
            subtract_optional(get_pipecat_figure("observer", row), true_s)
        )
        errors["Pipecat's stopped to started speaking"].append(
            subtract_optional(get_pipecat_figure("stopped_to_started", row), true_s)
        )
    stored = [f"waited {row['voice_to_voice_response_time']:.2f} s" for row in rows]
    summary = (
        f"{len(true_latencies_s)} of {len(utterances)} utterances have a row and a reply, "
        f"true latencies {min(true_latencies_s):.2f} to {max(true_latencies_s):.2f} s, "
        f"{sum(row['latency_source'] == 'caller' for row in rows)} of {len(rows)} rows "
        f"measured at the caller, {(Counter(stored) & Counter(displayed)).total()} equal "
        f"to one of the page's {len(displayed)} figures, "
        f"clocks slipped by {np.ptp(np.subtract(browser_ends_s, server_ends_s)):.2f} s"
    )
    return summary, errors


async def measure_browser_accuracy(options):
    utterances = load_utterances(options.data_directory, options.turns)
    results = await asyncio.gather(
        *(measure_in_chromium(env, options.data_directory, utterances) for env in PIPELINES.values())
    )
    for name, (summary, errors) in zip(PIPELINES, results, strict=True):
        print(f"\nChromium, {name} pipeline: {summary}.")
        print_table(
            ("Error, ms", "Turns", "Median", "p90", "Worst", "Bias"),
            *map(format_error_row, errors, errors.values(), strict=True),
        )


async def measure_end_errors_s(data_directory, utterances):
    """Hold one WebRTC call, and return the stored minus the labelled end of each utterance."""
    microphone = real_speech.join_in_room(data_directory, utterances, PAUSE_S)
    async with run_bot(STEADY, {}) as run:
        run.rig.learn(*utterances)
        async with Caller(run.bot.url) as caller:
            await caller.say(microphone)
        stored_s = np.array([row["caller_end_s"] for row in await run.rows() if row["caller_end_s"]])
        recorded = Tape.read(next(run.directory.glob("*.wav"))).caller.samples
    # An utterance with no row of its own gets a neighbour's, and so counts as a large error.
    ends_s = real_speech.locate_ends_s(utterances, recorded, PAUSE_S)
    return [stored_s[np.abs(stored_s - end_s).argmin()] - end_s for end_s in ends_s]


async def measure_caller_accuracy(options):
    """Measure `caller_end_s` on every question, and on every 1 to 4 s utterance of the held-out calls."""
    questions = real_speech.load_questions(options.data_directory)
    phone_utterances = [
        real_speech.cut_utterance(recording, span)
        for recording in real_speech.load_phone_recordings(options.data_directory, slice(1, None, 2))
        for span in recording.spans
        if 1 < span[1] - span[0] < 4
    ]
    scripts = [questions, *(phone_utterances[index::PHONE_CALL_COUNT] for index in range(PHONE_CALL_COUNT))]
    question_errors_s, *phone_errors_s = await asyncio.gather(
        *(measure_end_errors_s(options.data_directory, script) for script in scripts)
    )
    print_table(
        ("Error in `caller_end_s`, ms", "Turns", "Median", "p90", "Worst", "Bias"),
        format_error_row("Questions", question_errors_s),
        format_error_row("Phone utterances", np.concatenate(phone_errors_s)),
    )


async def measure_injected_delays(env, repeats):
    """For each stage, how much every stage grew when that one was delayed."""
    question, order = speak(LINES[4]), []
    slowed = ["stt_s", "llm_s", "tools_s", "tts_s", "leading_silence_s"]
    async with run_bot(STEADY, env | PROBE) as run:
        async with Caller(run.bot.url) as caller:
            await caller.listen()
            for stage in [None, "quick tool", *slowed] * repeats:
                run.rig.set(**{name: s + INJECTED_S * (name == stage) for name, s in STEADY.items()})
                tool = ToolCall("wait", {"seconds": round(0.1 + INJECTED_S * (stage == "tools_s"), 3)})
                run.rig.answer("", *[Reply(tools=[tool])] * (stage in ("quick tool", "tools_s")), REPLY)
                await caller.ask(question, quiet_s=0.5)
                order.append(stage)
        run.rig.set(**STEADY)
        async with Caller(run.bot.url, network=Network(delay_s=INJECTED_S / 2)) as distant:
            await distant.listen()
            for _ in range(repeats):
                await distant.ask(question, quiet_s=0.5)
                order.append("network_s")
        rows = [row for row in await run.rows() if row["network_s"] is not None]

    turns = []
    spoken = [(side.clock.started_at, exchange) for side in (caller, distant) for exchange in side.exchanges]
    for stage, (zero, exchange) in zip(order, spoken, strict=True):
        row = min(rows, key=lambda row: abs(row["turn_start_time"] - zero - exchange.start_s))
        if exchange.latency_s and not exchange.talked_over:
            turns.append((stage, exchange.latency_s, row))

    def typical(condition):
        return np.median(
            [[true, *(row[name] for name in STAGES)] for at, true, row in turns if at == condition], axis=0
        )

    bases = {stage: "quick tool" if stage == "tools_s" else None for stage in ["network_s", *slowed]}
    increases = {stage: typical(stage) - typical(base) for stage, base in bases.items()}
    return increases, [row["voice_to_voice_response_time"] - true for _, true, row in turns]


async def measure_stages(options):
    results = await asyncio.gather(
        *(measure_injected_delays(env, max(1, options.turns // 8)) for env in PIPELINES.values())
    )
    for name, (increases, errors) in zip(PIPELINES, results, strict=True):
        print(f"\n{INJECTED_S * 1000:.0f} ms added to one stage, {name} pipeline.")
        rows = []
        for stage, growth_s in increases.items():
            true_s, changes = growth_s[0], dict(zip(STAGES, 1000 * growth_s[1:], strict=True))
            own, other = changes.pop(stage), max(changes, key=lambda other: abs(changes[other]))
            rows.append(
                (f"`{stage}`", f"{true_s * 1000:+.0f}", f"{own:+.0f}", f"{changes[other]:+.0f} `{other}`")
            )
        print_table(("Stage", "True latency, ms", "That stage, ms", "Largest other change, ms"), *rows)
        print_table(
            ("Error, ms", "Turns", "Median", "p90", "Worst", "Bias"),
            format_error_row("With no report from the caller", errors),
        )


async def hold_short_call(url, speeches, delay_s=0):
    """The median latency, and how long the call lasted."""
    await asyncio.sleep(delay_s)
    async with Caller(url) as caller:
        await caller.listen(quiet_s=0.5)
        latencies = [(await caller.ask(speech, quiet_s=0.5)).latency_s for speech in speeches]
        return np.median([wait or np.inf for wait in latencies]), caller.clock()


async def measure_round(run, delay_s):
    """Two calls' latencies, and the bot's CPU in ms for each second of call."""
    process = psutil.Process(run.bot.pid)
    before = sum(process.cpu_times()[:2])
    calls = await asyncio.gather(
        *(hold_short_call(run.bot.url, get_lines(5, 5 * n), delay_s + 1.5 * n) for n in range(2))
    )
    await asyncio.sleep(1.5)  # The sinks finish.
    latencies_s, lengths_s = np.transpose(calls)
    return 1000 * latencies_s, 1000 * (sum(process.cpu_times()[:2]) - before) / lengths_s.sum()


async def compare_telemetry_cost(name, turns):
    """Both bots take calls at the same time, so that whatever else the machine does falls on both."""
    async with AsyncExitStack() as stack:
        bare = Path(stack.enter_context(tempfile.TemporaryDirectory()), "bare.py")
        source, removed = re.subn(
            r"(?m)^    observer = turntape\..*$|, observers=\[observer\]|, SINKS(?=\)$)", "", BOT.read_text()
        )
        assert removed == 3, "Bot 003 has changed its shape."
        bare.write_text(source)
        otlp = stack.enter_context(OtlpReceiver())
        telemetry = otlp.langfuse_env | {"TURNTAPE_SINKS": "jsonl"}
        on = await stack.enter_async_context(run_bot(STEADY, PIPELINES[name] | telemetry))
        off = await stack.enter_async_context(run_bot(STEADY, PIPELINES[name], bare))
        # A first call pays for what is loaded once. After it, the two take turns to go first.
        await asyncio.gather(*(hold_short_call(run.bot.url, get_lines(1)) for run in (on, off)))
        await asyncio.sleep(1.5)
        rounds = [
            await asyncio.gather(measure_round(on, 0.7 * (n % 2)), measure_round(off, 0.7 * (1 - n % 2)))
            for n in range(max(2, turns // 10))
        ]
        stored = len(await on.rows())
        assert not list(off.directory.glob("*.wav"))

    latencies_ms = np.hstack([[latencies for latencies, _ in both] for both in rounds])
    cpu_ms = np.transpose([[used for _, used in both] for both in rounds])
    print(f"\nTelemetry, {name}: {10 * len(rounds)} turns each; {stored} rows, {len(otlp.spans)} spans.")
    print_table(
        ("Measure", "On", "Off", "Difference, with twice its standard error"),
        (
            "Voice-to-voice, ms",
            *latencies_ms.mean(axis=1).round(1),
            format_interval(latencies_ms[0] - latencies_ms[1], " ms"),
        ),
        (
            "CPU, ms a second of call",
            *cpu_ms.mean(axis=1).round(1),
            format_interval(100 * (cpu_ms[0] / cpu_ms[1] - 1), "%"),
        ),
    )


async def measure_overhead(options):
    for name in PIPELINES:
        await compare_telemetry_cost(name, options.turns)


def format_interval(values, unit):
    return f"{values.mean():+.1f} ± {2 * values.std(ddof=1) / len(values) ** 0.5:.1f}{unit}"


if __name__ == "__main__":
    parts = {
        "browser": measure_browser_accuracy,
        "caller": measure_caller_accuracy,
        "stages": measure_stages,
        "overhead": measure_overhead,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "data_directory", nargs="?", type=Path, help="real speech, for `browser` and `caller`"
    )
    parser.add_argument("--turns", type=int, default=40)
    options = parser.parse_args()
    if options.part in ("browser", "caller") and options.data_directory is None:
        parser.error(f"{options.part} needs DATA_DIRECTORY")
    asyncio.run(parts[options.part](options))
