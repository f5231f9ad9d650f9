"""Provider-independent messages, and the hashes that chain them into a graph."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import rfc8785

# One of {"type": "text", "text"}, {"type": "tool_call", "id", "name", "arguments"} and
# {"type": "tool_result", "id", "text"}, or any other kind of content as its provider sent it.
Block = dict[str, Any]

_INVALID_CHARACTER_PATTERN = re.compile("[\x00\ud800-\udfff]")
_MAX_SAFE_INTEGER = 2**53 - 1
_THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")


def sanitize_json(value: Any) -> Any:
    """Return `value` as JSON that every database accepts: no NUL, lone surrogate, NaN or other object."""
    match value:
        case None | bool():
            return value
        case str():
            return _INVALID_CHARACTER_PATTERN.sub("\ufffd", value)
        case int() | float() if abs(value) <= _MAX_SAFE_INTEGER:
            return value
        case Mapping():
            return {sanitize_json(str(key)): sanitize_json(item) for key, item in value.items()}
        case list() | tuple():
            return [sanitize_json(item) for item in value]
    return sanitize_json(str(value))


@dataclass(frozen=True, slots=True)
class Message:
    """A role and its content blocks."""

    role: str
    content: tuple[Block, ...]

    @property
    def text(self) -> str:
        return "\n".join(block["text"] for block in self.content if block["type"] in ("text", "tool_result"))

    @property
    def tool_calls(self) -> list[Block]:
        return [block for block in self.content if block["type"] == "tool_call"]

    @classmethod
    def of(cls, role: str, text: str = "", tool_calls: Iterable[Block] = ()) -> Self:
        return cls(role, (*create_text_blocks(text), *tool_calls))

    @classmethod
    def from_openai(cls, message: Mapping[str, Any]) -> Self:
        """Parse a chat-completions message, which is also the format of Pipecat's context."""
        content = message.get("content") or message.get("refusal") or []
        blocks: list[Block] = []
        for part in content if isinstance(content, list) else [content]:
            if not isinstance(part, Mapping):
                blocks += create_text_blocks(str(part))
            elif part.get("type") in ("text", "refusal"):
                blocks += create_text_blocks(str(part.get(part["type"], "")))
            else:
                blocks.append({"type": "other", **sanitize_json(part)})
        role = sanitize_json(str(message.get("role")))
        if role == "tool":
            return cls(
                role, (create_tool_result_block(message.get("tool_call_id"), cls(role, tuple(blocks)).text),)
            )
        for call in message.get("tool_calls") or ():
            function = call.get("function") or call.get("custom") or {}
            arguments = function.get("arguments", function.get("input"))
            blocks.append(create_tool_call_block(call.get("id"), function.get("name"), arguments))
        return cls(role, tuple(blocks))

    def to_openai(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.role == "tool" and self.content:
            message["tool_call_id"] = self.content[0].get("id")
        if self.tool_calls:
            message["content"] = self.text or None
            message["tool_calls"] = [
                {
                    "id": call["id"],
                    "type": "function",
                    "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
                }
                for call in self.tool_calls
            ]
        return message


def create_text_blocks(text: str) -> list[Block]:
    # Clients trim a reply before they send it back, which must not fork the conversation.
    return [{"type": "text", "text": sanitize_json(text.strip())}] if text.strip() else []


def create_tool_call_block(call_id: str | None, name: str | None, arguments: Any) -> Block:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except ValueError:
            arguments = arguments.strip()  # Truncated or not JSON: store the text.
    block: Block = sanitize_json({"type": "tool_call", "id": call_id, "name": name, "arguments": arguments})
    return block


def create_tool_result_block(call_id: str | None, text: str) -> Block:
    return {"type": "tool_result", "id": sanitize_json(call_id), "text": sanitize_json(text.strip())}


@dataclass(frozen=True, slots=True)
class Node:
    """A message in its context. The hash covers the parent's hash, the role and the content."""

    hash: str
    parent_hash: str | None
    message: Message

    @classmethod
    def after(cls, parent_hash: str | None, message: Message) -> Self:
        """Create the child of `parent_hash` that holds `message`.

        Thinking blocks are stored but not hashed, because most clients omit them when they resend a reply.
        """
        content = [block for block in message.content if block["type"] not in _THINKING_BLOCK_TYPES]
        identity = rfc8785.dumps({"parent": parent_hash, "role": message.role, "content": content})
        return cls(hashlib.sha256(identity).hexdigest(), parent_hash, message)


def build_chain(
    messages: Iterable[Message], known: Sequence[Node] = (), *, parent_hash: str | None = None
) -> list[Node]:
    """Return `messages` as a chain below `parent_hash`. A prefix shared with `known` is not hashed again."""
    nodes: list[Node] = []
    for index, message in enumerate(messages):
        node = known[index] if index < len(known) else None
        if node is None or node.parent_hash != parent_hash or node.message != message:
            node = Node.after(parent_hash, message)
        nodes.append(node)
        parent_hash = node.hash
    return nodes


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. Input includes the cache buckets and audio; output includes reasoning and audio."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    input_audio_tokens: int = 0
    cached_audio_tokens: int = 0
    output_audio_tokens: int = 0
