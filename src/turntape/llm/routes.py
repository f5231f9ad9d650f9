"""The URLs of the proxy and its upstreams, and the headers that clients send to the proxy."""

import re
import urllib.request
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator

from turntape.core.providers import BASE_URLS, LLM_PROVIDERS
from turntape.core.settings import SettingsSection, split_commas
from turntape.core.urls import normalize_base_url

DEFAULT_PROXY_PORT = 8090
TAG_HEADERS = {
    "session": "X-Tapes-Session",
    "app": "X-Tapes-App",
    "environment": "X-Tapes-Environment",
    "redact": "X-Turntape-Redact",
}
REQUEST_HEADER = "X-Turntape-Request"  # The id under which a voice turn also reports this request.
UNRECORDED_HEADER = "X-Turntape-Unrecorded"
_API_VERSION = re.compile(r"/v\d+\w*(/|$)")
_UPSTREAM_NAME = re.compile(r"[a-z0-9_-]+")
_RESERVED_NAMES = ("v1", "health", "metrics", *LLM_PROVIDERS)


def _validate_url(url: str) -> str:
    normalized_url = normalize_base_url(url, strict=False)
    if normalized_url is None:
        raise ValueError("expected http://host:port/path, with no password or query")
    return normalized_url


_Url = Annotated[str, AfterValidator(_validate_url)]


class RouteSettings(SettingsSection):
    proxy_url: _Url = f"http://127.0.0.1:{DEFAULT_PROXY_PORT}"
    openai_upstream: _Url | None = None
    anthropic_upstream: _Url | None = None
    upstreams: dict[str, _Url] = Field(default_factory=dict)  # Additional upstreams, by path prefix.
    openai_base_url: _Url | None = Field(None, validation_alias="OPENAI_BASE_URL")
    anthropic_base_url: _Url | None = Field(None, validation_alias="ANTHROPIC_BASE_URL")

    @field_validator("upstreams", mode="before")
    @classmethod
    def _parse_upstreams(cls, value: object) -> object:
        if not isinstance(pairs := split_commas(value), list):
            return value
        urls_by_name = {}
        for pair in pairs:
            name, _, url = pair.partition("=")
            urls_by_name[name.strip().lower()] = url.strip()
        if any(name in _RESERVED_NAMES or not _UPSTREAM_NAME.fullmatch(name) for name in urls_by_name):
            raise ValueError(
                "expected name=URL pairs, such as ollama=http://localhost:11434/v1, "
                f"with names other than {', '.join(_RESERVED_NAMES)}"
            )
        return urls_by_name

    def get_upstream_url(self, name: str, *, use_base_url: bool = True) -> str:
        """Return the base URL of the upstream `name`.

        `<NAME>_BASE_URL` overrides the vendor's URL, since the project's key belongs to that host.
        """
        if name not in LLM_PROVIDERS:
            return self.upstreams[name]
        base_url: str | None = getattr(self, f"{name}_base_url")
        if not use_base_url or (
            base_url and _get_host_and_port(base_url) == _get_host_and_port(self.proxy_url)
        ):
            base_url = None
        return getattr(self, f"{name}_upstream") or base_url or BASE_URLS[name]


def _get_host_and_port(url: str) -> tuple[str | None, int | None]:
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    return host, parts.port


def build_upstream_url(name: str, upstream: str, path: str, header_names: Iterable[str] = ()) -> str:
    """Join `upstream`, an SDK's base URL, and a `path` such as /v1/models, as that SDK would.

    OpenAI's SDK appends /models, whether or not its base URL has a version. Anthropic's appends /v1/models.
    """
    if name != "anthropic" and path.startswith("/v1/"):
        has_version = _API_VERSION.search(urlsplit(upstream).path)
        is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in map(str.lower, header_names)
        if has_version or not is_anthropic:
            return upstream + path.removeprefix("/v1")
    return upstream.removesuffix("/v1") + path


def get_forward_proxy(url: str) -> str | None:
    """Return the forward proxy for `url`, from HTTP_PROXY, HTTPS_PROXY and NO_PROXY."""
    parts = urlsplit(url)
    if _get_host_and_port(url)[0] in ("127.0.0.1", "::1") or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy_url = urllib.request.getproxies().get(parts.scheme)
    if proxy_url and "://" not in proxy_url:
        return f"http://{proxy_url}"  # As in curl and httpx, host:port means HTTP.
    return proxy_url
