"""Encodes turns as OTLP protobuf. The spans are complete and their ids are fixed, so no tracer is needed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from turntape.core.messages import sanitize_json
from turntape.core.settings import mask_secrets
from turntape.tracing.attributes import AttributeMapper
from turntape.tracing.span_filters import remove_text, remove_usage, truncate_span
from turntape.tracing.spans import SpanData, build_spans, get_span_id, to_json
from turntape.turns.records import Turn

# Langfuse accepts 5 MB, a gRPC server 4 MB, and Coval less than 3 MB.
MAX_REQUEST_BYTES = 2_500_000
# Character limits, applied in order until the request is small enough.
_TRUNCATION_LIMITS = (200_000, 20_000, 2_000, 200)


@dataclass(frozen=True)
class Encoder:
    """Serializes export requests with one back end's attribute names."""

    map_attributes: AttributeMapper
    resource: Mapping[str, str]
    include_text: bool = True
    secrets: list[str] = field(default_factory=list, repr=False)
    include_usage: bool = True

    def turn(self, turn: Turn) -> bytes:
        """Encode `turn` as an export request. A concatenation of requests is also a valid request."""
        spans = build_spans(turn)
        if not self.include_text:
            spans = [remove_text(span) for span in spans]
        if not self.include_usage:
            spans = [remove_usage(span) for span in spans]
        request = self.encode_spans(turn, spans)
        for max_characters in _TRUNCATION_LIMITS:
            if len(request) <= MAX_REQUEST_BYTES:
                break
            request = self.encode_spans(turn, [truncate_span(span, max_characters) for span in spans])
        return request

    def encode_spans(self, turn: Turn, spans: Iterable[SpanData]) -> bytes:
        """Encode `spans` as an export request, in the trace of `turn`."""
        trace_id = bytes.fromhex(turn.trace_id)
        root_id = get_span_id(turn, "turn")
        request = self._create_request(
            {"service.version": turn.call.release, "deployment.environment.name": turn.call.environment}
        )
        proto_spans = request.resource_spans[0].scope_spans.add(scope={"name": "turntape"}).spans
        for span in spans:
            mapped_span = self.map_attributes(turn, span)
            if mapped_span is None:
                continue
            name, attributes = mapped_span
            proto_span = proto_spans.add(
                name=self.sanitize_text(name),
                trace_id=trace_id,
                span_id=get_span_id(turn, span.key),
                parent_span_id=b"" if span.kind == "turn" else root_id,
                kind=Span.SPAN_KIND_CLIENT if span.service else Span.SPAN_KIND_INTERNAL,
                start_time_unix_nano=_to_nanoseconds(span.start),
                end_time_unix_nano=_to_nanoseconds(max(span.start, span.end)),
            )
            proto_span.status.code = Status.STATUS_CODE_ERROR if span.error else Status.STATUS_CODE_OK
            proto_span.status.message = self.sanitize_text(span.error or "")
            self._add_attributes(proto_span.attributes, attributes)
        return request.SerializeToString()

    def encode_empty_request(self) -> bytes:
        """Encode a request without spans, which tests a key and stores nothing."""
        return self._create_request({}).SerializeToString()

    def sanitize_text(self, text: str) -> str:
        """Mask secrets, and replace characters that cannot be encoded as UTF-8."""
        return mask_secrets(text if text.isascii() else sanitize_json(text), self.secrets)

    def _create_request(self, call_resource: Mapping[str, str | None]) -> ExportTraceServiceRequest:
        request = ExportTraceServiceRequest()
        overrides = {name: value for name, value in call_resource.items() if value}
        self._add_attributes(request.resource_spans.add().resource.attributes, {**self.resource, **overrides})
        return request

    def _add_attributes(self, proto_attributes: Any, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if value is not None:
                self._set_value(proto_attributes.add(key=name).value, value)

    def _set_value(self, proto_value: Any, value: Any) -> None:
        match value:
            case str():
                proto_value.string_value = self.sanitize_text(value)
            case bool():
                proto_value.bool_value = value
            case int():
                proto_value.int_value = value
            case float():
                proto_value.double_value = value
            case Sequence():
                for item in value:
                    self._set_value(proto_value.array_value.values.add(), item)
            case _:
                proto_value.string_value = self.sanitize_text(to_json(value))


def _to_nanoseconds(timestamp: float) -> int:
    # Rounded to microseconds: a float represents the current time to about a quarter of one.
    return round(timestamp * 1e6) * 1000
