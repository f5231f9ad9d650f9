"""Trims a response's leading silence, and delays its start while the caller resumes speaking."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pipecat.frames.frames import (
    BotStartedSpeakingFrame,
    BotStoppedSpeakingFrame,
    Frame,
    TTSAudioRawFrame,
    TTSStoppedFrame,
)
from pipecat.services.tts_service import TTSService
from pipecat.utils.context.word_timestamp_tracker import WordTimestamp

from turntape.bot.fast.hooks import require_attributes, wrap_method
from turntape.bot.fast.pauses import PauseDetector

_MAX_SILENT_AMPLITUDE = 33  # -60 dBFS, well below the softest "f" or "h".
_LEAD_IN_S = 0.005
_MAX_TRIMMED_S = 1.0
# The VAD needs about 250 ms to detect speech. Its interruption then drops the response before playback.
_MAX_HOLD_S = 0.4
_POLL_INTERVAL_S = 0.01


@dataclass
class _ResponseStart:
    context_id: str
    trimmed_s: float = 0.0
    has_started: bool = False
    last_silent_frame: TTSAudioRawFrame | None = None
    pending_words: list[WordTimestamp] = field(default_factory=list)


class ResponseStartFilter:
    def __init__(self, tts: TTSService, pause_detector: PauseDetector | None) -> None:
        require_attributes(tts, "create_audio_context", "append_to_audio_context", "get_audio_contexts")
        self._tts = tts
        self._pause_detector = pause_detector
        self._is_bot_speaking = False
        self._response_start: _ResponseStart | None = None
        tts.add_event_handler("on_before_process_frame", self._on_frame)
        wrap_method(tts, "create_audio_context")(self._create_audio_context)
        wrap_method(tts, "append_to_audio_context")(self._append_to_audio_context)

    def _on_frame(self, _: TTSService, frame: Frame) -> None:
        if isinstance(frame, BotStartedSpeakingFrame | BotStoppedSpeakingFrame):
            self._is_bot_speaking = isinstance(frame, BotStartedSpeakingFrame)

    async def _create_audio_context(self, create: Any, context_id: str) -> None:
        # Silence after earlier bot speech is the pause between two utterances, so it is not trimmed.
        if not self._is_bot_speaking and not self._tts.get_audio_contexts():
            self._response_start = _ResponseStart(context_id)
        await create(context_id)

    async def _append_to_audio_context(self, append: Any, context_id: str | None, frame: Any) -> None:
        start = self._response_start
        if start is None or start.context_id != context_id:
            await append(context_id, frame)
            return
        items = [frame] if start.has_started else await self._filter_leading_frame(start, frame)
        for item in items:
            if isinstance(item, WordTimestamp):
                item = replace(item, timestamp=max(0.0, item.timestamp - start.trimmed_s))
            await append(context_id, item)

    async def _filter_leading_frame(self, start: _ResponseStart, frame: Any) -> list[Any]:
        """Return the items to append now. Word times count from the first sound, so words wait for it."""
        if isinstance(frame, WordTimestamp):
            start.pending_words.append(frame)
            return []
        if isinstance(frame, TTSAudioRawFrame):
            if not _trim_silence(start, frame):
                start.last_silent_frame = frame
                return []
            start.has_started = True
            await self._wait_while_caller_resumes()
            return [frame, *start.pending_words]
        if frame is None or isinstance(frame, TTSStoppedFrame):
            start.has_started = True  # Pipecat treats a response with no audio as a service failure.
            return [*filter(None, [start.last_silent_frame]), *start.pending_words, frame]
        return [frame]

    async def _wait_while_caller_resumes(self) -> None:
        deadline = time.monotonic() + _MAX_HOLD_S
        while self._pause_detector and self._pause_detector.has_resumed and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_INTERVAL_S)


def _trim_silence(start: _ResponseStart, frame: TTSAudioRawFrame) -> bool:
    """Remove the leading silence of `frame`. Return False if it is entirely silent."""
    if start.trimmed_s >= _MAX_TRIMMED_S:
        return True
    samples = np.frombuffer(frame.audio, np.int16, count=len(frame.audio) // 2)
    is_audible = (samples > _MAX_SILENT_AMPLITUDE) | (samples < -_MAX_SILENT_AMPLITUDE)
    if not is_audible.any():
        start.trimmed_s += frame.num_frames / frame.sample_rate
        return False
    trimmed_count = max(
        0, int(is_audible.argmax()) // frame.num_channels - round(_LEAD_IN_S * frame.sample_rate)
    )
    frame.audio = frame.audio[trimmed_count * frame.num_channels * 2 :]
    frame.num_frames -= trimmed_count
    start.trimmed_s += trimmed_count / frame.sample_rate
    return True
