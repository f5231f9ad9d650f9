"""Opens the LLM's HTTP connection before the request that needs it."""

import asyncio
import contextlib
from typing import Any

from pipecat.frames.frames import Frame, VADUserStartedSpeakingFrame
from pipecat.services.llm_service import LLMService

from turntape.bot.fast import compat

_PRECONNECT_TIMEOUT_S = 2.0


def enable_preconnect(llm: LLMService[Any]) -> None:
    """Connect when the caller starts speaking. A cancelled response or an idle timeout disconnects."""
    compat.get_unconnected_http_client(llm)  # Raises now if the SDK has changed.
    preconnect_task: asyncio.Task[None] | None = None

    async def open_connection() -> None:
        if unconnected := compat.get_unconnected_http_client(llm):
            client, url = unconnected
            with contextlib.suppress(Exception):  # The LLM request reports any error.
                await client.head(url, timeout=_PRECONNECT_TIMEOUT_S)

    @llm.event_handler("on_after_process_frame")  # type: ignore[untyped-decorator]
    def on_frame(_: object, frame: Frame) -> None:
        nonlocal preconnect_task
        if isinstance(frame, VADUserStartedSpeakingFrame) and (
            preconnect_task is None or preconnect_task.done()
        ):
            preconnect_task = asyncio.create_task(open_connection())
