"""Clips and waveforms of a call's WAV file. Only the requested range is read."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import soundfile
from numpy.typing import NDArray

from turntape.analysis.results import NotFoundError, Waveform
from turntape.audio.wav import encode_wav
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.store import Store
from turntape.store.files import get_wav_path, is_session_id
from turntape.store.recordings import open_wav

MAX_WAVEFORM_POINTS = 20_000
_BLOCK_FRAMES = 1 << 16


@dataclass(frozen=True)
class AudioClip:
    samples: NDArray[np.int16]  # Frames by channels: the caller and the bot, or one channel of a mono file.
    sample_rate: int
    start_s: float

    @property
    def end_s(self) -> float:
        return self.start_s + len(self.samples) / self.sample_rate

    def wav(self) -> bytes:
        """Return the clip as a WAV file."""
        return encode_wav(self.samples.tobytes(), self.sample_rate, channel_count=self.samples.shape[1])


@contextmanager
def open_recording(store: Store, session_id: str, settings: Settings) -> Iterator[IO[bytes]]:
    """Open a call's WAV as a seekable file. Raises `NotFoundError` if it has none."""
    if not is_session_id(session_id):
        raise NotFoundError(f"Session {session_id[:130]!r} has no recording.")
    with open_wav(store.data_dir, session_id, settings) as file:
        if file is None:
            path = get_wav_path(store.data_dir, session_id)
            raise NotFoundError(f"Session {session_id} has no recording: {path} does not exist.")
        yield file


def has_recording(store: Store, session_id: str, settings: Settings) -> bool:
    try:
        with open_recording(store, session_id, settings):
            return True
    except TurntapeError:
        return False


@contextmanager
def _open_range(
    store: Store, session_id: str, settings: Settings, start_s: float, end_s: float | None
) -> Iterator[tuple[soundfile.SoundFile, range]]:
    """Yield the recording, positioned at the range's start, and the range's frames, clamped to its length."""
    if math.isnan(start_s) or (end_s is not None and not end_s >= start_s):
        raise TurntapeError(
            f"Invalid audio range: start_s={start_s}, end_s={end_s}. "
            "Both must be numbers, and end_s must not be before start_s."
        )
    with open_recording(store, session_id, settings) as file:
        try:
            with soundfile.SoundFile(file) as sound:
                start_frame = _get_frame_index(sound, start_s)
                end_frame = sound.frames if end_s is None else _get_frame_index(sound, end_s)
                sound.seek(start_frame)
                yield sound, range(start_frame, end_frame)
        except soundfile.LibsndfileError as error:
            raise TurntapeError(f"The recording of {session_id} is damaged: {error.error_string}") from None


def _get_frame_index(sound: soundfile.SoundFile, time_s: float) -> int:
    frame_index: int = round(min(max(time_s * sound.samplerate, 0), sound.frames))
    return frame_index


def read_clip(
    store: Store, session_id: str, settings: Settings, start_s: float, end_s: float | None
) -> AudioClip:
    """Return the audio from `start_s` to `end_s`. Raises `NotFoundError` if the range is empty."""
    with _open_range(store, session_id, settings, start_s, end_s) as (sound, frames):
        if not frames:
            duration_s = sound.frames / sound.samplerate
            raise NotFoundError(
                f"The recording of {session_id} is {duration_s:.1f} s long, with no audio at {start_s:.1f} s."
            )
        samples = sound.read(len(frames), "int16", always_2d=True)
        return AudioClip(samples, sound.samplerate, frames.start / sound.samplerate)


def read_waveform(
    store: Store, session_id: str, settings: Settings, point_count: int, start_s: float, end_s: float | None
) -> Waveform:
    """Return up to `point_count` peak levels per channel from `start_s` to `end_s`."""
    if not 1 <= point_count <= MAX_WAVEFORM_POINTS:
        raise TurntapeError(f"Invalid waveform size: points={point_count}. Use 1 to {MAX_WAVEFORM_POINTS:,}.")
    with _open_range(store, session_id, settings, start_s, end_s) as (sound, frames):
        point_count = min(point_count, len(frames))
        edges = np.linspace(0, len(frames), point_count + 1).astype(int)
        peaks = np.zeros((sound.channels, point_count))
        points_per_block = max(_BLOCK_FRAMES * point_count // max(len(frames), 1), 1)
        for start in range(0, point_count, points_per_block):
            end = start + points_per_block
            block_edges = edges[start : end + 1] - edges[start]
            block = sound.read(block_edges[-1], "int16", always_2d=True, fill_value=0)
            # Unsigned, because abs(-32768) overflows int16.
            magnitudes = np.ascontiguousarray(np.abs(block).view(np.uint16).T)
            peaks[:, start:end] = np.maximum.reduceat(magnitudes, block_edges[:-1], axis=1)
        return Waveform(
            start_s=frames.start / sound.samplerate,
            end_s=frames.stop / sound.samplerate,
            duration_s=sound.frames / sound.samplerate,
            channels=(peaks / 32768).round(3).tolist(),
        )
