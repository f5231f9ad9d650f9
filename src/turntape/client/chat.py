"""Streams a model's reply to a stored conversation, which may come from another provider."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Unpack

import httpx2

from turntape import llm
from turntape.client.sdks import get_api_key
from turntape.client.transport import ClientOptions, Transport
from turntape.core.errors import TurntapeError
from turntape.core.messages import Message, Usage, build_chain
from turntape.core.providers import BASE_URLS, DEFAULT_LLM_MODELS
from turntape.core.settings import Settings, mask_secrets
from turntape.llm import sse
from turntape.llm.request import LlmRequest, send_llm_request
from turntape.llm.routes import RouteSettings
from turntape.turns.prices import PriceTable

_REQUEST_TIMEOUT = httpx2.Timeout(600, connect=5)
_HEALTH_TIMEOUT_S = 1


def choose_model(
    model: str | None = None, provider: str | None = None, *, settings: Settings | None = None
) -> tuple[str, str]:
    """Return `(provider, model)`, inferring a missing one from the other or from the configured keys."""
    if provider is None and model is not None:
        provider = "anthropic" if model.lower().startswith("claude") else "openai"
    elif provider is None:
        provider = _get_default_provider(settings or Settings.load())
    provider = provider.lower()
    model = model or DEFAULT_LLM_MODELS.get(provider)
    if not model:
        raise TurntapeError(f"Provider {provider!r} has no default model. Specify a model.")
    return provider, model


def _get_default_provider(settings: Settings) -> str:
    if get_api_key(settings, "openai"):
        return "openai"
    if settings.get_section(RouteSettings).get_upstream_url("openai") != BASE_URLS["openai"]:
        return "openai"
    return "anthropic" if get_api_key(settings, "anthropic") else "openai"


def is_proxy_up(proxy_url: str | None = None) -> bool:
    """Return whether a turntape proxy responds at `proxy_url`, which defaults to `TURNTAPE_PROXY_URL`."""
    proxy_url = proxy_url or Settings.load().get_section(RouteSettings).proxy_url
    with suppress(httpx2.HTTPError, ValueError):
        response = httpx2.get(f"{proxy_url}/health", timeout=_HEALTH_TIMEOUT_S, trust_env=False)
        return "turntape proxy" in response.text
    return False


class Answer:
    """A streamed reply. Iteration sends the request and yields text, then sets the attributes."""

    def __init__(self, request: LlmRequest, settings: Settings, options: ClientOptions) -> None:
        self.provider = request.provider
        self.model = request.model
        self.message = Message.of("assistant")
        self.hash: str | None = None  # The hash of the reply's node, which the proxy stores asynchronously.
        self.usage: Usage | None = None
        self.cost_usd: float | None = None
        self.first_token_s: float | None = None
        self.duration_s: float | None = None
        self._request = request
        self._settings = settings
        self._options: ClientOptions = {**options, "settings": settings}

    def __iter__(self) -> Iterator[str]:
        api_format = llm.FORMATS[self._request.profile.api]
        started_at = time.monotonic()
        events = []
        for offset, event in self._stream_events():
            events.append((offset, event))
            if text := api_format.get_text_delta(event):
                self.first_token_s = self.first_token_s or time.monotonic() - started_at
                yield text
        self.duration_s = time.monotonic() - started_at
        completion = api_format.parse_stream(events)
        if completion.error or not completion.is_complete:
            reason = mask_secrets(completion.error or "no reason")
            raise TurntapeError(f"{self.model} stopped in mid-reply: {reason}")
        self.usage = completion.usage
        if self.usage:
            prices = PriceTable.from_settings(self._settings)
            self.cost_usd = prices.calculate_llm_cost(
                self.provider, self.model, self.usage, response_model=completion.model
            )
        if completion.replies and completion.replies[0].content:
            self.message = completion.replies[0]
            # The proxy hashes the messages that it parses from the body, which can differ from the input.
            sent_messages = api_format.parse_request(self._request.build_body()).messages
            self.hash = build_chain([*sent_messages, self.message])[-1].hash

    def wait(self) -> Answer:
        """Consume the stream and return `self`."""
        for _ in self:
            pass
        return self

    def _stream_events(self) -> Iterator[tuple[int, dict[str, Any]]]:
        transport = Transport(self.provider, **self._options)
        route = transport.route
        api_key = get_api_key(self._settings, self.provider)
        try:
            with (
                httpx2.Client(transport=transport, timeout=_REQUEST_TIMEOUT) as http_client,
                send_llm_request(http_client, f"{route.prefix}v1", self._request, api_key) as response,
            ):
                yield from sse.parse_events(response.iter_bytes())
        except httpx2.ConnectError:
            if route.direct_url:
                raise TurntapeError(f"Cannot reach {route.direct_url}. Check the connection.") from None
            raise TurntapeError(
                f"No proxy answers at {route.proxy_url}. Start `turntape proxy`, or set TURNTAPE_PROXY_URL."
            ) from None
        except (httpx2.HTTPError, ValueError) as error:
            raise TurntapeError(
                f"The response stream of {self.model} failed ({type(error).__name__})."
            ) from None


def ask(
    messages: Sequence[Message],
    *,
    model: str | None = None,
    provider: str | None = None,
    tools: Sequence[Any] = (),
    **options: Unpack[ClientOptions],
) -> Answer:
    """Return an `Answer`. Iterating over it sends the request, and raises `TurntapeError` on failure."""
    settings = options.get("settings") or Settings.load()
    provider, model = choose_model(model, provider, settings=settings)
    return Answer(LlmRequest(provider, model, tuple(messages), tools, stream=True), settings, options)
