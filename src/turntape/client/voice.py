"""The low-latency transport of a voice bot's LLM service."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any, Unpack

import httpx2
from pydantic import Field

from turntape.client.retry import Retry
from turntape.client.transport import AsyncTransport, ClientOptions
from turntape.core.events import current_request
from turntape.core.settings import SettingsSection
from turntape.llm.routes import REQUEST_HEADER

Attempt = asyncio.Task[httpx2.Response]

# The direct attempt also replaces the SDK's retry of an overloaded provider.
_SINGLE_ATTEMPT = Retry(attempts=1, statuses=(429, 500, 502, 503, 504, 529))
_MAX_COMPLETED_REQUEST_IDS = 64


class VoiceSettings(SettingsSection):
    proxy_patience_s: float = Field(default=0.05, gt=0, le=60)  # The timeout of the proxy's health check.


class VoiceTransport(AsyncTransport):
    """Adds the turn's request id to each request, and bypasses a proxy that is down or unresponsive."""

    def __init__(self, provider: str = "openai", **options: Unpack[ClientOptions]) -> None:
        defaults: ClientOptions = {"retry": _SINGLE_ATTEMPT, "failover": True, "app": "voice"}
        super().__init__(provider, **(defaults | options))
        self._health_timeout_s = self.route.settings.get_section(VoiceSettings).proxy_patience_s
        self._completed_request_ids: deque[str] = deque(maxlen=_MAX_COMPLETED_REQUEST_IDS)

    @property
    def _pool(self) -> Any:
        """The connection pool, named as in httpx2's transport. `bot.fast` checks it for a warm connection."""
        return self._proxy_transport.transport._pool

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        request_id = self._get_turn_request_id(request)
        if request_id:
            request.headers[REQUEST_HEADER] = request_id
        response = await super().handle_async_request(request)
        if request_id and response.is_success:
            self._completed_request_ids.append(request_id)
        return response

    def _get_turn_request_id(self, request: httpx2.Request) -> str | None:
        turn_request = current_request.get()
        if not turn_request or request.method != "POST" or not self.route.is_proxy_request(request):
            return None
        # A tool inherits the context of the request that called it, but its own requests are new ones.
        if turn_request.request_id in self._completed_request_ids:
            return None
        return turn_request.request_id

    async def _send_with_failover(self, request: httpx2.Request) -> httpx2.Response:
        proxy_attempt = asyncio.create_task(self._send_to_proxy(request))
        attempts = [proxy_attempt]
        selected_attempt = None
        try:
            if await self._is_proxy_responsive(proxy_attempt):
                await asyncio.wait(attempts)
            if not self._has_succeeded(proxy_attempt):
                # The health check can be a false alarm, so the proxy's attempt continues in parallel.
                direct_attempt = asyncio.create_task(self._send_to_provider(request))
                attempts.append(direct_attempt)
                await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
            if not self._has_succeeded(proxy_attempt):
                await asyncio.wait([direct_attempt])
                if not self._has_succeeded(direct_attempt) and await self._is_proxy_responsive(proxy_attempt):
                    await asyncio.wait([proxy_attempt])
            selected_attempt = proxy_attempt if self._has_succeeded(proxy_attempt) else direct_attempt
            return selected_attempt.result()
        finally:
            for attempt in attempts:
                if attempt is not selected_attempt:
                    await _discard_attempt(attempt)

    def _has_succeeded(self, attempt: Attempt) -> bool:
        has_response = attempt.done() and not attempt.exception()
        return has_response and attempt.result().status_code not in self.route.retry.statuses

    async def _is_proxy_responsive(self, attempt: Attempt) -> bool:
        """Distinguish a slow model from a frozen proxy with a health check, while `attempt` is pending."""
        await asyncio.wait([attempt], timeout=self._health_timeout_s / 3)
        if attempt.done():
            return True
        health_check = asyncio.create_task(self._check_health())
        try:
            await asyncio.wait(
                [attempt, health_check], timeout=self._health_timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
            return attempt.done() or (health_check.done() and health_check.result())
        finally:
            health_check.cancel()

    async def _check_health(self) -> bool:
        with suppress(httpx2.TransportError):
            request = httpx2.Request("GET", f"{self.route.proxy_url}/health")
            response = await self._proxy_transport.transport.handle_async_request(request)
            try:
                return bool(await response.aread())
            finally:
                await response.aclose()
        return False


async def _discard_attempt(attempt: Attempt) -> None:
    """Cancel `attempt`, or close its response if it has finished."""
    if not attempt.cancel() and not attempt.exception():
        await attempt.result().aclose()
