"""Stock Pipecat and bots/003-bot-sqlite.py, with all its telemetry on, side by side on loopback.

    python benchmarks/speed.py                      # everything
    python benchmarks/speed.py caller:typical cost    # some parts

Results are merged into --results, from which the tables are printed and --plot is drawn.
"""

import argparse
import asyncio
import json
import statistics
import sys
from pathlib import Path

import numpy as np
import psutil
import speed_report
from speed_calls import (
    PROFILES,
    get_lines,
    get_provider_delay_s,
    hold_call,
    load_meeting_speech,
    make_paused_lines,
    measure_concurrently,
    measure_sequentially,
    run_caller_turns,
    run_chromium_turns,
)
from speed_load import measure_capacity, measure_cost, measure_start

from turntape.testing import LINES, RATE, Network, speak

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import real_speech

SHORT_REPLIES = {
    "seconds_per_character": 0.02
}  # Shorter replies, where their length is not what is measured.


def summarize_latencies(side, turns):
    requests = side.rig.requests()
    answered = [turn for turn in turns if turn[2] is not None]
    shares_s = [get_provider_delay_s(requests, *turn) for turn in answered]
    return {
        "turns": len(turns),
        "latency_ms": [round(1000 * latency_s) for *_, latency_s in answered],
        "added_ms": [round(1000 * (t[2] - s)) for t, s in zip(answered, shares_s, strict=True) if s],
    }


async def measure_caller_latency(options, profile):
    async def measure(side):
        return summarize_latencies(side, await run_caller_turns(side, 2, options.turns // 2))

    return await measure_sequentially(measure, **PROFILES[profile], **SHORT_REPLIES)


async def measure_chromium_latency(options, profile):
    pause_s = {"fast": 2.3, "typical": 2.8, "slow": 3.8}[profile]

    async def measure(side):
        calls = await asyncio.gather(
            *(run_chromium_turns(side, n, options.turns // 2, pause_s) for n in (0, 1))
        )
        return summarize_latencies(side, calls[0] + calls[1])

    return await measure_sequentially(measure, **PROFILES[profile], **SHORT_REPLIES)


async def measure_turn_taking(side, speeches, calls, **options):
    """How well the bot listened, by the last context that each call sent to the LLM."""
    side.rig.learn(*speeches)
    scripts = [[speak(LINES[n]), *speeches[n::calls], speak(LINES[3])] for n in range(calls)]
    conversations = (hold_call(side, script, after_s=n, **options) for n, script in enumerate(scripts))
    callers = await asyncio.gather(*conversations)
    requests = side.rig.requests("llm")
    contexts = [[m["content"] for m in r.body["messages"] if m["role"] == "user"] for r in requests]
    found = dict.fromkeys(("split_turns", "lost_or_split_words", "stray_words", "lost_letters"), 0)
    for script in scripts:
        first = script[0].text
        transcribed = next(c[c.index(first) :] for c in reversed(contexts) if first in c[:2])
        spoken, received = " ".join(speech.text for speech in script).split(), " ".join(transcribed).split()
        found["split_turns"] += max(0, len(transcribed) - len(script))
        common_count = count_common_items(spoken, received)
        found["lost_or_split_words"] += len(spoken) - common_count
        found["stray_words"] += len(received) - common_count
        found["lost_letters"] += len("".join(spoken)) - count_common_items("".join(spoken), "".join(received))
    exchanges = [exchange for caller in callers for exchange in caller.exchanges]
    spoken_s = sum(end - start for caller in callers for start, end in caller.tape.bot.sounds)
    return found | {
        "turns": len(exchanges),
        "talk_overs": sum(exchange.talked_over for exchange in exchanges),
        "unanswered": sum(exchange.latency_s is None for exchange in exchanges),
        "llm_requests": len(requests) - calls,  # Less the greetings.
        "median_latency_ms": round(1000 * statistics.median(e.latency_s for e in exchanges if e.latency_s)),
        "gaps_a_minute": round(60 * sum(len(caller.gaps) for caller in callers) / spoken_s, 1),
    }


def count_common_items(spoken, received):
    """The length of the longest common subsequence. difflib goes astray where lines repeat."""
    received, common = np.array(list(received)), np.zeros(len(received) + 1, int)
    for item in spoken:
        common[1:] = np.maximum.accumulate(np.maximum(common[1:], common[:-1] + (received == item)))
    return int(common[-1])


async def measure_pauses(_, profile):
    return await measure_concurrently(
        lambda side: measure_turn_taking(side, make_paused_lines(), 2), **PROFILES[profile], **SHORT_REPLIES
    )


async def measure_meeting(options):
    speeches = 2 * list(load_meeting_speech(options.data / "speech"))
    found = await measure_concurrently(
        lambda side: measure_turn_taking(side, speeches, 2), **PROFILES["typical"], **SHORT_REPLIES
    )
    for each in found.values():
        # The clips have no word times, so only whole letters can be judged.
        del each["lost_or_split_words"], each["stray_words"]
    return found


async def measure_lossy_network(_):
    lossy_network = Network(jitter_s=0.03, loss=0.02)
    return await measure_concurrently(
        lambda side: measure_turn_taking(side, get_lines(0, 30), 2, network=lossy_network),
        **PROFILES["typical"],
    )


async def measure_questions(options):
    """Real questions with their room's noise. The providers' delays are fixed, so they are subtracted."""
    questions = real_speech.load_questions(options.data)
    profile = PROFILES["typical"]
    provider_delay_s = profile["stt_s"] + profile["llm_s"] + profile["tts_s"]

    async def measure(side):
        side.rig.learn(*questions)
        scripts = (questions, questions[::-1])
        process = psutil.Process(side.bot.pid)
        cpu_before_s = sum(process.cpu_times()[:2])
        callers = await asyncio.gather(*(hold_call(side, script) for script in scripts))
        cpu_s = sum(process.cpu_times()[:2]) - cpu_before_s
        call_s = sum(len(caller.tape.caller.samples) / RATE for caller in callers)
        exchanges = [exchange for caller in callers for exchange in caller.exchanges]
        latencies_s = [exchange.latency_s for exchange in exchanges if exchange.latency_s is not None]
        return {
            "turns": len(exchanges),
            "talk_overs": sum(exchange.talked_over for exchange in exchanges),
            "percent_of_a_core": round(100 * cpu_s / call_s, 1),
            "latency_ms": [round(1000 * latency_s) for latency_s in latencies_s],
            "added_ms": [round(1000 * (latency_s - provider_delay_s)) for latency_s in latencies_s],
        }

    return await measure_concurrently(measure, **profile, **SHORT_REPLIES)


PROFILED_PARTS = {
    "caller": measure_caller_latency,
    "chromium": measure_chromium_latency,
    "pauses": measure_pauses,
}
PARTS = {
    **{f"{name}:{profile}": (part, profile) for name, part in PROFILED_PARTS.items() for profile in PROFILES},
    "questions": (measure_questions,),
    "meeting": (measure_meeting,),
    "network": (measure_lossy_network,),
    "cost": (measure_cost,),
    "capacity": (measure_capacity,),
    "start": (measure_start,),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of: {' '.join(PARTS)}, or 'report' to measure nothing")
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--calls", type=int, nargs="+", default=range(8, 16), help="steps for capacity")
    parser.add_argument("--data", type=Path, help="real speech, for the parts questions and meeting")
    parser.add_argument("--results", type=Path, help="a JSON file")
    parser.add_argument("--plot", type=Path, help="an SVG file")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "report"}:
        parser.error(f"there is no part called {', '.join(unknown)}")
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name in [name for name in options.parts if name in PARTS] if options.parts else PARTS:
        if name == "capacity" and not (psutil.LINUX and psutil.cpu_count() > 1):
            print(f"Skipping {name}: it needs Linux and two cores, to give the bot one of its own.")
            continue
        if name in ("questions", "meeting") and options.data is None:
            print(f"Skipping {name}: it needs --data.")
            continue
        part, *arguments = PARTS[name]
        results[name] = asyncio.run(part(options, *arguments))
        print(speed_report.format_table(name, results[name]), flush=True)
        if options.results:
            options.results.write_text(json.dumps(results) + "\n")
    if "report" in options.parts:
        print(*(speed_report.format_table(*item) for item in results.items()), sep="\n")
    if options.plot:
        options.plot.write_text(speed_report.render_plot(results))


if __name__ == "__main__":
    main()
