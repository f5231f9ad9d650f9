"""Assigns a call's events to turns: by id where an event has one, and otherwise by time."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from turntape.core import events as ev
from turntape.turns.open_turn import (
    LATE_EVENT_TIMEOUT_S,
    RESPONSE_TIMEOUT_S,
    OpenTurn,
    ResponseState,
    TurnState,
)

_MAX_CONTINUATION_GAP_S = 0.25  # A request this soon after the turn's last event continues its response.
_MAX_LEAD_IN_S = 3.0  # How long before the pipeline starts a turn the caller's speech may have ended.

CALLER_AUDIO_EVENTS = (
    ev.CallerSoundStarted,
    ev.CallerSound,
    ev.VoiceStarted,
    ev.VoiceStopped,
    ev.TranscriptRequested,
    ev.TranscriptFinalized,
)


class TurnSegmenter:
    """Takes events in time order, and yields each turn's events once no more can belong to it."""

    def __init__(self, *, has_audio_output: bool) -> None:
        self.has_audio_output = has_audio_output
        self.unassigned_events: list[ev.Event] = []  # Usage and errors that await the next turn.
        self._client_sends_reports = False
        self._open_turns: deque[OpenTurn] = deque()
        self._latest_turn: OpenTurn | None = None  # Open or closed.
        self._recent_audio_events: deque[ev.Event] = deque()
        self._unassigned_transcripts: list[ev.Transcript] = []  # Those that have started no turn.

    @property
    def last_answered_turn(self) -> OpenTurn | None:
        return self._find_newest_turn(lambda turn: turn.answered_s is not None)

    def get_oldest_open_time_s(self, now_s: float) -> float:
        """Return the earliest time that can belong to a turn that has not been yielded."""
        lead_in_start_s = now_s - _MAX_LEAD_IN_S
        events = [event for event in self._recent_audio_events if event.at_s > lead_in_start_s]
        events += self.unassigned_events
        if self._open_turns:
            events += self._open_turns[0].events
        times_s = [event.at_s for event in events if not isinstance(event, ev.SttUsageReported)]
        times_s += [event.start_s for event in events if isinstance(event, ev.CallerSound)]
        return min([lead_in_start_s, *times_s])

    def pop_closed_turns(self, now_s: float) -> Iterator[list[ev.Event]]:
        """Yield the events of each turn whose deadline is at or before `now_s`, oldest first."""
        while self._open_turns and self._open_turns[0].deadline_s <= now_s:
            turn = self._open_turns.popleft()
            ignored = [event for event in self._unassigned_transcripts if event.at_s <= turn.last_activity_s]
            self._unassigned_transcripts = self._unassigned_transcripts[len(ignored) :]
            yield [*turn.events, *(replace(transcript, ignored=True) for transcript in ignored)]

    def pop_all_turns(self, now_s: float) -> Iterator[list[ev.Event]]:
        """Close every turn at the end of the call. Errors that have no turn get one."""
        if any(isinstance(event, ev.ErrorReported) for event in self.unassigned_events):
            self._start_turn(now_s).events.append(ev.CallEnded(at_s=now_s, reason=""))
        return self.pop_closed_turns(math.inf)

    def add_event(self, event: ev.Event) -> None:
        current = self._open_turns[-1] if self._open_turns else None
        if isinstance(event, CALLER_AUDIO_EVENTS):
            self._add_caller_audio_event(event, current)
        elif isinstance(event, ev.LoopStalled | ev.Interrupted | ev.CallEnded):
            for turn in self._open_turns:
                turn.events.append(event)
        elif isinstance(event, ev.SttUsageReported):
            if current and not current.is_answered(event.at_s):
                current.events.append(event)
            else:
                self.unassigned_events.append(event)
        elif isinstance(event, ev.LlmInferenceFinished):
            (current.events if current else self.unassigned_events).append(event)
        elif owner := self._find_turn_by_id(event) or self._find_turn_by_time(event, current):
            self._assign_event(event, owner)
        elif isinstance(event, ev.Transcript):
            self._unassigned_transcripts.append(event)
        elif isinstance(event, ev.ErrorReported):
            self.unassigned_events.append(event)

    def _add_caller_audio_event(self, event: ev.Event, current: OpenTurn | None) -> None:
        """Keep `event` for two turns: it may end the current utterance or start the next one."""
        if current:
            current.events.append(event)
        self._recent_audio_events.append(event)
        while self._recent_audio_events[0].at_s < event.at_s - _MAX_LEAD_IN_S:
            self._recent_audio_events.popleft()

    def _assign_event(self, event: ev.Event, owner: OpenTurn) -> None:
        # Only one response plays at a time, so a start replaces any stop event that was lost.
        if isinstance(event, ev.PlaybackStarted):
            for turn in self._open_turns:
                turn.playing_since_s = None
        elif isinstance(event, ev.BotSoundStarted):
            for turn in self._open_turns:
                turn.is_bot_sounding = False
        owner.add_event(event)
        self.has_audio_output |= owner.is_audible
        if isinstance(event, ev.LlmFinished) and event.text and not self.has_audio_output:
            owner.answered_s = event.at_s

    def _find_turn_by_id(self, event: ev.Event) -> OpenTurn | None:
        """Return the open turn that owns the event's id. The newest wins, as a context id can be reused."""
        match event:
            case ev.ErrorReported(stage="tts", request_id=None):
                # Pipecat's ErrorFrame has no id, so the error belongs to the request being synthesized.
                turn = self._find_newest_turn(lambda turn: bool(turn.pending_context_ids))
                if turn and any(map(turn.request_id_by_context.get, turn.pending_context_ids)):
                    return turn
            case (
                ev.LlmFirstToken()
                | ev.LlmFinished()
                | ev.LlmUsageReported()
                | ev.LlmDiscarded()
                | ev.ErrorReported()
                | ev.SpeechRequested()
                | ev.SpeechStarted()
            ):
                return self._find_newest_turn(lambda turn: event.request_id in turn.request_ids)
            case ev.SpeechFinished():
                turn = self._find_newest_turn(lambda turn: event.context_id in turn.pending_context_ids)
                return turn or self._find_newest_turn(lambda turn: event.request_id in turn.request_ids)
            case ev.ToolFinished():
                return self._find_newest_turn(lambda turn: event.call_id in turn.tool_call_ids)
            case ev.PlaybackStarted() | ev.TextPlayed():
                return self._find_newest_turn(lambda turn: event.context_id in turn.request_id_by_context)
            case ev.PlaybackStopped():
                # A turn that reuses the id during playback must not take the stop from the one that plays.
                return self._find_newest_turn(
                    lambda turn: (
                        event.context_id in turn.request_id_by_context and turn.playing_since_s is not None
                    )
                )
        return None

    def _find_turn_by_time(self, event: ev.Event, current: OpenTurn | None) -> OpenTurn | None:
        """Return the turn for an event whose id, if it has one, no open turn owns. It may start a turn."""
        match event:
            case ev.CallerTurnStarted():
                return self._select_turn_for_caller(event.at_s, current)
            case ev.Transcript() if not event.ignored:
                return self._select_turn_for_transcript(event, current)
            case ev.CallerTurnEnded() | ev.ErrorReported():
                return current
            case ev.LlmRequested() | ev.TtsSpeakRequested() | ev.ToolFinished():
                return self._select_turn_for_bot(event.at_s, current)
            case ev.ToolStarted() | ev.SpeechRequested() | ev.SpeechStarted():
                return current or self._start_turn(event.at_s)
            case ev.PlaybackStarted():
                return self._find_responding_turn() or current or self._start_turn(event.at_s)
            case ev.BotSoundStarted():
                return self._find_playing_turn() or current or self._start_turn(event.at_s)
            case ev.PlaybackStopped() | ev.TextPlayed():
                return self._find_playing_turn() or current
            case ev.BotSoundStopped():
                return self._find_newest_turn(lambda turn: turn.is_bot_sounding)
            case ev.CallerReported():
                self._client_sends_reports = True
                return self.last_answered_turn
        return None

    def _find_newest_turn(self, predicate: Callable[[OpenTurn], bool]) -> OpenTurn | None:
        return next(filter(predicate, reversed(self._open_turns)), None)

    def _find_playing_turn(self) -> OpenTurn | None:
        """Return the turn whose response is being played. After a barge-in, that is not the newest turn."""
        playing_turn = self._find_newest_turn(lambda turn: turn.playing_since_s is not None)
        return playing_turn or self._find_responding_turn()

    def _find_responding_turn(self) -> OpenTurn | None:
        return self._find_newest_turn(lambda turn: turn.response_state is ResponseState.STARTED)

    def _select_turn_for_caller(self, now_s: float, current: OpenTurn | None) -> OpenTurn:
        if current is None or current.is_answered(now_s):
            return self._start_turn(now_s)
        if current.state is TurnState.FAILED and not current.is_busy:
            return self._start_turn(now_s)
        if current.caller_stopped_s is not None and now_s - current.caller_stopped_s > RESPONSE_TIMEOUT_S:
            return self._start_turn(now_s)
        return current

    def _select_turn_for_transcript(
        self, transcript: ev.Transcript, current: OpenTurn | None
    ) -> OpenTurn | None:
        if current and current.is_answered(transcript.at_s) and not transcript.typed:
            answered_s = current.answered_s or 0.0
            if transcript.trailing and not any(
                isinstance(event, ev.CallerSound) and event.voiced and event.start_s > answered_s
                for event in current.events
            ):
                return current
            if current.is_audible:
                # It may be a backchannel ("mm-hm"). Otherwise, a turn is about to start and will take it.
                return current if transcript.trailing and not current.has_transcript else None
        return self._select_turn_for_caller(transcript.at_s, current)

    def _select_turn_for_bot(self, now_s: float, current: OpenTurn | None) -> OpenTurn:
        if current is None or self._get_triggering_transcripts(now_s, _MAX_CONTINUATION_GAP_S):
            return self._start_turn(now_s)
        is_continuation = (
            current.is_busy
            or current.has_unanswered_tool_result
            or now_s - current.last_activity_s < _MAX_CONTINUATION_GAP_S
        )
        return current if is_continuation or not current.is_answered(now_s) else self._start_turn(now_s)

    def _get_triggering_transcripts(self, now_s: float, max_age_s: float) -> list[ev.Transcript]:
        """Return the unassigned transcripts that are recent enough to have caused an event at `now_s`."""
        return [
            transcript
            for transcript in self._unassigned_transcripts
            if now_s - transcript.at_s < max_age_s and not transcript.ignored
        ]

    def _start_turn(self, now_s: float) -> OpenTurn:
        lead_in_start_s = now_s - _MAX_LEAD_IN_S
        if previous := self._latest_turn:
            # Audio from before the previous response is the previous utterance, and is never used twice.
            previous_end_s = previous.answered_s or previous.caller_stopped_s or previous.last_activity_s
            lead_in_start_s = max(lead_in_start_s, previous_end_s)
            previous.state = TurnState.SUPERSEDED
            previous.last_activity_s = now_s
        lead_in = [event for event in self._recent_audio_events if event.at_s > lead_in_start_s]
        transcripts = self._get_triggering_transcripts(now_s, LATE_EVENT_TIMEOUT_S)
        self._unassigned_transcripts = [
            transcript for transcript in self._unassigned_transcripts if transcript not in transcripts
        ]
        events = sorted([*lead_in, *transcripts, *self.unassigned_events], key=lambda event: event.at_s)
        self.unassigned_events = []
        turn = OpenTurn(now_s, events, awaits_report=self._client_sends_reports)
        self._open_turns.append(turn)
        self._latest_turn = turn
        return turn
