import json
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from support.backends import (
    LANGFUSE_AUTHORIZATION,
    GrpcCollector,
    create_call,
    create_trace_sinks,
    send_call,
)
from support.calls import CONVERSATION, GREETING, PROMPT, Exchange

from turntape.core.errors import TurntapeError, UnavailableError
from turntape.turns.records import Failure

SUBMIT_PATH = "/v1/conversations:submit"


@pytest.fixture
def send_tool_turn(configure, backend_variables, receiver):
    """A function that sends a turn with a tool call. It returns the request and span attributes by name."""

    def send_to_backend(name):
        configure(backend_variables[name], TURNTAPE_TRACES=name)
        call, turns = create_call(environment="staging")
        assert not send_call(call, turns[2:3])
        return receiver.requests[0], {span.name: span.attributes for span in receiver.spans}

    return send_to_backend


@pytest.fixture
def all_backends(configure, backend_variables, langfuse_server):
    for variables in backend_variables.values():
        configure(variables)
    configure(TURNTAPE_TRACES=",".join(backend_variables))


def test_each_backend_receives_only_its_own_key(
    all_backends, configure, receiver, langfuse_server, coval, backend_variables
):
    configure(TURNTAPE_TRACES=",".join([*backend_variables, "coval"]))
    call, turns = create_call()
    assert not send_call(call, turns)

    keys = {name: f"{name}-key-0123" for name in (*backend_variables, "coval")} | {
        "langfuse": LANGFUSE_AUTHORIZATION
    }
    requests = [(request.path.split("/")[1], request) for request in receiver.requests]
    requests += [("langfuse", request) for request in langfuse_server.requests]
    requests += [("coval", request) for request in coval.requests]
    for name, request in requests:
        assert [owner for owner, key in keys.items() if key in f"{request.headers}{request.body}"] == [name]
    for name in keys:
        traces = {span.trace_id for owner, request in requests if owner == name for span in request.spans}
        assert traces == {turn.trace_id for turn in turns}


def test_trace_text_false_sends_no_text(all_backends, configure, receiver, langfuse_server):
    configure(TURNTAPE_TRACE_TEXT="false")
    call, turns = create_call()
    failed_llm_call = replace(
        turns[1].llm_calls[0], error="Refused: France", parameters={"stop": "France", "seed": 7}
    )
    turns[1] = replace(
        turns[1], errors=(Failure(1.0, "tts", "Cannot say Paris"),), llm_calls=(failed_llm_call,)
    )
    assert not send_call(call, turns)

    all_bodies = b"".join(request.body for request in receiver.requests + langfuse_server.requests).decode(
        "latin-1"
    )
    texts = [text for exchange in CONVERSATION for text in (exchange.said, exchange.reply) if text]
    assert not [
        t for t in (*texts, PROMPT, "France", "Paris", "Once upon", "sides", "rolled") if t in all_bodies
    ]
    assert all(value in all_bodies for value in ("gpt-4o", "roll_dice", "voice_to_voice", "usage_details"))


def test_backend_outage_does_not_delay_other_backends(
    configure, backend_variables, receiver, langfuse_server
):
    configure(backend_variables["datadog"], TURNTAPE_TRACES="datadog")
    receiver.status = 503
    with ThreadPoolExecutor() as pool:
        dropped = pool.submit(send_call, *create_call())
        langfuse_server.wait_for(lambda spans: len({span.trace_id for span in spans}) == 5)
        receiver.status = 200
        assert not dropped.result()
    assert [span.name for span in receiver.spans].count("turn") == 5


def test_otlp_uses_gen_ai_conventions(send_tool_turn, configure, receiver):
    configure(
        OTEL_SERVICE_NAME="bistro",
        OTEL_RESOURCE_ATTRIBUTES="team=voice%20ai,service.name=loses",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
    )
    request, spans = send_tool_turn("otlp")

    assert (request.path, request.headers["content-encoding"]) == ("/otlp/v1/traces", "gzip")
    resource = {"service.name": "bistro", "team": "voice ai", "deployment.environment.name": "staging"}
    assert receiver.spans[0].resource == resource
    operations = [spans[name]["gen_ai.operation.name"] for name in ("turn", "llm", "roll_dice")]
    assert operations == ["invoke_agent", "chat", "execute_tool"]
    assert json.loads(spans["llm"]["gen_ai.system_instructions"]) == [{"type": "text", "content": PROMPT}]
    *_, tool_request, result = json.loads(spans["llm"]["gen_ai.input.messages"])
    assert tool_request["parts"] == [
        {"type": "tool_call", "id": "call_3", "name": "roll_dice", "arguments": {"sides": 6}}
    ]
    assert result["parts"] == [{"type": "tool_call_response", "id": "call_3", "response": '{"rolled": 4}'}]
    assert (spans["llm"]["gen_ai.usage.input_tokens"], spans["llm"]["gen_ai.provider.name"]) == (
        122,
        "openai",
    )
    assert spans["turn"]["turntape.voice_to_voice_response_time"] == pytest.approx(1.93)


def test_datadog_spans_enable_llm_observability(send_tool_turn):
    request, spans = send_tool_turn("datadog")
    assert (request.headers["dd-api-key"], request.headers["dd-otlp-source"]) == (
        "datadog-key-0123",
        "llmobs",
    )
    assert all(span["gen_ai.conversation.id"] and span["dd_llmobs_enabled"] for span in spans.values())


def test_freeplay_receives_only_turn_llm_and_tool_spans(send_tool_turn):
    request, spans = send_tool_turn("freeplay")
    assert request.path == "/freeplay/api/v0/otel/v1/traces"
    assert request.headers["authorization"] == "Bearer freeplay-key-0123"
    assert request.headers["x-freeplay-project-id"] == "project-1"
    assert [span["openinference.span.kind"] for span in spans.values()] == ["AGENT", "LLM", "TOOL"]
    assert spans["llm"]["llm.output_messages.0.message.content"] == "You rolled a four."
    assert spans["llm"]["freeplay.environment"] == "staging"


def test_weave_receives_thread_and_project(send_tool_turn, receiver):
    request, spans = send_tool_turn("weave")
    assert (request.path, request.headers["wandb-api-key"]) == (
        "/weave/traces/otel/v1/traces",
        "weave-key-0123",
    )
    assert {"wandb.entity": "team", "wandb.project": "turntape"}.items() <= receiver.spans[0].resource.items()
    assert [name for name, span in spans.items() if span.get("wandb.is_turn")] == ["turn"]
    assert {span["wandb.thread_id"] for span in spans.values()} == {"1800000000-abc123"}
    assert (spans["turn"]["input.value"], spans["llm"]["llm.token_count.total"]) == (
        "Roll a die for me.",
        131,
    )


def test_coval_creates_one_conversation_despite_retry(coval):
    call, turns = create_call()
    (sink,) = create_trace_sinks()
    for turn in turns:
        sink.write(turn)
    assert not coval.requests
    coval.queued_responses["/v1/traces"] = [web.Response(status=503)]
    with pytest.raises(UnavailableError):
        sink.write(call)
    sink.write(call)
    sink.write(call)

    (submitted,), (traces,) = (
        coval.get_accepted_requests(SUBMIT_PATH),
        coval.get_accepted_requests("/v1/traces"),
    )
    assert submitted.json()["external_conversation_id"] == call.session_id
    greeting, question, *_ = submitted.json()["transcript"]
    assert (greeting["role"], greeting["content"], question["role"]) == ("assistant", GREETING, "user")
    assert greeting["end_time"] < question["start_time"]
    assert traces.headers["x-conversation-id"] == "c1"
    spans = {span.name: span.attributes for span in traces.spans}
    assert [spans[name]["metrics.ttfb"] for name in ("llm", "tts")] == pytest.approx([0.4, 0.12])
    assert (spans["stt"]["transcript"], spans["llm_tool_call"]["function.name"]) == (
        "Thanks, goodbye.",
        "roll_dice",
    )


def test_coval_simulation_sends_turns_immediately(coval):
    _, turns = create_call(tags=("coval-simulation:sim-7",))
    create_trace_sinks()[0].write(turns[0])
    assert [request.headers.get("x-simulation-id") for request in coval.requests] == ["sim-7"]


@pytest.mark.parametrize(
    ("create_response", "message"),
    [
        (
            lambda url: web.Response(status=307, headers={"location": f"{url}/elsewhere"}),
            "not the right address",
        ),
        (lambda url: web.Response(text="<p>Sign in", content_type="text/html"), "a web page"),
        (lambda url: web.Response(status=403, text="Usage threshold exceeded"), "threshold exceeded"),
        (lambda url: web.Response(status=400, text="\x1b[2Jbad otlp-key-0123"), r"400: \[2Jbad \[key\]"),
        (
            lambda url: web.Response(
                body=ExportTraceServiceResponse(
                    partial_success={"rejected_spans": 1, "error_message": "too old"}
                ).SerializeToString(),
                content_type="application/x-protobuf",
            ),
            "too old",
        ),
    ],
)
def test_permanent_failure_is_not_retryable(configure, backend_variables, receiver, create_response, message):
    configure(backend_variables["otlp"], ENABLE_TRACING="true")
    receiver.queued_responses["/otlp/v1/traces"] = [create_response(receiver.url)]
    with pytest.raises(TurntapeError, match=message) as raised:
        create_trace_sinks()[0].write(create_call()[1][0])
    assert not isinstance(raised.value, OSError)
    assert not receiver.requests


def test_retry_after_blocks_requests(configure, receiver):
    configure(receiver.env)
    receiver.queued_responses["/v1/traces"] = [web.Response(status=429, headers={"retry-after": "600"})]
    for sink in (*create_trace_sinks(), *create_trace_sinks()):
        with pytest.raises(UnavailableError, match="rate limit"):
            sink.write(create_call()[1][0])
    assert not receiver.requests


def test_grpc_sends_headers_and_retries_transient_errors(configure):
    with closing(GrpcCollector()) as collector:
        configure(
            ENABLE_TRACING="true",
            OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.port}",
            OTEL_EXPORTER_OTLP_HEADERS="X-Token=a%20b",
        )
        collector.failures = [grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNAVAILABLE]
        call, turns = create_call()
        assert send_call(call, turns) == {"otlp": 1}
    assert [span.trace_id.hex() for span in collector.spans if span.name == "turn"] == [
        t.trace_id for t in turns[1:]
    ]
    assert collector.metadata["x-token"] == "a b"


@pytest.fixture
def certificate(project, needs):
    openssl = needs(shutil.which("openssl"), "install openssl to test TLS")
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=collector -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, "req", *options.split(), *names.split()], check=True, capture_output=True)
    return {
        "ENABLE_TRACING": "true",
        "OTEL_EXPORTER_OTLP_CERTIFICATE": "cert.pem",
        "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": "cert.pem",
        "OTEL_EXPORTER_OTLP_CLIENT_KEY": "key.pem",
    }


def test_grpc_mutual_tls(configure, certificate, project):
    key, cert = ((project / name).read_bytes() for name in ("key.pem", "cert.pem"))
    with closing(GrpcCollector(grpc.ssl_server_credentials([(key, cert)], cert, True))) as collector:
        configure(
            certificate,
            OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"127.0.0.1:{collector.port}",
        )
        assert not send_call(*create_call([Exchange()]))
    assert collector.spans


def test_https_mutual_tls(configure, certificate):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(204)
            self.end_headers()

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="cert.pem")
    context.load_cert_chain("cert.pem", "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        configure(certificate, OTEL_EXPORTER_OTLP_ENDPOINT=f"https://127.0.0.1:{server.server_port}")
        assert not send_call(*create_call([Exchange()]))
    assert b"capital of France" in received[0]
