"""`/api/socket`: the page's fallback if WebRTC cannot connect, as with no network or in a tunnel.

The caller first sends a `Hello`. After that, binary messages are 16-bit mono audio at its sample rate, and
text messages are those of the data channel.
"""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

import numpy as np
from av import AudioFrame, AudioResampler
from fastapi import APIRouter, HTTPException, WebSocket, WebSocketDisconnect
from pipecat.frames import frames
from pipecat.processors.frame_processor import FrameProcessorSetup
from pipecat.runner.types import WebSocketRunnerArguments
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pydantic import BaseModel, Field

from turntape.bot.call_manager import BOT_FAILED_MESSAGE, CallManager
from turntape.bot.transports import channel

PATH = "/api/socket"
HELLO_TIMEOUT_S = 5
MAX_AUDIO_AHEAD_S = 10


class Hello(BaseModel):
    sample_rate: int = Field(ge=8_000, le=192_000)
    request_data: Any = None


async def send_message(websocket: WebSocket, message: object) -> None:
    with suppress(RuntimeError, WebSocketDisconnect):  # One side has already closed the socket.
        await websocket.send_json(message)


async def close_websocket(websocket: WebSocket, code: int = 1000, reason: str = "") -> None:
    with suppress(RuntimeError, WebSocketDisconnect):
        await websocket.close(code, reason[:120])


def _resample(resampler: AudioResampler, pcm: bytes, sample_rate: int) -> bytes:
    frame = AudioFrame.from_ndarray(np.frombuffer(pcm, np.int16)[None], layout="mono")
    frame.sample_rate = sample_rate
    return b"".join(resampled.to_ndarray().tobytes() for resampled in resampler.resample(frame))


class _Serializer(FrameSerializer):
    def __init__(self, websocket: WebSocket) -> None:
        super().__init__()
        self._websocket = websocket
        self._caller_rate: int = websocket.state.sample_rate
        self._limiter = channel.MessageLimiter()
        self._audio_end_time = time.monotonic()
        self._output_resampler = AudioResampler("s16", "mono", self._caller_rate)

    async def setup(self, setup: FrameProcessorSetup) -> None:  # type: ignore[override]
        self._pipeline_rate = setup.audio_in_sample_rate
        self._input_resampler = AudioResampler("s16", "mono", self._pipeline_rate)

    async def serialize(self, frame: frames.Frame) -> str | bytes | None:
        if isinstance(frame, frames.OutputAudioRawFrame):
            return _resample(self._output_resampler, frame.audio, frame.sample_rate)
        if isinstance(frame, frames.OutputTransportMessageFrame | frames.OutputTransportMessageUrgentFrame):
            return json.dumps(channel.hide_raw_error(frame.message))
        return None

    async def deserialize(self, data: str | bytes) -> frames.Frame | None:
        try:
            return (
                self._deserialize_audio(data)
                if isinstance(data, bytes)
                else await self._deserialize_message(data)
            )
        except channel.LimitExceededError as error:
            await send_message(self._websocket, channel.create_error_message(str(error), fatal=True))
            raise  # The transport logs it, and ends the call.

    def _deserialize_audio(self, pcm: bytes) -> frames.Frame | None:
        self._audio_end_time += max(len(pcm) / 2 / self._caller_rate, 0.002)  # Empty messages count too.
        if self._audio_end_time > time.monotonic() + MAX_AUDIO_AHEAD_S:
            raise channel.LimitExceededError(
                f"The audio is more than {MAX_AUDIO_AHEAD_S} s ahead of the clock."
            )
        if len(pcm) % 2:
            raise channel.LimitExceededError("An audio message must contain complete 16-bit samples.")
        pcm = pcm and _resample(self._input_resampler, pcm, self._caller_rate)
        return frames.InputAudioRawFrame(pcm, self._pipeline_rate, 1) if pcm else None

    async def _deserialize_message(self, text: str) -> frames.Frame | None:
        self._limiter.check_message(text)
        if message := channel.parse_message(text):
            return frames.InputTransportMessageFrame(message=message)
        await send_message(self._websocket, channel.MALFORMED_MESSAGE_REPLY)
        return None


def create_transport(websocket: WebSocket) -> FastAPIWebsocketTransport:
    params = FastAPIWebsocketParams(
        audio_in_enabled=True, audio_out_enabled=True, serializer=_Serializer(websocket)
    )
    return FastAPIWebsocketTransport(websocket, params)


class WebSocketEndpoint:
    def __init__(self, call_manager: CallManager) -> None:
        self._call_manager = call_manager
        self.router = APIRouter()
        self.router.add_api_websocket_route(PATH, self.handle_call)

    async def handle_call(self, websocket: WebSocket) -> None:
        await websocket.accept()
        try:
            with self._call_manager.reserve_slot():
                hello = await self._receive_hello(websocket)
                websocket.state.sample_rate = hello.sample_rate
                runner_args = WebSocketRunnerArguments(websocket, "websocket", body=hello.request_data or {})
                call = self._call_manager.start_call(runner_args)
            await send_message(
                websocket, {"label": "turntape", "type": "answer", "session_id": runner_args.session_id}
            )
            await asyncio.wait([call])
            if not call.cancelled() and not call.result():
                raise HTTPException(500, BOT_FAILED_MESSAGE)
        except HTTPException as refusal:
            await send_message(websocket, channel.create_error_message(refusal.detail, fatal=True))
        await close_websocket(websocket)

    @staticmethod
    async def _receive_hello(websocket: WebSocket) -> Hello:
        try:
            return Hello.model_validate_json(
                await asyncio.wait_for(websocket.receive_text(), HELLO_TIMEOUT_S)
            )
        except KeyError, TimeoutError, ValueError, WebSocketDisconnect:
            raise HTTPException(
                400, f'Open with {{"sample_rate": 48000}} within {HELLO_TIMEOUT_S} s.'
            ) from None
