"""Builds the spans of a turn, independently of any back end's attribute names."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import orjson

from turntape.core.events import Service
from turntape.core.messages import Message, Usage, sanitize_json
from turntape.turns.records import (
    MISSING_REASONS,
    STAGES,
    UNANSWERED_REASONS,
    Interval,
    LlmCall,
    ToolCall,
    Turn,
)

type SpanKind = Literal["turn", "span", "stt", "llm", "tool", "tts", "event"]

_TURN_METADATA_FIELDS = (
    "session_id",
    "turn_number",
    "voice_to_voice_response_time",
    "server_gap_s",
    "latency_source",
    "latency_missing_reason",
    "interrupted",
    "talked_over",
    "loop_stall_s",
    "audio_start_s",
    "audio_end_s",
    "cost_usd",
    "unheard_cost_usd",
    "cost_estimated",
    "cost_missing_reason",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class SpanData:
    """One span, with Unix times. Only the fields from `input` onwards can contain conversation text."""

    key: str  # Unique within the turn.
    kind: SpanKind
    name: str
    start: float
    end: float
    metadata: Mapping[str, Any] = field(default_factory=dict)
    service: Service | None = None
    first_output_s: float | None = None  # Relative to `start`.
    usage: Usage | None = None
    cost_usd: float | None = None
    warning: str | None = None

    input: str | None = None
    output: str | None = None
    messages: tuple[Message, ...] = ()
    reply: Message | None = None
    tools: tuple[Mapping[str, Any], ...] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None


def get_span_id(turn: Turn, key: str) -> bytes:
    """Derive a span's id from its trace id and `key`, so that a repeated export has the same ids."""
    return hashlib.sha256(f"{turn.trace_id}/{key}".encode()).digest()[:8]


def to_json(value: Any) -> str:
    return orjson.dumps(value).decode()


def build_spans(turn: Turn) -> list[SpanData]:
    """Build the spans of `turn`: the root span, then its children in order of start time."""
    children = [
        *_build_input_spans(turn),
        *(_build_llm_span(turn, index, call) for index, call in enumerate(turn.llm_calls)),
        *(_build_tool_span(turn, index, call) for index, call in enumerate(turn.tool_calls)),
        *_build_output_spans(turn),
        *_build_event_spans(turn),
    ]
    children.sort(key=lambda span: span.start)
    return [_round_floats(span) for span in (_build_root_span(turn), *children)]


def _round_floats(span: SpanData) -> SpanData:
    """Round measurements, so that a back end displays 0.15 and not 0.15000000000000036."""
    metadata = {name: _round_if_float(value) for name, value in span.metadata.items()}
    return replace(span, metadata=metadata, first_output_s=_round_if_float(span.first_output_s))


def _round_if_float(value: Any) -> Any:
    return round(value, 9) if isinstance(value, float) else value


def _build_span(turn: Turn, interval: Interval, key: str, kind: SpanKind, **fields: Any) -> SpanData:
    """Build a span over `interval`, which is relative to the start of the call."""
    return SpanData(
        key=key,
        kind=kind,
        name=key.partition("/")[0],
        start=turn.call.started_at + interval.start_s,
        end=turn.call.started_at + interval.end_s,
        **fields,
    )


def _build_root_span(turn: Turn) -> SpanData:
    reason = turn.latency_missing_reason or ""
    reason_text = MISSING_REASONS.get(reason, "no words")
    metadata = {name: getattr(turn, name) for name in _TURN_METADATA_FIELDS}
    if turn.stages:
        metadata |= {f"wait_{stage}": getattr(turn.stages, stage) for stage in STAGES}
    metadata["prompt_hash"] = turn.call.prompt_hash
    # Langfuse's session view hides a trace that has no input or no output.
    input_placeholder = "(the bot spoke first)" if reason == "bot_spoke_first" else "(no words)"
    output_placeholder = f"(nothing was said: {'cut off' if turn.interrupted else reason_text})"
    return _build_span(
        turn,
        Interval(turn.audio_start_s, turn.audio_end_s),
        "turn",
        "turn",
        input=turn.user_speech_text or input_placeholder,
        output=turn.llm_response_text or output_placeholder,
        metadata=metadata,
        error=f"No answer: {reason_text}" if reason in UNANSWERED_REASONS else None,
    )


def _build_input_spans(turn: Turn) -> Iterator[SpanData]:
    timeline = turn.timeline
    transcript = turn.user_speech_text
    if timeline.caller_speech:
        yield _build_span(turn, timeline.caller_speech, "caller speech", "span", output=transcript)
    # STT is also billed in a turn without a transcript, and the spans' costs must add up to the turn's.
    if timeline.stt or turn.stt_cost_usd:
        yield _build_span(
            turn,
            timeline.stt or Interval(turn.audio_start_s, turn.audio_start_s),
            "stt",
            "stt",
            service=turn.call.stt,
            input=None if turn.stt_audio_s is None else f"({turn.stt_audio_s:.1f} s of audio)",
            output=transcript,
            first_output_s=timeline.stt.duration_s if timeline.stt else None,
            cost_usd=turn.stt_cost_usd,
            metadata={"audio_s": turn.stt_audio_s},
        )
    if timeline.turn_decision:
        yield _build_span(
            turn,
            timeline.turn_decision,
            "turn decision",
            "span",
            input=transcript,
            output="The caller is done",
        )


def _build_llm_span(turn: Turn, index: int, call: LlmCall) -> SpanData:
    warnings_by_outcome = {
        "cancelled": "Cancelled before it finished",
        "discarded": "An early guess that was not used",
    }
    return SpanData(
        key=f"llm/{index}",
        kind="llm",
        name="llm",
        start=call.started_at,
        end=_get_end_time(turn, call),
        service=Service(call.provider, call.model),
        first_output_s=call.first_token_s,
        usage=call.usage,
        cost_usd=call.cost_usd,
        messages=tuple(node.message for node in call.context),
        reply=call.reply.message if call.reply else None,
        tools=tuple(sanitize_json(call.tools)),
        parameters=sanitize_json(call.parameters or {}),
        error=call.error or ("The request failed" if call.outcome == "error" else None),
        warning=warnings_by_outcome.get(call.outcome),
        metadata={
            "llm_call_id": call.id,
            "outcome": call.outcome,
            "stop_reason": call.stop_reason,
            "response_model": call.response_model,
            "usage_estimated": call.estimated,
            "calls_tools": bool(call.reply and call.reply.message.tool_calls),
        },
    )


def _build_tool_span(turn: Turn, index: int, call: ToolCall) -> SpanData:
    warnings_by_outcome = {"cancelled": "Cancelled", None: "Still running when the turn ended"}
    return SpanData(
        key=f"tool/{index}",
        kind="tool",
        name=call.name,
        start=call.started_at,
        end=_get_end_time(turn, call) if call.outcome is None else call.started_at + (call.duration_s or 0.0),
        input=None if call.arguments is None else to_json(sanitize_json(call.arguments)),
        output=None if call.result is None else to_json(sanitize_json(call.result)),
        error=call.error or ("The tool failed" if call.outcome == "error" else None),
        warning=warnings_by_outcome.get(call.outcome),
        metadata={"tool_call_id": call.id, "outcome": call.outcome},
    )


def _get_end_time(turn: Turn, call: LlmCall | ToolCall) -> float:
    if call.duration_s is None:
        return max(call.started_at, turn.turn_end_time)
    return call.started_at + call.duration_s


def _build_output_spans(turn: Turn) -> Iterator[SpanData]:
    timeline = turn.timeline
    service = turn.call.tts
    if timeline.tts:
        first_audio_s = timeline.tts_first_audio_s
        yield _build_span(
            turn,
            timeline.tts,
            "tts",
            "tts",
            service=service,
            input=turn.tts_text,
            output="(no audio)" if first_audio_s is None else "(audio)",
            first_output_s=None if first_audio_s is None else max(0.0, first_audio_s - timeline.tts.start_s),
            cost_usd=turn.tts_cost_usd,
            metadata={"characters": turn.tts_characters, "voice": service and service.voice},
        )
    if timeline.playback:
        yield _build_span(
            turn,
            timeline.playback,
            "playback",
            "span",
            input=turn.tts_text or turn.llm_generated_text,
            output=turn.llm_response_text,
            warning="Cut off" if turn.interrupted else None,
            metadata={"spoken_text_estimated": turn.spoken_text_estimated},
        )


def _build_event_spans(turn: Turn) -> Iterator[SpanData]:
    if (at_s := turn.timeline.interrupted_at_s) is not None:
        yield _build_span(
            turn,
            Interval(at_s, at_s),
            "interruption",
            "event",
            input=turn.llm_generated_text,
            output=turn.llm_response_text,
            metadata={"kept_talking_s": turn.kept_talking_s},
        )
    for index, failure in enumerate(turn.errors):
        yield _build_span(
            turn,
            Interval(failure.at_s, failure.at_s),
            f"{failure.stage} error/{index}",
            "event",
            error=failure.message or "Failed",
            metadata={"stage": failure.stage},
        )
