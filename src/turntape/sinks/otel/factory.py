"""The factory of the `otel` sinks: one for each destination of each configured back end."""

from functools import lru_cache
from typing import override

from turntape.core.settings import Settings
from turntape.sinks.base import Sink, SinkContext, SinkFactory
from turntape.sinks.otel.backends import Backend, BackendFactory
from turntape.sinks.otel.destinations import SpanDestination
from turntape.sinks.otel.sink import TraceSink
from turntape.tracing.settings import TraceSettings, get_otlp_value


class TraceSinkFactory(SinkFactory):
    @override
    def prepare(self, settings: Settings) -> list[str]:
        backends = _get_shared_backends(settings)
        if not backends:
            return [f"Traces: off ({get_disabled_reason(settings)})"]
        lines = []
        for backend in backends:
            backend.exporter.initialize_client()
            parts = [f"Traces: {backend.exporter.endpoint.where}"]
            if any(destination.name.endswith("-audio") for destination in backend.destinations):
                parts.append("with audio")
            if not settings.get_section(TraceSettings).trace_text:
                parts.append("without text")
            lines.append(", ".join(parts))
        return lines

    @override
    def create_sinks(self, context: SinkContext) -> list[Sink]:
        settings = context.settings
        # Pipecat's own spans report the LLM's token counts to the OTLP endpoint, so ours omit them there.
        pipecat_url = get_otlp_value(settings.variables, "ENDPOINT") if context.pipecat_tracing else ""
        store_settings = settings if "store" in context.enabled_sinks else None
        sinks: list[Sink] = []
        for backend in _get_shared_backends(settings):
            is_pipecat_server = _get_host(backend.exporter.endpoint.url) == _get_host(pipecat_url)
            for destination in backend.destinations:
                if is_pipecat_server and isinstance(destination, SpanDestination):
                    sinks.append(TraceSink(destination.without_usage(), store_settings))
                else:
                    sinks.append(TraceSink(destination, store_settings))
        return sinks


def get_disabled_reason(settings: Settings) -> str:
    """Explain why no back end is configured, or how to configure one."""
    if reason := settings.get_section(TraceSettings).disabled_reason:
        return reason
    if get_otlp_value(settings.variables, "ENDPOINT"):
        return "set ENABLE_TRACING=true to send them to the OTLP endpoint"
    return "set LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY to turn them on"


def _get_host(url: str) -> str:
    return url.split("://")[-1].partition("/")[0]


@lru_cache(maxsize=1)
def _get_shared_backends(settings: Settings) -> list[Backend]:
    """Calls with equal settings share connections and rate limits."""
    return BackendFactory(settings).create_configured()
