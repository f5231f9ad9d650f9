"""Writes a call's audio to a WAV file whose header is valid after every write."""

import struct
from pathlib import Path
from typing import IO

from turntape.core.errors import TurntapeError
from turntape.store.files import get_wav_path, make_private_directory, open_private_file, write_at
from turntape.turns.records import Audio

_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
_PCM_FORMAT_TAG = 1
_FORMAT_CHUNK_BYTES = 16
_CHANNEL_COUNT = 2
_BITS_PER_SAMPLE = 16
_FRAME_BYTES = 4
_MAX_DATA_BYTES = 2**32 - _HEADER.size


class WavSink:
    name = "wav"
    accepts = (Audio,)

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._file: IO[bytes] | None = None

    def write(self, audio: Audio) -> None:
        # Each chunk has a fixed offset, so a retry duplicates nothing and a dropped chunk shifts nothing.
        offset = audio.first_sample * _FRAME_BYTES
        data_bytes = offset + len(audio.pcm)
        if data_bytes > _MAX_DATA_BYTES:
            raise TurntapeError("The recording has reached 4 GB, the maximum size of a WAV file.")
        if self._file is None:
            make_private_directory(self._data_dir)
            self._file = open_private_file(get_wav_path(self._data_dir, audio.session_id), "wb")
        write_at(self._file, _HEADER.size + offset, audio.pcm)
        write_at(self._file, 0, _pack_header(audio.sample_rate, data_bytes))

    def close(self) -> None:
        if self._file:
            self._file.close()


def _pack_header(sample_rate: int, data_bytes: int) -> bytes:
    return _HEADER.pack(
        b"RIFF",
        _HEADER.size - 8 + data_bytes,
        b"WAVEfmt ",
        _FORMAT_CHUNK_BYTES,
        _PCM_FORMAT_TAG,
        _CHANNEL_COUNT,
        sample_rate,
        sample_rate * _FRAME_BYTES,
        _FRAME_BYTES,
        _BITS_PER_SAMPLE,
        b"data",
        data_bytes,
    )
