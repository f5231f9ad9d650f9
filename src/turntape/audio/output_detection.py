"""Finds where the bot's sound starts and stops."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from turntape.audio.alignment import MIN_AUDIBLE_AMPLITUDE
from turntape.audio.spectrum import Samples
from turntape.core import events as ev

_MAX_GAP_S = 0.15  # A longer silence ends a sound.
_BACKGROUND_MARGIN = 1.3  # A sound exceeds the peak of the background by this factor.


class BotSoundDetector:
    """Finds the bot's sounds with sample precision. The only noise is a mixer's background."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._background_peaks: deque[int] = deque(maxlen=50)
        self._sound_end_s: float | None = None
        self._silent_since_s = 0.0
        self._audio_end_s = -1.0

    def add_background(self, samples: Samples) -> None:
        self._background_peaks.append(int(samples.max(initial=0)))

    def process_audio(self, start_s: float, samples: Samples) -> Iterator[ev.Event]:
        """Yield the start and stop events in `samples`, which played from `start_s`."""
        if start_s - self._audio_end_s > 0.001:
            self._silent_since_s = start_s
        self._audio_end_s = start_s + len(samples) / self._sample_rate
        threshold = min(
            32766,
            max(MIN_AUDIBLE_AMPLITUDE, round(_BACKGROUND_MARGIN * max(self._background_peaks, default=0))),
        )
        audible_indices = np.flatnonzero((samples > threshold) | (samples < -threshold))
        if len(audible_indices):
            first_s = start_s + int(audible_indices[0]) / self._sample_rate
            yield from self.detect_stop(first_s)
            if self._sound_end_s is None:
                yield ev.BotSoundStarted(at_s=first_s, after_silence_s=first_s - self._silent_since_s)
            self._sound_end_s = start_s + int(audible_indices[-1] + 1) / self._sample_rate
            self._silent_since_s = self._sound_end_s

    def detect_stop(self, played_until_s: float) -> Iterator[ev.Event]:
        """Yield a stop event if the silence up to `played_until_s` is longer than `_MAX_GAP_S`."""
        if self._sound_end_s is not None and played_until_s - self._sound_end_s > _MAX_GAP_S:
            yield ev.BotSoundStopped(at_s=self._sound_end_s)
            self._sound_end_s = None
