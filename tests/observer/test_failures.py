"""Sink and storage failures: every dropped record is counted, and the call and other sinks continue."""

import errno
import itertools
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
import soundfile
from sqlalchemy import update
from support.calls import CONVERSATION, Exchange, create_scripted_call, store_call
from support.pipeline_call import PipelineCall
from support.simulation import LongCall
from support.tables import read_rows
from support.waiting import wait_until

import turntape
from turntape.core import events as ev
from turntape.jobs.recovery import recover_calls
from turntape.recording import dispatcher as dispatcher_module
from turntape.sinks import wav
from turntape.sinks.console import ConsoleSink
from turntape.store import database
from turntape.store.journal import Journal, get_journal_path, list_journal_session_ids
from turntape.store.liveness import ABANDONED_AFTER_S
from turntape.store.schema import conversation, conversation_turn
from turntape.testing import free_port
from turntape.turns import derive
from turntape.turns.prices import BUILT_IN_PRICES


class RaisingSink:
    def write(self, turn):
        raise RuntimeError("the key is sk-very-secret-key")


class HangingSink:
    def __init__(self):
        self.released = threading.Event()

    def write(self, turn):
        self.released.wait()


@pytest.mark.usefixtures("simulated_clock")
async def test_failing_sinks_are_isolated_and_counted(rig, store, monkeypatch, caplog):
    monkeypatch.setattr(dispatcher_module, "FLUSH_TIMEOUT_S", 1.0)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret-key")
    monkeypatch.setenv("ENABLE_TRACING", "true")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    hanging_sink = HangingSink()
    async with PipelineCall(rig).call(
        sinks=(RaisingSink(), hanging_sink, "otel", "store", "wav")
    ) as pipeline_call:
        for number in (1, 2):
            await pipeline_call.ask("What is your name?")
            await wait_until(lambda number=number: len(read_rows(store, conversation_turn)) == number)
    hanging_sink.released.set()
    (call,) = read_rows(store, conversation)
    assert (call.dropped.pop("RaisingSink"), call.dropped.pop("HangingSink"), call.end_reason) == (
        2,
        2,
        "hangup",
    )
    assert min(call.dropped.values()) >= 2  # The traces.
    assert "2 by RaisingSink" in caplog.text
    assert "sk-very" not in caplog.text
    assert dispatcher_module.get_sink_stats().dropped["HangingSink"] >= 2


def test_full_queue_drops_audio_but_not_turns(monkeypatch):
    monkeypatch.setattr(dispatcher_module, "MAX_QUEUE_SIZE", 5)
    slow_sink = HangingSink()
    dispatcher = dispatcher_module.Dispatcher()
    slow_sink.accepts = (turntape.Audio, turntape.Turn)
    dispatcher.add(slow_sink)
    for record in [turntape.Audio("s", 8000, 0, b"")] * 8 + derive(create_scripted_call())[1]:
        dispatcher.publish(record)
    assert dispatcher_module.get_sink_stats().queued["HangingSink"] == 10
    slow_sink.released.set()
    dispatcher.flush()
    assert dispatcher.dropped == {"HangingSink": 3}
    dispatcher.close()


@pytest.fixture
def locking_connection(store, monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_S", 0.05)
    with store.write():
        pass
    connection = sqlite3.connect(store.location, isolation_level=None, check_same_thread=False)
    connection.execute("BEGIN IMMEDIATE")
    yield connection
    connection.close()


def test_writes_retry_while_database_is_locked(store, locking_connection):
    call = LongCall()
    threading.Timer(0.7, locking_connection.rollback).start()
    call.run_until(30)
    call.end()
    assert len(read_rows(store, conversation_turn)) == call.recorder.call.turn_count > 3
    assert (call.recorder.call.dropped, list_journal_session_ids(store.data_dir)) == ({}, [])


def test_call_is_recovered_after_database_stays_locked(store, locking_connection):
    call = LongCall()
    call.recorder.dispatcher.flush_timeout_s = 0.3
    call.run_until(30)
    call.end()
    assert call.recorder.call.dropped["store"] > 0
    assert soundfile.info(store.data_dir / "conversation-long.wav").duration == pytest.approx(30, abs=0.3)
    for sink_worker in call.recorder.dispatcher._workers:
        sink_worker.join(10)  # The next start is another process, so no abandoned write is still running.
    locking_connection.rollback()
    assert f"Recovered: long, {call.recorder.call.turn_count} turns" in turntape.prepare(["store"])
    assert len(read_rows(store, conversation_turn)) == call.recorder.call.turn_count
    assert read_rows(store, conversation)[0].end_reason == "hangup"


def test_temporarily_full_disk_loses_no_audio(store, monkeypatch):
    write_at = wav.write_at
    attempts = itertools.count()

    def write_to_full_disk(file, offset, data):
        if 20 <= next(attempts) < 23:
            write_at(file, offset, data[:101])
            raise OSError(errno.ENOSPC, "No space left on device")
        write_at(file, offset, data)

    for session_id, write in (("complete", write_at), ("full", write_to_full_disk)):
        monkeypatch.setattr(wav, "write_at", write)
        call = LongCall(session_id=session_id)
        call.run_until(10)
        call.end()
        assert call.recorder.call.dropped == {}
    complete, full = (
        (store.data_dir / f"conversation-{name}.wav").read_bytes() for name in ("complete", "full")
    )
    assert complete == full


def create_unfinished_journal(store, session_id):
    events = create_scripted_call(CONVERSATION[:2], session_id=session_id)
    crash_s = [event.at_s for event in events if isinstance(event, ev.TextPlayed)][-3]
    journal = Journal(store.data_dir, session_id)
    journal.append(event for event in events if event.at_s <= crash_s)
    return journal


def test_recovery_closes_only_crashed_call(any_store):
    live = create_unfinished_journal(any_store, "live")
    create_unfinished_journal(any_store, "dead").close(keep=True)
    with get_journal_path(any_store.data_dir, "dead").open("ab") as file:
        file.write(b'{"kind": "Spok')
    assert [(call.session_id, call.end_reason) for call in recover_calls(any_store, BUILT_IN_PRICES)] == [
        ("dead", "crashed")
    ]
    turn = max(read_rows(any_store, conversation_turn), key=lambda row: row.turn_number)
    assert (turn.llm_response_text, turn.interrupted, turn.latency_source) == (
        "The capital of France",
        True,
        "caller",
    )
    assert list_journal_session_ids(any_store.data_dir) == ["live"]
    live.close(keep=False)


def test_remote_call_is_recovered_only_after_timeout(any_store):
    store_call(any_store, ended=False, wav=False)
    assert recover_calls(any_store, BUILT_IN_PRICES) == []
    with any_store.write() as connection:
        connection.execute(update(conversation).values(updated_at=time.time() - ABANDONED_AFTER_S - 1))
    assert [call.end_reason for call in recover_calls(any_store, BUILT_IN_PRICES)] == ["crashed"]


def test_rederive_applies_new_prices(store, project):
    store_call(store, wav=False)
    before = read_rows(store, conversation_turn)
    (project / "prices.toml").write_text('["cartesia/sonic"]\nper_1k_characters = 0.1\n')
    (project / ".env").write_text("TURNTAPE_PRICES=prices.toml\n")
    command = [sys.executable, "-m", "turntape", "rederive"]
    assert subprocess.check_output([*command, "--all"], text=True) == "Derived 5 turns of 1 call.\n"
    after = read_rows(store, conversation_turn)
    assert [row.tts_cost_usd for row in after] == pytest.approx([2 * row.tts_cost_usd for row in before])
    assert [row[:8] for row in after] == [row[:8] for row in before]
    assert "not a finished call" in subprocess.run([*command, "nope"], capture_output=True, text=True).stderr


def test_console_escapes_markup_and_control_characters(capsys):
    ConsoleSink().write(derive(create_scripted_call([Exchange("[red]hi[/] \x1b[2J there")]))[1][0])
    assert "[red]hi[/]  [2J there" in capsys.readouterr().out
