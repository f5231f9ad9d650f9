"""A loopback trace back end that stores the requests it receives."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from turntape.testing.server import ServerThread


@dataclass(frozen=True)
class Span:
    """A decoded span. Ids are hexadecimal."""

    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    start_ns: int
    end_ns: int
    attributes: dict[str, Any]
    resource: dict[str, Any]
    events: list[tuple[str, dict[str, Any]]]
    error: str | None

    @property
    def duration_s(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


@dataclass(frozen=True)
class ExportRequest:
    """One HTTP request, with lower-case header names, and the status of its response."""

    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    spans: list[Span]
    status: int

    def json(self) -> Any:
        return json.loads(self.body)


class OtlpReceiver:
    """Decodes OTLP/HTTP protobuf at any path that ends in /traces, and stores other requests undecoded."""

    def __init__(self, port: int = 0) -> None:
        self.status = 200
        self.delay_s = 0.0
        self.requests: list[ExportRequest] = []
        self._server = ServerThread()
        self.url = f"http://{self._server.serve([web.route('*', '/{path:.*}', self._receive)], port)}"
        self.env = {"ENABLE_TRACING": "true", "OTEL_EXPORTER_OTLP_ENDPOINT": self.url}
        self.langfuse_env = {
            "LANGFUSE_BASE_URL": self.url,
            "LANGFUSE_PUBLIC_KEY": "pk-lf-loopback",
            "LANGFUSE_SECRET_KEY": "sk-lf-loopback",
        }

    @property
    def spans(self) -> list[Span]:
        """The spans of the requests that got a success status."""
        return [span for request in self.requests if request.status < 300 for span in request.spans]

    def wait_for(self, condition: Callable[[list[Span]], object], timeout_s: float = 30) -> list[Span]:
        """Block until `condition(spans)` is true, and return the spans."""
        deadline = time.monotonic() + timeout_s
        while not condition(spans := self.spans):
            if time.monotonic() > deadline:
                names = [span.name for span in spans]
                raise TimeoutError(f"The condition is false after timeout_s={timeout_s}. Spans: {names}")
            time.sleep(0.02)
        return spans

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _receive(self, http: web.Request) -> web.Response:
        body = await http.read()  # aiohttp has already decompressed it.
        status = self.status
        is_protobuf = http.content_type == "application/x-protobuf"
        spans = _decode_spans(body) if is_protobuf and http.path.endswith("/traces") else []
        headers = {name.lower(): value for name, value in http.headers.items()}
        await asyncio.sleep(self.delay_s)
        self.requests.append(ExportRequest(http.method, http.path, headers, body, spans, status))
        if is_protobuf:
            return web.Response(status=status, content_type=http.content_type)
        return web.json_response({}, status=status)


def _decode_spans(body: bytes) -> list[Span]:
    return [
        Span(
            span.name,
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex() or None,
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            _decode_attributes(span.attributes),
            _decode_attributes(resource.resource.attributes),
            [(event.name, _decode_attributes(event.attributes)) for event in span.events],
            span.status.message if span.status.code == Status.STATUS_CODE_ERROR else None,
        )
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def _decode_attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: _decode_value(pair.value) for pair in pairs}


def _decode_value(value: AnyValue) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [_decode_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _decode_attributes(value.kvlist_value.values)
    return kind and getattr(value, kind)
