"""Routes, validates and reads a client's request."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from secrets import token_hex
from urllib.parse import unquote, unquote_plus

from aiohttp import web
from aiohttp.http import HttpProcessingError

from turntape.llm import detect_api, parse_json
from turntape.llm.routes import REQUEST_HEADER, TAG_HEADERS, UNRECORDED_HEADER
from turntape.llm.types import JsonTooLargeError
from turntape.serving import TOKEN_COOKIE, TOKEN_HEADER
from turntape.store.raw import RawCall

_MAX_TAG_LENGTH = 256
_BODY_READ_TIMEOUT_S = 15

# These describe one connection, so a proxy must not forward them (RFC 9110, section 7.6.1).
HOP_BY_HOP_HEADERS = frozenset(
    "connection keep-alive proxy-connection proxy-authenticate proxy-authorization te trailer "  # noqa: SIM905
    "transfer-encoding upgrade".split()
)
_PROXY_HEADERS = (*TAG_HEADERS.values(), REQUEST_HEADER, UNRECORDED_HEADER, TOKEN_HEADER, "Host", "Expect")
_NOT_FORWARDED = HOP_BY_HOP_HEADERS | {name.lower() for name in _PROXY_HEADERS}


@dataclass
class ProxyHttpError(Exception):
    """An error response that the proxy itself generates."""

    status: int
    message: str

    def build_response(self) -> web.Response:
        """Return JSON in which both vendors' SDKs find the message."""
        error = {"type": "turntape_proxy_error", "message": f"turntape proxy: {self.message}"}
        response = web.json_response({"type": "error", "error": error}, status=self.status)
        if self.status in (408, 413):
            response.force_close()
        return response


def resolve_route(request: web.BaseRequest, upstreams: Collection[str]) -> tuple[str, str]:
    """Return the upstream's name, and the path without that prefix."""
    path = request.rel_url.raw_path
    if ".." in unquote(path).replace("\\", "/").split("/"):
        raise ProxyHttpError(400, "A path may not contain '..'.")
    if "websocket" in request.headers.get("Upgrade", "").lower():
        raise ProxyHttpError(501, "WebSockets are not relayed. Connect to the provider itself.")
    prefix, slash, rest = path[1:].partition("/")
    if prefix in upstreams:
        return prefix, slash + rest
    if prefix != "v1":
        raise ProxyHttpError(404, f"Begin the path with /v1/ or one of /{'/, /'.join(upstreams)}/.")
    is_anthropic = rest.startswith("messages") or (
        ("anthropic-version" in request.headers or "x-api-key" in request.headers)
        and not detect_api(request.method, path)
    )
    return "anthropic" if is_anthropic else "openai", path


def create_raw_call(request: web.BaseRequest, provider: str, path: str, token: str | None) -> RawCall:
    """Return the request as it will be forwarded, without the proxy's `token`. The body is read later."""
    headers = request.headers
    tags = {tag: _read_tag(headers, name) for tag, name in TAG_HEADERS.items() if headers.get(name)}
    query = request.raw_path.partition("?")[2]
    forwarded_headers = [
        (name, value) for name, value in headers.items() if not _is_proxy_only_header(name, headers)
    ]
    if token:
        query = "&".join(pair for pair in query.split("&") if unquote_plus(pair) != f"token={token}")
        forwarded_headers = [
            (name, value)
            for name, value in forwarded_headers
            if token not in (value, value[len("Bearer ") :])
        ]
    if TOKEN_COOKIE in headers.get("Cookie", ""):
        forwarded_headers = [(name, value) for name, value in forwarded_headers if name.lower() != "cookie"]
    now = time.time()
    return RawCall(
        id=f"{int(now * 1000):x}{token_hex(8)}",  # Time-ordered ids keep the indexes compact.
        started_at=now,
        provider=provider,
        method=request.method,
        path=f"{path}?{query}" if query else path,
        api=detect_api(request.method, path),
        call_id=_read_tag(headers, REQUEST_HEADER) or None,
        session_id=tags.get("session"),
        tags=tags,
        request_headers=forwarded_headers,
    )


def _is_proxy_only_header(name: str, headers: Mapping[str, str]) -> bool:
    name = name.lower()
    return name in _NOT_FORWARDED or name in headers.get("Connection", "").lower().replace(" ", "").split(",")


def _read_tag(headers: Mapping[str, str], name: str) -> str:
    if len(value := headers.get(name, "")) > _MAX_TAG_LENGTH:
        raise ProxyHttpError(400, f"{name} is over {_MAX_TAG_LENGTH} characters.")
    return value


async def send_continue(request: web.BaseRequest) -> None:
    """Send 100 Continue if the client waits for it."""
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0


async def read_body(request: web.BaseRequest, max_bytes: int) -> bytes:
    """Read the body. Raises `ProxyHttpError` if it stalls, is malformed or exceeds `max_bytes`."""
    parts: list[bytes] = []
    size = request.content_length or 0
    if size <= max_bytes:
        await send_continue(request)
        size = 0
    try:
        while size <= max_bytes and not request.content.at_eof():
            if not (part := request.content.read_nowait()):
                async with asyncio.timeout(_BODY_READ_TIMEOUT_S):
                    part = await request.content.readany()
            parts.append(part)
            size += len(part)
    except TimeoutError:
        raise ProxyHttpError(
            408, f"The request's body stopped arriving for {_BODY_READ_TIMEOUT_S} s."
        ) from None
    except HttpProcessingError, web.RequestPayloadError:
        raise ProxyHttpError(400, "The request's body is not valid HTTP.") from None
    if size > max_bytes:
        raise ProxyHttpError(
            413, f"The body is over {max_bytes:,} bytes. TURNTAPE_PROXY_MAX_BODY_MB sets the limit."
        )
    return b"".join(parts)


def validate_json_body(body: bytes) -> None:
    """Raise `ProxyHttpError` unless `body` is a JSON object."""
    try:
        parsed = parse_json(body)
    except JsonTooLargeError as error:
        raise ProxyHttpError(413, f"The body has {error}.") from None
    except RecursionError:
        raise ProxyHttpError(400, "The body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise ProxyHttpError(400, f"The body is not valid JSON ({error}).") from None
    if not isinstance(parsed, dict):
        raise ProxyHttpError(400, "The body must be a JSON object.")
