"""Sends latency and interruptions as Langfuse scores, which Langfuse can chart."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import override
from urllib.parse import urlsplit

from turntape.sinks.otel.deliveries import DeliveryLog
from turntape.sinks.otel.destinations import Destination
from turntape.tracing.endpoint import RateLimitError
from turntape.tracing.langfuse import MAX_SCORES_PER_REQUEST, LangfuseProject, Score
from turntape.turns.records import Turn

# The free plan allows 30 requests per minute. These limits allow at most 29 in any minute.
REQUEST_INTERVAL_S = 2.5
MAX_BURST_REQUESTS = 4
_MAX_TURNS_PER_REQUEST = MAX_SCORES_PER_REQUEST // 2


def build_scores(turn: Turn) -> list[Score]:
    create_score = partial(
        Score,
        session_id=turn.session_id,
        trace_id=turn.trace_id,
        at=turn.turn_start_time,
        environment=turn.call.environment,
    )
    scores = []
    if turn.voice_to_voice_response_time is not None:
        scores.append(create_score(name="voice_to_voice_s", value=turn.voice_to_voice_response_time))
    scores.append(create_score(name="interrupted", value=turn.interrupted))
    return scores


@dataclass
class _PendingRequest:
    scores: list[Score] = field(default_factory=list)
    result: Future[None] = field(default_factory=Future)


class ScoreDestination(Destination):
    """Rate-limits requests. Concurrent calls share a request, so the rate does not grow with their number."""

    def __init__(self, name: str, project: LangfuseProject) -> None:
        self.name = name
        self._project = project
        # A self-hosted server is treated as unlimited until it responds with HTTP 429.
        self._is_rate_limited = (urlsplit(project.url).hostname or "").endswith(".langfuse.com")
        self._next_request_at = 0.0
        self._lock = threading.Lock()
        self._pending_request: _PendingRequest | None = None

    @override
    def send(self, turns: Sequence[Turn], delivery_log: DeliveryLog) -> None:
        for batch in batched(delivery_log.filter_undelivered(turns), _MAX_TURNS_PER_REQUEST, strict=False):
            self._submit_scores([score for turn in batch for score in build_scores(turn)])
            delivery_log.mark_delivered(batch)

    def _submit_scores(self, scores: list[Score]) -> None:
        """Add `scores` to the pending request and wait for its result. Its creator thread sends it."""
        delay_s = None
        with self._lock:
            request = self._pending_request
            if request is None or len(request.scores) + len(scores) > MAX_SCORES_PER_REQUEST:
                request = _PendingRequest()
                self._pending_request = request
                delay_s = self._reserve_request_time()
            request.scores += scores
        if delay_s is not None:
            time.sleep(delay_s)
            self._send_request(request)
        request.result.result()

    def _send_request(self, request: _PendingRequest) -> None:
        with self._lock:
            if self._pending_request is request:
                self._pending_request = None
        try:
            self._project.post_scores(request.scores)
            request.result.set_result(None)
        except Exception as error:
            if isinstance(error, RateLimitError):
                self._is_rate_limited = True
            request.result.set_exception(error)

    def _reserve_request_time(self) -> float:
        """Reserve the next time at which the rate limit allows a request. Return the delay until then."""
        if not self._is_rate_limited:
            return 0.0
        now = time.monotonic()
        request_at = max(self._next_request_at, now - MAX_BURST_REQUESTS * REQUEST_INTERVAL_S)
        self._next_request_at = request_at + REQUEST_INTERVAL_S
        return max(0.0, request_at - now)
