"""What tracing costs: python benchmarks/traces.py

The CPU time to turn a turn into an OTLP request, beside OpenTelemetry's SDK given the same spans, and the
speed of `turntape export` to a server on loopback that only answers.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_span_in_context

from turntape.core.settings import Settings
from turntape.jobs.trace_backfill import backfill_traces
from turntape.sinks.registry import create_sinks
from turntape.store import Store
from turntape.testing.server import ServerThread
from turntape.tracing import attributes
from turntape.tracing.encoding import Encoder
from turntape.tracing.spans import build_spans
from turntape.turns import derive

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.calls import CONVERSATION, create_scripted_call, store_call


def encode_with_sdk(dialect):
    finished, provider = (
        InMemorySpanExporter(),
        TracerProvider(span_limits=SpanLimits(max_span_attributes=10**6)),
    )
    provider.add_span_processor(SimpleSpanProcessor(finished))
    tracer = provider.get_tracer("benchmark")

    def encode(turn):
        parent = None
        for step in build_spans(turn):
            name, values = dialect(turn, step)
            known = {key: value for key, value in values.items() if value is not None}
            span = tracer.start_span(name, parent, attributes=known, start_time=int(step.start * 1e9))
            span.end(int(step.end * 1e9))
            parent = parent or set_span_in_context(span)
        request = encode_spans(finished.get_finished_spans()).SerializeToString()
        finished.clear()
        return request

    return encode


def measure_cpu_ms(work, items):
    def once():
        started_at = time.thread_time()
        for item in items:
            work(item)
        return (time.thread_time() - started_at) / len(items) * 1000

    return min(once() for _ in range(7))


def time_encoding():
    for length in (20, 200):
        _, turns = derive(create_scripted_call(CONVERSATION[1:] * (length // 4)))
        for dialect in (
            attributes.map_to_langfuse,
            attributes.map_to_gen_ai,
            attributes.map_to_openinference,
        ):
            turntape_side = measure_cpu_ms(Encoder(dialect, {}, secrets=["k" * 40] * 5).turn, turns[-20:])
            reference = measure_cpu_ms(encode_with_sdk(dialect), turns[-20:])
            print(
                f"{length:3} turns, {dialect.__name__:13}: {turntape_side:5.2f} ms a turn, "
                f"SDK {reference:5.2f} ms, {reference / turntape_side:.1f}x"
            )


def time_export(calls):
    async def answer(request):
        await request.content.read()
        return web.Response()

    server = ServerThread()
    host = server.serve([web.post("/{path:.*}", answer)], 0)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, ".env").touch()
        os.chdir(directory)
        os.environ.update(
            LANGFUSE_BASE_URL=f"http://{host}", LANGFUSE_PUBLIC_KEY="pk", LANGFUSE_SECRET_KEY="sk"
        )
        store = Store.open(data_dir=Path(directory))
        for number in range(calls):
            store_call(store, CONVERSATION[1:] * 5, wav=False, session_id=f"call-{number}")
        for label in ("export", "again, with nothing to send"):
            started_at = time.perf_counter()
            result = backfill_traces(store, Settings.load(), "langfuse")
            print(
                f"{calls} calls, {label}: {result.sent['langfuse']} turns "
                f"in {time.perf_counter() - started_at:.2f} s"
            )
        create_ms = measure_cpu_ms(lambda _: create_sinks("otel", Settings.load(), ["store"]), range(100))
        print(f"Making a call's sinks: {create_ms:.2f} ms")
        store.close()
        os.chdir(Path(directory).parent)
    server.close()


if __name__ == "__main__":
    time_encoding()
    time_export(20)
    time_export(200)
