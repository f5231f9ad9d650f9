"""Per-hop measurements of a mono audio stream: band levels, peaks and voicing."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

type Samples = NDArray[np.int16]
type Floats = NDArray[np.float32]

HOPS_PER_SECOND = 100
BAND_EDGES_HZ = (100, 300, 700, 1300, 2200, 3800, 7500)
BAND_COUNT = len(BAND_EDGES_HZ) - 1

_MIN_POWER = 0.01
_MIN_PITCH_HZ = 60
_MAX_PITCH_HZ = 400
_MIN_VOICED_CORRELATION = 0.45


def to_db(power: Floats) -> Floats:
    """Convert mean square sample values to dB. 0 dB is one step of 16-bit audio, and full scale is 90 dB."""
    levels_db: Floats = 10 * np.log10(power + _MIN_POWER)
    return levels_db


def get_hop_peaks(samples: Samples, hop_count: int) -> Floats:
    """Return the largest magnitude in each of `hop_count` equal parts of `samples`."""
    starts = np.arange(hop_count) * len(samples) // hop_count
    peaks: Floats = np.maximum.reduceat(np.abs(samples.astype(np.float32)), starts)
    return peaks


class BandAnalyzer:
    """Splits a stream into 10 ms hops, and measures each hop's power in the bands of `BAND_EDGES_HZ`.

    A hop is measured over a 20 ms window centred on it, so its result comes one hop after its samples.
    """

    def __init__(self, sample_rate: int) -> None:
        self.hop_count = 0
        self._sample_rate = sample_rate
        self._window = np.hanning(2 * sample_rate // HOPS_PER_SECOND).astype(np.float32)
        frequencies_hz = np.fft.rfftfreq(len(self._window), 1 / sample_rate)
        bands = np.digitize(frequencies_hz[frequencies_hz < BAND_EDGES_HZ[-1]] + 1, BAND_EDGES_HZ) - 1
        scale = 2 / (len(self._window) * float(self._window @ self._window))
        self._band_matrix = (scale * (bands[:, None] == np.arange(BAND_COUNT))).astype(np.float32)
        self._buffer = np.zeros(len(self._window) // 4, np.float32)

    def analyze(self, samples: Samples) -> Floats:
        """Return the power of each hop that `samples` completes, with shape (hops, bands)."""
        self._buffer = np.concatenate((self._buffer, samples), dtype=np.float32)
        hops = self.hop_count + np.arange(len(self._buffer) * HOPS_PER_SECOND // self._sample_rate + 1)
        offsets = hops * self._sample_rate // HOPS_PER_SECOND
        offsets -= offsets[0]
        starts = offsets[offsets + len(self._window) <= len(self._buffer)]
        if not len(starts):
            return np.zeros((0, BAND_COUNT), np.float32)
        frames = sliding_window_view(self._buffer, len(self._window))[starts]
        self._buffer = self._buffer[offsets[len(starts)] :]
        self.hop_count += len(starts)

        frames -= frames.mean(axis=1, keepdims=True)  # Some microphones have a DC offset.
        spectra = np.fft.rfft(frames * self._window)[:, : len(self._band_matrix)]
        # einsum, because BLAS would wake threads that spin beside the call.
        band_power: Floats = np.einsum("hf,fb->hb", spectra.real**2 + spectra.imag**2, self._band_matrix)
        return band_power


def is_voiced(samples: Samples, sample_rate: int) -> bool:
    """Return whether `samples`, about 40 ms long, repeat at the pitch of a human voice."""
    fft_size = 2 * len(samples)
    spectrum = np.abs(np.fft.rfft(samples - samples.mean(), fft_size)) ** 2
    spectrum[: BAND_EDGES_HZ[0] * fft_size // sample_rate] = 0
    correlation = np.fft.irfft(spectrum)[: sample_rate // _MIN_PITCH_HZ]
    correlation /= 1 - np.arange(len(correlation)) / len(samples)
    # Low-frequency noise correlates at every short lag. A pitch peaks again after the first zero crossing.
    first_negative_lag = int(np.argmax(correlation < 0))
    if not first_negative_lag:
        return False
    min_lag = max(first_negative_lag, sample_rate // _MAX_PITCH_HZ)
    return bool(correlation[min_lag:].max() > _MIN_VOICED_CORRELATION * correlation[0])
