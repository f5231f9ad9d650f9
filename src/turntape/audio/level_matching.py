"""Locates a client's microphone levels in the audio that the server received.

This maps an instant at the client onto the recording's clock, with no clock synchronization and no
speech detection at the client.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from turntape.audio.spectrum import HOPS_PER_SECOND, Floats

MIN_REPORTED_HOPS = HOPS_PER_SECOND // 2
MAX_REPORTED_HOPS = 10 * HOPS_PER_SECOND

_MAX_LAG_HOPS = 3 * HOPS_PER_SECOND
_MAX_RANGE_DB = 40  # A codec changes the levels below this.
_MIN_CORRELATION = 0.7


class LevelHistory:
    """The most recent per-hop levels of a stream, in dB."""

    def __init__(self) -> None:
        self._levels_db = np.zeros(MAX_REPORTED_HOPS + _MAX_LAG_HOPS, np.float32)
        self._hop_count = 0

    @property
    def end_s(self) -> float:
        return self._hop_count / HOPS_PER_SECOND

    def append(self, levels_db: Floats) -> None:
        self._levels_db = np.concatenate((self._levels_db, levels_db))[-len(self._levels_db) :]
        self._hop_count += len(levels_db)

    def find_end_s(self, reported_db: Sequence[float]) -> float | None:
        """Return the stream time at which `reported_db` ends, or None if it matches no recent audio."""
        reported = _compress(np.array(reported_db, np.float32))
        reported -= reported.mean()
        candidates = sliding_window_view(
            _compress(self._levels_db[-(len(reported) + _MAX_LAG_HOPS) :]), len(reported)
        )
        # einsum, because BLAS would wake threads that spin beside the call.
        products = np.einsum("ij,j->i", candidates, reported)
        squares = np.einsum("ij,ij->i", candidates, candidates)
        variances = squares - candidates.sum(axis=1) ** 2 / len(reported)
        norms = np.sqrt(np.maximum(variances, 0) * np.square(reported).sum())
        correlations = products / np.maximum(norms, 1e-3)
        best = int(correlations.argmax())
        if correlations[best] < _MIN_CORRELATION or not 0 < best < _MAX_LAG_HOPS:
            return None
        # The vertex of a parabola through the three best values gives the fraction of a hop.
        before, peak, after = correlations[best - 1 : best + 2]
        fraction = (before - after) / (2 * min(before - 2 * peak + after, -1e-9))
        return self.end_s - float(_MAX_LAG_HOPS - best - fraction) / HOPS_PER_SECOND


def _compress(levels_db: Floats) -> np.ndarray:
    """Return the square root of each amplitude relative to the peak, so that gain has no effect."""
    relative_db = np.maximum(levels_db - levels_db.max(), -_MAX_RANGE_DB).astype(np.float64)
    compressed: np.ndarray = 10 ** (relative_db / 40)
    return compressed
