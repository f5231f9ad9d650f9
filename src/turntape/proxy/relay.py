"""Forwards a request to its upstream, and streams the response back."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from turntape.llm.routes import build_upstream_url, get_forward_proxy
from turntape.proxy.requests import HOP_BY_HOP_HEADERS, ProxyHttpError, send_continue
from turntape.proxy.settings import ProxySettings
from turntape.store.raw import RawCall

CONNECT_TIMEOUT_S = 10
MAX_HEADER_BYTES = 64 * 1024


class Relay:
    def __init__(self, upstreams: Mapping[str, str], settings: ProxySettings) -> None:
        self._upstreams = upstreams
        # Resolved once: aiohttp would read the environment in a thread for every request.
        self._forward_proxies = {name: get_forward_proxy(url) for name, url in upstreams.items()}
        self._max_body_bytes = settings.max_body_bytes
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=55),
            # A total timeout, since a read timeout would set a timer for every chunk.
            timeout=aiohttp.ClientTimeout(total=settings.proxy_timeout_s, sock_connect=CONNECT_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def handle_request(self, request: web.BaseRequest, call: RawCall) -> web.StreamResponse:
        """Relay the request, and record the response in `call`. Cancellation closes the upstream."""
        started_at = time.monotonic()
        upstream = await self._send_upstream(request, call)
        call.status = upstream.status
        call.response_headers = [
            (name, value)
            for name, value in upstream.headers.items()
            if name.lower() not in HOP_BY_HOP_HEADERS
        ]
        response = VerbatimResponse(
            status=upstream.status, reason=upstream.reason, headers=call.response_headers
        )
        parts: list[bytes] = []
        size = 0
        try:
            await response.prepare(request)
            while chunk := await _read_chunk(upstream, call):
                if call.api and (size := size + len(chunk)) <= self._max_body_bytes:
                    parts.append(chunk)
                    call.chunks.append((time.monotonic() - started_at, len(chunk)))
                await response.write(chunk)
        finally:
            upstream.close()  # A fully read response has already returned its connection to the pool.
            call.response_body = b"".join(parts)
            if size > self._max_body_bytes:
                call.problem = f"Only the first {self._max_body_bytes:,} bytes of the response were kept."
        if call.ending == "broken":
            _abort_response(request)
        return response

    async def _send_upstream(self, request: web.BaseRequest, call: RawCall) -> aiohttp.ClientResponse:
        upstream = self._upstreams[call.provider]
        url = build_upstream_url(call.provider, upstream, call.path, request.headers)
        body: Any = None
        if call.api:
            body = call.request_body
        elif request.body_exists:
            body = _stream_request_body(request)
        try:
            return await self._session.request(
                call.method,
                URL(url, encoded=True),
                headers=call.request_headers,
                data=body,
                allow_redirects=False,
                proxy=self._forward_proxies[call.provider],
            )
        except TimeoutError:
            raise ProxyHttpError(504, f"{upstream} did not answer in time.") from None
        except (aiohttp.ClientError, OSError) as error:
            # str(error) can quote the URL, and with it a key in the query.
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise ProxyHttpError(502, f"Got no answer from {upstream} ({cause}).") from None
        except ValueError:
            raise ProxyHttpError(400, "The request's path or headers are not valid HTTP.") from None

    async def close(self) -> None:
        await self._session.close()


class VerbatimResponse(web.StreamResponse):
    """A response without aiohttp's default Server and Content-Type headers."""

    async def _prepare_headers(self) -> None:
        absent_headers = [name for name in ("Server", "Content-Type") if name not in self.headers]
        await super()._prepare_headers()
        for name in absent_headers:
            self.headers.pop(name, None)


def _abort_response(request: web.BaseRequest) -> None:
    """Close the connection mid-body, so that the client detects the truncation."""
    if request.transport:
        request.transport.close()


async def _read_chunk(upstream: aiohttp.ClientResponse, call: RawCall) -> bytes:
    try:
        return await upstream.content.readany()
    except (aiohttp.ClientError, TimeoutError, OSError) as error:
        call.ending = "broken"
        call.problem = f"The upstream broke off ({type(error).__name__})."
        # aiohttp raises before it returns the buffered bytes, which are part of the response.
        return b"" if isinstance(error, TimeoutError) else upstream.content._read_nowait(-1)


async def _stream_request_body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    await send_continue(request)
    async for chunk in request.content.iter_any():
        yield chunk
