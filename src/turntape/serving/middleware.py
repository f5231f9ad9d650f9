"""Applies the access policy to an ASGI app."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import quote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turntape.serving.access_policy import AccessPolicy, HttpRejection

STRICT_CSP = (
    "default-src 'self'; img-src 'self' data:; media-src 'self' blob:; object-src 'none'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
BODY_TIMEOUT_S = 15
_WEBSOCKET_POLICY_VIOLATION = 1008


class AccessPolicyMiddleware:
    """Enforces an `AccessPolicy` and a body size limit, and adds security headers to responses."""

    def __init__(
        self,
        app: ASGIApp,
        guard: AccessPolicy,
        max_body_bytes: int = 1 << 20,
        csp: str = STRICT_CSP,
        public_paths: Collection[str] = (),
    ) -> None:
        self._app = app
        self._policy = guard
        self._max_body_bytes = max_body_bytes
        self._public_paths = public_paths
        self._security_headers = {
            "Content-Security-Policy": csp,
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        connection = HTTPConnection(scope)
        token = connection.query_params.get("token")
        rejection = self._policy.check(connection.headers, token, public=scope["path"] in self._public_paths)
        if scope["type"] == "websocket":
            if rejection:
                return await send({"type": "websocket.close", "code": _WEBSOCKET_POLICY_VIOLATION})
            return await self._app(scope, receive, send)

        cookie = None if rejection else self._policy.build_cookie(token, secure=scope["scheme"] == "https")
        send = self._wrap_send(send, cookie)
        if rejection:
            return await rejection.response()(scope, receive, send)
        if cookie and scope["method"] == "GET" and "text/html" in connection.headers.get("accept", ""):
            return await _redirect_without_token(connection)(scope, receive, send)
        with suppress(ClientDisconnect):
            body = await self._read_body(Request(scope, receive))
            if isinstance(body, HttpRejection):
                return await body.response()(scope, receive, send)
            await self._app(scope, _wrap_receive(receive, body), send)
        return None

    async def _read_body(self, request: Request) -> bytes | HttpRejection:
        too_large = HttpRejection(
            413, f"The request's body is over the limit of {self._max_body_bytes:,} bytes."
        )
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            return too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._max_body_bytes:
                        return too_large
        except TimeoutError:
            return HttpRejection(408, f"The request's body did not arrive within {BODY_TIMEOUT_S} s.")
        return bytes(body)

    def _wrap_send(self, send: Send, cookie: str | None) -> Send:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in self._security_headers.items():
                    headers.setdefault(name, value)
                if cookie:
                    headers.append("Set-Cookie", cookie)
            await send(message)

        return send_with_headers


def _redirect_without_token(connection: HTTPConnection) -> Response:
    """Remove the token from the address bar, so that screenshots and shared links do not leak it."""
    query = urlencode([pair for pair in connection.query_params.multi_items() if pair[0] != "token"])
    path = "/" + quote(connection.scope["path"].lstrip("/"))  # Two leading slashes would name another host.
    return RedirectResponse(f"{path}?{query}" if query else path, 303)


def _wrap_receive(receive: Receive, body: bytes) -> Receive:
    """Return a `Receive` that first yields `body`, which the middleware has consumed."""
    pending_messages: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_message() -> Message:
        return pending_messages.pop() if pending_messages else await receive()

    return receive_message
