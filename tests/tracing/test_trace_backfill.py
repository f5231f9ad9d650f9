import sqlite3
import time
from contextlib import closing

import pytest
from aiohttp import web
from support.backends import create_call, create_trace_sinks, run_backfill, send_call
from support.calls import store_call
from typer.testing import CliRunner

from turntape.analysis import Analysis
from turntape.cli import build_app
from turntape.core.errors import UnavailableError
from turntape.store import database
from turntape.store.deliveries import count_undelivered, load_destinations
from turntape.store.schema import event
from turntape.tracing import endpoint, langfuse


@pytest.fixture(autouse=True)
def disable_retries(monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_ATTEMPTS", 1)


def get_root_trace_ids(server):
    return [span.trace_id for span in server.spans if span.parent_id is None]


def test_backfill_sends_only_undelivered_turns(any_store, langfuse_server):
    call, turns = store_call(any_store, wav=False)
    send_call(call, turns[:2])
    langfuse_server.status = 503
    assert send_call(call, turns[2:], timeout_s=0.3) == {"langfuse": 3, "langfuse-scores": 3}
    langfuse_server.status = 200
    with any_store.read() as connection:
        assert count_undelivered(connection, "langfuse") == 3
        assert load_destinations(connection, call.session_id) == {"langfuse"}

    result = run_backfill(any_store, "Langfuse")
    assert result.summary().splitlines() == [
        f"Sent 3 turns to Langfuse at {langfuse_server.url}.",
        "Sent the scores of 3 turns.",
        "2 turns had arrived before.",
    ]
    assert get_root_trace_ids(langfuse_server) == [turn.trace_id for turn in turns]
    assert len(langfuse_server.scores) == 9
    original_spans = langfuse_server.spans
    request_count = len(langfuse_server.requests)

    assert run_backfill(any_store, "langfuse").already_there == 5
    assert len(langfuse_server.requests) == request_count
    run_backfill(any_store, "langfuse", again=True)
    assert langfuse_server.spans == original_spans + original_spans


def test_deliveries_are_tracked_per_backend(store, langfuse_server, configure, backend_variables, receiver):
    call, turns = store_call(store, wav=False)
    send_call(call, turns)
    configure(backend_variables["weave"], ENABLE_TRACING="false")
    assert run_backfill(store, "weave").sent["weave"] == 5
    assert get_root_trace_ids(receiver) == get_root_trace_ids(langfuse_server)


def test_datadog_skips_and_counts_old_calls(store, configure, backend_variables):
    configure(backend_variables["datadog"])
    for hours in (1, 25):
        store_call(store, wav=False, session_id=f"h{hours}", started_at=time.time() - hours * 3600)
    result = run_backfill(store, "datadog")
    assert (result.sent["datadog"], result.old_calls) == (5, 1)


def test_interrupted_backfill_resumes(store, configure, receiver):
    configure(receiver.env)
    calls = [store_call(store, wav=False, session_id=f"call-{n}", started_at=1.8e9 + n) for n in range(14)]
    receiver.queued_responses["/v1/traces"] = [None, web.Response(status=503)]

    first = run_backfill(store, "otlp")
    assert (first.sent["otlp"], "Cannot reach" in first.problems[0]) == (50, True)
    second = run_backfill(store, "otlp")
    assert (second.sent["otlp"], second.problems) == (20, [])
    assert get_root_trace_ids(receiver) == [turn.trace_id for _, turns in calls for turn in turns]


def test_rejected_call_does_not_block_others(store, configure, receiver):
    configure(receiver.env)
    store_call(store, wav=False, session_id="bad", started_at=1.7e9)
    _, accepted_turns = store_call(store, wav=False, session_id="good")
    receiver.queued_responses["/v1/traces"] = [web.Response(status=400), web.Response(status=400)]

    assert len(run_backfill(store, "otlp").problems) == 1
    assert get_root_trace_ids(receiver) == [turn.trace_id for turn in accepted_turns]


def test_live_unselected_and_eventless_calls_are_skipped(store, configure, receiver):
    configure(receiver.env)
    for session_id in ("live", "no-events", "other", "selected"):
        store_call(store, wav=False, session_id=session_id, ended=session_id != "live")
    with store.write() as connection:
        connection.execute(event.delete().filter_by(session_id="no-events"))

    result = run_backfill(store, "otlp", ["live", "no-events", "selected"])
    assert (result.live_calls, result.calls_without_events) == (1, 1)
    assert {span.attributes["session.id"] for span in receiver.spans} == {"selected"}


def test_retrying_sink_skips_backfilled_turns(store, configure, receiver):
    configure(receiver.env)
    _, turns = store_call(store, wav=False)
    (sink,) = create_trace_sinks()
    receiver.queued_responses["/v1/traces"] = [web.Response(status=503)]
    with pytest.raises(UnavailableError, match="turntape export --to otlp"):
        sink.write(turns[0])
    run_backfill(store, "otlp")
    for turn in turns:
        sink.write(turn)
    assert len(get_root_trace_ids(receiver)) == 5


def test_locked_database_loses_no_trace_or_delivery(monkeypatch, store, configure, receiver):
    monkeypatch.setattr(database, "LOCK_WAIT_S", 0.05)
    monkeypatch.setattr(store, "engine", database._create_sqlite_engine(store.engine.url))
    configure(receiver.env)
    _, turns = store_call(store, wav=False)
    (sink,) = create_trace_sinks()
    with closing(sqlite3.connect(store.location)) as other:
        other.execute("BEGIN IMMEDIATE")
        sink.write(turns[0])
        assert len(get_root_trace_ids(receiver)) == 1
    sink.close()
    assert run_backfill(store, "otlp").already_there == 1


def test_unstored_call_saves_no_deliveries(store, configure, receiver):
    configure(receiver.env)
    store_call(store, wav=False)
    create_trace_sinks(enabled_sinks=())[0].write(create_call(session_id="unstored")[1][0])
    with store.read() as connection:
        assert (len(get_root_trace_ids(receiver)), load_destinations(connection, "unstored")) == (1, set())


def test_coval_backfill_reuses_conversation(store, coval):
    call, turns = store_call(store, wav=False)
    coval.queued_responses["/v1/traces"] = [web.Response(status=400)]
    assert send_call(call, turns) == {"coval": 1}

    assert run_backfill(store, "coval").sent["coval"] == 5
    assert len(coval.get_accepted_requests("/v1/conversations:submit")) == 1
    assert coval.get_accepted_requests("/v1/traces")[0].headers["x-conversation-id"] == "c1"


def test_score_failure_does_not_stop_spans_or_audio(store, langfuse_server, configure):
    configure(TURNTAPE_TRACE_AUDIO="true")
    store_call(store)
    store_call(store, wav=False, session_id="unrecorded")
    langfuse_server.queued_responses["/api/public/scores"] = [web.Response(status=503)]
    analysis = Analysis(store)

    result = run_backfill(store, "langfuse", read_wav=lambda *args: analysis.audio(*args).wav())
    assert (+result.sent, len(result.problems)) == ({"langfuse": 10, "langfuse-audio": 5}, 1)
    assert [media["wav"][:4] for media in langfuse_server.media.values()] == [b"RIFF"] * 5
    assert +run_backfill(store, "langfuse").sent == {"langfuse-scores": 10}
    assert len(langfuse_server.get_accepted_requests(langfuse.OTLP_PATH)) == 1 + 5


def test_export_command_exit_code_reflects_outage(store, langfuse_server):
    def run_export():
        return CliRunner().invoke(
            build_app(["export"]), ["export", "--to", "langfuse"], catch_exceptions=False
        )

    store_call(store, wav=False)
    langfuse_server.status = 503
    during = run_export()
    assert (during.exit_code, "Cannot reach Langfuse" in during.stdout) == (1, True)
    langfuse_server.status = 200
    after = run_export()
    assert (after.exit_code, after.stdout.startswith("Sent 5 turns")) == (0, True)
