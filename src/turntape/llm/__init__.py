"""Parses OpenAI's and Anthropic's wire formats into provider-independent messages and usage.

Streams are accumulated in plain dicts. The SDKs' accumulators cost more CPU than relaying the stream, and
some return nothing for a truncated stream. The tests compare the results with theirs.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from turntape.core.llm_models import Api
from turntape.core.messages import Message
from turntape.llm import anthropic, chat, responses, sse
from turntape.llm.types import Completion, Json, Prompt, parse_json

__all__ = [
    "FORMATS",
    "Api",
    "Completion",
    "Prompt",
    "detect_api",
    "parse_json",
    "parse_response_body",
]


class ApiFormat(Protocol):
    """The functions of each API's module."""

    @property
    def parse_request(self) -> Callable[[Json], Prompt]: ...
    @property
    def parse_response(self) -> Callable[[Json], Completion]: ...
    @property
    def parse_stream(self) -> Callable[[sse.Events], Completion]: ...
    @property
    def serialize_request(self) -> Callable[[Sequence[Message], Sequence[Json]], Json]: ...
    @property
    def get_text_delta(self) -> Callable[[Json], str]: ...


FORMATS: dict[str, ApiFormat] = {"chat": chat, "responses": responses, "messages": anthropic}


def detect_api(method: str, path: str) -> Api | None:
    """Return the generation API that `path` belongs to, or None for any other endpoint."""
    path = path.rstrip("/")
    if method != "POST":
        return None
    if path.endswith("/chat/completions"):
        return "chat"
    if path.endswith("/responses"):
        return "responses"
    return "messages" if path.endswith("/v1/messages") else None


def parse_response_body(api: str, body: bytes) -> Completion:
    """Parse a JSON or SSE response. The body selects the parser, since Content-Type is unreliable."""
    if body[:64].lstrip().startswith(b"{"):
        return FORMATS[api].parse_response(parse_json(body))
    return FORMATS[api].parse_stream(sse.parse_events([body]))
