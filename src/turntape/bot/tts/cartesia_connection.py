"""A connection to Cartesia that spreads each reply over as many contexts as expiry and retries require.

Cartesia expires a context 1 s after its last audio, and Pipecat uses one context ID for a whole reply. So
Pipecat's ID names a `_Reply` here, and the socket carries the IDs of that reply's successive `_Context`s.
"""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import uuid4

from loguru import logger
from websockets import ConnectionClosed, ConnectionClosedOK
from websockets.asyncio.client import ClientConnection

from turntape.bot.tts.cartesia_errors import parse_error
from turntape.bot.tts.connection import ConnectionAdapter
from turntape.bot.tts.errors import RETRY_DELAYS_S, Cause, SynthesisError
from turntape.bot.tts.playback import PlaybackSyncedTTSService

Json = dict[str, Any]

_IDLE_TIMEOUT_S = 0.5  # Half of the expiry time. The other half is the margin for the network.
_BYTES_PER_SAMPLE = 2


@dataclass
class _Context:
    offset_s: float  # The reply's audio before this context, from which its word times count.
    id: str = field(default_factory=lambda: str(uuid4()))
    unanswered_inputs: list[Json] = field(default_factory=list)  # Sent since the last audio.
    last_audio_time: float | None = None
    is_closed: bool = False

    @property
    def has_audio(self) -> bool:
        return self.last_audio_time is not None

    @property
    def may_have_expired(self) -> bool:
        return self.last_audio_time is not None and time.monotonic() - self.last_audio_time > _IDLE_TIMEOUT_S


@dataclass
class _Reply:
    id: str
    closing_input: Json
    queued_inputs: list[Json] = field(default_factory=list)
    context: _Context | None = None
    timer: asyncio.Task[None] | None = None
    audio_s: float = 0.0
    retry_count: int = 0
    is_retry_pending: bool = False
    has_all_text: bool = False
    has_failed: bool = False

    def cancel_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = None


def _has_words(inputs: list[Json]) -> bool:
    return any(character.isalnum() for request in inputs for character in request["transcript"])


class CartesiaConnection(ConnectionAdapter):
    def __init__(self, service: PlaybackSyncedTTSService, socket: ClientConnection) -> None:
        super().__init__(service, socket)
        self._replies: dict[str, _Reply] = {}
        self._has_received_audio = False

    async def send(self, message: str) -> None:
        request = json.loads(message)
        reply_id = request["context_id"]
        if request.get("cancel"):
            await self.cancel_reply(reply_id)
            return
        closing_input = request | {"transcript": "", "continue": False}
        reply = self._replies.setdefault(reply_id, _Reply(reply_id, closing_input))
        if request["transcript"] and not reply.has_failed:
            reply.queued_inputs.append(request | {"continue": True})
        reply.has_all_text |= not request["continue"]
        await self._advance_reply(reply)

    def is_synthesizing(self, reply_id: str) -> bool:
        reply = self._replies.get(reply_id)
        return reply is not None and bool(reply.context or reply.queued_inputs)

    async def cancel_reply(self, reply_id: str) -> None:
        if reply := self._replies.pop(reply_id, None):
            await self._cancel_context(reply)

    async def close(self) -> None:
        for reply in self._replies.values():
            reply.cancel_timer()
        await self._socket.close()

    async def __aiter__(self) -> AsyncIterator[str]:
        try:
            while True:
                message = json.loads(await self._socket.recv())
                if translated := await self._handle_message(message):
                    yield json.dumps(translated)
        except ConnectionClosed as closure:
            await self._handle_closure(closure)
            # On a plain return Pipecat reconnects at once, which would loop on a rejected key.
            if not (isinstance(closure, ConnectionClosedOK) and self._service.is_usable):
                raise

    async def _advance_reply(self, reply: _Reply) -> None:
        """Send what can be sent. A reply has one context at a time, so its audio arrives in order."""
        if reply.is_retry_pending or self._replies.get(reply.id) is not reply:
            return
        if reply.context is None and reply.queued_inputs:
            reply.context = _Context(reply.audio_s)
        context = reply.context
        if context is None:
            if reply.has_all_text:
                del self._replies[reply.id]
                await self._service.end_context(reply.id)
            return
        while reply.queued_inputs and reply.context is context and not context.is_closed:
            request = reply.queued_inputs.pop(0)
            context.unanswered_inputs.append(request)
            await self._send_if_open(json.dumps(request | {"context_id": context.id}))
        if reply.has_all_text and reply.context is context:
            await self._close_context(reply)

    async def _close_context(self, reply: _Reply) -> None:
        if reply.context and not reply.context.is_closed:
            reply.context.is_closed = True
            await self._send_if_open(json.dumps(reply.closing_input | {"context_id": reply.context.id}))

    async def _cancel_context(self, reply: _Reply) -> None:
        reply.cancel_timer()
        if context := reply.context:
            reply.context = None
            await self._send_if_open(json.dumps({"context_id": context.id, "cancel": True}))

    def _start_timer(self, reply: _Reply, delay_s: float, action: Callable[[], Awaitable[None]]) -> None:
        async def run_timer() -> None:
            await asyncio.sleep(delay_s)
            reply.timer = None
            await action()

        reply.cancel_timer()
        reply.timer = asyncio.create_task(run_timer())

    async def _handle_message(self, message: Json) -> Json | None:
        """Return the message as Pipecat should see it, or None to withhold it."""
        context_id = message.get("context_id")
        if message.get("type") == "error" and not context_id:
            await self._handle_connection_error(message)
            return None
        reply = next(
            (
                candidate
                for candidate in self._replies.values()
                if candidate.context and candidate.context.id == context_id
            ),
            None,
        )
        if reply is None or reply.context is None:
            return None
        context = reply.context
        match message.get("type"):
            case "chunk":
                self._count_audio(reply, context, message["data"])
            case "timestamps":
                times = message["word_timestamps"]
                for name in times.keys() & {"start", "end"}:
                    times[name] = [context.offset_s + time_s for time_s in times[name]]
            case "done":
                await self._finish_context(reply, context)
                return None
            case "error":
                await self._handle_context_error(reply, context, message)
                return None
        return message | {"context_id": reply.id}

    def _count_audio(self, reply: _Reply, context: _Context, data: str) -> None:
        reply.audio_s += len(base64.b64decode(data)) / _BYTES_PER_SAMPLE / self._service.sample_rate
        self._has_received_audio = True
        context.last_audio_time = time.monotonic()
        context.unanswered_inputs.clear()
        if not context.is_closed:
            self._start_timer(reply, _IDLE_TIMEOUT_S, partial(self._close_context, reply))

    async def _finish_context(self, reply: _Reply, context: _Context) -> None:
        reply.cancel_timer()
        reply.context = None
        if context.has_audio and _has_words(context.unanswered_inputs):  # They arrived after the expiry.
            reply.queued_inputs[:0] = context.unanswered_inputs
        await self._advance_reply(reply)

    async def _handle_context_error(self, reply: _Reply, context: _Context, message: Json) -> None:
        has_words = _has_words(context.unanswered_inputs)
        error = parse_error(message, suspects_text=self._has_received_audio or not has_words)
        has_only_punctuation = not (has_words or context.has_audio)
        if error.cause is Cause.INVALID_TEXT and (context.may_have_expired or has_only_punctuation):
            await self._finish_context(reply, context)  # Neither is a failure of the reply.
        elif not await self._schedule_retry(reply, context, error):
            await self._fail_replies([reply], error)

    async def _handle_connection_error(self, message: Json) -> None:
        """Attribute an error with no `context_id` to the contexts that have no audio, or else to all."""
        contexts = [(reply, reply.context) for reply in self._replies.values() if reply.context]
        if silent_contexts := [(reply, context) for reply, context in contexts if not context.has_audio]:
            for reply, context in silent_contexts:
                await self._handle_context_error(reply, context, message)
            return
        error = parse_error(message, suspects_text=self._has_received_audio)
        if error.cause.is_permanent:
            await self._fail_replies(list(self._replies.values()), error)
        else:
            await self._service.report_error(error, [])  # The open contexts may still complete.

    async def _schedule_retry(self, reply: _Reply, context: _Context, error: SynthesisError) -> bool:
        """Return False if a retry is useless, or could repeat words that the caller has heard."""
        if context.has_audio or not error.cause.is_transient or reply.retry_count == len(RETRY_DELAYS_S):
            return False

        async def retry_inputs() -> None:
            reply.is_retry_pending = False
            self._service.keep_context_alive(reply.id)
            await self._advance_reply(reply)

        delay_s = RETRY_DELAYS_S[reply.retry_count]
        logger.warning(f"Cartesia failed with {error.cause.name}. Retrying in {delay_s} s.")
        reply.retry_count += 1
        reply.is_retry_pending = True
        reply.queued_inputs[:0] = context.unanswered_inputs
        self._service.keep_context_alive(reply.id)
        await self._cancel_context(reply)
        self._start_timer(reply, delay_s, retry_inputs)
        return True

    async def _fail_replies(self, replies: list[_Reply], error: SynthesisError) -> None:
        """Drop the rest of each reply too: with a sentence missing, it could mean something else."""
        for reply in replies:
            reply.has_failed = True
            reply.is_retry_pending = False
            reply.queued_inputs.clear()
            await self._cancel_context(reply)
        await self._service.report_error(error, [reply.id for reply in replies])
        for reply in replies:
            await self._advance_reply(reply)

    async def _handle_closure(self, closure: ConnectionClosed) -> None:
        if replies := [reply for reply in self._replies.values() if self.is_synthesizing(reply.id)]:
            error = SynthesisError(Cause.CONNECTION_CLOSED, f"Cartesia closed the connection: {closure}")
            await self._fail_replies(replies, error)
        for reply_id in list(self._replies):
            await self._service.end_context(reply_id)
