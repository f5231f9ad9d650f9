"""The base of the adapters that stand between a Pipecat service and its provider's WebSocket."""

from contextlib import suppress
from typing import Any

from websockets import ConnectionClosed
from websockets.asyncio.client import ClientConnection
from websockets.protocol import State

from turntape.bot.tts.playback import PlaybackSyncedTTSService


class ConnectionAdapter:
    """Delegates to `socket` whatever a subclass does not define."""

    def __init__(self, service: PlaybackSyncedTTSService, socket: ClientConnection) -> None:
        self._service = service
        self._socket = socket

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    @property
    def state(self) -> State:
        return self._socket.state

    async def _send_if_open(self, message: str) -> None:
        with suppress(ConnectionClosed):  # The receive loop reports the closure, with its cause.
            await self._socket.send(message)
