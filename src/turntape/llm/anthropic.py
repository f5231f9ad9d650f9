"""Parses and serializes Anthropic's Messages API."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from turntape.core.messages import (
    Block,
    Message,
    Usage,
    create_text_blocks,
    create_tool_call_block,
    create_tool_result_block,
    sanitize_json,
)
from turntape.llm.sse import Events
from turntape.llm.types import (
    Completion,
    Json,
    Prompt,
    build_opaque_block,
    build_thinking_blocks,
    extract_parameters,
    extract_tools,
    get_error_text,
    parse_json,
)

# Each text field of a delta is appended to a field of its content block.
_BLOCK_FIELDS_BY_DELTA_FIELD = {
    "text": "text",
    "thinking": "thinking",
    "content": "content",
    "partial_json": "input",
}


def parse_request(body: Json) -> Prompt:
    system = _parse_blocks(body.get("system") or "")
    messages = [Message("system", system)] if system else []
    for message in body["messages"]:
        messages += _split_tool_results(
            sanitize_json(str(message["role"])), _parse_blocks(message["content"])
        )
    return Prompt(
        body.get("model"), messages, extract_parameters(body, "messages", "system"), extract_tools(body)
    )


def _split_tool_results(role: str, blocks: tuple[Block, ...]) -> Iterator[Message]:
    """Yield each tool result as a separate message, as in OpenAI's format."""
    for is_result, group in groupby(blocks, lambda block: block["type"] == "tool_result"):
        if is_result:
            yield from (Message("tool", (block,)) for block in group)
        else:
            yield Message(role, tuple(group))


def _parse_blocks(content: str | list[Json]) -> tuple[Block, ...]:
    if isinstance(content, str):
        return tuple(create_text_blocks(content))
    blocks: list[Block] = []
    for block in content:
        match block.get("type"):
            case "text":
                blocks += create_text_blocks(block.get("text") or "")
            case "thinking":
                blocks += build_thinking_blocks(block.get("thinking"))
            case "tool_use":
                blocks.append(create_tool_call_block(block.get("id"), block.get("name"), block.get("input")))
            case "tool_result":
                result = Message("tool", _parse_blocks(block.get("content") or ""))
                blocks.append(create_tool_result_block(block.get("tool_use_id"), result.text))
                blocks += (part for part in result.content if part["type"] != "text")
            case _:
                blocks.append(build_opaque_block(block))
    return tuple(blocks)


def serialize_request(messages: Sequence[Message], tools: Sequence[Json]) -> Json:
    body: Json = {"messages": []}
    for message in messages:
        content = [part for block in message.content if (part := _serialize_block(block))]
        if message.role in ("system", "developer") and not body["messages"]:
            body.setdefault("system", []).extend(content)
        elif content:
            role = "assistant" if message.role == "assistant" else "user"
            body["messages"].append({"role": role, "content": content})
    if tools:
        body["tools"] = [
            {
                "name": tool["name"],
                "description": tool.get("description") or "",
                "input_schema": tool.get("parameters") or {"type": "object"},
            }
            for tool in tools
        ]
    return body


def _serialize_block(block: Block) -> Json | None:
    match block["type"]:
        case "tool_call":
            arguments = block["arguments"] if isinstance(block["arguments"], dict) else {}
            return {"type": "tool_use", "id": block["id"], "name": block["name"], "input": arguments}
        case "tool_result":
            return {"type": "tool_result", "tool_use_id": block["id"], "content": block["text"]}
        case kind if kind in ("text", "image", "document", "server_tool_use") or "tool_use_id" in block:
            return block
    return None  # The API rejects thinking without its signature, and other vendors' block types.


def parse_response(body: Json) -> Completion:
    return Completion(
        replies=[Message("assistant", _parse_blocks(body["content"]))] if "content" in body else [],
        id=body.get("id"),
        model=body.get("model"),
        stop_reason=body.get("stop_reason"),
        usage=_parse_usage(body["usage"]) if body.get("usage") else None,
        error=get_error_text(body),
        is_complete=True,
    )


def _parse_usage(usage: Json) -> Usage:
    def sum_tokens(name: str) -> int:
        # A compaction is billed too, but appears only among the iterations.
        return sum(int(step.get(name) or 0) for step in usage.get("iterations") or [usage])

    cache_read_tokens = sum_tokens("cache_read_input_tokens")
    cache_write_tokens = sum_tokens("cache_creation_input_tokens")
    return Usage(
        input_tokens=sum_tokens("input_tokens") + cache_read_tokens + cache_write_tokens,
        output_tokens=sum_tokens("output_tokens"),
        cached_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
    )


def parse_stream(events: Events) -> Completion:
    body: Json = {}
    blocks: dict[int, Json] = {}
    texts: dict[tuple[int, str], list[str]] = defaultdict(list)
    first_token_offset = None
    is_complete = False
    for offset, event in events:
        match event.get("type"):
            case "content_block_delta":
                first_token_offset = first_token_offset or offset
                for name in _BLOCK_FIELDS_BY_DELTA_FIELD.keys() & event["delta"].keys():
                    texts[event["index"], _BLOCK_FIELDS_BY_DELTA_FIELD[name]].append(
                        event["delta"][name] or ""
                    )
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "message_start":
                body = event["message"]
            case "message_delta":
                usage_update = {
                    name: count for name, count in (event.get("usage") or {}).items() if count is not None
                }
                body |= {**event["delta"], "usage": (body.get("usage") or {}) | usage_update}
            case "message_stop":
                is_complete = True
            case "error":
                body["error"] = event.get("error")
    for (index, name), parts in texts.items():
        if text := "".join(parts):
            blocks[index][name] = (
                _parse_tool_input(text) if name == "input" else (blocks[index].get(name) or "") + text
            )
    completion = parse_response({**body, "content": list(blocks.values())})
    completion.is_complete = is_complete
    completion.first_token_offset = first_token_offset
    return completion


def _parse_tool_input(text: str) -> Any:
    with suppress(ValueError):
        return parse_json(text.encode(errors="replace"))
    return text  # The stream was truncated inside the tool call.


def get_text_delta(event: Json) -> str:
    return (event.get("delta") or {}).get("text") or ""
