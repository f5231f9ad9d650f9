import pytest
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace import StatusCode

from turntape.testing import OtlpReceiver


@pytest.mark.parametrize("compression", [Compression.NoCompression, Compression.Gzip])
def test_receiver_decodes_accepted_spans(compression):
    with OtlpReceiver() as otlp:
        exporter = OTLPSpanExporter(
            f"{otlp.url}/otel/v1/traces", headers={"X-Team": "a"}, compression=compression
        )
        provider = TracerProvider(resource=Resource({"service.name": "bot"}), shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        tracer = provider.get_tracer("test")
        with tracer.start_as_current_span("turn"), tracer.start_as_current_span("llm") as span:
            span.set_attributes({"tokens": 0, "tags": ["a", "b"], "cached": False})
            span.set_status(StatusCode.ERROR, "refused")
        otlp.status = 401
        tracer.start_span("lost").end()

        llm, turn = otlp.wait_for(lambda spans: len(spans) == 2)
        assert (llm.parent_id, llm.trace_id, turn.parent_id) == (turn.span_id, turn.trace_id, None)
        assert llm.attributes == {"tokens": 0, "tags": ["a", "b"], "cached": False}
        assert (llm.error, turn.error, turn.resource) == ("refused", None, {"service.name": "bot"})
        assert [
            (request.path, request.headers["x-team"], request.status) for request in otlp.requests[1:]
        ] == [
            ("/otel/v1/traces", "a", 200),
            ("/otel/v1/traces", "a", 401),
        ]
        with pytest.raises(TimeoutError, match="llm"):
            otlp.wait_for(lambda spans: len(spans) == 3, timeout_s=0)
