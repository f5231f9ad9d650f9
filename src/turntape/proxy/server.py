"""The proxy's HTTP server: it authorizes each request, relays or replays it, and records it."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Literal
from urllib.parse import urlsplit

from aiohttp import web

from turntape.core import redaction
from turntape.core.errors import TurntapeError
from turntape.core.providers import LLM_PROVIDERS
from turntape.core.settings import Settings
from turntape.llm.routes import UNRECORDED_HEADER, RouteSettings
from turntape.proxy import requests
from turntape.proxy.metrics import ProxyMetrics
from turntape.proxy.recorder import ProxyRecorder, RecorderConfig
from turntape.proxy.relay import MAX_HEADER_BYTES, Relay
from turntape.proxy.replay import Replayer
from turntape.proxy.requests import ProxyHttpError
from turntape.proxy.settings import MB, ProxySettings
from turntape.serving import TOKEN_HEADER, AccessPolicy, get_token_headers
from turntape.store import Store
from turntape.store.raw import RawCall

ReplayPace = Literal["original", "instant"]
_SHUTDOWN_TIMEOUT_S = 20  # Applies to open streams, and then again to flushing the recorder.


class RequestHandler:
    def __init__(
        self,
        policy: AccessPolicy,
        upstream_names: Collection[str],
        responder: Relay | Replayer,
        recorder: ProxyRecorder | None,
        max_body_bytes: int,
        token: str | None,
    ) -> None:
        self._policy = policy
        self._upstream_names = upstream_names
        self._responder = responder
        self._recorder = recorder
        self._max_body_bytes = max_body_bytes
        self._metrics = ProxyMetrics(recorder)
        self._token = token

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        token = request.query.get("token") if self._token else None
        try:
            if rejection := self._policy.check(request.headers, token, public=path == "/health"):
                raise ProxyHttpError(rejection.status, rejection.message)
            if path == "/health":
                return self._metrics.build_health_response()
            if path == "/metrics":
                return self._metrics.build_metrics_response()
            provider, upstream_path = requests.resolve_route(request, self._upstream_names)
            call = requests.create_raw_call(request, provider, upstream_path, self._token)
        except ProxyHttpError as error:
            return error.build_response()
        started_at = time.monotonic()
        self._metrics.in_flight += 1
        try:
            return await self._handle_call(request, call)
        except asyncio.CancelledError, ConnectionError:
            call.ending = "broken" if call.ending == "broken" else "disconnected"
            raise asyncio.CancelledError from None
        finally:
            call.duration_s = time.monotonic() - started_at
            self._metrics.in_flight -= 1
            self._metrics.observe_call(call)
            is_recorded = (
                request.method not in ("HEAD", "OPTIONS") and UNRECORDED_HEADER not in request.headers
            )
            if self._recorder and is_recorded:
                self._recorder.record_call(call)

    async def _handle_call(self, request: web.BaseRequest, call: RawCall) -> web.StreamResponse:
        try:
            if call.api:
                call.request_body = await requests.read_body(request, self._max_body_bytes)
                if "Content-Encoding" not in request.headers:
                    requests.validate_json_body(call.request_body)
            return await self._responder.handle_request(request, call)
        except ProxyHttpError as error:
            response = error.build_response()
            call.status = error.status
            call.ending = "refused"
            call.problem = error.message
            call.response_body = (response.text or "").encode()
            if error.status == 413:
                call.request_body = b""
            return response


def resolve_upstreams(routes: RouteSettings, listener: socket.socket) -> dict[str, str]:
    """Return each upstream's base URL by name. Raises `TurntapeError` if one is the proxy itself."""
    upstreams = {}
    for name in (*LLM_PROVIDERS, *routes.upstreams):
        url = routes.get_upstream_url(name)
        if _resolves_to_listener(url, listener):  # OPENAI_BASE_URL can point to this proxy.
            url = routes.get_upstream_url(name, use_base_url=False)
        if _resolves_to_listener(url, listener):
            setting = f"TURNTAPE_{name.upper()}_UPSTREAM" if name in LLM_PROVIDERS else "TURNTAPE_UPSTREAMS"
            raise TurntapeError(f"{setting} is this proxy's own address. Set it to the provider's.")
        upstreams[name] = url
    return upstreams


def _resolves_to_listener(url: str, listener: socket.socket) -> bool:
    parts = urlsplit(url)
    host, port = listener.getsockname()[:2]
    if (parts.port or (443 if parts.scheme == "https" else 80)) != port:
        return False
    with suppress(OSError):
        for family, *_, address in socket.getaddrinfo(parts.hostname, port, type=socket.SOCK_STREAM):
            if address[0] in (host, "0.0.0.0", "::"):
                return True
            if host in ("0.0.0.0", "::"):
                with socket.socket(family) as probe, suppress(OSError):
                    probe.bind((address[0], 0))  # Binding succeeds only for a local address.
                    return True
    return False


@asynccontextmanager
async def serve_proxy(
    settings: Settings,
    listener: socket.socket,
    policy: AccessPolicy,
    upstreams: dict[str, str],
    destination: RecorderConfig,
    replay: ReplayPace | None = None,
) -> AsyncIterator[None]:
    """Serve inside the `async with` block. On exit, let open streams finish and flush the recorder."""
    token = get_token_headers(settings).get(TOKEN_HEADER)
    proxy_settings = settings.get_section(ProxySettings)
    async with AsyncExitStack() as stack:
        responder: Relay | Replayer
        recorder = None
        if replay:
            store = Store.open(destination.database_url, destination.data_dir)
            responder = Replayer(
                store,
                proxy_settings.max_body_bytes,
                paced=replay == "original",
                redact=redaction.is_enabled(settings),
            )
        else:
            recorder = ProxyRecorder(destination, int(proxy_settings.proxy_queue_mb * MB))
            await recorder.start()
            stack.push_async_callback(recorder.close, _SHUTDOWN_TIMEOUT_S)
            responder = Relay(upstreams, proxy_settings)
        stack.push_async_callback(responder.close)
        server = web.Server(
            RequestHandler(policy, upstreams, responder, recorder, proxy_settings.max_body_bytes, token),
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_create_http_logger(),
            max_field_size=MAX_HEADER_BYTES,
        )
        runner = web.ServerRunner(
            server, shutdown_timeout=_SHUTDOWN_TIMEOUT_S / 2
        )  # aiohttp applies it twice.
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=1024).start()
        gc.freeze()
        yield


def _create_http_logger() -> logging.Logger:
    """Return a logger without tracebacks, in which aiohttp quotes a malformed request and its key."""

    def remove_traceback(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[0]:
            record.msg = f"Could not serve a request ({record.exc_info[0].__name__})."
            record.args = ()
            record.exc_info = None
        return True

    logger = logging.getLogger("turntape.proxy.http")
    logger.addFilter(remove_traceback)
    return logger
