"""Parses and serializes OpenAI's Responses API."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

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
)

ITEM_REFERENCE = "item_reference"  # Refers to an item of an earlier response that the provider stores.
_TERMINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


def parse_request(body: Json) -> Prompt:
    request_input = body.get("input") or []
    items = [{"role": "user", "content": request_input}] if isinstance(request_input, str) else request_input
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    parameters = extract_parameters(body, "input", "instructions")
    previous_response_id = body.get("previous_response_id")
    return Prompt(
        body.get("model"),
        _parse_items([*system, *items]),
        parameters,
        extract_tools(body),
        previous_response_id,
    )


def _parse_items(items: Iterable[Json]) -> list[Message]:
    """Merge consecutive assistant items (reasoning, text and tool calls) into one message."""
    messages: list[Message] = []
    for item in items:
        role, blocks = _parse_item(item)
        if role == "assistant" and messages and messages[-1].role == role:
            blocks = [*messages.pop().content, *blocks]
        messages.append(Message(role, tuple(blocks)))
    return messages


def _parse_item(item: Json) -> tuple[str, list[Block]]:
    match item.get("type") or ("message" if "role" in item else ITEM_REFERENCE):
        case "message":
            return sanitize_json(str(item["role"])), _parse_content(item.get("content") or "")
        case "reasoning":
            parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
            return "assistant", build_thinking_blocks("\n".join(part["text"] for part in parts))
        case "function_call" | "custom_tool_call":
            arguments = item.get("arguments", item.get("input"))
            return "assistant", [create_tool_call_block(item.get("call_id"), item.get("name"), arguments)]
        case "function_call_output" | "custom_tool_call_output":
            result = Message("tool", tuple(_parse_content(item.get("output") or "")))
            media = [block for block in result.content if block["type"] != "text"]
            return "tool", [create_tool_result_block(item.get("call_id"), result.text), *media]
        case kind:
            role = "user" if kind.endswith(("_output", "_response")) else "assistant"
            return role, [build_opaque_block({**item, "type": kind})]


def _parse_content(content: str | list[Json]) -> list[Block]:
    if isinstance(content, str):
        return create_text_blocks(content)
    blocks: list[Block] = []
    for part in content:
        text = part.get("text", part.get("refusal"))
        blocks += [build_opaque_block(part)] if text is None else create_text_blocks(text)
    return blocks


def serialize_request(messages: Sequence[Message], tools: Sequence[Json]) -> Json:
    body: Json = {"input": [item for message in messages for item in _serialize_message(message)]}
    if tools:
        # Unlike Chat Completions, this API makes a schema strict by default, and so requires every argument.
        body["tools"] = [{"type": "function", **tool, "strict": False} for tool in tools]
    return body


def _serialize_message(message: Message) -> Iterator[Json]:
    if message.role == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message.content[0].get("id"),
            "output": message.text,
        }
        return
    parts = [part for block in message.content if (part := _serialize_block(block))]
    if any(part["type"] != "input_text" for part in parts):
        yield {"role": message.role, "content": parts}
    elif message.text:
        yield {"role": message.role, "content": message.text}
    for call in message.tool_calls:
        arguments = json.dumps(call["arguments"])
        yield {"type": "function_call", "call_id": call["id"], "name": call["name"], "arguments": arguments}


def _serialize_block(block: Block) -> Json | None:
    match block:
        case {"type": "text"}:
            return {"type": "input_text", "text": block["text"]}
        case {"type": "image_url", "image_url": {"url": url}}:
            return {
                "type": "input_image",
                "image_url": url,
                "detail": block["image_url"].get("detail", "auto"),
            }
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
        case {"type": "input_image" | "input_file"}:
            return block
    return None


def parse_response(body: Json) -> Completion:
    status = body.get("status")
    is_pending = status in ("queued", "in_progress")
    incomplete_reason = (body.get("incomplete_details") or {}).get("reason")
    return Completion(
        replies=_parse_items(body.get("output") or ())[-1:],
        id=body.get("id"),
        model=body.get("model"),
        stop_reason=None if is_pending else incomplete_reason or status,
        usage=_parse_usage(body["usage"]) if body.get("usage") else None,
        error=get_error_text(body),
        is_complete=True,
    )


def _parse_usage(usage: Json) -> Usage:
    return Usage(
        input_tokens=int(usage.get("input_tokens") or 0),
        output_tokens=int(usage.get("output_tokens") or 0),
        cached_tokens=int((usage.get("input_tokens_details") or {}).get("cached_tokens") or 0),
        reasoning_tokens=int((usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0),
    )


def parse_stream(events: Events) -> Completion:
    body: Json = {}
    items: dict[int, Json] = {}
    texts: dict[int, list[str]] = defaultdict(list)  # The deltas of each unfinished item.
    first_token_offset = None
    is_complete = False
    for offset, event in events:
        kind = event.get("type") or ""
        if kind.endswith(".delta") and "output_index" in event:
            first_token_offset = first_token_offset or offset
            texts[event["output_index"]].append(event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done"):
            items[event["output_index"]] = event["item"]
            texts.pop(event["output_index"], None)
        elif kind == "error":
            body["error"] = event.get("error") or event
        elif "response" in event:
            body = event["response"]
            is_complete = kind in _TERMINAL_EVENT_TYPES
    for index in texts.keys() & items.keys():
        items[index] |= _build_partial_fields(items[index]["type"], "".join(texts[index]))
    completion = parse_response({**body, "output": body.get("output") or list(items.values())})
    completion.is_complete = is_complete
    completion.first_token_offset = first_token_offset
    return completion


def _build_partial_fields(kind: str, text: str) -> Json:
    return {"content": [{"text": text}]} if kind in ("message", "reasoning") else {"arguments": text}


def get_text_delta(event: Json) -> str:
    is_text = event.get("type") in ("response.output_text.delta", "response.refusal.delta")
    return (event.get("delta") or "") if is_text else ""
