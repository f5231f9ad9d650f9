"""Builds and sends one LLM request, in the API that the model needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2

from turntape.core.llm_models import (
    ANTHROPIC_MAX_TOKENS,
    REASONING_OFF,
    Api,
    RequestProfile,
    get_reasoning_hint,
    get_request_profile,
    requires_reasoning_off,
)
from turntape.core.messages import Message
from turntape.core.provider_errors import (
    NO_CREDIT_HINT,
    ErrorKind,
    ProviderError,
    ProviderStatusError,
    classify_error,
)
from turntape.core.settings import mask_secrets
from turntape.core.text import collapse_whitespace
from turntape.llm import FORMATS
from turntape.llm.routes import build_upstream_url
from turntape.llm.types import Json

_ANTHROPIC_VERSION = "2023-06-01"
_MAX_ERROR_LENGTH = 500
_PATHS: dict[Api, str] = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}


@dataclass(frozen=True)
class LlmRequest:
    """A provider-independent request. `temperature` is omitted for a model that rejects it."""

    provider: str
    model: str
    messages: Sequence[Message]
    tools: Sequence[Json] = ()
    stream: bool = False
    temperature: float | None = None

    @property
    def profile(self) -> RequestProfile:
        return get_request_profile(self.provider, self.model, has_tools=bool(self.tools))

    def build_body(self) -> Json:
        """Return the JSON body for `profile.api`."""
        profile = self.profile
        body: Json = {"model": self.model}
        if self.stream:
            body["stream"] = True
        body |= FORMATS[profile.api].serialize_request(self.messages, self.tools)
        if self.stream and profile.api == "chat":
            body["stream_options"] = {"include_usage": True}
        if profile.api == "messages":
            body["max_tokens"] = ANTHROPIC_MAX_TOKENS
        if self.temperature is not None and profile.accepts_temperature:
            body["temperature"] = self.temperature
        return body | profile.parameters


class LlmStatusError(ProviderStatusError):
    """The provider returned an HTTP error. The message has the status, a hint and no configured key."""

    def __init__(self, request: LlmRequest, error: ProviderError, *, has_api_key: bool) -> None:
        hint = get_reasoning_hint(error.message) or ""
        is_from_proxy = "turntape proxy" in error.message
        if error.kind is ErrorKind.NO_CREDIT:
            hint = NO_CREDIT_HINT
        elif error.kind is ErrorKind.AUTHENTICATION and not has_api_key and not is_from_proxy:
            hint = f"Set {request.provider.upper()}_API_KEY."
        message = mask_secrets(error.message)[:_MAX_ERROR_LENGTH]
        super().__init__(
            collapse_whitespace(f"HTTP {error.status} for {request.model}: {message} {hint}"), error
        )


@contextmanager
def send_llm_request(
    http_client: httpx2.Client, base_url: str, request: LlmRequest, api_key: str | None
) -> Iterator[httpx2.Response]:
    """Send `request` to `base_url`, an SDK's base URL, and yield the successful response, not yet read.

    Raises `LlmStatusError` for an HTTP error, and `httpx2.HTTPError` for a transport error.
    """
    url = build_upstream_url(request.provider, base_url, _PATHS[request.profile.api])
    headers = _build_headers(request.provider, api_key)
    body = request.build_body()
    for attempt_body in (body, body | REASONING_OFF.parameters):
        with http_client.stream("POST", url, json=attempt_body, headers=headers) as response:
            if response.is_success:
                yield response
                return
            error = classify_error(response.status_code, response.read())
        if not requires_reasoning_off(error.message):
            break
    raise LlmStatusError(request, error, has_api_key=bool(api_key))


def _build_headers(provider: str, api_key: str | None) -> dict[str, str]:
    if provider != "anthropic":
        return {"Authorization": f"Bearer {api_key}"} if api_key else {}
    headers = {"anthropic-version": _ANTHROPIC_VERSION}
    if api_key:
        headers["x-api-key"] = api_key
    return headers
