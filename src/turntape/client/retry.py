"""The retry policy of the LLM clients, and the sync and async transports that apply it."""

import asyncio
import random
import ssl
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import httpx2

from turntape.core.errors import TurntapeError
from turntape.llm.routes import get_forward_proxy

RETRYABLE_ERRORS = (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError)
_POOL_LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100, keepalive_expiry=None)


@dataclass(frozen=True)
class Retry:
    """Exponential backoff with jitter, for connection errors, timeouts and the HTTP `statuses`."""

    attempts: int = 3  # Failover adds one.
    first_delay_s: float = 0.5
    longest_delay_s: float = 8.0
    statuses: Collection[int] = (502, 503, 504)
    max_retry_after_s: float | None = None  # Caps a Retry-After header. By default, `longest_delay_s`.

    def __post_init__(self) -> None:
        if not (self.attempts >= 1 and self.first_delay_s >= 0 and self.longest_delay_s >= 0):
            raise TurntapeError(
                f"Invalid Retry: attempts={self.attempts}, first_delay_s={self.first_delay_s}, "
                f"longest_delay_s={self.longest_delay_s}. It needs at least 1 attempt, and delays >= 0."
            )

    def generate_delays_s(self) -> Iterator[float]:
        """Yield the delay after each attempt but the last. It doubles, and jitter removes up to half."""
        delay_s = self.first_delay_s
        for _ in range(self.attempts - 1):
            delay_s = min(delay_s, self.longest_delay_s)
            yield delay_s * random.uniform(0.5, 1)
            delay_s *= 2

    def apply_retry_after(self, response: httpx2.Response, delay_s: float) -> float:
        """Return `delay_s`, extended to the Retry-After header of `response` if that is in seconds."""
        retry_after = response.headers.get("retry-after", "")
        if not retry_after.isdecimal():
            return delay_s
        max_delay_s = self.max_retry_after_s or self.longest_delay_s
        return min(max(delay_s, float(retry_after)), max_delay_s)


@cache
def _get_ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()  # Shared, since loading the certificates would stall a live call.


def create_http_transport[T: (httpx2.HTTPTransport, httpx2.AsyncHTTPTransport)](
    transport_class: Callable[..., T], url: str | None
) -> T:
    """Return a connection pool that uses the forward proxy configured for `url`, if any."""
    forward_proxy = get_forward_proxy(url) if url else None
    return transport_class(verify=_get_ssl_context(), limits=_POOL_LIMITS, proxy=forward_proxy)


class RetryTransport(httpx2.BaseTransport):
    """Retries requests to `url`. An attempt ends at the response headers, so no stream is repeated."""

    def __init__(self, url: str, retry: Retry) -> None:
        self._transport = create_http_transport(httpx2.HTTPTransport, url)
        self._retry = retry

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        for delay_s in self._retry.generate_delays_s():
            with suppress(*RETRYABLE_ERRORS):
                response = self._transport.handle_request(request)
                if response.status_code not in self._retry.statuses:
                    return response
                response.close()
                delay_s = self._retry.apply_retry_after(response, delay_s)
            time.sleep(delay_s)
        return self._transport.handle_request(request)

    def close(self) -> None:
        self._transport.close()


class AsyncRetryTransport(httpx2.AsyncBaseTransport):
    """The asyncio version of `RetryTransport`."""

    def __init__(self, url: str, retry: Retry) -> None:
        self.transport = create_http_transport(httpx2.AsyncHTTPTransport, url)
        self._retry = retry

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        for delay_s in self._retry.generate_delays_s():
            with suppress(*RETRYABLE_ERRORS):
                response = await self.transport.handle_async_request(request)
                if response.status_code not in self._retry.statuses:
                    return response
                await response.aclose()
                delay_s = self._retry.apply_retry_after(response, delay_s)
            await asyncio.sleep(delay_s)
        return await self.transport.handle_async_request(request)

    async def aclose(self) -> None:
        await self.transport.aclose()
