"""API-independent forms of a request and a response, and the parsing that the APIs share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from turntape.core.messages import Block, Message, Usage, sanitize_json
from turntape.core.provider_errors import extract_error_message

Json = dict[str, Any]
MAX_JSON_VALUE_COUNT = 2_000_000


@dataclass(frozen=True, slots=True)
class Prompt:
    """A parsed request."""

    model: str | None
    messages: list[Message]
    parameters: Json
    tools: list[Json]
    previous_response_id: str | None = None


@dataclass(slots=True)
class Completion:
    """A parsed response, which may be truncated."""

    replies: list[Message] = field(default_factory=list)  # Several only if the request had n > 1.
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: Usage | None = None
    error: str | None = None
    is_complete: bool = False
    first_token_offset: int | None = None  # The end offset, in bytes, of the event with the first token.


class JsonTooLargeError(ValueError):
    """A JSON document may have more than `MAX_JSON_VALUE_COUNT` values."""


def parse_json(data: bytes) -> Any:
    """Parse untrusted JSON. Raises `ValueError` or `RecursionError`."""
    # A body that consists of brackets takes many times its size in memory, so count before parsing.
    if len(data) > MAX_JSON_VALUE_COUNT and sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUE_COUNT:
        raise JsonTooLargeError(f"over {MAX_JSON_VALUE_COUNT:,} commas and brackets")
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return json.loads(data)  # orjson rejects lone surrogates, which JavaScript clients send.


def get_error_text(body: Any) -> str | None:
    """Return the message of the `error` field of `body`, or None if it has no such field."""
    error = body.get("error") if isinstance(body, dict) else None
    if not error:
        return None
    return extract_error_message({"error": error}) or str(error)


def extract_parameters(body: Json, *message_fields: str) -> Json:
    """Return a request's fields, except the model, the tools and `message_fields`."""
    excluded_fields = ("model", "tools", *message_fields)
    parameters: Json = sanitize_json(
        {name: value for name, value in body.items() if name not in excluded_fields}
    )
    return parameters


def extract_tools(body: Json) -> list[Json]:
    """Return the name, description and parameter schema of each tool in a request."""
    tools = (tool.get("function") or tool.get("custom") or tool for tool in body.get("tools") or ())
    return [
        sanitize_json(
            {
                "name": tool.get("name") or tool.get("type"),
                "description": tool.get("description"),
                "parameters": tool.get("parameters") or tool.get("input_schema"),
            }
        )
        for tool in tools
    ]


def build_thinking_blocks(text: str | None) -> list[Block]:
    """Return one thinking block, or none if `text` is blank."""
    return [{"type": "thinking", "thinking": sanitize_json(text.strip())}] if text and text.strip() else []


def build_opaque_block(block: Mapping[str, Any]) -> Block:
    """Normalize a block that is not interpreted, so that it has the same hash when a client resends it.

    SDKs add null fields, and clients move `cache_control`.
    """
    normalized: Block = sanitize_json(_remove_nulls({"type": "other", **block, "cache_control": None}))
    return normalized


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value
