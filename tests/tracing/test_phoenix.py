"""Tests against a real Arize Phoenix server. TEST_PHOENIX_PYTHON names a Python that has `arize-phoenix`."""

import os
import subprocess
import time
from datetime import datetime
from pathlib import Path

import httpx2
import pytest
import stamina
from support.backends import run_backfill, send_call
from support.calls import PROMPT, store_call

from turntape.core.settings import Settings
from turntape.sinks.otel.backends import BackendFactory
from turntape.testing.server import free_port


@pytest.fixture
def phoenix(needs, tmp_path):
    python = needs(os.environ.get("TEST_PHOENIX_PYTHON"), "set TEST_PHOENIX_PYTHON to test against Phoenix")
    port = free_port()
    grpc_port = free_port()
    settings = {
        "HOST": "127.0.0.1",
        "PORT": port,
        "GRPC_PORT": grpc_port,
        "WORKING_DIR": tmp_path / "phoenix",
        "TELEMETRY_ENABLED": "false",
        "ALLOW_EXTERNAL_RESOURCES": "false",
        "DISABLE_AGENT_ASSISTANT": "true",
        "ENABLE_MCP_SERVER": "false",
    }
    variables = os.environ | {f"PHOENIX_{name}": str(value) for name, value in settings.items()}
    server = subprocess.Popen([python, Path(__file__).with_name("serve_phoenix.py")], env=variables)
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as api:
            for attempt in stamina.retry_context(
                on=httpx2.ConnectError, attempts=None, timeout=200, wait_max=0.5
            ):
                with attempt:
                    assert server.poll() is None
                    api.get("/healthz")
            yield api, grpc_port
    finally:
        server.kill()
        server.wait()


def fetch_spans(api, project, turns):
    for attempt in stamina.retry_context(on=AssertionError, attempts=None, timeout=60, wait_max=0.5):
        with attempt:
            response = api.get(f"/v1/projects/{project}/spans", params={"limit": 200})
            assert response.is_success
            spans = response.json()["data"]
            assert sum(span["name"] == "playback" for span in spans) == len(turns)
    return spans


def test_phoenix_parses_live_and_backfilled_spans(phoenix, store, configure):
    api, grpc_port = phoenix
    configure(TURNTAPE_TRACES="phoenix", PHOENIX_COLLECTOR_ENDPOINT=str(api.base_url))
    call, turns = store_call(store, wav=False, started_at=round(time.time()) - 60)
    BackendFactory(Settings.load()).create_backend("phoenix").check()
    assert not send_call(call, turns[:2])
    assert run_backfill(store, "phoenix").sent["phoenix"] == 3

    spans = fetch_spans(api, "turntape", turns)
    assert {span["context"]["trace_id"] for span in spans} == {turn.trace_id for turn in turns}
    sorted_spans = sorted(spans, key=lambda span: span["start_time"])
    spans_by_name = {
        span["name"]: span for span in sorted_spans if span["context"]["trace_id"] == turns[2].trace_id
    }
    root = spans_by_name["turn"]
    llm = spans_by_name["llm"]["attributes"]
    assert [spans_by_name[name]["span_kind"] for name in ("turn", "llm", "roll_dice")] == [
        "AGENT",
        "LLM",
        "TOOL",
    ]
    assert spans_by_name["llm"]["parent_id"] == root["context"]["span_id"]
    started_at = datetime.fromisoformat(root["start_time"]).timestamp()
    assert started_at == pytest.approx(turns[2].turn_start_time, abs=0.001)
    assert root["attributes"]["metadata.voice_to_voice_response_time"] == pytest.approx(1.93)
    assert (llm["llm.input_messages.0.message.content"], llm["llm.token_count.prompt"]) == (PROMPT, 122)
    (session,) = api.get("/v1/projects/turntape/sessions").json()["data"]
    assert (session["session_id"], len(session["traces"])) == (call.session_id, 5)

    configure(
        OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{grpc_port}",
        OTEL_RESOURCE_ATTRIBUTES="openinference.project.name=plain",
    )
    call, turns = store_call(store, wav=False, session_id="over-grpc")
    assert not run_backfill(store, "otlp", [call.session_id]).problems
    # Phoenix translates the GenAI conventions into its own, which shows that they are well formed.
    llm = next(span for span in fetch_spans(api, "plain", turns) if span["name"] == "llm")
    assert llm["span_kind"] == "LLM"
    assert llm["attributes"]["llm.input_messages.0.message.content"] == PROMPT
