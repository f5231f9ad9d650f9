"""The events of a call, from which alone its turns and costs are derived.

Ids link a response's events: a `request_id` links an LLM request or a `TtsSpeakRequested` to its TTS
events, and a `context_id` links those to playback. An id is None if the pipeline did not provide it, or
if the event was stored before the field existed.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, dataclass_transform

import orjson
from pydantic import TypeAdapter

from turntape.core.messages import Block, Node, Usage

Stage = Literal["stt", "llm", "tts", "pipeline"]
LlmOutcome = Literal["ok", "error", "cancelled", "discarded"]
ToolOutcome = Literal["ok", "error", "cancelled"]


class Request(NamedTuple):
    """Identifies an LLM request to the proxy."""

    session_id: str
    request_id: str


# Set while a bot's LLM service makes a request, so that its HTTP client can send the ids to the proxy.
current_request: ContextVar[Request | None] = ContextVar("current_request", default=None)


@dataclass(frozen=True, slots=True)
class Service:
    provider: str
    model: str | None = None
    voice: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    at_s: float  # On a monotonic clock that starts with the call, so also the offset in its WAV.
    seq: int = 0  # Unique within the call.


EVENT_CLASS_BY_KIND: dict[str, type[Event]] = {}
_KIND_BY_CLASS: dict[type[Event], str] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True)
def _define_event[E: Event](kind: str) -> Callable[[type[E]], type[E]]:
    """Register an event class. `kind` and the field names are stored, so they must never change."""

    def register(event_class: type[E]) -> type[E]:
        event_class = dataclass(frozen=True, slots=True, kw_only=True)(event_class)
        EVENT_CLASS_BY_KIND[kind] = event_class
        _KIND_BY_CLASS[event_class] = kind
        return event_class

    return register


@_define_event("CallStarted")
class CallStarted(Event):
    session_id: str
    started_at: float  # The call's only reading of the wall clock.
    caller_id: str | None = None
    tags: tuple[str, ...] = ()
    release: str | None = None
    environment: str | None = None
    prompt_hash: str | None = None
    stt: Service | None = None
    llm: Service | None = None
    tts: Service | None = None
    hears: bool = True
    speaks: bool = True


@_define_event("CallEnded")
class CallEnded(Event):
    reason: str


@_define_event("CallerSoundStarted")
class CallerSoundStarted(Event):
    pass


@_define_event("CallerSound")
class CallerSound(Event):
    """A segment of the caller's audio that ends at `at_s`. A cough or a click is not voiced."""

    start_s: float
    voiced: bool = True
    peak_db: float | None = None  # Full scale is 90.
    late_s: float = 0.0  # How long a transport stall delayed the arrival of its end.


@_define_event("VoiceStarted")
class VoiceStarted(Event):
    """The VAD detected speech that started `delay_s` earlier."""

    delay_s: float = 0.0


@_define_event("VoiceStopped")
class VoiceStopped(Event):
    delay_s: float = 0.0


@_define_event("TranscriptRequested")
class TranscriptRequested(Event):
    """The STT was asked to finalize the audio that it has received."""


@_define_event("Transcript")
class Transcript(Event):
    text: str
    typed: bool = False
    trailing: bool = False  # From a speech-to-speech model, which may answer before it transcribes.
    ignored: bool = False  # Spoken while muted, or during playback without starting a turn.


@_define_event("TranscriptFinalized")
class TranscriptFinalized(Event):
    """The STT confirmed, with no new text, that its earlier transcripts are complete."""


@_define_event("SttUsed")
class SttUsageReported(Event):
    service: Service
    audio_s: float


@_define_event("CallerTurnStarted")
class CallerTurnStarted(Event):
    pass


@_define_event("CallerTurnEnded")
class CallerTurnEnded(Event):
    """The pipeline decided that the caller has finished."""


@_define_event("LlmRequested")
class LlmRequested(Event):
    request_id: str
    service: Service
    context_hash: str | None = None
    new_nodes: tuple[Node, ...] = ()  # Only those that no earlier request of the call contained.
    parameters: dict[str, Any] | None = None
    tools: tuple[dict[str, Any], ...] = ()
    speculative: bool = False


@_define_event("LlmFirstToken")
class LlmFirstToken(Event):
    request_id: str


@_define_event("LlmFinished")
class LlmFinished(Event):
    request_id: str
    outcome: LlmOutcome = "ok"
    text: str = ""
    tool_calls: tuple[Block, ...] = ()
    response_model: str | None = None


@_define_event("LlmUsed")
class LlmUsageReported(Event):
    request_id: str
    usage: Usage


@_define_event("LlmDiscarded")
class LlmDiscarded(Event):
    """A speculative request, started before the caller's turn ended, was discarded."""

    request_id: str


@_define_event("LlmConsulted")
class LlmInferenceFinished(Event):
    """A request outside the conversation, such as for a summary of it, ended. Its usage is an estimate."""

    request_id: str
    service: Service
    duration_s: float
    outcome: LlmOutcome = "ok"
    usage: Usage | None = None


@_define_event("ToolStarted")
class ToolStarted(Event):
    call_id: str
    name: str
    arguments: Any = None


@_define_event("ToolFinished")
class ToolFinished(Event):
    call_id: str
    name: str
    outcome: ToolOutcome = "ok"
    result: Any = None
    error: str | None = None


@_define_event("Announced")
class TtsSpeakRequested(Event):
    """The bot's own code sent text directly to the TTS service."""

    text: str
    request_id: str | None = None


@_define_event("SpeechRequested")
class SpeechRequested(Event):
    service: Service
    text: str
    characters: int  # As billed, before any redaction.
    context_id: str | None = None
    spaced: bool = False  # `text` is a token that includes its own spaces.
    request_id: str | None = None


@_define_event("SpeechStarted")
class SpeechStarted(Event):
    """The first audio of a TTS context arrived."""

    context_id: str | None = None
    request_id: str | None = None


@_define_event("SpeechFinished")
class SpeechFinished(Event):
    context_id: str | None = None
    audio_s: float = 0.0
    trailing_silence_s: float = 0.0
    complete: bool = True
    request_id: str | None = None


@_define_event("PlaybackStarted")
class PlaybackStarted(Event):
    context_id: str | None = None


@_define_event("PlaybackStopped")
class PlaybackStopped(Event):
    played_s: float = 0.0
    cut: bool = False  # By an interruption or the end of the call, not by the end of the audio.
    context_id: str | None = None  # That of its `PlaybackStarted`.


@_define_event("BotSoundStarted")
class BotSoundStarted(Event):
    after_silence_s: float = 0.0  # Audio that was played, but silent, just before.


@_define_event("BotSoundStopped")
class BotSoundStopped(Event):
    pass


@_define_event("Spoken")
class TextPlayed(Event):
    """Text that the output transport has played."""

    text: str
    spaced: bool = False  # `text` includes its own spaces.
    timed: bool = True  # `text` is a word synchronized with the audio, not a sentence.
    estimated: bool = False  # `at_s` is an estimate, as the TTS service reports no word times.
    context_id: str | None = None


@_define_event("Interrupted")
class Interrupted(Event):
    pass


@_define_event("Failed")
class ErrorReported(Event):
    stage: Stage
    message: str
    request_id: str | None = None


@_define_event("CallerReported")
class CallerReported(Event):
    """The caller's client heard a reply begin. It is untrusted input, validated before use."""

    gap_s: float | None = None  # The latency, if the client measured it.
    heard_s: float | None = None  # Or else when it heard the reply, as a time in the caller's audio.
    report_id: int | None = None  # Set if the client asks for the turn's latency in return.


@_define_event("LinkMeasured")
class LinkMeasured(Event):
    round_trip_s: float | None = None
    buffer_s: float | None = None


@_define_event("LoopStalled")
class LoopStalled(Event):
    duration_s: float


@_define_event("RecordingPaused")
class RecordingPaused(Event):
    pass


@_define_event("RecordingResumed")
class RecordingResumed(Event):
    pass


def hash_prompt(prompt: str) -> str:
    """Return a short hash that identifies a version of a system prompt."""
    return hashlib.sha256(prompt.strip().encode(errors="replace")).hexdigest()[:12]


def serialize_event(event: Event) -> dict[str, Any]:
    return {"kind": _KIND_BY_CLASS[type(event)], **orjson.loads(orjson.dumps(event))}


def parse_event(data: Mapping[str, Any]) -> Event:
    return _get_type_adapter(data["kind"]).validate_python(data)


@cache
def _get_type_adapter(kind: str) -> TypeAdapter[Event]:
    return TypeAdapter(EVENT_CLASS_BY_KIND[kind])
