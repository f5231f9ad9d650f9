"""A connection to Deepgram Aura that reports the cause of a closure, and retries a reply with no audio yet.

Aura reports an error as a close frame. Its messages have no IDs, so Pipecat sends one reply at a time.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from loguru import logger
from websockets import CloseCode, ConnectionClosed, ConnectionClosedOK
from websockets.asyncio.client import ClientConnection
from websockets.protocol import State

from turntape.bot.tts.connection import ConnectionAdapter
from turntape.bot.tts.errors import RETRY_DELAYS_S, Cause, SynthesisError
from turntape.bot.tts.playback import PlaybackSyncedTTSService

_CAUSES_BY_CLOSE_CODE: dict[int, Cause] = {
    CloseCode.UNSUPPORTED_DATA: Cause.INVALID_TEXT,
    CloseCode.POLICY_VIOLATION: Cause.INVALID_TEXT,
    CloseCode.MESSAGE_TOO_BIG: Cause.TEXT_TOO_LONG,
    CloseCode.INTERNAL_ERROR: Cause.SERVER,
}
_CHARACTER_RATE_REASON = "DATA-0001"
_FLUSH_RATE_WARNING = "EXCESSIVE_FLUSH"


@dataclass
class _Reply:
    messages: list[str] = field(default_factory=list)
    retry_count: int = 0
    has_audio: bool = False
    has_all_text: bool = False
    has_failed: bool = False


def _parse_closure(closure: ConnectionClosed) -> SynthesisError:
    cause = Cause.CONNECTION_CLOSED
    if frame := closure.rcvd:
        cause = _CAUSES_BY_CLOSE_CODE.get(frame.code, cause)
        if _CHARACTER_RATE_REASON in frame.reason:
            cause = Cause.RATE_LIMIT
    return SynthesisError(cause, f"Deepgram closed the connection: {closure}")


class AuraConnection(ConnectionAdapter):
    """`connect` opens a replacement for `socket`. The callbacks run before Pipecat sees their message."""

    def __init__(
        self,
        service: PlaybackSyncedTTSService,
        socket: ClientConnection,
        connect: Callable[[], Awaitable[ClientConnection]],
        on_audio: Callable[[bytes], None],
        on_flushed: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(service, socket)
        self._connect = connect
        self._on_audio = on_audio
        self._on_flushed = on_flushed
        self._reply: _Reply | None = None
        self._is_reconnecting = False

    @property
    def state(self) -> State:
        # While this adapter can still reconnect, Pipecat must not open a second connection.
        return State.OPEN if self._reply or self._is_reconnecting else self._socket.state

    async def send(self, message: str) -> None:
        kind = json.loads(message)["type"]
        if kind in ("Speak", "Flush"):
            reply = self._reply or _Reply()
            self._reply = reply
            reply.has_all_text = kind == "Flush"
            if reply.has_failed:
                await self._end_failed_reply(reply)
                return
            reply.messages.append(message)
        else:
            self.discard_reply()
        if not self._is_reconnecting:
            await self._send_if_open(message)

    def discard_reply(self) -> None:
        self._reply = None

    async def __aiter__(self) -> AsyncIterator[str | bytes]:
        while True:
            try:
                yield await self._receive_message()
            except ConnectionClosed as closure:
                if self._reply:
                    await self._recover(self._reply, _parse_closure(closure))
                elif isinstance(closure, ConnectionClosedOK):
                    return
                else:
                    raise
            except SynthesisError as error:
                await self._recover(self._reply or _Reply(), error)

    async def _receive_message(self) -> str | bytes:
        message = await self._socket.recv()
        if isinstance(message, bytes):
            if self._reply:
                self._reply.has_audio = True
            self._on_audio(message)
            return message
        fields = json.loads(message)
        if fields.get("type") == "Flushed":
            self.discard_reply()
            await self._on_flushed()
        elif _FLUSH_RATE_WARNING in (fields.get("code"), fields.get("warn_code")):
            # The reply's last text stays in Aura's buffer, and would be spoken with the next reply.
            raise SynthesisError(Cause.RATE_LIMIT, f"Deepgram refused a Flush: {message}")
        return message

    async def _recover(self, reply: _Reply, error: SynthesisError) -> None:
        """Reconnect, and resend the reply unless it has failed. If this raises, Pipecat reconnects."""
        self._is_reconnecting = True
        try:
            if error.cause.is_transient and not reply.has_audio and reply.retry_count < len(RETRY_DELAYS_S):
                delay_s = RETRY_DELAYS_S[reply.retry_count]
                reply.retry_count += 1
                logger.warning(f"Deepgram's voice failed with {error.cause.name}. Retrying in {delay_s} s.")
                self._keep_contexts_alive()
                await asyncio.sleep(delay_s)
            else:
                await self._fail_reply(reply, error)
            await self._socket.close()
            self._socket = await self._connect()
            self._keep_contexts_alive()
            await self._resend_reply()
        except Exception:
            await self._fail_reply(self._reply, error)
            self.discard_reply()
            raise
        finally:
            self._is_reconnecting = False

    async def _resend_reply(self) -> None:
        if (reply := self._reply) is None or reply.has_failed:
            return
        for message in reply.messages:  # The list grows if Pipecat sends more in the meantime.
            await self._send_if_open(message)
        if reply is not self._reply:  # It was interrupted in the meantime.
            await self._send_if_open(json.dumps({"type": "Clear"}))
            await self._resend_reply()

    def _keep_contexts_alive(self) -> None:
        for context_id in self._service.get_audio_contexts():
            self._service.keep_context_alive(context_id)

    async def _fail_reply(self, reply: _Reply | None, error: SynthesisError) -> None:
        """Drop the rest of the reply too: with a sentence missing, it could mean something else."""
        if reply and not reply.has_failed:
            reply.has_failed = True
            await self._service.report_error(error, self._service.get_audio_contexts())
            await self._end_failed_reply(reply)

    async def _end_failed_reply(self, reply: _Reply) -> None:
        if reply.has_all_text and reply is self._reply:
            self.discard_reply()
            for context_id in self._service.get_audio_contexts():
                await self._service.end_context(context_id)
