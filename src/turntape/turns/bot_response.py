"""The bot's side of a turn: its playback interval, its spoken text, and whether it was interrupted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from turntape.core import events as ev
from turntape.turns.event_queries import filter_events, find_first_event, join_strings, join_text
from turntape.turns.open_turn import MIN_AUDIBLE_PLAYBACK_S
from turntape.turns.played_attempt import select_played_attempt
from turntape.turns.records import Interval

_IN_FLIGHT_AUDIO_S = 0.08  # Audio that the transport is already sending when playback stops is still played.
_MAX_STOP_DELAY_S = 0.3  # From an interruption to the last sound.
_SPOKEN_CHARACTERS_PER_SECOND = 15


@dataclass(frozen=True)
class BotResponse:
    """Derives the response from `turn_events`, which are in time order."""

    turn_events: Sequence[ev.Event]

    @cached_property
    def first_sound(self) -> ev.BotSoundStarted | None:
        return find_first_event(self.turn_events, ev.BotSoundStarted)

    @cached_property
    def playback(self) -> Interval | None:
        """From the first sound to the last. If no audio was recorded, the transport's own interval."""
        last_event_s = max(event.at_s for event in self.turn_events)
        if self.first_sound:
            last_edge = next(
                event
                for event in reversed(self.turn_events)
                if isinstance(event, ev.BotSoundStarted | ev.BotSoundStopped)
            )
            end_s = last_edge.at_s if isinstance(last_edge, ev.BotSoundStopped) else last_event_s
            return Interval(self.first_sound.at_s, end_s)
        stops = filter_events(self.turn_events, ev.PlaybackStopped)
        for start in filter_events(self.turn_events, ev.PlaybackStarted):
            stop = next((stop for stop in stops if stop.at_s >= start.at_s), None)
            duration_s = (stop.at_s if stop else last_event_s) - start.at_s
            # Playback that is interrupted immediately may have been only leading silence.
            if (stop and not stop.cut) or duration_s > MIN_AUDIBLE_PLAYBACK_S:
                return Interval(start.at_s, stops[-1].at_s if stop else last_event_s)
        return None

    @cached_property
    def events(self) -> list[ev.Event]:
        """The events of the attempt that was played. Empty if nothing was played."""
        return select_played_attempt(self.turn_events, self.playback.start_s) if self.playback else []

    @cached_property
    def requested_text(self) -> str | None:
        """The text sent to TTS, or the LLM's text if the service does not report its input."""
        llm_ends = filter_events(self.events, ev.LlmFinished)
        return join_text(self._tts_requests) or join_strings(end.text for end in llm_ends)

    @cached_property
    def interruption(self) -> ev.Interrupted | ev.CallEnded | None:
        """The event that truncated the response. None if it arrived with nothing left to play."""
        if self.playback is None:
            return None
        for event in self.events:
            if isinstance(event, ev.Interrupted | ev.CallEnded) and event.at_s >= self.playback.start_s:
                is_truncated = self._has_unplayed_output() or self._is_stopped_by(event, self.playback)
                return event if is_truncated else None
        return None

    @cached_property
    def is_spoken_text_estimated(self) -> bool:
        if self.interruption is None:
            return False
        if self._has_estimated_word_times:
            return True
        if self._is_between_sentences or any(text.timed for text in self._played_texts):
            return False
        return self._has_tts_audio

    @cached_property
    def spoken_text(self) -> str | None:
        text = join_text(self._played_texts)
        # If TTS was requested but produced no audio, something else was played, such as a clip.
        if text is None and (self._has_tts_audio or not self._tts_requests):
            text = self.requested_text
        if self._has_estimated_word_times or not self.is_spoken_text_estimated:
            return text
        return self._truncate_to_played_duration(self.requested_text or text or "")

    @cached_property
    def _tts_requests(self) -> list[ev.SpeechRequested]:
        return filter_events(self.events, ev.SpeechRequested)

    @cached_property
    def _tts_ends(self) -> list[ev.SpeechFinished]:
        return filter_events(self.events, ev.SpeechFinished)

    @cached_property
    def _playback_stops(self) -> list[ev.PlaybackStopped]:
        return filter_events(self.events, ev.PlaybackStopped)

    @cached_property
    def _played_texts(self) -> list[ev.TextPlayed]:
        return filter_events(self.events, ev.TextPlayed)

    @cached_property
    def _has_tts_audio(self) -> bool:
        return find_first_event(self.events, ev.SpeechStarted) is not None

    @cached_property
    def _has_estimated_word_times(self) -> bool:
        return any(text.estimated for text in self._played_texts)

    @cached_property
    def _played_s(self) -> float:
        played_s = sum(stop.played_s for stop in self._playback_stops)
        return played_s or (self.playback.duration_s if self.playback else 0.0)

    @cached_property
    def _synthesized_s(self) -> float:
        if not self._tts_ends:
            return 0.0
        return sum(end.audio_s for end in self._tts_ends) - self._tts_ends[-1].trailing_silence_s

    @cached_property
    def _has_unplayed_audio(self) -> bool:
        return self._synthesized_s - self._played_s > _IN_FLIGHT_AUDIO_S

    @cached_property
    def _is_between_sentences(self) -> bool:
        """True if all synthesized audio was played, and requested text was still being synthesized."""
        played = self._played_texts
        requested = self._tts_requests
        lacks_sentences = 0 < len(played) < len(requested) and not (played[0].timed or requested[0].spaced)
        is_shorter = len(join_text(played) or "") < len(join_text(requested) or "")
        lacks_words = self._has_estimated_word_times and is_shorter
        return (lacks_sentences or lacks_words) and not self._has_unplayed_audio

    def _has_unplayed_output(self) -> bool:
        """Return True if audio, a TTS context, an LLM request or a tool call was left unfinished."""
        requested_contexts = {request.context_id for request in self._tts_requests}
        synthesized_contexts = {end.context_id for end in self._tts_ends if end.audio_s or end.complete}
        unfinished_ids = {request.request_id for request in filter_events(self.events, ev.LlmRequested)}
        unfinished_ids -= {
            end.request_id for end in filter_events(self.events, ev.LlmFinished) if end.outcome != "cancelled"
        }
        unfinished_ids -= {event.request_id for event in filter_events(self.events, ev.LlmDiscarded)}
        return (
            self._has_unplayed_audio
            or bool(requested_contexts - synthesized_contexts)
            or bool(unfinished_ids)
            or any(tool.outcome == "cancelled" for tool in filter_events(self.events, ev.ToolFinished))
            or len(filter_events(self.events, ev.PlaybackStarted)) > len(self._playback_stops)
        )

    def _is_stopped_by(self, interruption: ev.Event, playback: Interval) -> bool:
        """Detect truncation of audio whose full length is unknown: a clip, or unfinished synthesis."""
        if self._tts_ends and all(end.complete for end in self._tts_ends):
            return False
        if self._playback_stops and not self._playback_stops[-1].cut:
            return False
        stop_delay_s = playback.end_s - interruption.at_s
        return self._is_between_sentences or -_IN_FLIGHT_AUDIO_S / 2 < stop_delay_s < _MAX_STOP_DELAY_S

    def _truncate_to_played_duration(self, text: str) -> str | None:
        """Estimate the played prefix of `text` from the speaking rate, and end it at a word boundary."""
        characters_per_second: float = _SPOKEN_CHARACTERS_PER_SECOND
        if self._synthesized_s > 0 and all(end.complete for end in self._tts_ends):
            characters_per_second = len(text) / self._synthesized_s
        played_length = round(self._played_s * characters_per_second)
        if played_length < len(text):
            text = text[: played_length + 1].rpartition(" ")[0]
        return text or None
