"""The records that sinks receive.

Fields ending in `_time` or `_at` are Unix times. Timestamps ending in `_s` count from the start of the call,
so they are also offsets in its WAV. `None` means unknown.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from turntape.core.events import Event, LlmOutcome, Service, Stage, ToolOutcome
from turntape.core.messages import Node, Usage

LatencySource = Literal["caller", "audio", "events"]

# The values of `latency_missing_reason`, with their descriptions.
MISSING_REASONS = {
    "bot_spoke_first": "a greeting or a prompt, so nobody was waiting",
    "no_words": "a sound on the line, but no words",
    "typed": "the caller typed",
    "no_audio": "the bot replied in text",
    "stt_error": "speech-to-text failed",
    "llm_error": "the LLM failed",
    "tts_error": "text-to-speech failed",
    "pipeline_error": "the pipeline failed",
    "no_reply": "the bot never answered",
    "call_ended": "the call ended before the reply",
    "talked_over": "the bot spoke before the caller had finished",
    "no_end_of_speech": "nothing showed when the caller stopped",
}
# The reasons that mean a response was due and never played.
UNANSWERED_REASONS = ("stt_error", "llm_error", "tts_error", "pipeline_error", "no_reply")


@dataclass(frozen=True, slots=True)
class Stages:
    """The stages of the latency, in pipeline order. Their sum is the voice-to-voice time."""

    network_s: float | None  # To and from the caller, buffers included.
    end_of_speech_s: float
    stt_s: float
    turn_decision_s: float
    llm_s: float
    tools_s: float
    text_wait_s: float
    tts_s: float
    leading_silence_s: float
    output_s: float


STAGES = tuple(stage.name for stage in fields(Stages))
STAGE_LABELS = dict(
    zip(
        STAGES,
        (
            "Network and buffers",
            "End-of-speech wait",
            "Speech to text",
            "Turn decision",
            "LLM first token",
            "Tools",
            "Waiting for text",
            "TTS first byte",
            "Leading silence",
            "Output",
        ),
        strict=True,
    )
)


@dataclass(frozen=True, slots=True)
class Interval:
    start_s: float
    end_s: float

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """A call's summary, sent at its start, at its end and when it changes. The latest one is current."""

    session_id: str
    started_at: float
    ended_at: float | None = None
    end_reason: str | None = None  # hangup, ended, cancelled, idle, error, crashed, or the bot's own reason
    caller_id: str | None = None
    tags: tuple[str, ...] = ()
    release: str | None = None
    environment: str | None = None
    prompt_hash: str | None = None
    stt: Service | None = None
    llm: Service | None = None
    tts: Service | None = None
    turn_count: int = 0
    cost_usd: float | None = None  # Its turns, plus the STT usage after the last one.
    dropped: Mapping[str, int] = field(default_factory=dict)  # Records lost, by sink.


@dataclass(frozen=True, slots=True, kw_only=True)
class LlmCall:
    id: str
    provider: str
    model: str | None
    started_at: float
    outcome: LlmOutcome
    duration_s: float | None = None
    first_token_s: float | None = None  # From the request.
    response_model: str | None = None
    stop_reason: str | None = None
    context: tuple[Node, ...] = ()  # Every input message, the system prompt first.
    reply: Node | None = None
    parameters: Mapping[str, Any] | None = None
    tools: tuple[Mapping[str, Any], ...] = ()  # Each with `name`, `description` and `parameters`.
    usage: Usage | None = None
    cost_usd: float | None = None
    estimated: bool = False  # The provider never reported usage, so it is estimated from the text.
    error: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    started_at: float
    duration_s: float | None = None
    outcome: ToolOutcome | None = None  # None while it is still running.
    arguments: Any = None
    result: Any = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    at_s: float
    stage: Stage
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeline:
    """The measured interval of each part of a turn. Unlike stages, these can overlap."""

    caller_speech: Interval | None = None
    stt: Interval | None = None  # From the end of the speech to the last transcript.
    turn_decision: Interval | None = None  # From the end of the speech to the decision.
    tts: Interval | None = None
    tts_first_audio_s: float | None = None
    playback: Interval | None = None  # From the bot's first sound to its last.
    interrupted_at_s: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """One exchange. Its plain fields are the columns of `conversation_turn`."""

    call: Call
    turn_number: int
    audio_start_s: float
    audio_end_s: float
    user_speech_text: str | None = None
    llm_generated_text: str | None = None
    llm_response_text: str | None = None  # What was spoken.
    spoken_text_estimated: bool = False  # Interrupted, and the TTS service reports no word times.

    voice_to_voice_response_time: float | None = None
    server_gap_s: float | None = None
    latency_source: LatencySource | None = None
    latency_missing_reason: str | None = None
    stages: Stages | None = None
    loop_stall_s: float | None = None
    interrupted: bool = False
    kept_talking_s: float | None = None  # From the start of a barge-in to the bot's last sound.
    talked_over: bool = False  # The bot began while the caller was speaking.

    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    context_tokens: int | None = None  # The input of its largest request.
    stt_audio_s: float | None = None
    tts_text: str | None = None
    tts_characters: int | None = None
    stt_cost_usd: float | None = None
    llm_cost_usd: float | None = None
    tts_cost_usd: float | None = None
    cost_usd: float | None = None
    unheard_cost_usd: float | None = None  # The part of the cost that the caller never heard.
    cost_estimated: bool = False
    cost_missing_reason: str | None = None

    llm_calls: tuple[LlmCall, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    errors: tuple[Failure, ...] = ()
    timeline: Timeline = Timeline()

    @property
    def session_id(self) -> str:
        return self.call.session_id

    @property
    def turn_start_time(self) -> float:
        return self.call.started_at + self.audio_start_s

    @property
    def turn_end_time(self) -> float:
        return self.call.started_at + self.audio_end_s

    @property
    def trace_id(self) -> str:
        """A hash of the session id and turn number, so a backfilled trace has the id that the row stores."""
        return hashlib.sha256(f"{self.session_id}/{self.turn_number}".encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Audio:
    """The next segment of the recording: 16-bit stereo, the caller on the left and the bot on the right.

    Segments arrive in order. Unless redaction delays it, a turn's audio is sent before the turn.
    """

    session_id: str
    sample_rate: int
    first_sample: int
    pcm: bytes


@dataclass(frozen=True, slots=True)
class Events:
    """The call's events since the previous `Events` record."""

    session_id: str
    events: tuple[Event, ...]


Record = Call | Turn | Audio | Events
