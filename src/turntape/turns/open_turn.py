"""The state of a turn whose events are still arriving."""

import math
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Literal

from turntape.core import events as ev

LATE_EVENT_TIMEOUT_S = (
    1.0  # A finished turn stays open for late events, such as usage and the client's report.
)
REPORT_TIMEOUT_S = 4.0  # From a response's first sound to the client's report of it, on the slowest link.
RESPONSE_TIMEOUT_S = 4.0  # A caller who speaks again after this much silence was not answered.
REQUEST_TIMEOUT_S = 30.0  # A transcript with no LLM request yet may be in a slow custom processor.
MIN_AUDIBLE_PLAYBACK_S = 0.5  # Longer playback counts as an answer, even if no audio was recorded.


class TurnState(Enum):
    """Whether an open turn can still expect a response."""

    ACTIVE = auto()
    FAILED = auto()  # An error was reported.
    SUPERSEDED = auto()  # A later turn has started.


class ResponseState(IntEnum):
    """The furthest that any of the turn's responses has progressed before playback."""

    NOT_REQUESTED = auto()
    REQUESTED = auto()
    STARTED = auto()  # The LLM produced a token, or the TTS service received text or produced audio.


@dataclass
class OpenTurn:
    """The events of one turn, the ids that it owns, and the state that determines when it closes."""

    last_activity_s: float
    events: list[ev.Event] = field(default_factory=list)
    state: TurnState = TurnState.ACTIVE
    response_state: ResponseState = ResponseState.NOT_REQUESTED

    request_ids: set[str] = field(default_factory=set)
    request_id_by_context: dict[str | None, str | None] = field(default_factory=dict)
    tool_call_ids: set[str] = field(default_factory=set)
    pending_work: set[tuple[Literal["llm", "tool", "tts"], str | None]] = field(default_factory=set)

    caller_stopped_s: float | None = None
    playing_since_s: float | None = None
    answered_s: float | None = None

    # These are independent of each other and of both states.
    is_caller_speaking: bool = False
    is_bot_sounding: bool = False
    has_transcript: bool = False
    has_unanswered_tool_result: bool = False
    awaits_report: bool = False

    def is_answered(self, now_s: float) -> bool:
        if self.answered_s is not None:
            return True
        return self.playing_since_s is not None and now_s - self.playing_since_s > MIN_AUDIBLE_PLAYBACK_S

    @property
    def pending_context_ids(self) -> list[str | None]:
        """The TTS contexts that have not finished."""
        return [work_id for stage, work_id in self.pending_work if stage == "tts"]

    @property
    def is_audible(self) -> bool:
        return self.playing_since_s is not None or self.is_bot_sounding

    @property
    def is_busy(self) -> bool:
        is_listening = self.is_caller_speaking and self.answered_s is None
        return self.is_audible or bool(self.pending_work) or is_listening

    @property
    def deadline_s(self) -> float:
        """The time at which the turn closes if no other event arrives."""
        if self.is_audible or (self.is_busy and self.state is not TurnState.SUPERSEDED):
            return math.inf
        deadline_s = self.last_activity_s + self._idle_timeout_s
        if self.awaits_report and self.answered_s is not None:
            return max(deadline_s, self.answered_s + REPORT_TIMEOUT_S)
        return deadline_s

    @property
    def _idle_timeout_s(self) -> float:
        if self.state is not TurnState.ACTIVE or self.answered_s is not None:
            return LATE_EVENT_TIMEOUT_S
        if self.has_transcript and self.response_state is ResponseState.NOT_REQUESTED:
            return REQUEST_TIMEOUT_S
        return RESPONSE_TIMEOUT_S

    def add_event(self, event: ev.Event) -> None:
        """Append `event` and update the state."""
        self.events.append(event)
        if isinstance(event, ev.CallerReported):
            self.awaits_report = False
            return
        self.last_activity_s = max(self.last_activity_s, event.at_s)
        match event:
            case ev.CallerTurnStarted():
                self.is_caller_speaking = True
                self.caller_stopped_s = None
            case ev.CallerTurnEnded():
                self.is_caller_speaking = False
                self.caller_stopped_s = event.at_s
            case ev.Transcript():
                self.has_transcript = True
                if not self.is_caller_speaking:
                    self.caller_stopped_s = event.at_s
            case ev.LlmRequested():
                self.request_ids.add(event.request_id)
                self.pending_work.add(("llm", event.request_id))
                self.response_state = max(self.response_state, ResponseState.REQUESTED)
                self.has_unanswered_tool_result = False
            case ev.LlmFirstToken():
                self.response_state = ResponseState.STARTED
            case ev.LlmFinished():
                self.pending_work.discard(("llm", event.request_id))
            case ev.ToolStarted():
                self.tool_call_ids.add(event.call_id)
                self.pending_work.add(("tool", event.call_id))
            case ev.ToolFinished():
                self.pending_work.discard(("tool", event.call_id))
                self.has_unanswered_tool_result = True
            case ev.TtsSpeakRequested(request_id=str(request_id)):
                self.request_ids.add(request_id)
            case ev.SpeechRequested() | ev.SpeechStarted():
                self.response_state = ResponseState.STARTED
                self.pending_work.add(("tts", event.context_id))
                if event.context_id is not None:
                    self.request_id_by_context[event.context_id] = event.request_id
            case ev.SpeechFinished():
                self.pending_work.discard(("tts", event.context_id))
            case ev.PlaybackStarted():
                self.playing_since_s = event.at_s
            case ev.PlaybackStopped():
                if self.answered_s is None and (self.is_answered(event.at_s) or not event.cut):
                    self.answered_s = self.playing_since_s
                self.playing_since_s = None
            case ev.BotSoundStarted():
                self.is_bot_sounding = True
                if self.answered_s is None:
                    self.answered_s = event.at_s
            case ev.BotSoundStopped():
                self.is_bot_sounding = False
            case ev.ErrorReported():
                if self.state is TurnState.ACTIVE:
                    self.state = TurnState.FAILED
                self.pending_work = {work for work in self.pending_work if work[0] != event.stage}
