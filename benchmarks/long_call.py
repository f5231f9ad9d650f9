"""Drift, memory and storage over a long call, on a simulated clock.

python benchmarks/long_call.py [MINUTES]
"""

import gc
import os
import sys
import tempfile
import tracemalloc
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.simulation import LongCall, measure_max_drift_s

from turntape.store import Store


def main(minutes):
    store, process = Store.open(), psutil.Process()
    call = LongCall()
    tracemalloc.start()
    print("minute  turns  process MB  Python heap MB  database MB")
    for minute in (minutes // 10, minutes // 2, minutes):
        call.run_until(60 * minute)
        store.checkpoint()
        gc.collect()
        sizes = (
            process.memory_info().rss,
            tracemalloc.get_traced_memory()[0],
            Path(store.location).stat().st_size,
        )
        process_mb, heap_mb, database_mb = (size / 1e6 for size in sizes)
        turns = call.recorder.call.turn_count
        print(f"{minute:6} {turns:6} {process_mb:11.1f} {heap_mb:15.1f} {database_mb:12.1f}")
    call.end()
    drift_ms = 1000 * measure_max_drift_s(call, store.data_dir / "conversation-long.wav")
    print(f"Worst drift in the last minute: {drift_ms:.0f} ms (caller's clock: {call.drift:.2%} slow)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(TURNTAPE_DATA_DIR=directory, TURNTAPE_DATABASE_URL="")
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 60)
