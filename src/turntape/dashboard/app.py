"""The ASGI app: the JSON API and the static pages, behind the access policy."""

import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from mimetypes import add_type
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turntape.analysis import Analysis, NotFoundError
from turntape.core.errors import TurntapeError, UnavailableError
from turntape.core.settings import Settings
from turntape.dashboard.api import about, audio, calls, chat, memories, traces
from turntape.dashboard.health import get_health
from turntape.memory import FactNotFoundError
from turntape.serving import AccessPolicy, AccessPolicyMiddleware, HttpRejection
from turntape.store import Store

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_PAGE_PATHS = (
    "/",
    "/latency",
    "/cost",
    "/memory",
    "/anomalies",
    "/traces",
    "/chat",
    "/sessions/{session_id}",
    "/sessions/{session_id}/turns/{turn_number:int}",
)
_STATUS_BY_ERROR_CLASS = {
    NotFoundError: 404,
    FactNotFoundError: 404,
    UnavailableError: 503,
    TurntapeError: 400,
}


class DashboardServer(uvicorn.Server):
    def __init__(self, store: Store, access_policy: AccessPolicy, settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(store, access_policy, settings),
            http="h11",  # Unlike httptools, h11 limits the size of the request headers.
            ws="none",
            log_level="error",
            access_log=False,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # A paused audio player keeps its response open indefinitely.
        await super().shutdown(sockets)


def create_app(store: Store, access_policy: AccessPolicy, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="turntape",
        version=version("turntape"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # Both of FastAPI's viewers load their scripts from another host.
        redoc_url=None,
        lifespan=_start_cache_warmup,
        exception_handlers={TurntapeError: _handle_error, RequestValidationError: _handle_validation_error},
    )
    app.state.settings = settings
    app.state.analysis = Analysis(store, settings)
    for module in (about, calls, audio, memories, traces, chat):
        app.include_router(module.router, prefix="/api")
    for path in _PAGE_PATHS:
        app.add_route(path, lambda _: FileResponse(_STATIC_DIRECTORY / "index.html"), include_in_schema=False)
    app.add_api_route("/health", lambda: get_health(store), include_in_schema=False)
    # The Windows registry may map .js to another type, and browsers then refuse to load modules.
    add_type("text/javascript", ".js")
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.add_middleware(_CacheControlMiddleware)
    app.add_middleware(AccessPolicyMiddleware, guard=access_policy, public_paths={"/health"})
    return app


@asynccontextmanager
async def _start_cache_warmup(app: FastAPI) -> AsyncIterator[None]:
    def warm_cache() -> None:
        with suppress(TurntapeError):  # The first request raises the same error, and the page displays it.
            app.state.analysis.warm()

    threading.Thread(target=warm_cache, daemon=True).start()
    yield


async def _handle_error(_: Request, error: TurntapeError) -> Response:
    status = next(
        status for error_class, status in _STATUS_BY_ERROR_CLASS.items() if isinstance(error, error_class)
    )
    return HttpRejection(status, str(error)).response()


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    """Respond with one line that names the first invalid field, without echoing its value."""
    first_error = error.errors()[0]
    location = ".".join(str(part)[:40] for part in first_error["loc"])
    return HttpRejection(422, f"{location}: {first_error['msg']}.").response()


class _CacheControlMiddleware:
    """Keeps transcripts and audio out of the browser cache, and revalidates scripts after an upgrade."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_cache_control(message: Message) -> None:
            if message["type"] == "http.response.start":
                is_api_path = scope["path"].startswith("/api/")
                MutableHeaders(scope=message)["Cache-Control"] = "no-store" if is_api_path else "no-cache"
            await send(message)

        await self._app(scope, receive, send_with_cache_control)
