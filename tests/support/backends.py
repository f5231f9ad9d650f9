"""Loopback trace back ends that enforce the documented rules of the real ones, and helpers to send calls."""

import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from support.calls import CONVERSATION, create_scripted_call

from turntape.core.settings import Settings
from turntape.jobs.trace_backfill import backfill_traces
from turntape.recording.dispatcher import Dispatcher
from turntape.sinks.registry import create_sinks
from turntape.testing.otlp import OtlpReceiver
from turntape.turns import derive

LANGFUSE_AUTHORIZATION = "Basic " + base64.b64encode(b"pk-lf-loopback:sk-lf-loopback").decode()


def create_call(exchanges=CONVERSATION, **call_fields):
    return derive(create_scripted_call(exchanges, **call_fields))


def create_trace_sinks(enabled_sinks=("store",), pipecat_tracing=False):
    return create_sinks("otel", Settings.load(), enabled_sinks, pipecat_tracing)


def run_backfill(store, *args, **kwargs):
    return backfill_traces(store, Settings.load(), *args, **kwargs)


def send_call(call, turns, *earlier_records, timeout_s=20):
    """Pass a call through the configured sinks, as `attach` does. Return the drop counts by sink."""
    dispatcher = Dispatcher()
    dispatcher.flush_timeout_s = timeout_s
    for sink in create_trace_sinks():
        dispatcher.add(sink)
    for record in (*earlier_records, *turns, call):
        dispatcher.publish(record)
    dispatcher.flush()
    dispatcher.close()
    return dispatcher.dropped


class ScriptedReceiver(OtlpReceiver):
    """`queued_responses` maps a path to its next responses, where None selects the default handling."""

    def __init__(self):
        self.queued_responses = {}
        super().__init__()

    async def _receive(self, request):
        queue = self.queued_responses.get(request.path)
        if queue and (response := queue.pop(0)) is not None:
            return response
        if (rejection := await self.validate_request(request)) is not None:
            return rejection
        default_response = await super()._receive(request)
        custom_response = await self.handle_request(request) if default_response.status == 200 else None
        return default_response if custom_response is None else custom_response

    async def validate_request(self, request):
        return None

    async def handle_request(self, request):
        return None

    def get_accepted_requests(self, path):
        return [request for request in self.requests if request.path == path and request.status < 300]


class LangfuseServer(ScriptedReceiver):
    def __init__(self):
        self.supports_score_lists = True
        self.scores = {}
        self.media = {}
        self.deleted_trace_ids = []
        super().__init__()

    async def validate_request(self, request):
        if (
            request.path.startswith("/api/")
            and request.headers.get("authorization") != LANGFUSE_AUTHORIZATION
        ):
            return web.json_response({"message": "Invalid credentials."}, status=401)
        if request.path == "/api/public/scores" and not self.supports_score_lists:
            return web.json_response({"message": "Invalid request data"}, status=400)
        return None

    async def handle_request(self, request):
        match request.method, request.path.removeprefix("/api/public/").split("/"):
            case "GET", ["projects"]:
                return web.json_response({"data": [{"id": "p1", "name": "Bistro"}]})
            case "POST", ["scores"]:
                self.scores |= {score["id"]: score for score in await request.json()}
                return web.json_response({}, status=202)
            case "POST", ["ingestion"]:
                batch = (await request.json())["batch"]
                self.scores |= {
                    event["body"]["id"]: event["body"] for event in batch if event["type"] == "score-create"
                }
                return web.json_response({"successes": [], "errors": []}, status=207)
            case "DELETE", ["traces"]:
                self.deleted_trace_ids += (await request.json())["traceIds"]
            case "POST", ["media"]:
                body = await request.json()
                media_id = body["sha256Hash"].replace("+", "-").replace("/", "_")[:22]
                is_uploaded = "uploadedAt" in self.media.setdefault(media_id, body)
                url = None if is_uploaded else f"{self.url}/bucket/{media_id}?signature=1"
                return web.json_response({"mediaId": media_id, "uploadUrl": url}, status=201)
            case "PUT", ["", "bucket", media_id]:
                wav = await request.read()
                checksum = base64.b64encode(hashlib.sha256(wav).digest()).decode()
                if checksum != request.headers["x-amz-checksum-sha256"]:
                    return web.Response(status=400)
                self.media[media_id]["wav"] = wav
            case "PATCH", ["media", media_id]:
                self.media[media_id] |= await request.json()
                return web.Response(status=204)
        return None


class CovalServer(ScriptedReceiver):
    @property
    def coval_env(self):
        return {"TURNTAPE_TRACES": "coval", "COVAL_API_KEY": "coval-key-0123", "COVAL_BASE_URL": self.url}

    async def validate_request(self, request):
        targets = [name for name in ("x-simulation-id", "x-conversation-id") if name in request.headers]
        return (
            web.json_response({}, status=400) if request.path == "/v1/traces" and len(targets) != 1 else None
        )

    async def handle_request(self, request):
        if request.path == "/v1/conversations:submit":
            return web.json_response(
                {"conversation": {"conversation_id": f"c{len(self.get_accepted_requests(request.path))}"}}
            )
        return None


class GrpcCollector(otlp_grpc.TraceServiceServicer):
    def __init__(self, credentials=None):
        self.spans = []
        self.metadata = {}
        self.failures = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._server)
        if credentials:
            self.port = self._server.add_secure_port("127.0.0.1:0", credentials)
        else:
            self.port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def Export(self, request, context):
        if self.failures:
            context.abort(self.failures.pop(0), "no")
        self.metadata = dict(context.invocation_metadata())
        for resource_spans in request.resource_spans:
            for scope_spans in resource_spans.scope_spans:
                self.spans += scope_spans.spans
        return otlp.ExportTraceServiceResponse()

    def close(self):
        self._server.stop(0).wait()
