"""Pipecat's WebRTC connection, with selected host addresses and limits on the data channel."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiortc import RTCDataChannel, RTCIceServer
from loguru import logger
from pipecat.transports.smallwebrtc.connection import SmallWebRTCConnection

from turntape.bot.fast import compat
from turntape.bot.transports import channel, ice

CONNECT_TIMEOUT_S = 20
MAX_UNREAD_MESSAGES = 200
_DELIVERY_DELAY_S = 0.2


class WebRTCConnection(compat.WebRTCConnectionHooks, SmallWebRTCConnection):
    def __init__(self, ice_servers: list[RTCIceServer], addresses: Sequence[str]) -> None:
        self.addresses = addresses
        self.trickled_candidate_count = 0
        self._limiter = channel.MessageLimiter()
        self._connect_finished = asyncio.Event()
        self._disconnect_task: asyncio.Task[None] | None = None
        super().__init__(ice_servers, connection_timeout_secs=CONNECT_TIMEOUT_S)

    async def wait_until_connected(self) -> bool:
        """Return True once the peer is connected, or False on failure or timeout."""
        try:
            await asyncio.wait_for(self._connect_finished.wait(), CONNECT_TIMEOUT_S)
        except TimeoutError:
            return False
        return self.pc.connectionState == "connected"

    def send_app_message(self, message: Any) -> None:
        super().send_app_message(channel.hide_raw_error(message))

    def disconnect_with_error(self, reason: str) -> asyncio.Task[None]:
        """Send `reason` to the caller as a fatal error, then disconnect."""
        if self._disconnect_task is None:
            self.send_app_message(channel.create_error_message(reason, fatal=True))
            self._disconnect_task = asyncio.create_task(self._disconnect_after_delivery())
        return self._disconnect_task

    async def _disconnect_after_delivery(self) -> None:
        while self.pc.connectionState == "connected" and compat.has_unsent_messages(self):
            await asyncio.sleep(_DELIVERY_DELAY_S)
        await asyncio.sleep(_DELIVERY_DELAY_S)
        await self.disconnect()  # type: ignore[no-untyped-call]

    async def answer_offer(self, sdp: str, create_answer: Callable[[str], Awaitable[None]]) -> None:
        with ice.use_host_addresses(self.addresses):
            await create_answer(ice.remove_unusable_candidates(sdp, self.addresses))

    def add_peer_listeners(self) -> None:
        self.pc.on("datachannel", self._on_data_channel)
        self.pc.on("connectionstatechange", self._on_state_change)

    def _on_state_change(self) -> None:
        if self.pc.connectionState in ("connected", "failed", "closed"):
            self._connect_finished.set()

    def _on_data_channel(self, data_channel: RTCDataChannel) -> None:
        listeners = data_channel.listeners("message")
        data_channel.remove_all_listeners("message")

        async def on_message(message: str | bytes) -> None:
            if not self._disconnect_task and self._accept_message(message):
                for listener in listeners:
                    await listener(message)

        data_channel.on("message", on_message)

    def _accept_message(self, message: str | bytes) -> bool:
        try:
            self._limiter.check_message(message)
            if compat.count_unread_messages(self) > MAX_UNREAD_MESSAGES:
                raise channel.LimitExceededError(
                    f"More than {MAX_UNREAD_MESSAGES} messages are waiting to be read."
                )
        except channel.LimitExceededError as error:
            logger.warning(f"Hanging up. {error}")
            self.disconnect_with_error(str(error))
            return False
        if (isinstance(message, str) and message.startswith("ping")) or channel.parse_message(message):
            return True
        self.send_app_message(channel.MALFORMED_MESSAGE_REPLY)
        return False
