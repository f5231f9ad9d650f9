"""Sends spans to Coval, which attaches them to a simulation or to a conversation made from a transcript."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, override
from urllib.parse import quote

from turntape.sinks.otel.deliveries import DeliveryLog
from turntape.sinks.otel.destinations import Destination, SpanDestination
from turntape.tracing.encoding import Encoder
from turntape.tracing.endpoint import Endpoint, RequestRejectedError
from turntape.tracing.exporters import HttpExporter
from turntape.tracing.langfuse import format_timestamp
from turntape.turns.records import Interval, Turn

SIMULATION_TAG_PREFIX = "coval-simulation:"


class CovalDestination(Destination):
    name = "coval"

    def __init__(self, encoder: Encoder, endpoint: Endpoint, agent_id: str | None) -> None:
        self._encoder = encoder
        self._endpoint = endpoint
        self._agent_id = agent_id

    @override
    def requires_complete_call(self, turn: Turn) -> bool:
        return _get_simulation_id(turn) is None

    @override
    def send(self, turns: Sequence[Turn], delivery_log: DeliveryLog) -> None:
        for _, group in groupby(turns, lambda turn: turn.session_id):
            call_turns = list(group)
            if not delivery_log.filter_undelivered(call_turns):
                continue
            if headers := self._get_target_headers(call_turns, delivery_log):
                exporter = HttpExporter(self._endpoint, "/v1/traces", headers)
                SpanDestination(self.name, self._encoder, exporter).send(call_turns, delivery_log)
            else:
                delivery_log.mark_delivered(call_turns)  # Coval rejects an empty transcript.

    def _get_target_headers(self, turns: Sequence[Turn], delivery_log: DeliveryLog) -> dict[str, str] | None:
        """Return the header that names the simulation, or the conversation, which is created if needed."""
        if simulation_id := _get_simulation_id(turns[0]):
            return {"x-simulation-id": simulation_id}
        conversation_id = delivery_log.get_remote_id(turns[0].session_id)
        if not conversation_id:
            conversation_id = self._create_conversation(turns, delivery_log)
        return {"x-conversation-id": conversation_id} if conversation_id else None

    def _create_conversation(self, turns: Sequence[Turn], delivery_log: DeliveryLog) -> str | None:
        transcript = [message for turn in turns for message in self._build_messages(turn)]
        if not transcript:
            return None
        call = turns[0].call
        metadata = {"release": call.release, "environment": call.environment}
        body = {
            "transcript": transcript,
            "external_conversation_id": call.session_id,
            "occurred_at": format_timestamp(call.started_at),
            "metadata": {name: value for name, value in metadata.items() if value},
        }
        if self._agent_id:
            body["agent_id"] = self._agent_id
        response = self._endpoint.request_json("POST", "/v1/conversations:submit", json=body)
        conversation_id = response.get("conversation", {}).get("conversation_id")
        if not conversation_id:
            raise RequestRejectedError(
                f"{self._endpoint.where} returned no conversation id. {self._endpoint.hint}"
            )
        delivery_log.set_remote_id(call.session_id, str(conversation_id))
        return str(conversation_id)

    def _build_messages(self, turn: Turn) -> Iterator[dict[str, Any]]:
        if turn.user_speech_text:
            yield self._build_message("user", turn.user_speech_text, turn.timeline.caller_speech)
        if turn.llm_response_text:
            yield self._build_message("assistant", turn.llm_response_text, turn.timeline.playback)

    def _build_message(self, role: str, text: str, interval: Interval | None) -> dict[str, Any]:
        times = {"start_time": interval.start_s, "end_time": interval.end_s} if interval else {}
        return {"role": role, "content": self._encoder.sanitize_text(text), **times}


def _get_simulation_id(turn: Turn) -> str | None:
    for tag in turn.call.tags:
        if tag.startswith(SIMULATION_TAG_PREFIX):
            return quote(tag.removeprefix(SIMULATION_TAG_PREFIX))
    return None
