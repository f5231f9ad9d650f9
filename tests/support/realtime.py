"""A loopback OpenAI Realtime API that detects turns by level, and sends the transcript after the reply."""

import asyncio
import base64
import json

import numpy as np
from aiohttp import web

from turntape.caller.speech import find_audible_indices, generate_speech_like_audio

RATE = 24000
QUESTION = "What is your name?"
ANSWER = "I am Tape."
USAGE = {
    "input_tokens": 120,
    "output_tokens": 40,
    "total_tokens": 160,
    "input_token_details": {"text_tokens": 100, "audio_tokens": 20},
    "output_token_details": {"text_tokens": 10, "audio_tokens": 30},
}


async def handle_realtime_session(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)

    async def send_event(kind, **fields):
        await socket.send_json({"type": kind, "event_id": "e", **fields})

    async def send_response_created():
        await send_event("response.created", response={"status": "in_progress", "output": []})

    async def send_response_done():
        await send_event("response.done", response={"status": "completed", "output": [], "usage": USAGE})

    async def call_tool():
        await send_response_created()
        call = {"call_id": "c1", "arguments": "{}"}
        await send_event(
            "conversation.item.added", item={"type": "function_call", "name": "look_up_name", **call}
        )
        await send_event(
            "response.function_call_arguments.done", response_id="r1", item_id="f", output_index=0, **call
        )
        await asyncio.sleep(0.05)  # A fast tool returns its result before response.done.
        await send_response_done()

    async def send_answer():
        await send_response_created()
        await asyncio.sleep(0.3)
        await send_event("conversation.item.added", item={"id": "a", "type": "message", "role": "assistant"})
        part = {"response_id": "r2", "item_id": "a", "output_index": 0, "content_index": 0}
        audio = base64.b64encode(generate_speech_like_audio(ANSWER, RATE, 0.06)[0].tobytes()).decode()
        await send_event("response.output_audio_transcript.delta", delta=ANSWER, **part)
        await send_event("response.output_audio.delta", delta=audio, **part)
        await send_response_done()
        await asyncio.sleep(0.2)
        transcribed = {"item_id": "u", "content_index": 0, "transcript": QUESTION}
        await send_event("conversation.item.input_audio_transcription.completed", **transcribed)

    await send_event("session.created", session={})
    silent_frame_count = None
    async for message in socket:
        match json.loads(message.data):
            case {"type": "session.update"}:
                await send_event("session.updated", session={})
            case {"type": "response.create"}:
                await send_answer()
            case {"type": "input_audio_buffer.append", "audio": audio}:
                if len(find_audible_indices(np.frombuffer(base64.b64decode(audio), np.int16))):
                    if silent_frame_count is None:
                        await send_event("input_audio_buffer.speech_started", audio_start_ms=0, item_id="u")
                    silent_frame_count = 0
                elif silent_frame_count is not None and (silent_frame_count := silent_frame_count + 1) == 15:
                    silent_frame_count = None
                    await send_event("input_audio_buffer.speech_stopped", audio_end_ms=0, item_id="u")
                    await call_tool()
    return socket
