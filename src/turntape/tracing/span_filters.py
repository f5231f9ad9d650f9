"""Removes or truncates parts of a span before it is encoded."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from turntape.core.messages import Message
from turntape.tracing.spans import SpanData, to_json

TEXT_PLACEHOLDER = "(text left out)"


def remove_text(span: SpanData) -> SpanData:
    """Remove all conversation text. That includes errors, since providers and tools quote their input."""
    placeholder = TEXT_PLACEHOLDER if span.kind == "turn" else None
    return replace(
        span,
        input=placeholder,
        output=placeholder,
        messages=(),
        reply=None,
        tools=(),
        parameters={name: value for name, value in span.parameters.items() if isinstance(value, int | float)},
        error=span.error and f"Failed {TEXT_PLACEHOLDER}",
    )


def remove_usage(span: SpanData) -> SpanData:
    """Move an LLM span's usage and cost to its metadata, because another span already reports them.

    The model is moved too, or the back end would infer a cost from it.
    """
    if span.kind != "llm":
        return span
    token_counts = asdict(span.usage) if span.usage else {}
    metadata = {
        **span.metadata,
        **token_counts,
        "model": span.service and span.service.model,
        "llm_cost_usd": span.cost_usd,
    }
    return replace(span, usage=None, cost_usd=None, service=None, metadata=metadata)


def truncate_span(span: SpanData, max_characters: int) -> SpanData:
    """Truncate each text to `max_characters`, and drop the oldest messages of a longer context."""
    messages = [_truncate_message(message, max_characters) for message in span.messages]
    return replace(
        span,
        input=_truncate_text(span.input, max_characters),
        output=_truncate_text(span.output, max_characters),
        error=_truncate_text(span.error, max_characters),
        messages=_drop_oldest_messages(messages, max_characters),
        reply=span.reply and _truncate_message(span.reply, max_characters),
        tools=span.tools if len(to_json(span.tools)) <= max_characters else (),
        metadata={**span.metadata, "shortened": True},
    )


def _truncate_text(text: str | None, max_characters: int) -> str | None:
    if text and len(text) > max_characters:
        return f"{text[:max_characters]} (cut short)"
    return text


def _truncate_message(message: Message, max_characters: int) -> Message:
    content = to_json(message.content)
    if len(content) <= max_characters:
        return message
    return Message.of(message.role, _truncate_text(content, max_characters) or "")


def _drop_oldest_messages(messages: Sequence[Message], max_characters: int) -> tuple[Message, ...]:
    """Keep the first message, which is the prompt, and about `max_characters` of the newest ones."""
    start_index = len(messages)
    character_count = 0
    while start_index > 1 and character_count < max_characters:
        start_index -= 1
        character_count += len(to_json(messages[start_index]))
    if start_index <= 1:
        return tuple(messages)
    marker = Message.of("system", f"({start_index - 1} earlier messages left out)")
    return messages[0], marker, *messages[start_index:]
