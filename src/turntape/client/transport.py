"""httpx2 transports that reach a provider through the proxy, with tags, retries and failover."""

from contextlib import suppress
from typing import TypedDict, Unpack

import httpx2

from turntape.client.retry import (
    RETRYABLE_ERRORS,
    AsyncRetryTransport,
    Retry,
    RetryTransport,
    create_http_transport,
)
from turntape.core import redaction
from turntape.core.errors import TurntapeError
from turntape.core.events import current_request
from turntape.core.providers import LLM_PROVIDERS
from turntape.core.settings import Settings
from turntape.llm.routes import TAG_HEADERS, UNRECORDED_HEADER, RouteSettings, build_upstream_url
from turntape.serving import get_token_headers

_PROXY_ONLY_HEADER_PREFIXES = (b"host", b"x-tapes-", b"x-turntape-")


class ClientOptions(TypedDict, total=False):
    """The keyword arguments of every client and transport."""

    session: str | None
    app: str | None
    environment: str | None
    retry: Retry
    failover: bool
    proxy_url: str | None
    provider_url: str | None  # The failover target. By default, the upstream in the settings.
    settings: Settings  # By default, they are loaded when the client is created.


class ProviderRoute:
    """One provider's URLs, through the proxy and for failover, and the rewriting of requests for each."""

    def __init__(self, provider: str, options: ClientOptions) -> None:
        if unknown_keywords := options.keys() - ClientOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown_keywords)!r}")
        self.settings = options.get("settings") or Settings.load()
        routes = self.settings.get_section(RouteSettings)
        self.provider = provider
        self.retry = options.get("retry") or Retry()
        self.proxy_url = (options.get("proxy_url") or routes.proxy_url).rstrip("/")
        self.prefix = str(httpx2.URL(f"{self.proxy_url}/{provider}/"))
        self.direct_url = _get_failover_url(provider, options, routes)
        self._proxy_headers = _build_tag_headers(options, self.settings) | get_token_headers(self.settings)

    @property
    def base_url(self) -> str:
        """The proxy's URL for this provider, in the form that its SDK expects."""
        return self.prefix if self.provider == "anthropic" else f"{self.prefix}v1"

    def is_proxy_request(self, request: httpx2.Request) -> bool:
        return str(request.url).startswith(self.prefix)

    def build_proxy_request(self, request: httpx2.Request) -> httpx2.Request:
        """Copy `request` and add the tag and token headers that it does not have."""
        proxy_headers = dict(self._proxy_headers)
        if turn_request := current_request.get():
            proxy_headers[TAG_HEADERS["session"]] = turn_request.session_id
            if not turn_request.request_id:
                proxy_headers[UNRECORDED_HEADER] = "1"  # The call's recording is paused.
        added_headers = [
            (name.encode(), value.encode())
            for name, value in proxy_headers.items()
            if name not in request.headers
        ]
        return _copy_request(request, request.url, [*request.headers.raw, *added_headers])

    def build_direct_request(self, request: httpx2.Request) -> httpx2.Request:
        """Copy `request` for `direct_url`, without tags or token."""
        assert self.direct_url is not None
        path = str(request.url)[len(self.prefix) - 1 :]
        headers = [
            (name, value)
            for name, value in request.headers.raw
            if not name.lower().startswith(_PROXY_ONLY_HEADER_PREFIXES)
        ]
        url = build_upstream_url(self.provider, self.direct_url, path, request.headers)
        return _copy_request(request, httpx2.URL(url), headers)


def _get_failover_url(provider: str, options: ClientOptions, routes: RouteSettings) -> str | None:
    if not options.get("failover"):
        return None
    if provider_url := options.get("provider_url"):
        return provider_url.rstrip("/")
    if provider not in LLM_PROVIDERS and provider not in routes.upstreams:
        raise TurntapeError(f"Failover needs the URL of provider={provider!r}. Add it to TURNTAPE_UPSTREAMS.")
    return routes.get_upstream_url(provider).rstrip("/")


def _build_tag_headers(options: ClientOptions, settings: Settings) -> dict[str, str]:
    tags = {
        "session": options.get("session"),
        "app": options.get("app"),
        "environment": options.get("environment") or settings.environment,
    }
    if redaction.is_enabled(settings):
        tags["redact"] = "true"  # The proxy may have been started without redaction.
    headers = {}
    for tag, value in tags.items():
        if not value:
            continue
        if not value.isprintable():
            raise TurntapeError(f"Invalid tag {tag}={value!r}. A tag must be one line of text.")
        headers[TAG_HEADERS[tag]] = value.strip()
    return headers


def _copy_request(
    request: httpx2.Request, url: httpx2.URL, headers: list[tuple[bytes, bytes]]
) -> httpx2.Request:
    return httpx2.Request(
        request.method, url, headers=headers, content=request.content, extensions=request.extensions
    )


class Transport(httpx2.BaseTransport):
    """Tags and retries requests under the proxy's URL for `provider`. Other requests are sent unchanged.

    An attempt ends at the response headers, so no stream is repeated.
    """

    def __init__(self, provider: str = "openai", **options: Unpack[ClientOptions]) -> None:
        self.route = ProviderRoute(provider, options)
        self._proxy_transport = RetryTransport(self.route.proxy_url, self.route.retry)
        self._direct_transport = create_http_transport(httpx2.HTTPTransport, self.route.direct_url)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if not self.route.is_proxy_request(request):
            return self._direct_transport.handle_request(request)
        request.read()
        proxy_request = self.route.build_proxy_request(request)
        if not self.route.direct_url:
            return self._proxy_transport.handle_request(proxy_request)
        with suppress(*RETRYABLE_ERRORS):
            response = self._proxy_transport.handle_request(proxy_request)
            if response.status_code not in self.route.retry.statuses:
                return response
            response.close()
        return self._direct_transport.handle_request(self.route.build_direct_request(request))

    def close(self) -> None:
        self._proxy_transport.close()
        self._direct_transport.close()


class AsyncTransport(httpx2.AsyncBaseTransport):
    """The asyncio version of `Transport`."""

    def __init__(self, provider: str = "openai", **options: Unpack[ClientOptions]) -> None:
        self.route = ProviderRoute(provider, options)
        self._proxy_transport = AsyncRetryTransport(self.route.proxy_url, self.route.retry)
        self._direct_transport = create_http_transport(httpx2.AsyncHTTPTransport, self.route.direct_url)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if not self.route.is_proxy_request(request):
            return await self._direct_transport.handle_async_request(request)
        await request.aread()
        if self.route.direct_url:
            return await self._send_with_failover(request)
        return await self._send_to_proxy(request)

    async def _send_with_failover(self, request: httpx2.Request) -> httpx2.Response:
        with suppress(*RETRYABLE_ERRORS):
            response = await self._send_to_proxy(request)
            if response.status_code not in self.route.retry.statuses:
                return response
            await response.aclose()
        return await self._send_to_provider(request)

    async def _send_to_proxy(self, request: httpx2.Request) -> httpx2.Response:
        return await self._proxy_transport.handle_async_request(self.route.build_proxy_request(request))

    async def _send_to_provider(self, request: httpx2.Request) -> httpx2.Response:
        return await self._direct_transport.handle_async_request(self.route.build_direct_request(request))

    async def aclose(self) -> None:
        await self._proxy_transport.aclose()
        await self._direct_transport.aclose()
