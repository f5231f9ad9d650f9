import sqlite3
import stat
import subprocess
import sys
from contextlib import ExitStack

import pytest
from sqlalchemy import func, select, text

from turntape.core.errors import TurntapeError
from turntape.core.messages import Message, Node, Usage, build_chain
from turntape.store import Store, schema
from turntape.store.calls import save_turn
from turntape.store.llm import load_chain, save_llm_call
from turntape.testing import free_port
from turntape.turns.records import Call, LlmCall, ToolCall, Turn

LEGACY_TABLE_SQL = """CREATE TABLE conversation_turn (
    session_id TEXT NOT NULL, turn_number INTEGER NOT NULL, turn_start_time REAL NOT NULL,
    turn_end_time REAL NOT NULL, user_speech_text TEXT, llm_response_text TEXT,
    voice_to_voice_response_time REAL, interrupted BOOLEAN NOT NULL)"""
LEGACY_ROWS = [
    ("a", 1, 100.0, 103.0, "", "Hello", 0.0, 0),
    ("a", 2, 103.0, 109.5, "Hi", "Yes?", 1.25, 1),
    ("a", 2, 103.0, 109.5, "Hi", "Yes?", 1.25, 1),
]


def create_llm_call(request_id, model="gpt-4o", reply="Hello", **fields):
    context = tuple(build_chain([Message.of("system", "Be brief."), Message.of("user", "Hi")]))
    reply_node = Node.after(context[-1].hash, Message.of("assistant", reply)) if reply else None
    values = {"outcome": "ok", "usage": Usage(100, 5), "context": context, "reply": reply_node} | fields
    return LlmCall(id=request_id, provider="openai", model=model, started_at=10.0, **values)


def count_rows(connection, table):
    return connection.scalar(select(func.count()).select_from(table))


def test_save_turn_is_idempotent(any_store):
    turn = Turn(
        call=Call(session_id="s", started_at=1_800_000_000.25, tags=("beta",)),
        turn_number=1,
        audio_start_s=0.5,
        audio_end_s=2.0,
        llm_calls=(create_llm_call("r"),),
        tool_calls=(ToolCall(id="t", name="roll", started_at=1.0, arguments={"sides": 6}),),
    )
    for _ in range(2):
        with any_store.write() as connection:
            save_turn(connection, turn)
    with any_store.read() as connection:
        assert connection.execute(select(schema.conversation_turn)).one().turn_start_time == 1_800_000_000.75
        assert connection.execute(select(schema.tool_call)).one().arguments == {"sides": 6}
        assert (count_rows(connection, schema.llm_call), count_rows(connection, schema.message)) == (1, 3)
        assert [node.message.text for node in load_chain(connection, turn.llm_calls[0].reply.hash)] == [
            "Be brief.",
            "Hi",
            "Hello",
        ]


def test_nodes_view_sums_match_llm_call(any_store):
    calls = [
        create_llm_call("a"),
        create_llm_call("b"),
        create_llm_call("c", model="other"),
        create_llm_call("d", reply=None),
    ]
    with any_store.write() as connection:
        for call in calls:
            save_llm_call(connection, call, session_id=None)
        query = "SELECT model, count(*), sum(prompt_tokens), sum(completion_tokens) FROM nodes GROUP BY model"
        rows = {tuple(row) for row in connection.execute(text(query))}
    assert rows == {(None, 2, None, None), ("gpt-4o", 2, 300, 15), ("other", 1, 100, 5)}


@pytest.mark.parametrize("order", [1, -1])
def test_observer_and_proxy_reports_merge(any_store, order):
    reports = [
        (create_llm_call("r", outcome="discarded"), 3),
        (create_llm_call("r", stop_reason="stop"), None),
    ]
    with any_store.write() as connection:
        for call, turn_number in reports[::order]:
            save_llm_call(connection, call, session_id="s", turn_number=turn_number)
        row = connection.execute(select(schema.llm_call)).one()
    assert (row.turn_number, row.outcome, row.stop_reason, row.input_tokens) == (3, "discarded", "stop", 100)


def test_legacy_table_is_imported_and_stays_writable(store):
    store.data_dir.mkdir()
    with sqlite3.connect(store.location) as legacy_connection:
        legacy_connection.execute(LEGACY_TABLE_SQL)
        legacy_connection.executemany("INSERT INTO conversation_turn VALUES (?,?,?,?,?,?,?,?)", LEGACY_ROWS)
    with store.read() as connection:
        rows = connection.execute(select(schema.conversation_turn)).all()
    assert [row[:8] for row in rows] == LEGACY_ROWS
    assert (rows[1].audio_start_s, rows[1].audio_end_s) == (3.0, 9.5)

    with legacy_connection:
        legacy_connection.execute(
            "INSERT INTO conversation_turn"
            " (session_id, turn_number, turn_start_time, turn_end_time, interrupted)"
            " VALUES ('a', 3, 110, 120, 0)"
        )
    legacy_connection.close()
    store.close()
    with store.read() as connection:
        call = connection.execute(select(schema.conversation)).one()
    assert (call.started_at, call.ended_at, call.turn_count) == (100, 120, 4)


MIGRATION_SCRIPT = """
import alembic.command
from turntape.store import Store, schema
print("ready", flush=True)
input()
with Store.open().write() as connection:
    assert connection.execute(schema.conversation.select()).all() == []
"""


def test_concurrent_migration_succeeds(any_store):
    command = [sys.executable, "-c", MIGRATION_SCRIPT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(4)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
        for process in processes:
            print(file=process.stdin, flush=True)
    assert [process.returncode for process in processes] == [0] * 4


def test_database_files_are_private(store):
    with store.write():
        modes = {stat.S_IMODE(path.stat().st_mode) for path in store.data_dir.iterdir()}
    assert modes == {0o600}


def test_non_database_file_is_rejected_unmodified(store, project):
    store.data_dir.mkdir()
    file = store.data_dir / "conversation_turns.db"
    file.write_text("session_id,turn_number\n" * 100)
    with pytest.raises(TurntapeError, match="not a SQLite database"), store.read():
        pass
    assert file.read_text() == "session_id,turn_number\n" * 100


def test_newer_schema_is_rejected(store):
    with store.write() as connection:
        connection.execute(text("UPDATE turntape_version SET version_num = '9999'"))
    store.close()
    with pytest.raises(TurntapeError, match="Upgrade turntape"), store.read():
        pass


@pytest.mark.parametrize("url", ["mysql://u:hunter2@h/d", "hunter2", "postgresql://u:hunter2@127.0.0.1:{}/d"])
def test_url_error_omits_password(url):
    with pytest.raises(TurntapeError) as error_info, Store.open(url.format(free_port())).read():
        pass
    assert "hunter2" not in str(error_info.value)
