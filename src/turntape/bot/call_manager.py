"""Tracks live calls, limits their number, and ends them at shutdown."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException
from loguru import logger
from pipecat.runner.types import RunnerArguments

from turntape.core.errors import TurntapeError
from turntape.core.ids import create_session_id

Bot = Callable[[RunnerArguments], Awaitable[None]]
ConnectionWaiter = Callable[[], Awaitable[bool]]
HANGUP_TIMEOUT_S = 10
BOT_FAILED_MESSAGE = "The bot could not take the call. Its terminal says why."


class CallManager:
    def __init__(self, bot: Bot, max_calls: int, config_error: str | None = None) -> None:
        """If `config_error` is set, every call is refused with that message."""
        self.max_calls = max_calls
        self.config_error = config_error
        self.is_draining = False
        self.accepted_count = 0
        self.refused_count = 0
        self._bot = bot
        self._calls: set[asyncio.Task[bool]] = set()
        self._reserved_count = 0

    @property
    def live_call_count(self) -> int:
        return len(self._calls)

    def get_refusal_reason(self) -> str | None:
        """Return why a new call would be refused, or None if it would be accepted."""
        if self.is_draining:
            return "The bot is shutting down and takes no new calls."
        if self.live_call_count + self._reserved_count >= self.max_calls:
            return (
                f"The bot is busy: it is at its limit of concurrent calls ({self.max_calls}). Try again soon."
            )
        return self.config_error

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Count a call against `max_calls` during its negotiation. Raises HTTP 503 if it is refused."""
        if reason := self.get_refusal_reason():
            self.refused_count += 1
            raise HTTPException(503, reason, {"Retry-After": "5"})
        self._reserved_count += 1
        try:
            yield
        finally:
            self._reserved_count -= 1

    def start_call(
        self, runner_args: RunnerArguments, wait_until_connected: ConnectionWaiter | None = None
    ) -> asyncio.Task[bool]:
        """Run the bot once `wait_until_connected` returns True. The task's result is False if it raised."""
        self.accepted_count += 1
        runner_args.session_id = create_session_id()
        call = asyncio.create_task(self._run_bot(runner_args, wait_until_connected))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    async def _run_bot(
        self, runner_args: RunnerArguments, wait_until_connected: ConnectionWaiter | None
    ) -> bool:
        try:
            if wait_until_connected is None or await wait_until_connected():
                await self._bot(runner_args)
            else:
                logger.warning("A caller's WebRTC audio never connected. A firewall may be blocking UDP.")
        except TurntapeError as error:
            logger.error(f"Call {runner_args.session_id}: {error}")
        except Exception:
            logger.exception(f"The bot failed on call {runner_args.session_id}.")
        else:
            return True
        return False

    async def hang_up_all(self) -> None:
        """Refuse new calls, cancel the live ones, and wait for them to end."""
        self.is_draining = True
        for call in self._calls:
            call.cancel()
        if self._calls:
            await asyncio.wait(self._calls, timeout=HANGUP_TIMEOUT_S)
