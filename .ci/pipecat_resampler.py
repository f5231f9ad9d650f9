"""A soxr replacement for the `pipecat-resampler` package, for an index that does not serve it."""

from math import gcd

import numpy as np
import soxr

_FILTER_DELAY_S = 0.004


class Resampler:
    """Resamples complete clips of 16-bit mono audio."""

    def __init__(self, in_rate, out_rate):
        self.in_rate = in_rate
        self.out_rate = out_rate

    def resample(self, audio):
        samples = np.frombuffer(audio, np.int16).astype(np.float32)
        resampled = soxr.resample(samples, self.in_rate, self.out_rate)
        return resampled.round().clip(-32768, 32767).astype(np.int16).tobytes()


class StreamResampler(Resampler):
    """Returns as much audio as it is given, delayed by `_FILTER_DELAY_S`, as Pipecat documents.

    `soxr.ResampleStream` returns bursts instead, which would change the timing of a call.
    """

    def __init__(self, in_rate, out_rate):
        super().__init__(in_rate, out_rate)
        # A block is about 20 ms, and a whole number of samples at both rates.
        block_count = gcd(in_rate, out_rate, 50)
        self._input_block_bytes = 2 * in_rate // block_count
        self._output_block_bytes = 2 * out_rate // block_count
        self._delay_bytes = 2 * round(out_rate * _FILTER_DELAY_S)
        self.reset()

    def reset(self):
        self._history = bytes(self._input_block_bytes)
        self._output_offset = self._output_block_bytes - self._delay_bytes

    def process(self, audio):
        self._history += audio
        end = 2 * (len(self._history) // 2 * self.out_rate // self.in_rate) - self._delay_bytes
        output = self.resample(self._history)[self._output_offset : end]
        expired_blocks = len(self._history) // self._input_block_bytes - 1
        self._history = self._history[expired_blocks * self._input_block_bytes :]
        self._output_offset = end - expired_blocks * self._output_block_bytes
        return output

    def flush(self):
        output = self.resample(self._history)[self._output_offset :]
        self.reset()
        return output
