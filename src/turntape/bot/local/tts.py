"""A Pipecat TTS service that runs Piper locally."""

import asyncio
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from pipecat.frames.frames import Frame, TTSAudioRawFrame
from pipecat.services.settings import TTSSettings

from turntape.bot.fast import compat
from turntape.bot.local.model_cache import ModelCache
from turntape.bot.local.settings import get_local_settings
from turntape.bot.tts.errors import Cause, SynthesisError
from turntape.bot.tts.word_times import EstimatingTTSService
from turntape.core.settings import Settings

if TYPE_CHECKING:
    from turntape.bot.local.piper import Piper

PIPER_NOTICE = "The local voice runs on piper-tts, which is licensed under the GPL (version 3 or later)."
_KEEPALIVE_INTERVAL_S = 0.5


def _load_model(name: str, thread_count: int) -> Piper:
    from turntape.bot.local.piper import Piper

    return Piper(name, thread_count)


models = ModelCache("tts", _load_model, "piper_tts", "safetensors")


def prepare_tts(settings: Settings | None = None) -> str:
    """Load and warm up the voice, and return its name."""
    local_settings = get_local_settings(settings)
    models.get(local_settings.local_voice, local_settings.local_threads).speak("Hello.", 24_000)
    return local_settings.local_voice


class LocalTTSService(EstimatingTTSService):
    """Runs Piper on each sentence or clause."""

    turntape_provider = "local"

    def __init__(self, *, turntape_settings: Settings | None = None, **kwargs: Any) -> None:
        local_settings = get_local_settings(turntape_settings)
        settings = TTSSettings(model="piper", voice=local_settings.local_voice, language=None)
        super().__init__(push_start_frame=True, push_stop_frames=True, settings=settings, **kwargs)
        self._thread_count = local_settings.local_threads

    def can_generate_metrics(self) -> bool:
        return True

    async def run_tts(self, text: str, context_id: str) -> AsyncGenerator[Frame | None]:
        if self.has_failed(context_id):  # With a sentence missing, the rest could mean something else.
            return
        await self.start_tts_usage_metrics(text)
        sample_rate = self.sample_rate
        keepalive = asyncio.create_task(self._send_keepalives(context_id))
        try:
            voice_name = str(compat.get_service_settings(self).voice)
            audio = await models.run(
                voice_name, self._thread_count, lambda voice: voice.speak(text, sample_rate)
            )
        except Exception as error:
            failure = SynthesisError(Cause.SERVER, f"The local voice failed: {error}")
            await self.report_error(failure, [context_id])
            return
        finally:
            keepalive.cancel()
        await self.stop_ttfb_metrics()
        if audio:
            yield TTSAudioRawFrame(audio, sample_rate, 1, context_id=context_id)
            estimator = self.get_estimator(context_id)
            estimator.add_text(text)
            estimator.audio_s += len(audio) / 2 / sample_rate
            await estimator.complete_segment()

    async def _send_keepalives(self, context_id: str) -> None:
        """Pipecat 1.15 ends a context after 3 s with no audio, and then drops the words that follow."""
        while True:
            self.keep_context_alive(context_id)
            await asyncio.sleep(_KEEPALIVE_INTERVAL_S)

    async def flush_audio(self, context_id: str | None = None) -> None:
        # Pipecat ends the context itself only if the last run_tts yielded audio.
        if context_id and self.has_failed(context_id):
            await self.end_context(context_id)
