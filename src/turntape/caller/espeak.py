"""Speech synthesis with the espeak-ng library, which also reports the start of each word."""

import ctypes
import threading
from ctypes.util import find_library
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SYNCHRONOUS = 2
_DONT_EXIT = 0x8000
_UTF8 = 1
_BY_CHARACTER = 1
_WORD_EVENT = 1
_lock = threading.Lock()  # The library has one global state.


class _Event(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("message", ctypes.c_uint),
        ("text_position", ctypes.c_int),
        ("length", ctypes.c_int),
        ("audio_position_ms", ctypes.c_int),
        ("sample", ctypes.c_int),
        ("user_data", ctypes.c_void_p),
        ("id", ctypes.c_char * 8),
    )


_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(_Event))


@cache
def _load_library() -> tuple[ctypes.CDLL, int] | None:
    if (name := find_library("espeak-ng") or find_library("libespeak-ng")) is None:
        return None
    library = ctypes.CDLL(name)
    rate = library.espeak_Initialize(_SYNCHRONOUS, 0, None, _DONT_EXIT)
    return (library, rate) if rate > 0 and library.espeak_SetVoiceByName(b"en-us") == 0 else None


@dataclass(frozen=True)
class Synthesis:
    """Synthesized audio. `word_starts_s` maps a word's character offset to its start time."""

    samples: NDArray[np.int16]
    rate: int
    word_starts_s: dict[int, float]


def synthesize(text: str) -> Synthesis | None:
    """Return the audio for `text`, or None if espeak-ng is not installed."""
    chunks: list[bytes] = []
    word_starts_s: dict[int, float] = {}

    def on_samples(samples: int | None, sample_count: int, events: Any) -> int:
        if samples:
            chunks.append(ctypes.string_at(samples, 2 * sample_count))
        index = 0
        while (event := events[index]).type:
            if event.type == _WORD_EVENT:
                word_starts_s.setdefault(event.text_position - 1, event.audio_position_ms / 1000)
            index += 1
        return 0

    with _lock:
        if (loaded := _load_library()) is None:
            return None
        library, rate = loaded
        callback = _Callback(on_samples)
        library.espeak_SetSynthCallback(callback)
        data = text.encode() + b"\0"
        library.espeak_Synth(data, ctypes.c_size_t(len(data)), 0, _BY_CHARACTER, 0, _UTF8, None, None)
    return Synthesis(np.frombuffer(b"".join(chunks), np.int16), rate, word_starts_s)
