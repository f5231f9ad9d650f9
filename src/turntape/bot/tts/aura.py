"""Pipecat's Deepgram Aura service, with estimated word times, and errors handled by `AuraConnection`."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from pipecat.frames.frames import Frame
from pipecat.services.deepgram import tts as pipecat_deepgram

from turntape.bot.tts.aura_connection import AuraConnection
from turntape.bot.tts.errors import SynthesisError
from turntape.bot.tts.word_times import EstimatingTTSService, WordTimeEstimator

_BYTES_PER_SAMPLE = 2
_POLL_INTERVAL_S = 0.05
_LOOKAHEAD_S = 0.1
_IDLE_TIMEOUT_S = 0.5
_MIN_COMPLETE_AUDIO_RATIO = 0.7  # With less, Aura is taken to have text in its buffer still.


class DeepgramTTSService(EstimatingTTSService, pipecat_deepgram.DeepgramTTSService):
    """Times each word as late as possible, since only `Flushed` gives the reply's duration."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._connection: AuraConnection | None = None
        self._timing_task: asyncio.Task[None] | None = None
        self._idle_deadline = math.inf

    async def _websocket_connect(self, uri: str, **kwargs: Any) -> Any:
        connect = partial(super()._websocket_connect, uri, **kwargs)
        self._connection = AuraConnection(
            self, await connect(), connect, self._add_audio, self._complete_reply
        )
        return self._connection

    async def run_tts(self, text: str, context_id: str) -> AsyncGenerator[Frame | None]:
        self.get_estimator(context_id).add_text(text)
        self._idle_deadline = math.inf  # Audio is due.
        async for frame in super().run_tts(text, context_id):
            yield frame

    def _get_active_estimator(self) -> WordTimeEstimator | None:
        return self._estimators.get(self.get_active_audio_context_id() or "")

    def _add_audio(self, audio: bytes) -> None:
        if estimator := self._get_active_estimator():
            estimator.audio_s += len(audio) / _BYTES_PER_SAMPLE / self.sample_rate
            self._idle_deadline = time.monotonic() + _IDLE_TIMEOUT_S
            if self._timing_task is None or self._timing_task.done():
                self._timing_task = self.create_task(self._time_words())

    async def _time_words(self) -> None:
        while estimator := self._get_active_estimator():
            if time.monotonic() < self._idle_deadline:
                await estimator.advance_to(self.get_played_s() + _LOOKAHEAD_S)
            elif estimator.audio_ratio >= _MIN_COMPLETE_AUDIO_RATIO:  # The LLM has stalled.
                await estimator.complete_segment()
            else:
                await estimator.advance_to(math.inf)
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _complete_reply(self) -> None:
        if estimator := self._estimators.pop(self.get_active_audio_context_id() or "", None):
            await estimator.complete_segment()

    async def report_error(self, error: SynthesisError, context_ids: list[str]) -> None:
        for context_id in context_ids:
            if estimator := self._estimators.pop(context_id, None):
                await estimator.advance_to(math.inf)
        await super().report_error(error, context_ids)

    async def on_audio_context_completed(self, context_id: str) -> None:
        if self._connection and not self.get_audio_contexts():
            self._connection.discard_reply()  # It is still open if Pipecat timed out.
        await super().on_audio_context_completed(context_id)

    async def cleanup(self) -> None:
        if self._timing_task:
            await self.cancel_task(self._timing_task)
        await super().cleanup()  # type: ignore[no-untyped-call]
