import gc
import tracemalloc

import pytest
from sqlalchemy import func, select, text
from support.simulation import LongCall, measure_max_drift_s

from turntape.store.schema import conversation_turn


@pytest.mark.parametrize("drift", [2e-3, -2e-3])
def test_caller_clock_drift_is_corrected(store, drift):
    """Five minutes at 2,000 ppm drift further than an hour of any real clock."""
    call = LongCall(drift)
    call.run_until(300)
    call.end()
    assert measure_max_drift_s(call, store.data_dir / "conversation-long.wav") < 0.04
    with store.read() as connection:
        gaps_s = connection.scalars(select(conversation_turn.c.server_gap_s).order_by("turn_number")).all()
    expected_gap_s = call.bot_intervals[0][0] - call.caller_intervals[0][1]
    assert gaps_s[:-1] == pytest.approx([expected_gap_s] * (len(call.caller_intervals) - 1), abs=0.04)


def test_memory_is_constant_and_storage_is_linear(store):
    def get_stored_bytes_per_turn():
        with store.read() as connection:
            size_queries = ("SELECT sum(length(data)) FROM event", "SELECT sum(length(content)) FROM message")
            turn_count = connection.scalar(select(func.count()).select_from(conversation_turn))
            return sum(connection.scalar(text(query)) for query in size_queries) / turn_count

    call = LongCall()
    call.run_until(60)
    initial_bytes_per_turn = get_stored_bytes_per_turn()
    tracemalloc.start()
    call.run_until(240)
    gc.collect()
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    call.end()
    assert allocated_bytes < 500_000  # The audio alone of those minutes is 17 MB.
    assert get_stored_bytes_per_turn() < 1.1 * initial_bytes_per_turn
