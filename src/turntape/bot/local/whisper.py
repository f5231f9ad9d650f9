"""Speech to text with Whisper, on CTranslate2."""

import json
import math
from typing import Any

import ctranslate2
import numpy as np
import soxr
from faster_whisper.feature_extractor import FeatureExtractor
from numpy.typing import NDArray
from tokenizers import Tokenizer

from turntape.bot.local import convert, files
from turntape.core.errors import TurntapeError

SAMPLE_RATE = 16_000
FULL_WINDOW_S = 30
MIN_WINDOW_S = 8
PADDING_S = 2
MIN_LOG_PROBABILITY = -1.0  # Whisper's own threshold for a retry.
MAX_TOKENS_PER_SECOND = 10


class Whisper:
    """Transcribes speech, and encodes only the part of the 30 s window that contains it.

    For a short turn, most of the time would go to the padding, but with a shorter window Whisper repeats
    itself. So the rest of the window is filled from a precomputed encoding of silence.
    """

    def __init__(self, name: str, thread_count: int) -> None:
        directory = files.get_converted_model_directory(
            name, "TURNTAPE_LOCAL_STT_MODEL", convert.WHISPER_FILES, convert.convert_whisper
        )
        with files.report_load_errors(directory):
            self._model = ctranslate2.models.Whisper(
                str(directory), compute_type="int8", intra_threads=thread_count
            )
            self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
            config = json.loads((directory / convert.SOURCE_CONFIG_FILE).read_bytes())
        self._feature_extractor = FeatureExtractor(feature_size=config["num_mel_bins"])
        self._name = name
        self._silence_encoding = self._encode(np.zeros(0, np.float32), FULL_WINDOW_S)

    def transcribe(self, pcm: bytes, sample_rate: int, language: str) -> str:
        samples = np.divide(np.frombuffer(pcm, np.int16), 32768, dtype=np.float32)
        if sample_rate != SAMPLE_RATE:
            samples = soxr.resample(samples, sample_rate, SAMPLE_RATE)
        prompt = self._build_prompt(language)
        return " ".join(
            filter(None, (self._transcribe_window(part, prompt) for part in split_into_windows(samples)))
        )

    def _build_prompt(self, language: str) -> list[str]:
        if not self._model.is_multilingual and language == "en":
            return ["<|startoftranscript|>", "<|notimestamps|>"]
        is_known = len(language) <= 3 and self._tokenizer.token_to_id(f"<|{language}|>") is not None
        if not (is_known and self._model.is_multilingual):
            raise TurntapeError(
                f"{self._name} does not know the language {language!r}. "
                "Set TURNTAPE_LOCAL_LANGUAGE to a code such as en or de."
            )
        return ["<|startoftranscript|>", f"<|{language}|>", "<|transcribe|>", "<|notimestamps|>"]

    def _transcribe_window(self, samples: NDArray[np.float32], prompt: list[str]) -> str:
        window_s = min(FULL_WINDOW_S, max(MIN_WINDOW_S, math.ceil(len(samples) / SAMPLE_RATE) + PADDING_S))
        result = self._decode(samples, prompt, window_s)
        if result.scores[0] < MIN_LOG_PROBABILITY and window_s < FULL_WINDOW_S and not _is_noise(result):
            result = self._decode(samples, prompt, FULL_WINDOW_S)
        return "" if _is_noise(result) else str(self._tokenizer.decode(result.sequences_ids[0])).strip()

    def _decode(self, samples: NDArray[np.float32], prompt: list[str], window_s: int) -> Any:
        speech = self._encode(samples, window_s)
        window = np.concatenate([speech, self._silence_encoding[:, speech.shape[1] :]], axis=1)
        max_tokens = 8 + int(len(samples) / SAMPLE_RATE * MAX_TOKENS_PER_SECOND)
        return self._model.generate(
            ctranslate2.StorageView.from_array(window),
            [prompt],
            beam_size=1,
            max_length=min(448, 2 * max_tokens),  # It writes half of max_length at most.
            return_scores=True,
            return_no_speech_prob=True,
        )[0]

    def _encode(self, samples: NDArray[np.float32], window_s: int) -> NDArray[np.float32]:
        padded = np.pad(samples, (0, window_s * SAMPLE_RATE - len(samples)))
        features = np.ascontiguousarray(self._feature_extractor(padded, padding=0)[None], np.float32)
        return np.array(self._model.encode(ctranslate2.StorageView.from_array(features)))


def _is_noise(result: Any) -> bool:
    """Return True for non-speech, which Whisper transcribes as "you" or "Thank you."."""
    is_low_confidence = result.scores[0] < MIN_LOG_PROBABILITY
    return bool(result.no_speech_prob > (0.6 if is_low_confidence else 0.8))


def split_into_windows(samples: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Split `samples` into windows of at most 30 s, each at the quietest block near its end."""
    max_samples = FULL_WINDOW_S * SAMPLE_RATE
    search_samples = 5 * SAMPLE_RATE
    block_samples = SAMPLE_RATE // 10
    windows = []
    while len(samples) > max_samples:
        levels = (
            np.abs(samples[max_samples - search_samples : max_samples]).reshape(-1, block_samples).sum(axis=1)
        )
        split_index = max_samples - search_samples + int(levels.argmin()) * block_samples + block_samples // 2
        windows.append(samples[:split_index])
        samples = samples[split_index:]
    return [*windows, samples]
