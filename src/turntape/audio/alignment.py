"""Aligns one channel of a call's audio with the call's clock."""

import math
from collections import deque

import numpy as np
import soxr

from turntape.audio.spectrum import Samples

MIN_AUDIBLE_AMPLITUDE = 328  # -40 dBFS
_MIN_STALL_S = 0.15
_MAX_STALL_S = 3.0
# Audio is realigned once it drifts this far. The limit is lower in silence, where that causes no click.
_MAX_SILENT_DRIFT_S = 0.005
_MAX_AUDIBLE_DRIFT_S = 0.03
_MAX_OUTPUT_DRIFT_S = 0.03
_PACKET_S = 0.01
_MAX_PACED_CHUNK_S = 0.25
_MAX_REAL_TIME_GAP_S = 1.2
_MIN_REAL_TIME_FRAMES = 5
_MIN_RECORDED_DELAY_S = 0.3
_VAD_STOP_WINDOW_S = 0.6  # The silence that the VAD needs after a sound to detect its end.


def convert_to_mono(pcm: bytes, channel_count: int, from_rate: int, to_rate: int) -> Samples:
    """Downmix 16-bit `pcm`, and resample it to `to_rate`."""
    samples: Samples = np.frombuffer(pcm, np.int16, len(pcm) // (2 * channel_count) * channel_count)
    if channel_count > 1:
        samples = samples.reshape(-1, channel_count).mean(axis=1).astype(np.int16)
    return samples if from_rate == to_rate else soxr.resample(samples, from_rate, to_rate)


class Track:
    """Chunks of samples, each at a sample offset from the start of the call."""

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self._chunks: deque[tuple[int, Samples]] = deque()
        self._end_offset = 0
        self._read_offset = 0

    @property
    def end_s(self) -> float:
        return self._end_offset / self.sample_rate

    def _append_chunk(self, start: int, samples: Samples) -> None:
        self._chunks.append((start, samples))
        self._end_offset = start + len(samples)

    def read(self, end_offset: int) -> Samples:
        """Return the samples from the previous read up to the offset `end_offset`, with gaps as silence."""
        block = np.zeros(end_offset - self._read_offset, np.int16)
        while self._chunks and self._chunks[0][0] < end_offset:
            start, samples = self._chunks.popleft()
            first = max(start, self._read_offset)
            last = min(start + len(samples), end_offset)
            if first < last:
                block[first - self._read_offset : last - self._read_offset] = samples[
                    first - start : last - start
                ]
            if start + len(samples) > end_offset:
                self._chunks.appendleft((start, samples))
                break
        self._read_offset = end_offset
        return block


class InputTrack(Track):
    """The caller's audio, which arrives late by a varying amount, and sometimes in a burst after a stall."""

    def __init__(self, sample_rate: int, start: int) -> None:
        super().__init__(sample_rate)
        self._end_offset = start
        self._read_offset = start
        self._arrivals: deque[tuple[int, Samples]] = deque()
        self._unaligned_sample_count = 0
        self.late_frame_count = 0  # Audible frames whose offset in the recording had already been written.
        self._stalled_since_s: float | None = None
        self._arrival_delays: deque[tuple[float, float]] = deque(maxlen=1000)  # Each is (time, delay).
        self._real_time_frame_count = 0
        self._last_arrival_s = -math.inf

    @property
    def is_real_time(self) -> bool:
        """True once `_MIN_REAL_TIME_FRAMES` frames have arrived at real-time pace.

        Arrival times of audio pushed in bulk, as from a file, cannot be used as timestamps.
        """
        return self._real_time_frame_count >= _MIN_REAL_TIME_FRAMES

    @property
    def end_s(self) -> float:
        return (
            0.0
            if self.is_real_time
            else (max(self._end_offset, self._read_offset) + self._unaligned_sample_count) / self.sample_rate
        )

    def add_chunk(self, at_s: float, samples: Samples) -> None:
        self._arrivals.append((round(at_s * self.sample_rate), samples))
        self._unaligned_sample_count += len(samples)
        if self._real_time_frame_count < _MIN_REAL_TIME_FRAMES:
            if len(samples) / self.sample_rate / 2 < at_s - self._last_arrival_s < _MAX_REAL_TIME_GAP_S:
                self._real_time_frame_count += 1
            self._last_arrival_s = at_s

    def get_arrival_delay_s(self, end_s: float) -> float:
        """Return how late the pipeline received the end of a sound that ended at `end_s`."""
        return max(
            (delay_s for at_s, delay_s in self._arrival_delays if 0 <= at_s - end_s <= _VAD_STOP_WINDOW_S),
            default=0.0,
        )

    def is_stalled(self, now_s: float) -> bool:
        """Return True if audio is overdue. After `_MAX_STALL_S`, the microphone is assumed to be muted."""
        if now_s - (self._end_offset + self._unaligned_sample_count) / self.sample_rate < _MIN_STALL_S:
            self._stalled_since_s = None
        elif self._stalled_since_s is None:
            self._stalled_since_s = now_s
        return self._stalled_since_s is not None and now_s - self._stalled_since_s < _MAX_STALL_S

    def read(self, end_offset: int) -> Samples:
        # A frame ended no later than its arrival, and no later than the next began. Working back from the
        # newest removes the jitter, and spreads a burst over the stall before it.
        starts: deque[int] = deque()
        start = math.inf
        for arrival_offset, samples in reversed(self._arrivals):
            start = min(arrival_offset, start) - len(samples)
            starts.appendleft(int(start))
        is_real_time = self.is_real_time
        min_delay_samples = _MIN_RECORDED_DELAY_S * self.sample_rate
        for latest_start in starts:
            start = latest_start if is_real_time else max(latest_start, self._end_offset, self._read_offset)
            if (
                min(start, max(self._end_offset, start - round(_MAX_AUDIBLE_DRIFT_S * self.sample_rate)))
                >= end_offset
            ):
                break
            arrival_offset, samples = self._arrivals.popleft()
            if arrival_offset - start > min_delay_samples:
                self._arrival_delays.append(
                    (start / self.sample_rate, (arrival_offset - start) / self.sample_rate)
                )
            self._unaligned_sample_count -= len(samples)
            if start + len(samples) <= self._read_offset and samples.max(initial=0) > MIN_AUDIBLE_AMPLITUDE:
                self.late_frame_count += 1
            self._append_chunk(self._end_offset if self._is_contiguous(start, samples) else start, samples)
        return super().read(end_offset)

    def _is_contiguous(self, start: int, samples: Samples) -> bool:
        drift_s = abs(start - self._end_offset) / self.sample_rate
        is_audible = int(samples.max(initial=0)) > MIN_AUDIBLE_AMPLITUDE
        return drift_s < (_MAX_AUDIBLE_DRIFT_S if is_audible else _MAX_SILENT_DRIFT_S)


class OutputTrack(Track):
    """The bot's audio, timestamped when the transport finishes writing each chunk."""

    def add_chunk(self, written_s: float, not_before_s: float, samples: Samples) -> float:
        """Add a chunk, and return when it started to play."""
        # A transport that paces its output finishes writing a chunk when it sends the chunk's last packet.
        duration_s = len(samples) / self.sample_rate
        elapsed_s = duration_s - _PACKET_S if duration_s <= _MAX_PACED_CHUNK_S else 0.0
        start_s = max(written_s - elapsed_s, not_before_s)
        end_s = self.end_s
        is_contiguous = start_s < end_s or (not_before_s < end_s and start_s - end_s < _MAX_OUTPUT_DRIFT_S)
        start = self._end_offset if is_contiguous else round(start_s * self.sample_rate)
        self._append_chunk(start, samples)
        # Rounding must not put the first sound before the PlaybackStarted that identifies its turn.
        return max(start / self.sample_rate, not_before_s)

    def truncate(self, at_s: float) -> None:
        """Discard the audio after `at_s`."""
        end = min(self._end_offset, round(at_s * self.sample_rate))
        self._end_offset = end
        self._chunks = deque(
            (start, samples[: end - start]) for start, samples in self._chunks if start < end
        )
