"""The interface of a trace destination, and the destination of spans."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import override

from turntape.sinks.otel.deliveries import DeliveryLog
from turntape.tracing.encoding import MAX_REQUEST_BYTES, Encoder
from turntape.tracing.exporters import Exporter, PartialRejectionError
from turntape.turns.records import Turn

_MAX_TURNS_PER_REQUEST = 50


class Destination(ABC):
    """Sends one kind of data (spans, scores or audio) to one back end. All calls share an instance."""

    name: str

    def requires_complete_call(self, turn: Turn) -> bool:
        """Return whether `turn` can be sent only together with all other turns of its call."""
        return False

    @abstractmethod
    def send(self, turns: Sequence[Turn], delivery_log: DeliveryLog) -> None:
        """Send the turns that are not in `delivery_log`, and add them to it. A failed call can be retried."""


class SpanDestination(Destination):
    def __init__(self, name: str, encoder: Encoder, exporter: Exporter) -> None:
        self.name = name
        self.encoder = encoder
        self.exporter = exporter

    def without_usage(self) -> SpanDestination:
        """Return a copy whose LLM spans report tokens and cost only as metadata."""
        return SpanDestination(self.name, replace(self.encoder, include_usage=False), self.exporter)

    @override
    def send(self, turns: Sequence[Turn], delivery_log: DeliveryLog) -> None:
        for batch, request in self._encode_requests(delivery_log.filter_undelivered(turns)):
            try:
                self.exporter.export(request)
            except PartialRejectionError:
                delivery_log.mark_delivered(batch)
                raise
            delivery_log.mark_delivered(batch)

    def _encode_requests(self, turns: Sequence[Turn]) -> Iterator[tuple[list[Turn], bytes]]:
        """Yield each request with its turns. A turn is never split, so its delivery is atomic."""
        batch: list[Turn] = []
        request = bytearray()
        for turn in turns:
            encoded_turn = self.encoder.turn(turn)
            is_too_large = len(request) + len(encoded_turn) > MAX_REQUEST_BYTES
            if batch and (is_too_large or len(batch) == _MAX_TURNS_PER_REQUEST):
                yield batch, bytes(request)
                batch = []
                request = bytearray()
            batch.append(turn)
            request += encoded_turn
        if batch:
            yield batch, bytes(request)
