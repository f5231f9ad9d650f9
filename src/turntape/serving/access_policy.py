"""Checks a request's Host, Origin and token."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from starlette.requests import cookie_parser
from starlette.responses import JSONResponse, Response

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.serving.hosts import is_loopback, parse_host_name
from turntape.serving.settings import GENERATE_TOKEN_HINT, ServingSettings

TOKEN_HEADER = "X-Turntape-Token"
TOKEN_COOKIE = "turntape_token"


def get_token_headers(settings: Settings) -> dict[str, str]:
    """Return the headers that authenticate a client. Send them only to turntape's servers."""
    token = settings.get_section(ServingSettings).token
    return {TOKEN_HEADER: token.get_secret_value()} if token else {}


@dataclass(frozen=True)
class HttpRejection:
    """The HTTP status and message with which a request is rejected."""

    status: int
    message: str

    def response(self) -> Response:
        return JSONResponse({"detail": self.message}, self.status)


_HOST_REJECTION = HttpRejection(
    403, "This Host is not allowed. If it is yours, add it to TURNTAPE_ALLOWED_HOSTS."
)
_ORIGIN_REJECTION = HttpRejection(
    403, "Other sites may not use this server. If the Origin is yours, add it to TURNTAPE_ALLOWED_ORIGINS."
)
_TOKEN_REJECTION = HttpRejection(
    401, f"This server needs its TURNTAPE_TOKEN: add ?token=... to the URL, or send {TOKEN_HEADER}."
)


class AccessPolicy:
    """Decides whether a request may be served, independently of the web framework."""

    def __init__(self, bound_host: str, settings: ServingSettings) -> None:
        """Raises `TurntapeError` if other machines can reach the server and no token is set."""
        self._bound_host = bound_host.lower()
        self._allowed_hosts = settings.allowed_hosts
        self.allowed_origins = settings.allowed_origins
        self._token = settings.token.get_secret_value() if settings.token else None
        if self._token is None and (self._allowed_hosts or not is_loopback(bound_host)):
            raise TurntapeError(
                f"Other machines could reach this server at {', '.join(self._allowed_hosts) or bound_host}, "
                f"so it needs a token. Set TURNTAPE_TOKEN ({GENERATE_TOKEN_HINT})."
            )

    @classmethod
    def for_host(cls, bound_host: str, settings: Settings) -> Self:
        """Return the policy of a server that is bound to `bound_host`."""
        return cls(bound_host, settings.get_section(ServingSettings))

    @property
    def needs_token(self) -> bool:
        return self._token is not None

    def check(
        self, headers: Mapping[str, str], query_token: str | None = None, *, public: bool = False
    ) -> HttpRejection | None:
        """Return the reason to reject the request, or None if it is allowed.

        `headers` must be case-insensitive. A `public` request needs no token.
        """
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(parse_host_name(host)):
            return _HOST_REJECTION
        if not self._is_allowed_origin(headers, host):
            return _ORIGIN_REJECTION
        if public or self._token is None or _has_valid_token(self._token, headers, query_token):
            return None
        return _TOKEN_REJECTION

    def build_cookie(self, query_token: str | None, *, secure: bool = False) -> str | None:
        """Return the Set-Cookie value if `query_token` is the correct token."""
        if self._token is None or not _matches_secret(query_token, self._token):
            return None
        cookie = f"{TOKEN_COOKIE}={_derive_cookie_value(self._token)}; Path=/; HttpOnly; SameSite=Lax"
        return f"{cookie}; Secure" if secure else cookie

    def _is_allowed_host(self, name: str) -> bool:
        if is_loopback(name) or name in self._allowed_hosts:
            return True
        if not name or is_loopback(self._bound_host):
            return False
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in (self._bound_host, socket.gethostname().lower())
        return True  # Unlike a name, an IP address cannot be used for DNS rebinding.

    def _is_allowed_origin(self, headers: Mapping[str, str], host: str) -> bool:
        origin = headers.get("origin")
        if origin is None:
            # A script or audio element on another site sends no Origin. Following a link is allowed.
            is_cross_origin = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            return not is_cross_origin or headers.get("sec-fetch-mode") == "navigate"
        scheme, _, authority = origin.lower().partition("://")
        is_same_origin = scheme in ("http", "https") and (
            authority == host or authority in self._allowed_hosts
        )
        return is_same_origin or origin.lower() in self.allowed_origins


def _has_valid_token(token: str, headers: Mapping[str, str], query_token: str | None) -> bool:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    bearer_token = credentials if scheme.lower() == "bearer" else None
    if any(_matches_secret(value, token) for value in (headers.get(TOKEN_HEADER), query_token, bearer_token)):
        return True
    cookie = cookie_parser(headers.get("cookie", "")).get(TOKEN_COOKIE)
    return _matches_secret(cookie, _derive_cookie_value(token))


def _matches_secret(actual: str | None, expected: str) -> bool:
    return actual is not None and hmac.compare_digest(actual.encode(errors="replace"), expected.encode())


def _derive_cookie_value(token: str) -> str:
    return hmac.new(token.encode(), b"cookie", hashlib.sha256).hexdigest()
