"""The caller's side of a turn: when the speech started and ended, and when the pipeline processed it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from turntape.audio.speech_detection import select_foreground
from turntape.core import events as ev
from turntape.turns.event_queries import filter_events, find_first_time_s
from turntape.turns.records import Interval

_MIN_STT_DELAY_S = 0.05
_END_TOLERANCE_S = 0.1
_MIN_TRANSCRIBED_SOUND_S = 0.5  # A sound that outlasts the transcript is in it if it began this long before.
_MAX_END_BEFORE_VAD_S = 1.0
_MAX_END_AFTER_VAD_S = 0.2
_MAX_DETECTION_DELAY_S = 0.5  # From the end of a sound to the pipeline's first reaction to it.
_MAX_TALK_OVER_INTERRUPTION_DELAY_S = 0.5


@dataclass(frozen=True)
class UserUtterance:
    """Derives the utterance from `turn_events`, up to the bot's first sound at `answered_s`."""

    turn_events: Sequence[ev.Event]
    answered_s: float
    has_only_turn_signals: bool = False  # The call has had neither caller audio nor VAD events.

    @cached_property
    def events(self) -> list[ev.Event]:
        """The events up to the bot's first sound."""
        return [event for event in self.turn_events if event.at_s <= self.answered_s]

    @cached_property
    def transcripts(self) -> list[ev.Transcript]:
        return filter_events(self.turn_events, ev.Transcript)

    @cached_property
    def exists(self) -> bool:
        """True if the caller spoke or typed, and False if the bot started the turn."""
        return bool(self.transcripts) or any(isinstance(event, ev.CallerTurnStarted) for event in self.events)

    @cached_property
    def transcribed_s(self) -> float | None:
        transcripts = filter_events(self.events, ev.Transcript)
        return max((transcript.at_s for transcript in transcripts if not transcript.trailing), default=None)

    @cached_property
    def stt_finished_s(self) -> float | None:
        """The time of the last transcript, or of a later confirmation that the turn decision waited for."""
        if self.transcribed_s is None or self.turn_ended_s is None:
            return self.transcribed_s
        confirmations_s = [event.at_s for event in filter_events(self.events, ev.TranscriptFinalized)]
        return max([self.transcribed_s, *(at_s for at_s in confirmations_s if at_s <= self.turn_ended_s)])

    @cached_property
    def turn_ended_s(self) -> float | None:
        return max((event.at_s for event in filter_events(self.events, ev.CallerTurnEnded)), default=None)

    @cached_property
    def is_end_from_audio(self) -> bool:
        """True if the end of speech comes from the recorded audio, and False if from the VAD."""
        if not self._sounds:
            return False
        if self._vad_end_s is None:
            return True
        # Audio that stays loud after the transcript, or is silent long before the VAD's end, is unreliable.
        last_sound = self._sounds[-1]
        min_end_s = self._vad_end_s - last_sound.late_s - _MAX_END_BEFORE_VAD_S
        max_end_s = max(self._text_ready_s, self._vad_end_s + _MAX_END_AFTER_VAD_S) + _END_TOLERANCE_S
        return min_end_s < last_sound.at_s <= max_end_s

    @cached_property
    def speech(self) -> Interval | None:
        end_s = self._sounds[-1].at_s if self.is_end_from_audio else self._vad_end_s
        if end_s is None or not self.exists:
            return None
        # Skip earlier sounds in the lead-in, and start at the one that the pipeline detected as speech.
        detected_s = find_first_time_s(self.events, (ev.CallerTurnStarted, ev.Transcript)) or math.inf
        vad_starts = filter_events(self.events, ev.VoiceStarted)
        vad_starts = [start for start in vad_starts if start.at_s <= detected_s][-1:] or vad_starts[:1]
        detected_s = min([detected_s, *(start.at_s for start in vad_starts)])
        starts_s = [
            sound.start_s
            for sound in self._sounds
            if sound.at_s + sound.late_s > detected_s - _MAX_DETECTION_DELAY_S
        ]
        starts_s += [start.at_s - start.delay_s for start in vad_starts]
        starts_s = starts_s or [sound.start_s for sound in self._sounds]
        return Interval(max(0.0, min([*starts_s, end_s])), end_s)

    @cached_property
    def talked_over(self) -> bool:
        """True if the caller was speaking at the bot's first sound."""
        overlapping = [
            sound
            for sound in filter_events(self.turn_events, ev.CallerSound)
            if sound.start_s < self.answered_s < sound.at_s
        ]
        foreground = select_foreground([*self._sounds, *overlapping])
        if self.exists and any(sound.voiced and sound in foreground for sound in overlapping):
            return True
        edges = [event for event in self.events if isinstance(event, ev.CallerSoundStarted | ev.CallerSound)]
        is_interrupted_immediately = any(
            0 < event.at_s - self.answered_s < _MAX_TALK_OVER_INTERRUPTION_DELAY_S
            for event in filter_events(self.turn_events, ev.Interrupted)
        )
        return is_interrupted_immediately and bool(edges) and isinstance(edges[-1], ev.CallerSoundStarted)

    @cached_property
    def _text_ready_s(self) -> float:
        """When the pipeline had the caller's text. A sound that starts later is not part of the utterance."""
        candidates = (self.transcribed_s, self.turn_ended_s, find_first_time_s(self.events, ev.LlmRequested))
        return next((at_s for at_s in candidates if at_s is not None), self.answered_s)

    @cached_property
    def _sounds(self) -> list[ev.CallerSound]:
        ready_s = self._text_ready_s
        sounds = filter_events(self.turn_events, ev.CallerSound)
        sounds = [sound for sound in sounds if sound.start_s < ready_s - _MIN_STT_DELAY_S]
        if self._vad_end_s is not None:
            # Exclude background speech, which neither the VAD nor the STT attributed to the caller.
            sounds = [sound for sound in sounds if sound.start_s < self._vad_end_s or sound.at_s < ready_s]
        sounds = select_foreground(sounds)
        transcribed_sounds = [
            sound
            for sound in sounds
            if sound.at_s < ready_s + _END_TOLERANCE_S or self._can_be_transcribed(sound.start_s)
        ]
        return transcribed_sounds or sounds

    def _can_be_transcribed(self, start_s: float) -> bool:
        return start_s < self._text_ready_s - _MIN_TRANSCRIBED_SOUND_S

    @cached_property
    def _vad_end_s(self) -> float | None:
        if self.has_only_turn_signals:
            return self.turn_ended_s
        starts_s = [event.at_s - event.delay_s for event in filter_events(self.events, ev.VoiceStarted)]
        stops_s = [event.at_s - event.delay_s for event in filter_events(self.events, ev.VoiceStopped)]
        last_start_s = max(filter(self._can_be_transcribed, starts_s), default=min(starts_s, default=0.0))
        stops_s = [at_s for at_s in stops_s if at_s > last_start_s]
        return max(
            (at_s for at_s in stops_s if at_s < self._text_ready_s), default=min(stops_s, default=None)
        )
