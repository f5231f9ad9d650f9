"""Pipecat's Cartesia service, with context expiry and errors handled by `CartesiaConnection`."""

from typing import Any

from pipecat.services.cartesia import tts as pipecat_cartesia

from turntape.bot.tts.cartesia_connection import CartesiaConnection
from turntape.bot.tts.playback import PlaybackSyncedTTSService


class CartesiaTTSService(PlaybackSyncedTTSService, pipecat_cartesia.CartesiaTTSService):
    _connection: CartesiaConnection | None = None

    async def _websocket_connect(self, uri: str, **kwargs: Any) -> Any:
        self._connection = CartesiaConnection(self, await super()._websocket_connect(uri, **kwargs))
        return self._connection

    def is_awaiting_audio(self, context_id: str) -> bool:
        return self._connection is not None and self._connection.is_synthesizing(context_id)

    async def on_audio_context_completed(self, context_id: str) -> None:
        if self._connection:
            await self._connection.cancel_reply(context_id)  # It is still open if Pipecat timed out.
        await super().on_audio_context_completed(context_id)
