"""The Prometheus metrics at `/metrics`."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from turntape.bot.call_manager import CallManager
from turntape.recording import dispatcher
from turntape.turns.records import STAGES, Turn

_LATENCY_BUCKETS_S = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.4, 1.6, 2, 2.5, 3, 5, 10)
_STAGE_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.8, 1, 2, 5)


class PrometheusSink:
    """Counts turns. One instance serves every call."""

    name = "prometheus"

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._latency = Histogram(
            "turntape_voice_to_voice_seconds",
            "From the caller's last sound to the bot's first, by where it was measured.",
            ["source"],
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )
        self._stage_latency = Histogram(
            "turntape_stage_seconds",
            "Each stage of the voice-to-voice latency.",
            ["stage"],
            buckets=_STAGE_BUCKETS_S,
            registry=registry,
        )
        self._turns = Counter("turntape_turns", "Finished turns.", registry=registry)
        self._interrupted = Counter("turntape_interrupted_turns", "Interrupted responses.", registry=registry)
        self._errors = Counter("turntape_errors", "Errors in turns.", ["stage"], registry=registry)
        self._cost = Counter(
            "turntape_cost_usd", "The cost of the turns that have a price.", registry=registry
        )

    def write(self, turn: Turn) -> None:
        self._turns.inc()
        self._interrupted.inc(turn.interrupted)
        self._cost.inc(turn.cost_usd or 0)
        for error in turn.errors:
            self._errors.labels(error.stage).inc()
        if turn.voice_to_voice_response_time is not None:
            self._latency.labels(turn.latency_source).observe(turn.voice_to_voice_response_time)
        for stage in STAGES if turn.stages else ():
            if (seconds := getattr(turn.stages, stage)) is not None:
                self._stage_latency.labels(stage.removesuffix("_s")).observe(seconds)


prometheus = PrometheusSink()


class _ServerCollector(Collector):
    def __init__(self, call_manager: CallManager) -> None:
        self._call_manager = call_manager

    def collect(self) -> Iterator[Metric]:
        call_manager = self._call_manager
        yield GaugeMetricFamily("turntape_live_calls", "Calls in progress.", call_manager.live_call_count)
        yield GaugeMetricFamily(
            "turntape_max_calls", "The limit on concurrent calls.", call_manager.max_calls
        )
        yield CounterMetricFamily("turntape_calls", "Accepted calls.", call_manager.accepted_count)
        yield CounterMetricFamily("turntape_refused_calls", "Refused calls.", call_manager.refused_count)
        health = dispatcher.get_sink_stats()
        queued = GaugeMetricFamily(
            "turntape_sink_queue_depth", "Records waiting for a sink.", labels=["sink"]
        )
        dropped = CounterMetricFamily(
            "turntape_sink_dropped", "Records that a sink dropped.", labels=["sink"]
        )
        for sink in sorted({*health.queued, *health.dropped}):
            queued.add_metric([sink], health.queued.get(sink, 0))
            dropped.add_metric([sink], health.dropped.get(sink, 0))
        yield from (queued, dropped)
        yield from ProcessCollector(registry=None).collect()
        yield from prometheus.registry.collect()


def render_metrics(call_manager: CallManager) -> bytes:
    return generate_latest(_ServerCollector(call_manager))
