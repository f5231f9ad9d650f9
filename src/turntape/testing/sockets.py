"""The base of the loopback WebSocket services: the handshake, and delayed, ordered replies."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from aiohttp import WSCloseCode, WSMsgType, web

from turntape.testing.script import ProviderScript, Request, Stage


@dataclass(frozen=True)
class CloseFrame:
    code: WSCloseCode
    reason: str


Message = dict[str, Any] | bytes | WSCloseCode | CloseFrame


def abort_connection(http: web.Request) -> None:
    if http.transport:
        http.transport.abort()


class Session:
    """One WebSocket connection. A subclass handles incoming messages and enqueues its replies."""

    stage: ClassVar[Stage]

    def __init__(self, script: ProviderScript, http: web.Request) -> None:
        self.script = script
        self.http = http
        self.socket = web.WebSocketResponse(compress=False)
        self._outbox: asyncio.Queue[tuple[float, Message]] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    def build_route(cls, path: str, script: ProviderScript, **options: Any) -> web.RouteDef:
        """Return the route at `path`. `options` are passed to each session's constructor."""

        async def handle(http: web.Request) -> web.StreamResponse:
            await script.simulate_handshake(http)
            match script.log_request(cls.stage, "connect", http, ("refuse", "error")).fault:
                case "refuse":
                    return web.json_response(cls.build_auth_error(), status=401)
                case "error":
                    return web.Response(status=500, text="Internal Server Error")
            return await cls(script, http, **options)._serve()

        return web.get(path, handle)

    @staticmethod
    def build_auth_error() -> dict[str, Any]:
        return {"err_code": "INVALID_AUTH", "err_msg": "Invalid credentials."}

    def on_open(self) -> None:
        pass

    def on_audio(self, data: bytes) -> None:
        pass

    def on_message(self, message: dict[str, Any]) -> None:
        raise NotImplementedError

    def enqueue_message(self, message: Message, delay_s: float = 0) -> None:
        """Send `message` after `delay_s`, and after all earlier messages. A close code closes the socket."""
        self._outbox.put_nowait((time.monotonic() + delay_s, message))

    def start_stream(self, messages: AsyncIterator[Message]) -> asyncio.Task[None]:
        """Start a task that sends `messages` until they end or the task is cancelled."""

        async def send_all() -> None:
            with suppress(ConnectionError):
                async for message in messages:
                    if isinstance(message, bytes):
                        await self.socket.send_bytes(message)
                    elif isinstance(message, dict):
                        await self.socket.send_json(message)
                    elif isinstance(message, CloseFrame):
                        await self.socket.close(code=message.code, message=message.reason.encode())
                    else:
                        await self.socket.close(code=message)

        task = asyncio.create_task(send_all())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def log_request_with_delay(self, kind: str, **details: Any) -> Request:
        return self.script.log_request(self.stage, kind, self.http, ("error", "hang", "drop"), **details)

    async def _iterate_due_messages(self) -> AsyncIterator[Message]:
        while True:
            send_time, message = await self._outbox.get()
            await asyncio.sleep(send_time - time.monotonic())
            yield message

    async def _serve(self) -> web.WebSocketResponse:
        await self.socket.prepare(self.http)
        self.start_stream(self._iterate_due_messages())
        self.on_open()
        try:
            async for message in self.socket:
                if message.type is WSMsgType.BINARY:
                    self.on_audio(message.data)
                elif message.type is WSMsgType.TEXT:
                    self.on_message(message.json())
        finally:
            for task in list(self._tasks):
                task.cancel()
        return self.socket
