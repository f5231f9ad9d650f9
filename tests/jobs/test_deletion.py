import io
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from aiohttp import web
from sqlalchemy import update
from support.analysis import write_legacy_database
from support.backends import LangfuseServer
from support.calls import create_scripted_call, store_call
from support.filled import (
    count_table_rows,
    create_raw_call,
    dump_tables,
    find_files_containing,
    get_table_names,
    ingest_raw_calls,
    store_call_in_all_tables,
)
from support.waiting import block_until

import turntape
from turntape import memory
from turntape.jobs import retention, row_deletion
from turntape.jobs.recovery import recover_calls
from turntape.store import Store
from turntape.store.callers import hash_caller_id
from turntape.store.journal import Journal
from turntape.store.llm import load_chain
from turntape.store.schema import (
    REFERENCED_TABLES,
    SESSION_TABLES,
    conversation,
    eval_result,
    forgotten,
    message,
    owed_deletion,
)
from turntape.store.schema import raw_call as raw_calls
from turntape.store.spool import Spool
from turntape.tracing import langfuse
from turntape.turns.prices import BUILT_IN_PRICES

# Distinctive words that mark the data which must be deleted or retained.
DELETED = "zanzibar"
RETAINED = "quixotic"


def fill_untraced(store, word, **options):
    return store_call_in_all_tables(store, word, destination=None, **options)


def find_tables_containing(store, word):
    return [name for name, rows in dump_tables(store).items() if word in "".join(rows)]


def test_every_table_has_a_deletion_rule(any_store):
    tables = (*SESSION_TABLES, *REFERENCED_TABLES, forgotten, owed_deletion)
    assert get_table_names(any_store) == {table.name for table in tables}, (
        "define new tables in store/schema.py"
    )


@pytest.mark.parametrize(
    "options", [("--session", f"call-{DELETED}"), ("--caller", f"caller-{DELETED}"), ("--older-than", "30d")]
)
def test_forget_deletes_only_selected_call(any_store, shell, setenv, options):
    store_call_in_all_tables(any_store, RETAINED, days_old=29)
    before = dump_tables(any_store)
    turns = store_call_in_all_tables(any_store, DELETED, days_old=31)
    assert set(find_tables_containing(any_store, DELETED)) == {
        table.name for table in (*SESSION_TABLES, *REFERENCED_TABLES)
    }
    with LangfuseServer() as server:
        setenv(server.langfuse_env)
        result = shell("forget", *options, "--yes")
    assert (result.status, result.err) == (0, "")
    assert all(
        fragment in result.out for fragment in (f"call-{DELETED}", "1 call, 3 turns", "2 files", "Langfuse")
    )
    assert dump_tables(any_store) | {"forgotten": []} == before
    assert sorted(server.deleted_trace_ids) == sorted(turn.trace_id for turn in turns)
    assert find_files_containing(any_store.data_dir, DELETED) == []
    assert len(list(any_store.data_dir.glob(f"conversation-call-{RETAINED}.*"))) == 2


def test_forget_requires_confirmation(store, shell, monkeypatch):
    fill_untraced(store, DELETED)
    before = dump_tables(store)
    for answer in ("n\n", ""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        assert shell("forget", "--session", f"call-{DELETED}").status == 1
        assert dump_tables(store) == before
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert shell("forget", "--session", f"call-{DELETED}").status == 0
    assert find_tables_containing(store, DELETED) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "Give one of"),
        (("--session", "a", "--caller", "b"), "Give one of"),
        (("--session", "call-"), "Nothing is stored of session 'call-'"),
        (("--session", f"call-{RETAINED}", "--session", "../typo"), "session '../typo'"),
        (("--caller", ""), "Nothing is stored of caller"),
        (("--caller", "%"), "Nothing is stored of caller"),
        (("--caller", "123456"), "Nothing is stored of caller"),
        (("--older-than", "6m"), "minutes or months"),
        (("--older-than", "30"), "Cannot read '30'"),
    ],
)
def test_invalid_request_deletes_nothing(store, shell, options, cause):
    store_call(
        store, session_id=f"call-{RETAINED}", started_at=time.time() - 86_400, caller_id="1234567", wav=False
    )
    result = shell("forget", *options, "--yes")
    assert (result.status, count_table_rows(store, conversation)) == (2, 1)
    assert cause in result.err


@pytest.mark.parametrize(
    ("stored_id", "argument"),
    [
        (hash_caller_id("a-browsers-own-secret"), "a-browsers-own-secret"),
        (hash_caller_id("a-browsers-own-secret"), hash_caller_id("a-browsers-own-secret")[:8].upper()),
        ("+14155550132", " +1 (415) 555-0132"),
    ],
)
def test_caller_id_variants_match(store, shell, stored_id, argument):
    fill_untraced(store, DELETED, caller_id=stored_id)
    memory.add(store, stored_id, f"Was told of {DELETED} by hand")
    memory.add(store, "another", f"Is {RETAINED}")
    assert shell("forget", "--caller", argument, "--yes").status == 0
    assert (
        find_files_containing(store.data_dir, DELETED) + find_files_containing(store.data_dir, stored_id)
        == []
    )
    assert [fact.text for fact in memory.facts(store)] == [f"Is {RETAINED}"]


def test_referenced_message_is_not_deleted(any_store, shell):
    ingest_raw_calls(
        any_store,
        create_raw_call("1", "a", "Pick", "Red", "Blue"),
        create_raw_call("2", "b", "Pick", "Blue", DELETED),
    )
    assert shell("forget", "--session", "b", "--yes").status == 0
    with any_store.read() as connection:
        texts = {row.text: row.hash for row in connection.execute(message.select())}
        assert [node.message.text for node in load_chain(connection, texts["Blue"])] == ["Pick", "Blue"]
    assert set(texts) == {"Pick", "Red", "Blue"}
    assert shell("forget", "--session", "a", "--yes").status == 0
    assert count_table_rows(any_store, message) == 0


def test_standalone_data_is_deleted_by_age(any_store, shell):
    expired_at = time.time() - 40 * 86_400
    ingest_raw_calls(
        any_store,
        create_raw_call("1", None, DELETED, "Yes", at=expired_at),
        create_raw_call("2", "app", f"{DELETED} too", "Yes", at=expired_at),
        create_raw_call("3", "app", RETAINED, "Yes"),
    )
    memory.add(any_store, "someone", f"Likes {DELETED}")
    with any_store.write() as connection:
        connection.exec_driver_sql("UPDATE memory SET updated_at = 1")
    old, new, notes = (
        any_store.data_dir / name for name in ("conversation-old.wav", "conversation-new.wav", "notes.wav")
    )
    for path in (old, new, notes):
        path.touch()
        os.utime(path, None if path is new else (expired_at, expired_at))
    assert shell("forget", "--older-than", "30d", "--yes").status == 0
    assert (find_tables_containing(any_store, DELETED), count_table_rows(any_store, raw_calls)) == ([], 1)
    assert [path.exists() for path in (old, new, notes)] == [False, True, True]


def test_journal_and_spool_files_are_deleted(store, shell):
    journal = Journal(store.data_dir, "crashed")
    journal.append(create_scripted_call(session_id="crashed", ended=False, caller_id=DELETED))
    journal.close(keep=True)
    spool = Spool(store.data_dir)
    spool.write([create_raw_call("1", "crashed", DELETED, "Yes")])
    spool.files()[0].write_bytes(spool.files()[0].read_bytes()[:-5])
    spool.write(
        [create_raw_call("2", "crashed", DELETED, "Yes"), create_raw_call("3", "other", RETAINED, "Yes")]
    )
    assert shell("forget", "--caller", DELETED, "--yes").status == 0
    assert find_files_containing(store.data_dir, DELETED) == []
    assert count_table_rows(store, raw_calls) == 1


def test_live_call_is_skipped_and_reported(any_store, shell):
    store_call(any_store, session_id="live", ended=False, caller_id="both")
    memory.add(any_store, "both", "Is on the line", session_id="live", turn_number=1)
    before = dump_tables(any_store)
    store_call(any_store, [], session_id="over", caller_id="both")
    result = shell("forget", "--caller", "both", "--yes")
    assert result.status == 1
    assert "Call live is still in progress" in result.err
    assert dump_tables(any_store) | {"forgotten": []} == before
    assert [path.name for path in any_store.data_dir.glob("*.wav")] == ["conversation-live.wav"]


def test_locked_journal_counts_as_live(store, shell):
    store_call(store, session_id="closing")
    journal = Journal(store.data_dir, "closing")
    journal.append([])
    assert "still in progress" in shell("forget", "--session", "closing", "--yes").err
    journal.close(keep=False)
    assert shell("forget", "--session", "closing", "--yes").status == 0


def test_tombstone_deletes_files_on_other_host(postgres_url, shell, setenv, tmp_path):
    setenv({"TURNTAPE_DATABASE_URL": postgres_url})
    other = Store.open(postgres_url, tmp_path / "other-host")
    store_call(other, session_id=DELETED)
    journal = Journal(other.data_dir, DELETED)
    journal.append(create_scripted_call(session_id=DELETED))
    journal.close(keep=True)
    assert shell("forget", "--session", DELETED, "--yes").status == 0
    assert recover_calls(other, BUILT_IN_PRICES) == []
    assert (count_table_rows(other, conversation), find_files_containing(other.data_dir, DELETED)) == (0, [])
    store_call(other, session_id=DELETED)  # A new call may reuse the id.
    os.utime(wav := other.data_dir / f"conversation-{DELETED}.wav", (time.time() + 1,) * 2)
    recover_calls(other, BUILT_IN_PRICES)
    assert wav.exists()


def test_failed_langfuse_deletion_is_retried(store, shell, setenv):
    turns = store_call_in_all_tables(store, DELETED)
    with store.write() as connection:
        connection.execute(update(eval_result).values(sent=True))
    result = shell("forget", "--session", f"call-{DELETED}", "--yes")
    assert (result.status, find_files_containing(store.data_dir, DELETED)) == (1, [])
    assert "3 traces not deleted. Set LANGFUSE_PUBLIC_KEY" in result.err
    with LangfuseServer() as server:
        setenv(server.langfuse_env)
        server.queued_responses["/api/public/traces"] = [web.json_response({}, status=403)]
        assert "3 traces not deleted" in shell("forget", "--session", f"call-{DELETED}", "--yes").err
        assert shell("forget", "--session", f"call-{DELETED}", "--yes").status == 0
    assert sorted(server.deleted_trace_ids) == sorted(turn.trace_id for turn in turns)
    score = f"/api/public/scores/{langfuse.get_score_id(f'call-{DELETED}', 'polite')}"
    assert [request.method for request in server.requests if request.path == score] == ["DELETE"]
    assert count_table_rows(store, owed_deletion) == 0


def test_remaining_copies_are_reported(store, shell):
    store_call_in_all_tables(store, DELETED, destination="phoenix")
    store_call(store, session_id="later", started_at=time.time() + 5, caller_id=f"caller-{DELETED}")
    result = shell("forget", "--session", f"call-{DELETED}", "--yes")
    assert result.status == 1
    assert all(fragment in result.err for fragment in ("'phoenix' has 1 call", "1 later call", "--caller"))


def test_vacuum_removes_data_written_by_other_program(project, shell):
    write_legacy_database(
        project, [(f"s{n % 2}", n, n, n + 1, (DELETED, RETAINED)[n % 2] * 50, "", 1, 0) for n in range(400)]
    )
    with closing(sqlite3.connect("db-and-recordings/conversation_turns.db")) as connection, connection:
        connection.execute("PRAGMA secure_delete = OFF")
        connection.execute(
            "UPDATE conversation_turn SET user_speech_text = user_speech_text || user_speech_text"
        )
    assert shell("forget", "--session", "s0", "--yes").status == 0
    assert find_files_containing(project, DELETED) == []
    assert find_files_containing(project, RETAINED) == ["conversation_turns.db"]


def test_blocked_checkpoint_is_retried(store, shell, monkeypatch):
    fill_untraced(store, DELETED)
    monkeypatch.setattr(row_deletion, "CHECKPOINT_TIMEOUT_S", 0.01)
    with closing(sqlite3.connect(store.location)) as reader:
        reader.executescript("BEGIN; SELECT * FROM conversation")
        result = shell("forget", "--session", f"call-{DELETED}", "--yes")
        assert result.status == 1
        assert "Another program is holding" in result.err
    assert shell("forget", "--session", f"call-{DELETED}", "--yes").status == 0
    assert find_files_containing(store.data_dir, DELETED) == []


def test_retention_runs_once_per_interval(store, project, setenv):
    fill_untraced(store, DELETED, days_old=8)
    fill_untraced(store, RETAINED, days_old=6)
    setenv({"TURNTAPE_RETENTION": "7d"})
    script = "import turntape; print(turntape.prepare(['store'])); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        block_until((store.data_dir / ".retention").exists, timeout_s=90)
        assert b"forgotten after 7d" in process.communicate(b"\n")[0]
    assert (find_files_containing(store.data_dir, DELETED), count_table_rows(store, conversation)) == ([], 1)
    fill_untraced(store, DELETED, days_old=8)
    retention.run_retention_if_due(store.data_dir, "7d", project)
    assert count_table_rows(store, conversation) == 2


@pytest.mark.parametrize("age", ["6m", "30", "0d", "forever"])
def test_invalid_retention_fails_prepare(setenv, age):
    setenv({"TURNTAPE_RETENTION": age})
    with pytest.raises(turntape.TurntapeError, match="TURNTAPE_RETENTION: write how long"):
        turntape.prepare(["store"])


def test_retention_logs_incomplete_deletion(store, project, caplog):
    store_call_in_all_tables(store, DELETED, days_old=8, destination="phoenix")
    retention.run_retention_if_due(store.data_dir, "7d", project)
    assert count_table_rows(store, conversation) == 0
    assert "Retention did not finish. The trace back end 'phoenix' has 1 call" in caplog.text
