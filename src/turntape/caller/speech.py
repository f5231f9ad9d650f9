"""Speech with word timestamps: the caller's input, which the loopback STT can recognize."""

import json
import re
import zlib
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from turntape.audio.spectrum import Samples as Samples
from turntape.audio.speech_detection import detect_speech, select_foreground
from turntape.caller import espeak
from turntape.core.errors import TurntapeError

RATE = 48_000
AUDIBLE_LEVEL = 328  # -40 dBFS
CLIPS_DIRECTORY = Path(__file__).with_name("clips")
_WORD_TIMES_BY_LINE: dict[str, list[list[float]]] = json.loads(
    (CLIPS_DIRECTORY / "lines.json").read_text("utf-8")
)
LINES = tuple(_WORD_TIMES_BY_LINE)
_FADE_SAMPLES = RATE // 200
_NOISE_BLOCKS = 50
_MIN_NOISE_LEVEL = 4  # -78 dBFS


@dataclass(frozen=True)
class Word:
    text: str
    start_s: float
    end_s: float

    def with_offset(self, offset_s: float) -> Self:
        return replace(self, start_s=self.start_s + offset_s, end_s=self.end_s + offset_s)


@dataclass(frozen=True, eq=False)
class Speech:
    """Mono audio at 48 kHz, with its words if they are known. `a + b` concatenates."""

    samples: Samples
    words: tuple[Word, ...] = ()

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def duration_s(self) -> float:
        return len(self.samples) / RATE

    @classmethod
    def silence(cls, seconds: float) -> Self:
        return cls(np.zeros(round(seconds * RATE), np.int16))

    @classmethod
    def read(
        cls, path: str | Path | IO[bytes], *, channel: int = 0, start_s: float = 0, end_s: float | None = None
    ) -> Self:
        """Read one channel of an audio file, at any sample rate."""
        try:
            with (
                Path(path).open("rb") if isinstance(path, str | Path) else nullcontext(path) as stream,
                soundfile.SoundFile(stream) as file,
            ):
                rate = file.samplerate
                file.seek(min(round(start_s * rate), file.frames))
                frame_count = -1 if end_s is None else max(0, round((end_s - start_s) * rate))
                audio = file.read(frame_count, dtype="float32", always_2d=True)
        except OSError as error:
            raise TurntapeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except soundfile.SoundFileError:
            raise TurntapeError(f"{path} is not sound that can be read. Save it as WAV or FLAC.") from None
        return cls(resample(_to_samples(audio[:, channel] * 32768), rate, RATE))

    def write(self, path: str | Path) -> None:
        soundfile.write(path, self.samples, RATE, "PCM_16")

    def labelled(self, text: str, spans_s: Iterable[Iterable[float]] = ()) -> Self:
        """Return a copy with the words of `text`, distributed by length over the sound in `spans_s`.

        `spans_s` has (start, end) pairs, and defaults to all of the speech.
        """
        peaks = np.abs(_split_blocks(self.samples, 0.01).astype(float)).max(axis=1)
        speech_frames = []
        spans = [tuple(span) for span in spans_s] or find_speech_in_noise(self.samples)
        for start, end in spans or [(0, self.duration_s)]:
            frames = np.arange(len(peaks))[round(start * 100) : round(end * 100)]
            if len(frames):
                speech_frames += list(frames[peaks[frames] > np.percentile(peaks[frames], 95) / 8])
        speech_times_s = np.array(speech_frames) / 100
        word_texts = text.split()
        if not word_texts or not len(speech_times_s):
            return replace(self, words=())
        character_offsets = np.cumsum([0, *(len(word) + 1 for word in word_texts)])
        boundaries = character_offsets * len(speech_times_s) // character_offsets[-1]
        words = []
        for word, first, last in zip(word_texts, boundaries, boundaries[1:], strict=False):
            times = speech_times_s[first : max(last, first + 1)]
            # A word never spans a pause: it keeps its longest contiguous part.
            part = max(np.split(times, np.flatnonzero(np.diff(times) > 0.1) + 1), key=len)
            words.append(Word(word, float(part[0]), float(part[-1]) + 0.01))
        return replace(self, words=tuple(words))

    def pause_after(self, words: int, seconds: float) -> Speech:
        """Return a copy with `seconds` of silence after the first `words` words."""
        split_index = round(self.words[words].start_s * RATE)
        remaining_words = tuple(word.with_offset(-split_index / RATE) for word in self.words[words:])
        before = Speech(_apply_fades(self.samples[:split_index]), self.words[:words])
        return (
            before
            + Speech.silence(seconds)
            + Speech(_apply_fades(self.samples[split_index:]), remaining_words)
        )

    def with_noise(self, level_dbfs: float, seed: int = 0) -> Self:
        """Return a copy with white noise added at `level_dbfs`."""
        noise = np.random.default_rng(seed).normal(0, 32768 * 10 ** (level_dbfs / 20), len(self.samples))
        return replace(self, samples=_to_samples(self.samples + noise))

    def __add__(self, other: Speech) -> Speech:
        appended_words = tuple(word.with_offset(self.duration_s) for word in other.words)
        return Speech(np.concatenate([self.samples, other.samples]), self.words + appended_words)


def speak(text: str) -> Speech:
    """Return the recording of `text` if it is in `LINES`, or else synthesize it with espeak-ng."""
    if text in _WORD_TIMES_BY_LINE:
        return _load_line(text)
    if (synthesis := espeak.synthesize(text)) is None:
        raise TurntapeError(
            f"Speaking {text!r} needs espeak-ng. Install it, or give a WAV or one of turntape.testing.LINES."
        )
    samples = resample(synthesis.samples, synthesis.rate, RATE)
    if (span := find_sound_span(samples)) is None:
        raise TurntapeError(f"There is nothing to say in {text!r}. Give some words.")
    # espeak-ng merges some short words, and reports only the first.
    starts_by_offset = {
        offset: start_s for offset, start_s in synthesis.word_starts_s.items() if 0 <= offset < len(text)
    }
    starts_by_offset[len(text)] = span[1]
    tokens = list(re.finditer(r"\S+", text))
    starts = np.interp(
        [token.start() for token in tokens], sorted(starts_by_offset), sorted(starts_by_offset.values())
    )
    words = []
    for token, start, end in zip(tokens, starts, [*starts[1:], span[1]], strict=True):
        first, last = find_sound_span(samples[round(start * RATE) : round(end * RATE)]) or (0, end - start)
        words.append(Word(token[0], float(start + first), float(start + last)))
    return Speech(samples, tuple(words))


def generate_speech_like_audio(
    text: str, rate: int, seconds_per_character: float
) -> tuple[Samples, list[Word]]:
    """Return speech-like audio with the duration of `text`, audible from its first millisecond."""
    voiced = _load_voiced_samples(rate)
    pieces = []
    words = []
    at_s = 0.0
    for word in text.split():
        length = round((len(word) + 1) * seconds_per_character * rate)
        onset = zlib.crc32(word.encode()) % (len(voiced) // 2)
        onset += int(np.argmax(np.abs(voiced[onset:]) > 8 * AUDIBLE_LEVEL))
        pieces.append(voiced.take(range(onset, onset + length), mode="wrap"))
        words.append(Word(word, at_s, at_s + length / rate))
        at_s += length / rate
    return np.concatenate(pieces or [voiced[:0]]), words


def resample(samples: Samples, rate: int, new_rate: int) -> Samples:
    if rate == new_rate:
        return samples
    # Resample floats, because soxr dithers integers, which would add noise to silence.
    return _to_samples(soxr.resample(samples.astype(np.float32), rate, new_rate))


def find_audible_indices(samples: Samples) -> NDArray[np.intp]:
    """Return the indices of the samples above -40 dBFS."""
    return np.flatnonzero((samples >= AUDIBLE_LEVEL) | (samples <= -AUDIBLE_LEVEL))


def find_sound_span(samples: Samples) -> tuple[float, float] | None:
    """Return the times of the first and last sample above -40 dBFS, or None if there is none."""
    indices = find_audible_indices(samples)
    return (int(indices[0]) / RATE, int(indices[-1] + 1) / RATE) if len(indices) else None


def find_speech_in_noise(samples: Samples) -> list[tuple[float, float]] | None:
    """Return the spans of speech in audio that has a noise floor, or None for audio without one.

    A fixed threshold is exact on synthetic speech, and independent of the recorder. It fails in noise.
    """
    levels = _split_blocks(samples, 0.01).std(axis=1, dtype=np.float32)
    if len(levels) < _NOISE_BLOCKS:
        return None
    windows = np.lib.stride_tricks.sliding_window_view(levels, _NOISE_BLOCKS)
    is_noise = (windows.min(axis=1) > _MIN_NOISE_LEVEL) & (windows.max(axis=1) < levels.max() / 3)
    if not is_noise.any():
        return None
    return [(segment.start_s, segment.end_s) for segment in select_foreground(detect_speech(samples, RATE))]


def find_speech_span(samples: Samples) -> tuple[float, float] | None:
    """Return the start and end of the speech in `samples`, with or without noise."""
    if spans := find_speech_in_noise(samples):
        return spans[0][0], spans[-1][1]
    return find_sound_span(samples)


@cache
def _load_line(text: str) -> Speech:
    words = (Word(word, *times) for word, times in zip(text.split(), _WORD_TIMES_BY_LINE[text], strict=True))
    return Speech(Speech.read(CLIPS_DIRECTORY / f"{LINES.index(text)}.ogg").samples, tuple(words))


@cache
def _load_voiced_samples(rate: int) -> Samples:
    blocks = _split_blocks(np.concatenate([_load_line(text).samples for text in LINES[:4]]), 0.02)
    return resample(blocks[np.abs(blocks).max(axis=1) > 6 * AUDIBLE_LEVEL].ravel(), RATE, rate)


def _split_blocks(samples: Samples, seconds: float) -> Samples:
    size = round(seconds * RATE)
    return samples[: len(samples) // size * size].reshape(-1, size)


def _apply_fades(samples: Samples) -> Samples:
    positions = np.arange(len(samples))
    return _to_samples(samples * np.minimum(1, np.minimum(positions, positions[::-1]) / _FADE_SAMPLES))


def _to_samples(values: NDArray[Any]) -> Samples:
    return np.asarray(np.clip(np.rint(values), -32768, 32767), np.int16)
