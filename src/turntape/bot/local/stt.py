"""A Pipecat STT service that runs Whisper locally."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from pipecat.frames.frames import EagerTranscriptionFrame, Frame, TranscriptionFrame
from pipecat.services.settings import STTSettings
from pipecat.services.stt_service import SegmentedSTTService
from pipecat.transcriptions.language import Language
from pipecat.utils.time import time_now_iso8601

from turntape.bot.fast import compat
from turntape.bot.local.model_cache import ModelCache
from turntape.bot.local.settings import get_local_settings
from turntape.core.settings import Settings

if TYPE_CHECKING:
    from turntape.bot.local.whisper import Whisper


def _load_model(name: str, thread_count: int) -> Whisper:
    from turntape.bot.local.whisper import Whisper

    return Whisper(name, thread_count)


models = ModelCache(
    "stt", _load_model, "ctranslate2", "faster_whisper", "ml_dtypes", "safetensors", "tokenizers"
)


def prepare_stt(settings: Settings | None = None) -> str:
    """Load and warm up the STT model, and return its name."""
    local_settings = get_local_settings(settings)
    model = models.get(local_settings.local_stt_model, local_settings.local_threads)
    model.transcribe(bytes(3200), 16_000, local_settings.local_language)
    return local_settings.local_stt_model


@dataclass(frozen=True)
class _EarlyTranscription:
    """A transcription that started at a pause, before the VAD reported the end of speech."""

    pcm: bytes
    text: asyncio.Future[str]

    def covers(self, pcm: bytes | bytearray, sample_rate: int) -> bool:
        """Return True if `pcm` is the transcribed audio followed only by silence."""
        if not pcm.startswith(self.pcm):
            return False
        block_size = sample_rate // 50
        samples = np.frombuffer(bytes(pcm), np.int16, len(pcm) // 2 // block_size * block_size).astype(
            np.float32
        )
        levels = np.sqrt(np.square(samples).reshape(-1, block_size).mean(axis=1))
        covered_levels, added_levels = np.split(levels, [len(self.pcm) // 2 // block_size])
        # Silence is 30 dB below the speech, or in a noisy room, about as loud as the pause was.
        silence_threshold = max(
            covered_levels.max(initial=0) / 32, 2 * covered_levels[-3:].min(initial=32768)
        )
        return bool(len(covered_levels) and added_levels.max(initial=0) <= silence_threshold)


class LocalSTTService(SegmentedSTTService):
    """Runs Whisper on each speech segment that the VAD reports."""

    turntape_provider = "local"

    def __init__(self, *, turntape_settings: Settings | None = None, **kwargs: Any) -> None:
        local_settings = get_local_settings(turntape_settings)
        settings = STTSettings(model=local_settings.local_stt_model, language=local_settings.local_language)
        # Whisper pads for itself, and padding here would count as usage.
        super().__init__(**{"trailing_silence_secs": 0, "ttfs_p99_latency": 1.0, **kwargs}, settings=settings)
        self._thread_count = local_settings.local_threads
        self._early_transcription: _EarlyTranscription | None = None

    @property
    def wants_wav_segments(self) -> bool:
        return False

    def can_generate_metrics(self) -> bool:
        return True

    def language_to_service_language(self, language: Language) -> str:
        return language.value.partition("-")[0]

    async def transcribe_early(self) -> None:
        """Transcribe the buffered audio. If no speech follows, the result is also the final transcript."""
        self._cancel_early_transcription()
        pcm = bytes(compat.get_buffered_audio(self))
        self._early_transcription = _EarlyTranscription(pcm, self._transcribe(pcm))
        self.create_task(self._push_eager_transcript(self._early_transcription))

    async def run_stt(self, audio: bytes) -> AsyncGenerator[Frame | None]:
        await self.start_processing_metrics()
        if (transcription := self._early_transcription) and transcription.covers(audio, self.sample_rate):
            self._early_transcription = None
            text = await transcription.text
        else:
            self._cancel_early_transcription()
            text = await self._transcribe(audio)
        await self.stop_processing_metrics()
        if text:
            yield TranscriptionFrame(text, compat.get_user_id(self), time_now_iso8601())

    async def cleanup(self) -> None:
        self._cancel_early_transcription()
        await super().cleanup()  # type: ignore[no-untyped-call]

    async def _push_eager_transcript(self, transcription: _EarlyTranscription) -> None:
        await asyncio.wait([transcription.text])
        if transcription.text.cancelled() or transcription.text.exception():
            return  # The final transcription reports the error.
        if (
            transcription is self._early_transcription
            and transcription.text.result()
            and transcription.covers(compat.get_buffered_audio(self), self.sample_rate)
        ):
            await self.push_frame(
                EagerTranscriptionFrame(
                    transcription.text.result(), compat.get_user_id(self), time_now_iso8601()
                )
            )

    def _cancel_early_transcription(self) -> None:
        if self._early_transcription:
            self._early_transcription.text.cancel()
        self._early_transcription = None

    def _transcribe(self, pcm: bytes) -> asyncio.Future[str]:
        settings = compat.get_service_settings(self)
        sample_rate = self.sample_rate
        language = str(settings.language)
        return models.run(
            str(settings.model),
            self._thread_count,
            lambda model: model.transcribe(pcm, sample_rate, language),
        )
