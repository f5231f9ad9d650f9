"""The proxy's /health and /metrics responses."""

from collections.abc import Iterator
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from turntape.proxy.recorder import ProxyRecorder
from turntape.store.raw import RawCall

_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_PREFIX = "turntape_proxy_"


class ProxyMetrics:
    def __init__(self, recorder: ProxyRecorder | None) -> None:
        self.in_flight = 0
        self._recorder = recorder
        registry = CollectorRegistry()
        self._registry = registry
        labels = ("provider", "status", "ending")
        self._requests = Counter(f"{_PREFIX}requests", "Completed requests.", labels, registry=registry)
        create_histogram = partial(Histogram, labelnames=("provider",), registry=registry, buckets=_BUCKETS_S)
        self._first_byte = create_histogram(
            f"{_PREFIX}first_byte_seconds", "Time to a response's first byte."
        )
        self._duration = create_histogram(f"{_PREFIX}duration_seconds", "Time to a response's last byte.")
        registry.register(self)

    def observe_call(self, call: RawCall) -> None:
        self._requests.labels(call.provider, call.status or "none", call.ending).inc()
        if call.chunks:
            self._first_byte.labels(call.provider).observe(call.chunks[0][0])
            self._duration.labels(call.provider).observe(call.duration_s)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(f"{_PREFIX}in_flight", "Requests in progress.", self.in_flight)
        if recorder := self._recorder:
            last_ack = recorder.last_ack
            yield GaugeMetricFamily(f"{_PREFIX}store_up", "1 while calls are stored.", not last_ack.error)
            yield GaugeMetricFamily(f"{_PREFIX}queued", "Calls waiting in memory.", recorder.queued_count)
            yield GaugeMetricFamily(f"{_PREFIX}spooled", "Calls waiting on disk.", last_ack.spooled_count)
            yield CounterMetricFamily(
                f"{_PREFIX}recorded", "Calls that reached the disk.", recorder.recorded_count
            )
            yield CounterMetricFamily(
                f"{_PREFIX}bodies_dropped", "Calls recorded without bodies.", recorder.bodies_dropped_count
            )
            yield CounterMetricFamily(f"{_PREFIX}dropped", "Calls that were lost.", recorder.dropped_count)

    def build_metrics_response(self) -> web.Response:
        return web.Response(
            body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    def build_health_response(self) -> web.Response:
        """Return 200 even if recording fails. The endpoint is public, so it omits the error text."""
        health: dict[str, object] = {"service": "turntape proxy", "status": "ok", "in_flight": self.in_flight}
        if recorder := self._recorder:
            health |= {
                "status": "degraded" if recorder.last_ack.error else "ok",
                "queued": recorder.queued_count,
                "spooled": recorder.last_ack.spooled_count,
                "recorded": recorder.recorded_count,
                "bodies_dropped": recorder.bodies_dropped_count,
                "dropped": recorder.dropped_count,
            }
        return web.json_response(health)
