"""Estimates word times for a voice that reports none, in proportion to each word's index in the text."""

import re
from dataclasses import dataclass
from typing import Any

from pipecat.frames.frames import Frame, TTSTextFrame
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.tts_service import TTSService

from turntape.bot.tts.playback import PlaybackSyncedTTSService
from turntape.observer.transport import ESTIMATED_TIME_KEY

_DEFAULT_SECONDS_PER_CHARACTER = 1 / 15
# Chinese and Japanese have no spaces, so each character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_WORD = re.compile(rf"[{_UNSPACED}][^\w\s]*|[^\s{_UNSPACED}]+")
_MIN_CALIBRATION_CHARACTERS = 20


@dataclass
class SpeechRate:
    """A voice's speed, as measured on its last complete text."""

    seconds_per_character: float = _DEFAULT_SECONDS_PER_CHARACTER


class WordTimeEstimator:
    """Adds the estimated word times of one audio context to `service`.

    A segment is the text and audio since the last call of `complete_segment`.
    """

    def __init__(self, service: TTSService, context_id: str, rate: SpeechRate) -> None:
        self._service = service
        self._context_id = context_id
        self._rate = rate
        self._text = ""
        self._text_index = 0  # The words before it have their times.
        self._segment_start_s = 0.0
        self._last_word_s = 0.0
        self.audio_s = 0.0

    @property
    def audio_ratio(self) -> float:
        """The segment's audio, as a fraction of the duration expected for its text."""
        expected_s = len(self._text) * self._rate.seconds_per_character
        return (self.audio_s - self._segment_start_s) / expected_s if expected_s else 0.0

    def add_text(self, text: str) -> None:
        self._text += text

    async def advance_to(self, offset_s: float) -> None:
        """Time the words that start before `offset_s`, while the segment's duration is still unknown."""
        await self._add_words(self._rate.seconds_per_character, min(offset_s, self.audio_s))

    async def complete_segment(self) -> None:
        """Time all remaining words, given that `audio_s` covers all the text."""
        duration_s = self.audio_s - self._segment_start_s
        if not (duration_s and self._text):
            return
        seconds_per_character = duration_s / len(self._text)
        if len(self._text) >= _MIN_CALIBRATION_CHARACTERS:
            self._rate.seconds_per_character = seconds_per_character
        text_length = len(self._text)
        self._text += " "
        segment_end_s = self.audio_s
        await self._add_words(seconds_per_character, segment_end_s)
        self._text = self._text[text_length + 1 :]
        self._text_index = 0
        self._segment_start_s = segment_end_s

    async def _add_words(self, seconds_per_character: float, end_s: float) -> None:
        word_times = []
        for word in _WORD.finditer(self._text, self._text_index):
            start_s = self._segment_start_s + word.start() * seconds_per_character
            if start_s >= end_s or word.end() == len(self._text):  # The next token may continue the word.
                break
            self._last_word_s = max(self._last_word_s, start_s)
            self._text_index = word.end()
            word_times.append((word[0], self._last_word_s))
        is_unspaced = bool(_UNSPACED_CHARACTER.search(self._text))
        await self._service.add_word_timestamps(word_times, self._context_id, is_unspaced)


class EstimatingTTSService(PlaybackSyncedTTSService):
    """Pushes single words, marked as estimates, where Pipecat would push complete sentences."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(push_text_frames=False, **kwargs)
        self._speech_rate = SpeechRate()
        self._estimators: dict[str, WordTimeEstimator] = {}

    def get_estimator(self, context_id: str) -> WordTimeEstimator:
        if context_id not in self._estimators:
            self._estimators[context_id] = WordTimeEstimator(self, context_id, self._speech_rate)
        return self._estimators[context_id]

    async def push_frame(self, frame: Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM) -> None:
        if isinstance(frame, TTSTextFrame):
            frame.metadata[ESTIMATED_TIME_KEY] = True
        await super().push_frame(frame, direction)

    def release_context(self, context_id: str) -> None:
        self._estimators.pop(context_id, None)
        super().release_context(context_id)
