"""Sustained turns a second through the store sink, on SQLite and on PostgreSQL, and the time of `copy`
and `forget` on what that wrote.

A turn is one transaction: its row, its call, its events, its LLM calls and their new messages. PostgreSQL is
started on loopback with its default settings, so each commit waits for the disk.

    python benchmarks/store.py [--turns 10000] [--processes 2]
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.calls import CONVERSATION, Exchange, create_scripted_call
from support.servers import Postgres

from turntape.sinks.store import StoreSink
from turntape.store import Store
from turntape.turns import derive
from turntape.turns.records import Events

TURNS_PER_CALL = 20


def make_records(session_id):
    """A call's records in the order that the recorder sends them."""
    exchanges = [CONVERSATION[0]] + [
        Exchange(
            f"This is question {n} of {session_id}, about my order.",
            f"Here is answer {n}: it left the warehouse on Monday, and should be with you tomorrow.",
            tool_s=0.2 if n % 5 == 0 else None,
        )
        for n in range(1, TURNS_PER_CALL)
    ]
    events = create_scripted_call(exchanges, session_id=session_id, started_at=time.time() - 3600)
    call, turns = derive(events)
    share = -(-len(events) // len(turns))
    pairs = [(Events(session_id, tuple(events[n * share : (n + 1) * share])), t) for n, t in enumerate(turns)]
    return pairs, call


def write_records(url, directory, name, calls, ready, results):
    store, prepared, latencies_s = (
        Store.open(url, directory),
        [make_records(f"{name}-{n}") for n in range(calls)],
        [],
    )
    ready.wait()
    started_at, began_cpu = time.time(), time.process_time()
    for pairs, call in prepared:
        sink = StoreSink(store)
        for events, turn in pairs:
            asked = time.perf_counter()
            sink.write(events)
            while True:
                try:
                    sink.write(turn)
                    break
                except OSError:  # As the dispatcher does, when SQLite stays locked.
                    time.sleep(0.1)
            latencies_s.append(time.perf_counter() - asked)
        sink.write(call)
        sink.close()
    results.put((started_at, time.time(), time.process_time() - began_cpu, latencies_s))


def measure_writes(label, url, directory, turns, processes):
    with Store.open(url, directory).read():
        pass
    context = multiprocessing.get_context("spawn")
    ready, results, calls = context.Barrier(processes), context.Queue(), turns // TURNS_PER_CALL // processes
    writers = [
        context.Process(
            target=write_records, args=(url, directory, f"{label}{processes}-{n}", calls, ready, results)
        )
        for n in range(processes)
    ]
    for writer in writers:
        writer.start()
    started_at, ended, cpu_s, latencies_s = zip(*(results.get() for _ in writers), strict=True)
    for writer in writers:
        writer.join()
    latencies_ms = np.concatenate(latencies_s) * 1000
    print(
        f"{label}, {processes} writing: {len(latencies_ms) / (max(ended) - min(started_at)):,.0f} turns/s; "
        f"a write takes {np.median(latencies_ms):.1f} ms (p99 {np.percentile(latencies_ms, 99):.1f}), "
        f"and {1000 * sum(cpu_s) / len(latencies_ms):.2f} ms of the writer's CPU"
    )
    return len(latencies_ms)


def time_command(label, directory, url, *words):
    env = os.environ | {"TURNTAPE_DATABASE_URL": url or "", "TURNTAPE_DATA_DIR": str(directory)}
    started_at = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "turntape", *words], env=env, stdout=subprocess.DEVNULL)
    peak_mb = 0
    while process.poll() is None:
        peak_mb = max(peak_mb, psutil.Process(process.pid).memory_info().rss / 1e6)
        time.sleep(0.02)
    assert process.returncode == 0
    print(f"{label}: {time.perf_counter() - started_at:.1f} s, {peak_mb:.0f} MB at most")


def main(turns, processes, directory):
    os.chdir(directory)
    Path(".env").touch()
    for name in [name for name in os.environ if name.startswith(("TURNTAPE_", "LANGFUSE_", "OTEL_"))]:
        del os.environ[name]
    lite, other = directory / "sqlite", directory / "postgresql"
    stored = sum(measure_writes("SQLite", None, lite, turns, count) for count in {1, processes})
    print(f"SQLite: {sum(path.stat().st_size for path in lite.glob('*.db')) / stored / 1000:.1f} kB a turn")
    with Postgres() as postgres:
        before_s = postgres.cpu_s()
        for count in {1, processes}:
            measure_writes("PostgreSQL", postgres.url, other, turns, count)
        with Store.open(postgres.url, other).read() as connection:
            size = connection.exec_driver_sql("SELECT pg_database_size('postgres')").scalar()
        server_ms = 1000 * (postgres.cpu_s() - before_s) / stored
        print(f"PostgreSQL: {size / stored / 1000:.1f} kB and {server_ms:.2f} ms of the server's CPU a turn")
        time_command(f"copy, {stored:,} turns", other, postgres.url, "copy", "--from", lite)
        for label, data_dir, url in (("SQLite", lite, None), ("PostgreSQL", other, postgres.url)):
            time_command(
                f"forget one call, {label}", data_dir, url, "forget", "-y", "--session", "SQLite1-0-0"
            )
        time_command(f"forget {stored:,} turns, SQLite", lite, None, "forget", "-y", "--older-than", "1min")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=10_000, help="for each of the four runs")
    parser.add_argument("--processes", type=int, default=2)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        main(given.turns, given.processes, Path(scratch))
