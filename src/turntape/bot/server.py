"""The call server: the page, the call endpoints, health and metrics."""

import mimetypes
from collections.abc import Callable
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from turntape.bot import metrics
from turntape.bot.call_manager import CallManager
from turntape.bot.settings import ServerSettings
from turntape.bot.transports import twilio
from turntape.bot.transports.webrtc import WebRTCEndpoint
from turntape.bot.transports.websocket import WebSocketEndpoint
from turntape.serving import AccessPolicy, AccessPolicyMiddleware

MAX_BODY_BYTES = 128 * 1024
PAGE_DIRECTORY = Path(__file__).parent / "page"


class _RevalidatedStaticFiles(StaticFiles):
    def file_response(self, *args: object, **kwargs: object) -> Response:
        response = super().file_response(*args, **kwargs)  # type: ignore[arg-type]
        # Another bot or version may use this port later.
        response.headers["Cache-Control"] = "no-cache"
        return response


def create_app(
    call_manager: CallManager,
    access_policy: AccessPolicy,
    settings: ServerSettings,
    get_page_config: Callable[[], dict[str, object]] = dict,
) -> FastAPI:
    """Create the server. `get_page_config` returns the description of the bot that the page shows."""
    app = FastAPI(openapi_url=None)
    app.include_router(WebRTCEndpoint(call_manager, settings).router)
    app.include_router(WebSocketEndpoint(call_manager).router)
    public_paths = {"/health"}
    if settings.twilio_auth_token:
        twilio_endpoint = twilio.TwilioEndpoint(
            call_manager, settings.twilio_auth_token.get_secret_value(), settings.public_url
        )
        app.include_router(twilio_endpoint.router)
        public_paths |= {twilio.WEBHOOK_PATH, twilio.STREAM_PATH}

    @app.get("/api/config")
    async def get_config() -> Response:
        page_config = {
            **get_page_config(),
            "fault": call_manager.config_error,
            "ice_servers": settings.get_ice_config(),
        }
        return JSONResponse(page_config, headers={"Cache-Control": "no-store"})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def get_health() -> Response:
        if call_manager.is_draining:
            status = "draining"
        elif call_manager.config_error:
            status = "misconfigured"
        else:
            status = "ok"
        report = {
            "status": status,
            "calls": call_manager.live_call_count,
            "max_calls": call_manager.max_calls,
        }
        return JSONResponse(report, 200 if status == "ok" else 503)

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(metrics.render_metrics(call_manager), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which browsers will not run.
    page = _RevalidatedStaticFiles(directory=PAGE_DIRECTORY, html=True)
    app.add_route("/{path:path}", page, methods=["GET"])  # type: ignore[arg-type]

    app.add_middleware(
        AccessPolicyMiddleware, guard=access_policy, max_body_bytes=MAX_BODY_BYTES, public_paths=public_paths
    )
    if access_policy.allowed_origins:  # Outside the access check, since a preflight carries no token.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access_policy.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
    return app
