"""The vendors' SDK clients, configured for the proxy. Each SDK is imported on first use."""

from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import httpx2

from turntape.client.transport import AsyncTransport, ClientOptions, Transport
from turntape.client.voice import VoiceTransport
from turntape.core.providers import NO_KEY
from turntape.core.settings import Settings

if TYPE_CHECKING:
    from anthropic import Anthropic, AsyncAnthropic
    from openai import AsyncOpenAI, OpenAI


def get_api_key(settings: Settings, provider: str) -> str | None:
    """Return the value of `<PROVIDER>_API_KEY`."""
    return settings.variables.get(f"{provider.upper().replace('-', '_')}_API_KEY")


def _build_sdk_arguments(transport: Transport | AsyncTransport, api_key: str | None) -> dict[str, Any]:
    route = transport.route
    http_client: httpx2.Client | httpx2.AsyncClient
    if isinstance(transport, Transport):
        http_client = httpx2.Client(transport=transport, follow_redirects=True)
    else:
        http_client = httpx2.AsyncClient(transport=transport, follow_redirects=True)
    return {
        "api_key": api_key or get_api_key(route.settings, route.provider) or NO_KEY,
        "base_url": route.base_url,
        "max_retries": 0,  # The transport retries, and the SDK's retries would multiply the attempts.
        "http_client": http_client,
    }


def openai(
    *, api_key: str | None = None, provider: str = "openai", **options: Unpack[ClientOptions]
) -> OpenAI:
    """Return an OpenAI client. `provider` may name any OpenAI-compatible upstream of the proxy."""
    from openai import OpenAI

    return OpenAI(**_build_sdk_arguments(Transport(provider, **options), api_key))


def async_openai(
    *, api_key: str | None = None, provider: str = "openai", **options: Unpack[ClientOptions]
) -> AsyncOpenAI:
    """The asyncio version of `openai`."""
    from openai import AsyncOpenAI

    return AsyncOpenAI(**_build_sdk_arguments(AsyncTransport(provider, **options), api_key))


def anthropic(*, api_key: str | None = None, **options: Unpack[ClientOptions]) -> Anthropic:
    """Return an Anthropic client."""
    from anthropic import Anthropic

    return Anthropic(**_build_sdk_arguments(Transport("anthropic", **options), api_key))


def async_anthropic(*, api_key: str | None = None, **options: Unpack[ClientOptions]) -> AsyncAnthropic:
    """The asyncio version of `anthropic`."""
    from anthropic import AsyncAnthropic

    return AsyncAnthropic(**_build_sdk_arguments(AsyncTransport("anthropic", **options), api_key))


@overload
def for_voice(
    provider: Literal["openai"], *, api_key: str | None = None, **options: Unpack[ClientOptions]
) -> AsyncOpenAI: ...
@overload
def for_voice(
    provider: Literal["anthropic"], *, api_key: str | None = None, **options: Unpack[ClientOptions]
) -> AsyncAnthropic: ...
def for_voice(provider: str, *, api_key: str | None = None, **options: Unpack[ClientOptions]) -> Any:
    """Return an async client that makes one attempt through the proxy, then fails over immediately."""
    transport = VoiceTransport(provider, **options)
    if provider == "anthropic":
        from anthropic import AsyncAnthropic

        return AsyncAnthropic(**_build_sdk_arguments(transport, api_key))
    from openai import AsyncOpenAI

    return AsyncOpenAI(**_build_sdk_arguments(transport, api_key))
