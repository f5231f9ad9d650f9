"""Recognizes known speech in an audio stream, and never returns a word before receiving its audio.

A Viterbi search aligns the stream's spectra with those of the known speech. It can warp time and skip
frames, so it tolerates codecs, resampling, gain and packet loss.
"""

import hashlib
from collections import deque
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from turntape.caller.speech import RATE, Samples, Speech, Word

Floats = NDArray[np.float32]

HOP_S = 0.01
_WINDOW_S = 0.03
_BAND_COUNT = 24
_MIN_SIMILARITY = 0.62  # A frame supports a match only above this cosine similarity.
_ENTRY_COST = 2.5
_WARP_COST = 0.35
_SILENCE_LEVEL_DB = -80
_MAX_ATTENUATION_DB = 18  # Speech this far below its learned level counts as background speech.
_MAX_MISSING_S = 0.03  # A word is complete if at most this much is missing.
_MAX_MATCH_COUNT = 6000
_MAX_SILENCE_IN_WORD_S = 0.3  # An aligner may label a short pause as part of the next word.
_PAUSE_DEPTH_DB = 30  # Below the recent peak level.
_NOISE_MARGIN_DB = 9  # Above the recent minimum level.


@cache
def _build_filters(rate: int) -> tuple[Floats, Floats]:
    """Return the analysis window, and the mel filters for the telephone band."""
    size = round(_WINDOW_S * rate)
    mels = np.log1p(np.fft.rfftfreq(size, 1 / rate) / 700)
    centres, step = np.linspace(np.log1p(200 / 700), np.log1p(3400 / 700), _BAND_COUNT, retstep=True)
    bands = np.maximum(0, 1 - np.abs(mels - centres[:, None]) / step)
    return (np.hanning(size) / (32768 * size / 4)).astype(np.float32), bands.astype(np.float32)


def _compute_spectra(samples: Samples, rate: int) -> tuple[Floats, Floats]:
    """Return each frame's spectral shape as a unit vector, and its level in dB."""
    window, bands = _build_filters(rate)
    frames = sliding_window_view(samples, len(window))[:: round(HOP_S * rate)]
    # einsum, because BLAS would start threads that busy-wait beside the call being measured.
    power = np.einsum("fk,bk->fb", np.abs(np.fft.rfft(frames * window)) ** 2, bands) + 1e-12
    total = power.sum(axis=1, keepdims=True)
    shape = np.diff(np.log(power + total * 3e-4), axis=1)
    shape -= shape.mean(axis=1, keepdims=True)
    shape /= np.linalg.norm(shape, axis=1, keepdims=True) + 1e-6
    return shape.astype(np.float32), 10 * np.log10(total[:, 0])


@dataclass(frozen=True)
class Vocabulary:
    """The spectral frames of all known speech, concatenated."""

    shapes: Floats
    levels: Floats
    weights: Floats
    entry_costs: Floats
    words: tuple[Word, ...] = ()
    digests: frozenset[bytes] = frozenset()

    @classmethod
    def create_empty(cls) -> Vocabulary:
        empty_array = np.zeros(0, np.float32)
        return cls(np.zeros((_BAND_COUNT - 1, 0), np.float32), empty_array, empty_array, empty_array)

    def with_speech(self, speech: Speech) -> Vocabulary:
        digest = hashlib.sha256(speech.samples.tobytes()).digest()
        if digest in self.digests or not speech.words:
            return self
        margin = round(_WINDOW_S * RATE)
        shapes, levels = _compute_spectra(np.pad(speech.samples, (margin // 2, 3 * margin)), RATE)
        weights = np.clip((levels - np.percentile(levels, 95) + 35) / 20, 0, 1).astype(np.float32)
        # A barrier: these frames match nothing, so that no match continues into the next speech.
        weights[-4:] = 100
        entry_costs = np.full(len(weights), np.inf, np.float32)
        word_start_frames = [min(round(word.start_s / HOP_S), len(weights) - 5) for word in speech.words]
        entry_costs[word_start_frames] = _ENTRY_COST
        shapes[-4:] = 0
        return Vocabulary(
            np.ascontiguousarray(np.hstack([self.shapes, shapes.T])),
            np.concatenate([self.levels, levels], dtype=np.float32),
            np.concatenate([self.weights, weights]),
            np.concatenate([self.entry_costs, entry_costs]),
            self.words + tuple(word.with_offset(len(self.weights) * HOP_S) for word in speech.words),
            self.digests | {digest},
        )


class _Match(NamedTuple):
    """Aligns the stream's frames `start` to `end` with the vocabulary's frames `first` to `last`."""

    start: int
    end: int
    first: int
    last: int


class Recognizer:
    """Recognizes one audio stream. Times are seconds of received audio."""

    def __init__(self, vocabulary: Vocabulary, rate: int) -> None:
        self.received_s = 0.0
        self._sound_s = 0.0
        self._voice_s = 0.0
        self._rate = rate
        self._unprocessed = np.zeros(round(_WINDOW_S * rate / 2), np.int16)
        self._frame_index = 0
        self._levels: deque[float] = deque(maxlen=150)
        self._matches: deque[_Match] = deque(maxlen=_MAX_MATCH_COUNT)
        self._best_score = 0.0
        self._taken_s = 0.0
        self._taken_letters = 0
        self._vocabulary = Vocabulary.create_empty()
        self._scores = np.zeros(0)
        self._origins = np.zeros(0, np.int64)
        self.set_vocabulary(vocabulary)

    @property
    def last_sound_s(self) -> float:
        """The end of the last speech. Noise counts only as far as it could be the decay of a word."""
        return min(self._sound_s, self._matches[-1].end * HOP_S + 0.15) if self._matches else 0.0

    def has_paused(self, duration_s: float) -> bool:
        """True if words are pending, the last is complete, and `duration_s` without voice has followed it.

        A silence inside a word, such as the closure before a "t", is not a pause.
        """
        analyzed_s = (self._frame_index - 1) * HOP_S
        silence_start_s = analyzed_s - duration_s + HOP_S / 10
        if min(self._voice_s, self.last_sound_s) > silence_start_s:
            return False
        words = self._decode_words()
        return bool(words) and words[-1].end_s <= silence_start_s and bool(self.peek_words())

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Continue with `vocabulary`, which must extend the current one."""
        if added_frame_count := len(vocabulary.weights) - len(self._scores):
            self._vocabulary = vocabulary
            self._scores = np.pad(self._scores, (0, added_frame_count), constant_values=-np.inf)
            self._origins = np.pad(self._origins, (0, added_frame_count))

    def process_audio(self, samples: Samples) -> None:
        self.received_s += len(samples) / self._rate
        self._unprocessed = np.concatenate([self._unprocessed, samples])
        if len(self._unprocessed) < round(_WINDOW_S * self._rate):
            return
        shapes, levels = _compute_spectra(self._unprocessed, self._rate)
        self._unprocessed = self._unprocessed[len(levels) * round(HOP_S * self._rate) :]
        for shape, level in zip(shapes, levels, strict=True):
            self._levels.append(float(level))
            if level > max(_SILENCE_LEVEL_DB, min(self._levels) + 6):
                self._sound_s = self._frame_index * HOP_S
            if level > max(max(self._levels) - _PAUSE_DEPTH_DB, min(self._levels) + _NOISE_MARGIN_DB):
                self._voice_s = self._frame_index * HOP_S
            if self._frame_index * HOP_S - self._sound_s < _MAX_SILENCE_IN_WORD_S:
                self._advance_search(shape, float(level))
            else:
                self._scores.fill(-np.inf)
            self._frame_index += 1

    def peek_words(self) -> list[Word]:
        """Return the pending words. An incomplete word has only its first letters."""
        return [word for word, _ in self._get_pending_words()]

    def take_words(self) -> list[Word]:
        """Return and consume the pending words. The rest of an incomplete word becomes a separate word."""
        pending = self._get_pending_words()
        if pending:
            word, self._taken_letters = pending[-1]
            self._taken_s = word.start_s if self._taken_letters else word.end_s
        return [word for word, _ in pending]

    def _advance_search(self, shape: Floats, level: float) -> None:
        vocabulary = self._vocabulary
        previous_scores = self._scores
        origins = self._origins
        if not len(previous_scores):
            return
        source = np.arange(len(previous_scores))
        scores = previous_scores - _WARP_COST
        best_source = source.copy()
        for step, cost in ((1, 0), (2, _WARP_COST), (3, 2 * _WARP_COST)):
            step_scores = previous_scores[:-step] - cost
            np.copyto(best_source[step:], source[:-step], where=step_scores > scores[step:])
            np.maximum(scores[step:], step_scores, out=scores[step:])
        origins = origins[best_source]
        entry_indices = np.flatnonzero(self._best_score - vocabulary.entry_costs.astype(float) > scores)
        scores[entry_indices] = self._best_score - _ENTRY_COST
        origins[entry_indices] = self._frame_index << 32 | entry_indices
        similarity = np.einsum("b,bf->f", shape, vocabulary.shapes) * (
            vocabulary.levels < level + _MAX_ATTENUATION_DB
        )
        scores += vocabulary.weights * (similarity - _MIN_SIMILARITY)
        self._scores = scores
        self._origins = origins
        if scores[last := int(scores.argmax())] > self._best_score:
            self._best_score = float(scores[last])
            start, first = divmod(int(origins[last]), 1 << 32)
            self._matches.append(_Match(start, self._frame_index, first, last))

    def _decode_words(self) -> list[Word]:
        """Return the best hypothesis since the last `take_words`, with each word's full span."""
        words: list[Word] = []
        next_start_frame = self._frame_index + 1
        for match in reversed(self._matches):
            if match.end * HOP_S <= self._taken_s:
                break
            if match.end < next_start_frame:
                words[:0] = self._get_match_words(match, is_latest=next_start_frame > self._frame_index)
                next_start_frame = match.start
        return [word for word in words if (word.start_s + word.end_s) / 2 > self._taken_s]

    def _get_match_words(self, match: _Match, is_latest: bool) -> list[Word]:
        start, end, first, last = (frame * HOP_S for frame in match)
        is_speaking = is_latest and self.received_s - end < 0.1

        def to_stream_time(at_s: float) -> float:
            return float(np.interp(at_s, (first, last), (start, end))) + max(0, at_s - last)

        return [
            Word(word.text, to_stream_time(word.start_s), to_stream_time(word.end_s))
            for word in self._vocabulary.words
            if word.start_s > first - HOP_S
            and last > word.start_s + (0 if is_speaking else 0.3) * (word.end_s - word.start_s)
        ]

    def _get_pending_words(self) -> list[tuple[Word, int]]:
        """Return each pending word with its received letter count, which is 0 for a complete word."""
        pending = []
        # Silence adds no letters.
        sound_end_s = (
            self.last_sound_s if self.received_s - self.last_sound_s > _MAX_MISSING_S else self.received_s
        )
        for index, word in enumerate(self._decode_words()):
            skipped_letters = self._taken_letters if index == 0 and word.start_s < self._taken_s + 0.1 else 0
            if word.end_s <= self.received_s + _MAX_MISSING_S:
                pending.append((replace(word, text=word.text[skipped_letters:]), 0))
                continue
            received_fraction = (sound_end_s - word.start_s) / (word.end_s - word.start_s)
            if (letter_count := int(received_fraction * len(word.text.rstrip(".,?!")))) > skipped_letters:
                pending.append(
                    (
                        Word(word.text[skipped_letters:letter_count], word.start_s, self.received_s),
                        letter_count,
                    )
                )
        return [(word, letter_count) for word, letter_count in pending if word.text]
