"""Cached summaries stay consistent with the store."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import delete, func, select, text, update
from support.analysis import START_TIME, add_call, create_timed_turn
from support.calls import CONVERSATION, store_call

from turntape.analysis import Analysis, Filter, NotFoundError, summaries
from turntape.core.errors import TurntapeError
from turntape.store import Store
from turntape.store.schema import (
    conversation,
    conversation_turn,
    session_series,
    session_summary,
    session_words,
)

SUMMARY_TABLES = (session_summary, session_series, session_words)


def count_summary_rows(store):
    with store.read() as connection:
        return [connection.scalar(select(func.count()).select_from(table)) for table in SUMMARY_TABLES]


def test_live_call_updates_each_turn(any_store):
    analysis = Analysis(any_store)
    add_call(any_store, "old", [1, 1])
    versions = set()
    for count in (1, 3, 5):
        store_call(any_store, CONVERSATION[:count], ended=False, wav=False)
        versions.add(analysis.version())
        assert analysis.stats().turns == 2 + count
        newest = analysis.sessions().items[0]
        assert (newest.turn_count, newest.live) == (count, True)
    assert len(versions) == 3


def test_cached_filter_sees_new_calls_and_marks(store, analysis):
    search_filter = Filter(search="hello")
    mark_filter = Filter(mark="bad")
    for count, name in enumerate("ab", 1):
        add_call(store, name, [1])
        assert analysis.stats(search_filter).sessions == analysis.sessions(search_filter).total == count
    for count, name in enumerate("ab", 1):
        analysis.mark(name, 1, "bad")
        assert analysis.stats(mark_filter).sessions == count


def test_only_changed_calls_are_summarized(store):
    for index in range(5):
        add_call(store, f"call-{index}", [1], at=START_TIME + index)
    Analysis(store).warm()
    summarized_batches = []
    analysis = Analysis(store, progress=lambda batches, _: summarized_batches.extend(batches) or batches)
    add_call(store, "new", [2], at=START_TIME + 100)
    assert analysis.stats().sessions == 6
    assert summarized_batches == [["new"]]


def test_call_with_old_timestamp_is_detected(any_store):
    analysis = Analysis(any_store)
    add_call(any_store, "now", [1])
    analysis.warm()
    add_call(any_store, "behind", [3], at=START_TIME - 86_400)
    assert analysis.stats().latency.max_s == 3
    assert [row.session_id for row in analysis.listing()] == ["behind", "now"]


def test_direct_sql_changes_are_detected(any_store):
    analysis = Analysis(any_store)
    add_call(any_store, "a", [1, 2, 9])
    add_call(any_store, "b", [1], at=START_TIME + 1000)
    analysis.warm()
    with any_store.write() as connection:
        connection.execute(text("DELETE FROM conversation_turn WHERE turn_number = 3"))
    assert analysis.stats().latency.max_s == 2
    with any_store.write() as connection:
        connection.execute(
            update(conversation_turn).filter_by(session_id="a").values(user_speech_text="Lisbon")
        )
    assert analysis.session_ids(Filter(search="lisbon")) == ["a"]


def test_deleted_call_loses_its_summaries(any_store):
    analysis = Analysis(any_store)
    add_call(any_store, "a", [9])
    add_call(any_store, "b", [1], at=START_TIME + 1000)
    analysis.warm()
    with any_store.write() as connection:
        for table in (conversation, conversation_turn):
            connection.execute(delete(table).filter_by(session_id="a"))
    assert analysis.stats().latency.max_s == 1
    assert count_summary_rows(any_store) == [1, 1, 1]
    with pytest.raises(NotFoundError):
        analysis.session("a")


def test_call_deleted_during_summarization_stays_deleted(store, analysis, monkeypatch):
    add_call(store, "a", [1])
    build_summaries = summaries._build_summaries

    def build_then_delete(*arguments):
        rows = build_summaries(*arguments)
        with store.write() as connection:
            connection.execute(delete(conversation))
        return rows

    monkeypatch.setattr(summaries, "_build_summaries", build_then_delete)
    analysis.warm()
    assert count_summary_rows(store) == [0, 0, 0]


def test_deleted_summaries_are_rebuilt(store, analysis):
    add_call(store, "a", [1])
    analysis.warm()
    with store.write() as connection:
        connection.execute(delete(session_summary))
    assert analysis.session("a").session.turn_count == 1


def test_read_only_role_gets_explanatory_error(postgres_url, project):
    writer = Store.open(postgres_url, project)
    add_call(writer, "a", [1])
    reader = Store.open(f"{postgres_url}?options=-cdefault_transaction_read_only%3Don", project)
    with pytest.raises(TurntapeError, match="role that may write"):
        Analysis(reader).stats()
    Analysis(writer).warm()
    assert Analysis(reader).stats().turns == 1
    reader.close()
    writer.close()


def test_call_without_turns(store, analysis):
    add_call(store, "first", [], at=START_TIME - 50)
    add_call(store, "talked", [create_timed_turn(3)])
    add_call(store, "last", [], at=START_TIME + 50, ended_at=None)
    assert (analysis.stats().sessions, analysis.stats().turns) == (3, 1)
    assert [item.session_id for item in analysis.anomalies().items] == ["talked"]
    assert analysis.session("last").turns == []
    assert [row.session_id for row in analysis.listing()] == ["talked"]


def test_concurrent_readers_see_consistent_data(any_store):
    readers = [Analysis(any_store), Analysis(any_store)]

    def write_calls():
        for index in range(15):
            add_call(any_store, f"call-{index}", [1, 3], at=START_TIME + index)

    def read_until_written(analysis):
        while not write_future.done():
            stats = analysis.stats()
            assert stats.turns == 2 * stats.sessions
            analysis.anomalies()
            analysis.sessions()
        return analysis.stats().turns

    with ThreadPoolExecutor(4) as pool:
        write_future = pool.submit(write_calls)
        assert list(pool.map(read_until_written, [*readers, readers[0]])) == [30] * 3


def test_packed_layout_is_unchanged():
    """If this fails, add a migration that empties session_summary, then update it."""
    assert " ".join(summaries.PER_TURN_FIELDS) == (
        "turn_number voice_to_voice_response_time network_s end_of_speech_s stt_s turn_decision_s llm_s "
        "tools_s text_wait_s tts_s leading_silence_s output_s context_tokens loop_stall_s talked_over "
        "failed reason"
    )
    assert (len(summaries.TOTAL_FIELDS), summaries.TOTAL_FIELDS.index("p50_s")) == (31, 30)
