"""Finds where speech starts and ends in a mono stream with line noise, at any sample rate from 8 kHz.

A *nucleus* is a hop that is loud compared with both the noise and the speaker's recent peak, such as a
vowel. Near a nucleus, a hop is speech if any band exceeds that band's noise, which keeps soft consonants
and ignores rumble. The hops that are far from every nucleus give the noise estimate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from turntape.audio.level_matching import LevelHistory
from turntape.audio.spectrum import (
    BAND_COUNT,
    HOPS_PER_SECOND,
    BandAnalyzer,
    Floats,
    Samples,
    is_voiced,
    to_db,
)

type Mask = NDArray[np.bool]

MAX_GAP_S = 0.18  # A longer silence ends a segment. The closure of a final "t" or "k" is shorter.

_LEAD_HOPS = 6  # Speech can start this long before a nucleus.
_TAIL_HOPS = 25  # It can continue this long after one.
_FRICATIVE_TAIL_HOPS = 50  # A final "s" can last longer, and is faint on a telephone line.
DECISION_DELAY_S = MAX_GAP_S + (_LEAD_HOPS + 2) / HOPS_PER_SECOND

_BAND_WEIGHTS = np.array([0.02, 1, 1, 1, 1, 1], np.float32)  # Rumble and hum dominate the lowest band.
_MUTED_DB = 3  # Digital silence says nothing about the noise that accompanies speech.

_NUCLEUS_HOPS = 3  # A click is shorter.
_PEAK_HOPS = 200
_NUCLEUS_RANGE_DB = 18
_NUCLEUS_MARGIN_DB = 5
_MIN_NUCLEUS_DB = 28
_FLOOR_HOPS = 300
_FLOOR_QUANTILE = 0.1
_MAX_NOISE_DB = 65  # -25 dBFS. A louder steady sound is a tone or a held vowel.

_NOISE_HOPS = 150
_NOISE_QUANTILE = 0.93
_NOISE_MARGIN_DB = np.array([3, 2.5, 2, 1.5, 1, 0.7], np.float32)  # Noise varies more in a narrow band.
_MIN_BAND_DB = 15
# Per band, how far below the speaker's peak a sound is still speech, and not reverberation or breath.
_SPEECH_RANGE_DB = np.array([26, 40, 40, 40, 46, 46], np.float32)
_FIRST_FRICATIVE_BAND = 4
_FRICATIVE_MARGIN_DB = 8

# Noise hides the end of a fading word, so a segment is extended for each dB of this range that is hidden.
_FADE_RANGE_DB = 55
_FADE_S_PER_DB = 0.001
_MAX_FADE_S = 0.025

_VOICING_WINDOW_S = 0.04
_VOICING_PROBES = 6
_MAX_COUGH_S = 0.6
_FOREGROUND_RANGE_DB = 18
_MAX_BLOCK_S = 0.5  # The noise estimate is updated at least this often.


@dataclass(frozen=True, slots=True)
class SpeechStart:
    """A segment has begun. Its `SpeechSegment` follows when it ends."""

    start_s: float


@dataclass(slots=True)
class SpeechSegment:
    """Sound with no gap longer than `MAX_GAP_S`. A cough or a knock is not `voiced`."""

    start_s: float
    end_s: float
    peak_db: float
    voiced: bool


class HasLevel(Protocol):
    @property
    def voiced(self) -> bool: ...

    @property
    def peak_db(self) -> float | None: ...


class SpeechDetector:
    """Streaming speech detection. Results for a time come at most `DECISION_DELAY_S` after its samples."""

    def __init__(self, sample_rate: int) -> None:
        self.levels = LevelHistory()
        self._sample_rate = sample_rate
        self._analyzer = BandAnalyzer(sample_rate)

        # One row per hop, ending at the newest. They start with silence, so that no window is short.
        self._band_db = np.zeros((_PEAK_HOPS, BAND_COUNT), np.float32)
        self._total_db = np.zeros(_PEAK_HOPS, np.float32)
        self._sustained_db = np.zeros(_PEAK_HOPS, np.float32)
        self._peak_db = np.zeros(_PEAK_HOPS, np.float32)
        self._is_nucleus = np.zeros(_PEAK_HOPS, bool)
        self._is_echo = np.zeros(_PEAK_HOPS, bool)

        self._pending_echo = np.zeros(0, bool)
        self._floor_db = np.zeros(0, np.float32)
        self._noise_db = np.zeros((0, BAND_COUNT), np.float32)
        self._samples = np.zeros(sample_rate, np.int16)
        self._sample_count = 0
        self._segment: SpeechSegment | None = None
        self._last_speech_hop = 0

    def process(self, samples: Samples, is_echo: Mask | None = None) -> Iterator[SpeechStart | SpeechSegment]:
        """Consume the next `samples`, of any length. `is_echo` marks the hops in them to ignore."""
        if is_echo is not None:
            self._pending_echo = np.concatenate((self._pending_echo, is_echo))
        block_size = round(_MAX_BLOCK_S * self._sample_rate)
        for offset in range(0, len(samples), block_size):
            block = samples[offset : offset + block_size]
            self._samples = np.concatenate((self._samples[len(block) :], block))
            self._sample_count += len(block)
            band_power = self._analyzer.analyze(block)
            if len(band_power):
                self._append_hops(band_power)
                yield from self._update_segments(len(band_power))

    def flush(self) -> Iterator[SpeechStart | SpeechSegment]:
        """End the stream, and report any segment that is still open."""
        stream_end_s = self._sample_count / self._sample_rate
        for result in self.process(np.zeros(round(2 * DECISION_DELAY_S * self._sample_rate), np.int16)):
            if isinstance(result, SpeechSegment):
                result.end_s = max(result.start_s, min(result.end_s, stream_end_s))
            yield result

    def _append_hops(self, band_power: Floats) -> None:
        hop_count = len(band_power)
        is_echo = np.zeros(hop_count, bool)
        is_echo[: len(self._pending_echo)] = self._pending_echo[:hop_count]
        self._pending_echo = self._pending_echo[hop_count:]
        total_db = to_db((band_power * _BAND_WEIGHTS).sum(axis=1))
        self.levels.append(total_db)
        may_be_noise = (total_db > _MUTED_DB) & (to_db(band_power.sum(axis=1)) < _MAX_NOISE_DB)
        self._floor_db = np.concatenate((self._floor_db, total_db[may_be_noise]))[-_FLOOR_HOPS:]
        floor_db = float(_get_quantile(self._floor_db, _FLOOR_QUANTILE))

        self._band_db = _append(self._band_db, to_db(band_power))
        self._is_echo = _append(self._is_echo, is_echo)
        self._total_db = _append(self._total_db, total_db)
        sustained_db = _get_windows(self._total_db, _NUCLEUS_HOPS, hop_count).min(axis=1)
        sustained_db[is_echo] = 0
        self._sustained_db = _append(self._sustained_db, sustained_db)
        peak_db = _get_windows(self._sustained_db, _PEAK_HOPS, hop_count).max(axis=1)
        self._peak_db = _append(self._peak_db, peak_db)
        min_db = max(floor_db + _NUCLEUS_MARGIN_DB, _MIN_NUCLEUS_DB)
        is_nucleus = sustained_db > np.maximum(peak_db - _NUCLEUS_RANGE_DB, min_db)
        self._is_nucleus = _append(self._is_nucleus, is_nucleus)

    def _update_segments(self, hop_count: int) -> Iterator[SpeechStart | SpeechSegment]:
        """Classify `hop_count` hops. They lag the newest by `_LEAD_HOPS`, as a nucleus may follow them."""
        rows = slice(-hop_count - _LEAD_HOPS, -_LEAD_HOPS)
        first_hop = self._analyzer.hop_count - hop_count - _LEAD_HOPS
        nuclei = _get_windows(self._is_nucleus, _FRICATIVE_TAIL_HOPS + _LEAD_HOPS + 1, hop_count)
        is_candidate = nuclei[:, _FRICATIVE_TAIL_HOPS - _TAIL_HOPS :].any(axis=1)
        if nuclei.any():
            is_candidate |= nuclei.any(axis=1) & self._find_fricatives(rows)
        is_noise = ~is_candidate & (self._total_db[rows] > _MUTED_DB) & ~self._is_echo[rows]
        self._noise_db = np.concatenate((self._noise_db, self._band_db[rows][is_noise]))[-_NOISE_HOPS:]

        if is_candidate.any():
            noise_db = _get_quantile(self._noise_db, _NOISE_QUANTILE)
            indices = np.flatnonzero(is_candidate & self._find_hops_above_noise(rows, noise_db))
            gaps = np.flatnonzero(np.diff(indices) > MAX_GAP_S * HOPS_PER_SECOND)
            for run in np.split(indices, gaps + 1) if len(indices) else ():
                yield from self._close_segment_before(first_hop + int(run[0]))
                yield from self._add_run(first_hop + run, float(noise_db[1:].max()))
        yield from self._close_segment_before(first_hop + hop_count)

    def _find_fricatives(self, rows: slice) -> Mask:
        """Mark the hops whose strongest band is a high one, well above its noise."""
        band_db = self._band_db[rows]
        strongest = band_db[:, 1:].argmax(axis=1) + 1
        noise_db = _get_quantile(self._noise_db, _NOISE_QUANTILE)[strongest]
        is_clear = band_db[:, 1:].max(axis=1) > noise_db + _FRICATIVE_MARGIN_DB
        is_fricative: Mask = (strongest >= _FIRST_FRICATIVE_BAND) & is_clear
        return is_fricative

    def _find_hops_above_noise(self, rows: slice, noise_db: Floats) -> Mask:
        padded = slice(rows.start - 1, rows.stop + 1)
        faintest_db = self._peak_db[padded, None] - _SPEECH_RANGE_DB
        above_noise_db = np.maximum(noise_db + _NOISE_MARGIN_DB, _MIN_BAND_DB)
        threshold_db = np.maximum(faintest_db, above_noise_db)
        is_above = (self._band_db[padded] > threshold_db).any(axis=1) & ~self._is_echo[padded]
        # Noise alone often exceeds the threshold for a single hop.
        has_neighbor: Mask = is_above[1:-1] & (is_above[:-2] | is_above[2:])
        return has_neighbor

    def _add_run(self, hops: NDArray[np.intp], noise_db: float) -> Iterator[SpeechStart]:
        rows = hops - self._analyzer.hop_count
        if self._segment is None:
            if not self._is_nucleus[rows[0] : rows[-1] + _LEAD_HOPS + 1 or None].any():
                return
            start_s = max(0, int(hops[0])) / HOPS_PER_SECOND
            self._segment = SpeechSegment(start_s, start_s, peak_db=0.0, voiced=False)
            yield SpeechStart(start_s)
        segment = self._segment
        hidden_db = _FADE_RANGE_DB - (float(self._peak_db[rows[-1]]) - noise_db)
        fade_s = min(max(0.0, hidden_db * _FADE_S_PER_DB), _MAX_FADE_S)
        self._last_speech_hop = int(hops[-1])
        segment.end_s = (self._last_speech_hop + 1) / HOPS_PER_SECOND + fade_s
        segment.peak_db = max(segment.peak_db, float(self._total_db[rows].max()))
        if not segment.voiced:
            loudest_hops = hops[np.argsort(self._total_db[rows])[-_VOICING_PROBES:]]
            is_long = segment.end_s - segment.start_s > _MAX_COUGH_S
            segment.voiced = is_long or any(self._is_voiced_at(int(hop)) for hop in loudest_hops)

    def _is_voiced_at(self, hop: int) -> bool:
        size = round(_VOICING_WINDOW_S * self._sample_rate)
        start = hop * self._sample_rate // HOPS_PER_SECOND - size // 2 - self._sample_count
        return is_voiced(self._samples[start : start + size], self._sample_rate)

    def _close_segment_before(self, hop: int) -> Iterator[SpeechSegment]:
        if self._segment and hop - self._last_speech_hop > MAX_GAP_S * HOPS_PER_SECOND:
            segment = self._segment
            self._segment = None
            yield segment


def detect_speech(samples: Samples, sample_rate: int) -> list[SpeechSegment]:
    """Return the segments of a complete recording."""
    detector = SpeechDetector(sample_rate)
    results = [*detector.process(samples), *detector.flush()]
    return [result for result in results if isinstance(result, SpeechSegment)]


def select_foreground[Segment: HasLevel](segments: Sequence[Segment]) -> list[Segment]:
    """Return the segments that are the main speaker's words, without coughs and distant voices."""
    voiced = [segment for segment in segments if segment.voiced] or segments  # A whisper is not voiced.
    loudest_db = max((segment.peak_db or 0.0 for segment in voiced), default=0.0)
    min_db = loudest_db - _FOREGROUND_RANGE_DB
    return [segment for segment in voiced if segment.peak_db is None or segment.peak_db >= min_db]


def _append[Rows: np.ndarray](history: Rows, rows: Rows) -> Rows:
    """Return `rows` after the last `_PEAK_HOPS` rows of `history`."""
    return np.concatenate((history[-_PEAK_HOPS:], rows))  # type: ignore[return-value]


def _get_windows(values: np.ndarray, size: int, count: int) -> np.ndarray:
    """Return the windows of `size` values that end at each of the last `count` values."""
    return sliding_window_view(values[-(size + count - 1) :], size)


def _get_quantile(values: Floats, quantile: float) -> Floats:
    """Return the quantile along the first axis, or 0 dB if `values` is empty."""
    if not len(values):
        return np.zeros(values.shape[1:], np.float32)
    index = int(quantile * len(values))
    result: Floats = np.partition(values, index, axis=0)[index]
    return result
