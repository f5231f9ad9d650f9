"""What calls cost a machine, for benchmarks/speed.py: CPU, memory, calls a core, and starting one."""

import asyncio
import http.client
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
from speed_calls import BOTS, PROFILES, measure_sequentially, run_bot, run_caller_turns

from turntape.testing import Caller

SMART_TURN_TIMEOUT_S = (
    3.2  # A latency this long is Smart Turn's 3 s of doubt, which has nothing to do with load.
)
TURNS_PER_STEP = 80
COST_ROUNDS = 5


async def measure_cpu_percent(process, for_s):
    process.cpu_percent()
    await asyncio.sleep(for_s)
    return process.cpu_percent()


async def measure_cost(_):
    calls = 4

    async def measure(side):
        process = psutil.Process(side.bot.pid)
        first = asyncio.create_task(run_caller_turns(side, 1, 2))
        await asyncio.sleep(8)
        one_call_bytes = process.memory_info().rss
        await first
        talking = asyncio.create_task(run_caller_turns(side, calls, 7))
        await asyncio.sleep(6)
        percent = await measure_cpu_percent(process, 30)
        grown_bytes = process.memory_info().rss - one_call_bytes
        await talking
        return percent / calls, grown_bytes / (calls - 1) / 1e6

    def summary(name):
        percents, further_mb = np.transpose([each[name] for each in rounds])
        return {
            "percent_of_a_core": round(np.median(percents), 2),
            "min_percent": round(min(percents), 2),
            "max_percent": round(max(percents), 2),
            "further_call_mb": round(np.median(further_mb), 1),
        }

    # The same work can cost half as much again from one minute to the next, on a virtual machine.
    rounds = [await measure_sequentially(measure, **PROFILES["typical"]) for _ in range(COST_ROUNDS)]
    return {name: summary(name) for name in BOTS}


@contextmanager
def pin_to_own_core(bot_pid):
    """The callers and providers get the other cores."""
    turntape_side = psutil.Process()
    cores = turntape_side.cpu_affinity()

    def pin(process, allowed):
        for thread in process.threads():
            psutil.Process(thread.id).cpu_affinity(allowed)

    for process in (turntape_side, *turntape_side.children(recursive=True)):
        pin(process, cores[:1] if process.pid == bot_pid else cores[1:])
    try:
        yield
    finally:
        pin(turntape_side, cores)


async def measure_capacity(options):
    """turntape gets twice as many calls as stock at each step. The first step that fails is the last."""

    async def step(side, calls, turns):
        talking = asyncio.create_task(run_caller_turns(side, calls, turns))
        await asyncio.sleep(7)
        percent = await measure_cpu_percent(psutil.Process(side.bot.pid), 15)
        latencies_s = [
            latency_s or SMART_TURN_TIMEOUT_S
            for *_, latency_s in await talking
            if (latency_s or 0) < SMART_TURN_TIMEOUT_S
        ]
        return round(1000 * np.percentile(latencies_s, 95)), round(percent)

    async def measure(side):
        with pin_to_own_core(side.bot.pid):
            unloaded_ms, _ = await step(side, 2, 15)
            results = {"calls_a_core": None, "2 calls: p95_ms": unloaded_ms}
            for calls in (n if side.name == "stock" else 2 * n for n in options.calls):
                loaded_ms, percent = await step(side, calls, max(4, TURNS_PER_STEP // calls))
                results |= {f"{calls} calls: p95_ms": loaded_ms, f"{calls} calls: CPU %": percent}
                if loaded_ms > 1.1 * unloaded_ms:
                    break
                results["calls_a_core"] = calls
        return results

    # As on a machine that has only one core.
    return await measure_sequentially(measure, env={"OPENBLAS_NUM_THREADS": "1"}, **PROFILES["typical"])


def measure_max_stall_s(port, for_s):
    """The server and its calls share one event loop, so a request waits for as long as their audio does."""
    connection, max_stall_s = http.client.HTTPConnection("127.0.0.1", port), 0.0
    until = time.perf_counter() + for_s
    while (started_at := time.perf_counter()) < until:
        connection.request("DELETE", "/no-such-page")  # A GET would have our server look for a file.
        connection.getresponse().read()
        max_stall_s = max(max_stall_s, time.perf_counter() - started_at)
        time.sleep(0.002)
    connection.close()
    return max_stall_s


async def measure_start(_):
    async def further_call(side, probe):
        stall = asyncio.wrap_future(probe.submit(measure_max_stall_s, side.bot.port, 1.2))
        await asyncio.sleep(0.05)
        async with Caller(side.bot.url) as caller:
            greeting_s, stall_s = await caller.wait_for_reply(), await stall
        await asyncio.sleep(0.5)
        return greeting_s, stall_s

    def ready_s(name):
        with run_bot(name) as side:
            return side.ready_s

    async def measure(side):
        ready_ms = round(1000 * statistics.median(ready_s(side.name) for _ in range(5)))
        # In a process of its own, or the caller's work would count as the bot's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as probe:
            probe.submit(measure_max_stall_s, side.bot.port, 0.1).result()
            async with Caller(side.bot.url) as live:
                first_s, _ = await live.listen()
                greetings_s, stalls_s = np.transpose([await further_call(side, probe) for _ in range(20)])
        return {
            "command_to_ready_ms": ready_ms,
            "first_greeting_ms": round(1000 * first_s),
            "later_greetings_ms": round(1000 * np.median(greetings_s)),
            "median_stall_ms": round(1000 * np.median(stalls_s), 1),
            "worst_stall_ms": round(1000 * max(stalls_s), 1),
            "stalls_over_10_ms": int(sum(stalls_s > 0.01)),
        }

    return await measure_sequentially(measure, **PROFILES["typical"])
