"""Marks the hops in which the caller's channel holds no more than the echo of the bot's audio."""

from collections import deque

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from turntape.audio.alignment import MIN_AUDIBLE_AMPLITUDE
from turntape.audio.spectrum import Floats

_MAX_DELAY_HOPS = 60
_MAX_GAIN = 0.35
_GAIN_MARGIN = 1.7
_MIN_GAIN_COUNT = 4


class EchoEstimator:
    """Learns the echo path's gain from the peaks of both channels."""

    def __init__(self) -> None:
        self._input_peaks = np.zeros(_MAX_DELAY_HOPS, np.float32)
        self._output_peaks = np.zeros(_MAX_DELAY_HOPS, np.float32)
        self._gains: deque[float] = deque(maxlen=24)

    def find_echo(self, input_peaks: Floats, output_peaks: Floats) -> NDArray[np.bool]:
        """Return, for each of the next hops, whether echo can account for its input peak."""
        received = np.concatenate((self._input_peaks, input_peaks))
        played = np.concatenate((self._output_peaks, output_peaks))
        self._input_peaks = received[-_MAX_DELAY_HOPS:]
        self._output_peaks = played[-_MAX_DELAY_HOPS:]
        no_echo = np.zeros(len(input_peaks), bool)
        if played.max() < MIN_AUDIBLE_AMPLITUDE:
            return no_echo
        if output_peaks.max() > MIN_AUDIBLE_AMPLITUDE:
            self._gains.append(float(received.max() / played.max()))
        if len(self._gains) < _MIN_GAIN_COUNT:
            return no_echo
        # A low quantile, because the caller's own speech can only raise the ratio.
        gain = sorted(self._gains)[len(self._gains) // 3]
        if gain > _MAX_GAIN:
            return no_echo
        recent_peaks = sliding_window_view(played, _MAX_DELAY_HOPS + 1).max(axis=1)
        is_echo: NDArray[np.bool] = input_peaks < _GAIN_MARGIN * gain * recent_peaks
        return is_echo
