"""Records each LLM request's context as the messages that no earlier request contained."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pipecat.processors.aggregators.llm_context import LLMContext

from turntape.core import events as ev
from turntape.core.messages import Message, Node, build_chain, sanitize_json
from turntape.recording.privacy import PrivacyFilter

_MAX_INLINE_LENGTH = 2000


class ContextSnapshot(NamedTuple):
    """The messages and tools of an `LLMContext` at the time of a request."""

    messages: list[dict[str, Any]]
    tools: list[Any]


def take_snapshot(context: LLMContext | None, system_instruction: str | None = None) -> ContextSnapshot:
    """Copy `context`, which the pipeline continues to edit. Provider-specific messages are omitted."""
    messages = (
        [dict(message) for message in context.messages if isinstance(message, Mapping)] if context else []
    )
    system = [{"role": "system", "content": system_instruction}] if system_instruction else []
    return ContextSnapshot(system + messages, list(getattr(context and context.tools, "standard_tools", ())))


def _parse_message(raw: dict[str, Any]) -> Message:
    if isinstance(content := raw.get("content"), list):
        parts = [part if _is_text(part) else _strip_media(part) for part in content]
        return Message.from_openai(raw | {"content": parts})
    return Message.from_openai(raw)


def _is_text(part: object) -> bool:
    return not isinstance(part, Mapping) or part.get("type") == "text"


def _strip_media(value: Any) -> Any:
    """Replace inline media with its size and hash, since it is large and cannot be redacted."""
    if isinstance(value, Mapping):
        return {key: _strip_media(item) for key, item in value.items()}
    if isinstance(value, str | bytes) and len(value) > _MAX_INLINE_LENGTH:
        data = value.encode(errors="replace") if isinstance(value, str) else value
        return f"[{len(data)} bytes, sha256 {hashlib.sha256(data).hexdigest()[:16]}]"
    return value


class ContextLog:
    """Deduplicates messages across a call's requests. Used only on the recorder's thread."""

    def __init__(self, privacy_filter: PrivacyFilter) -> None:
        self._privacy_filter = privacy_filter
        self._raw_messages: list[dict[str, Any]] = []
        self._nodes: list[Node] = []
        self._logged_hashes: set[str] = set()

    def attach_context(self, request: ev.LlmRequested, context: ContextSnapshot) -> ev.LlmRequested:
        """Return `request` with the hash, new nodes and tools of `context`."""
        unchanged_indices = {
            index
            for index, (raw, previous) in enumerate(zip(context.messages, self._raw_messages, strict=False))
            if raw == previous
        }
        changed = [
            _parse_message(raw)
            for index, raw in enumerate(context.messages)
            if index not in unchanged_indices
        ]
        filtered = self._privacy_filter.filter_messages(changed)
        messages = [
            self._nodes[index].message if index in unchanged_indices else next(filtered)
            for index in range(len(context.messages))
        ]
        self._raw_messages = context.messages
        self._nodes = build_chain(messages, known=self._nodes)
        new_nodes = tuple(node for node in self._nodes if node.hash not in self._logged_hashes)
        self._logged_hashes.update(node.hash for node in new_nodes)
        return replace(
            request,
            context_hash=self._nodes[-1].hash if self._nodes else None,
            new_nodes=new_nodes,
            tools=tuple(sanitize_json(tool.to_default_dict()) for tool in context.tools),
        )
