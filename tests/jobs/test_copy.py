import sqlite3
from contextlib import closing

import pytest
from support.analysis import write_legacy_database
from support.calls import store_call
from support.filled import (
    count_table_rows,
    create_raw_call,
    get_table_names,
    ingest_raw_calls,
    store_call_in_all_tables,
)

from turntape import memory
from turntape.analysis import Analysis, Filter
from turntape.jobs import table_copy
from turntape.store import Store
from turntape.store.schema import conversation, conversation_turn


@pytest.fixture
def target(postgres_url):
    target_store = Store.open(postgres_url)
    yield target_store
    target_store.close()


def dump_rows(store):
    with store.read() as connection:
        return {
            table.name: sorted(map(repr, connection.execute(table.select())))
            for table in table_copy.COPIED_TABLES
        }


def test_every_table_is_copied_or_derived(store):
    assert get_table_names(store) == {
        table.name for table in (*table_copy.COPIED_TABLES, *table_copy.DERIVED_TABLES)
    }


def test_copy_is_idempotent(store, target, postgres_url, shell, monkeypatch):
    monkeypatch.setattr(table_copy, "_MAX_BATCH_ROWS", 7)
    store_call_in_all_tables(store, "first")
    ingest_raw_calls(store, create_raw_call("loose", None, "tab\t, line\n, back\\slash, \\N and 🎲", "Yes"))
    memory.add(store, "someone", "Was added by hand")
    result = shell("copy", postgres_url)
    assert (result.status, result.err) == (0, "")
    assert dump_rows(target) == dump_rows(store)
    assert [name for name, rows in dump_rows(target).items() if not rows] == ["forgotten", "owed_deletion"]
    assert Analysis(target).stats(Filter()) == Analysis(store).stats(Filter())
    store_call_in_all_tables(store, "second")
    monkeypatch.setenv("TURNTAPE_DATABASE_URL", postgres_url)
    assert shell("copy").status == 0
    assert "Copied 0 rows" in shell("copy").out
    assert dump_rows(target) == dump_rows(store)


def test_copy_merges_into_target_and_skips_live_call(store, target, postgres_url, shell):
    store_call(target, session_id="in-target")
    store_call(store, session_id="in-source")
    store_call(store, session_id="live", ended=False)
    result = shell("copy", postgres_url)
    assert (
        result.status,
        count_table_rows(target, conversation),
        count_table_rows(target, conversation_turn),
    ) == (1, 2, 10)
    assert "Call live has not ended" in result.err


@pytest.mark.parametrize(
    ("latency", "text", "cause"),
    [("slow", "Hi", "voice_to_voice_response_time"), (1.0, "a\0b", "NUL")],
)
def test_invalid_row_rolls_back_copy(project, target, postgres_url, shell, latency, text, cause):
    write_legacy_database(project, [("a", 1, 1, 2, "Hi", "", 1.0, 0), ("b", 1, 1, 2, text, "", latency, 0)])
    result = shell("copy", postgres_url)
    assert (result.status, count_table_rows(target, conversation_turn)) == (2, 0)
    assert all(fragment in result.err for fragment in ("Nothing was copied", "conversation_turn", cause))


def test_checksum_mismatch_rolls_back_copy(store, target, postgres_url, shell):
    store_call(store)
    with target.write() as connection:
        connection.exec_driver_sql("ALTER TABLE conversation_turn ALTER server_gap_s TYPE real")
    result = shell("copy", postgres_url)
    assert (result.status, any(dump_rows(target).values())) == (2, False)
    assert "conversation_turn did not read back" in result.err


def test_deleted_call_is_not_restored(store, target, postgres_url, shell, monkeypatch):
    store_call(store, session_id="deleted", started_at=1e9)
    monkeypatch.setenv("TURNTAPE_DATABASE_URL", postgres_url)
    shell("copy")
    assert "conversation_turns.db is a separate store" in shell("forget", "--session", "deleted", "--yes").err
    assert "forget --session deleted" in shell("copy").err
    assert count_table_rows(target, conversation) == 0


def test_recordings_are_copied_and_unknown_names_reported(store, target, postgres_url, shell, bucket):
    call, _ = store_call(store)
    with closing(sqlite3.connect(store.location)) as connection:
        connection.executescript("CREATE TABLE notes (text); ALTER TABLE conversation_turn ADD mood")
    result = shell("copy", postgres_url)
    assert "conversation_turn.mood, notes" in result.err
    (wav,) = store.data_dir.glob("*.wav")
    assert bucket.read_range(call.session_id, 0, wav.stat().st_size) == wav.read_bytes()


def test_missing_target_or_source_is_reported(shell):
    assert "Give PostgreSQL's URL" in shell("copy").err
    assert "Name the SQLite file" in shell("copy", "postgresql://127.0.0.1:1/none").err
