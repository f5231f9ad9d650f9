"""Maps spans to each back end's attribute names. Attributes whose value is None are not sent."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from turntape.core.messages import Message, Usage
from turntape.tracing.langfuse import format_timestamp, normalize_environment
from turntape.tracing.spans import SpanData, to_json
from turntape.turns.records import Turn

type Attributes = dict[str, Any]
# Returns the name and the attributes of a span, or None to omit the span.
type AttributeMapper = Callable[[Turn, SpanData], tuple[str, Attributes] | None]

_LANGFUSE_TYPES = {"turn": "agent", "stt": "generation", "llm": "generation", "tts": "generation"}
_GEN_AI_OPERATIONS = {"turn": "invoke_agent", "llm": "chat", "tool": "execute_tool"}
_GEN_AI_PARAMETERS = (
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "seed",
    "frequency_penalty",
    "presence_penalty",
)
_OPENINFERENCE_KINDS = {"turn": "AGENT", "llm": "LLM", "tool": "TOOL"}


def map_to_langfuse(turn: Turn, span: SpanData) -> tuple[str, Attributes]:
    """Map a span to Langfuse's attributes."""
    call = turn.call
    first_output_s = span.first_output_s
    input_text, output_text = _format_input_and_output(span)
    observation = {
        "type": _LANGFUSE_TYPES.get(span.kind, span.kind),
        "input": input_text,
        "output": output_text,
        "level": _get_langfuse_level(span),
        "status_message": span.error or span.warning,
        "model.name": span.service and span.service.model,
        "model.parameters": to_json(span.parameters) if span.parameters else None,
        "usage_details": span.usage and to_json(_split_usage(span.usage)),
        "cost_details": None if span.cost_usd is None else to_json({"total": span.cost_usd}),
        "completion_start_time": None
        if first_output_s is None
        else format_timestamp(span.start + first_output_s),
        "metadata.provider": span.service and span.service.provider,
        **_add_prefix("metadata.", span.metadata),
    }
    return span.name, {
        "session.id": call.session_id,
        "user.id": call.caller_id,
        "langfuse.environment": normalize_environment(call.environment),
        "langfuse.release": call.release,
        "langfuse.trace.name": "turn",
        "langfuse.trace.tags": call.tags or None,
        "langfuse.trace.metadata.turn_number": turn.turn_number,
        **_add_prefix("langfuse.trace.metadata.", span.metadata if span.kind == "turn" else {}),
        **_add_prefix("langfuse.observation.", observation),
    }


def _get_langfuse_level(span: SpanData) -> str | None:
    if span.error:
        return "ERROR"
    return "WARNING" if span.warning else None


def _split_usage(usage: Usage) -> dict[str, int]:
    """Split `usage` into disjoint categories, because Langfuse sums them."""
    uncached_audio_tokens = usage.input_audio_tokens - usage.cached_audio_tokens
    categories = {
        "input_cached_tokens": usage.cached_tokens,
        "input_cache_creation": usage.cache_write_tokens,
        "input_audio_tokens": uncached_audio_tokens,
        "output_reasoning_tokens": usage.reasoning_tokens,
        "output_audio_tokens": usage.output_audio_tokens,
    }
    categorized_input_tokens = usage.cached_tokens + usage.cache_write_tokens + uncached_audio_tokens
    return {
        "input": max(0, usage.input_tokens - categorized_input_tokens),
        "output": max(0, usage.output_tokens - usage.reasoning_tokens - usage.output_audio_tokens),
        **{name: count for name, count in categories.items() if count > 0},
    }


def map_to_gen_ai(turn: Turn, span: SpanData) -> tuple[str, Attributes]:
    """Map a span to OpenTelemetry's GenAI conventions, 1.37 and later."""
    attributes: Attributes = {
        "operation.name": _GEN_AI_OPERATIONS.get(span.kind, span.name),
        "conversation.id": turn.session_id,
        "provider.name": span.service and span.service.provider,
        "request.model": span.service and span.service.model,
    }
    if span.kind == "tool":
        attributes |= {"tool.name": span.name, "tool.call.id": span.metadata["tool_call_id"]}
        attributes |= {"tool.call.arguments": span.input, "tool.call.result": span.output}
    else:
        attributes |= _map_gen_ai_messages(span)
    if span.kind == "llm":
        attributes |= {f"request.{name}": span.parameters.get(name) for name in _GEN_AI_PARAMETERS}
        attributes["response.model"] = span.metadata["response_model"] or attributes["request.model"]
        attributes["response.finish_reasons"] = (_get_finish_reason(span),)
        attributes["response.time_to_first_chunk"] = span.first_output_s
        if span.tools:
            attributes["tool.definitions"] = to_json([{"type": "function", **tool} for tool in span.tools])
    if usage := span.usage:
        attributes |= {"usage.input_tokens": usage.input_tokens, "usage.output_tokens": usage.output_tokens}
        attributes["usage.cache_read.input_tokens"] = usage.cached_tokens
        attributes["usage.cache_creation.input_tokens"] = usage.cache_write_tokens
    return span.name, {
        "session.id": turn.session_id,
        "user.id": turn.call.caller_id,
        "error.type": span.error and f"{span.metadata.get('stage', span.kind)}_error",
        **_add_prefix("gen_ai.", attributes),
        **_add_prefix("turntape.", _get_custom_values(turn, span) | {"tags": turn.call.tags or None}),
    }


def _map_gen_ai_messages(span: SpanData) -> Attributes:
    messages = list(span.messages)
    if not messages and span.input:
        messages = [Message.of("user", span.input)]
    reply = span.reply or (Message.of("assistant", span.output) if span.output else None)
    attributes: Attributes = {}
    if messages and messages[0].role in ("system", "developer"):
        attributes["system_instructions"] = to_json(_map_gen_ai_parts(messages.pop(0)))
    if messages:
        inputs = [{"role": message.role, "parts": _map_gen_ai_parts(message)} for message in messages]
        attributes["input.messages"] = to_json(inputs)
    if reply:
        output = {
            "role": "assistant",
            "parts": _map_gen_ai_parts(reply),
            "finish_reason": _get_finish_reason(span),
        }
        attributes["output.messages"] = to_json([output])
    return attributes


def _map_gen_ai_parts(message: Message) -> list[dict[str, Any]]:
    parts = []
    for block in message.content:
        match block["type"]:
            case "text":
                parts.append({"type": "text", "content": block["text"]})
            case "tool_call":
                parts.append(block)
            case "tool_result":
                parts.append({"type": "tool_call_response", "id": block["id"], "response": block["text"]})
            case block_type:  # Images and audio are not exported.
                parts.append({"type": "text", "content": f"({block_type})"})
    return parts


def _get_finish_reason(span: SpanData) -> str:
    reason: str | None = span.metadata.get("stop_reason")
    outcome: str = span.metadata.get("outcome", "ok")
    if reason or outcome != "ok":
        return reason or outcome
    return "tool_calls" if span.metadata.get("calls_tools") else "stop"


def map_to_datadog(turn: Turn, span: SpanData) -> tuple[str, Attributes]:
    """Map a span to the GenAI conventions, marked for Datadog's LLM Observability."""
    name, attributes = map_to_gen_ai(turn, span)
    return name, attributes | {"dd_llmobs_enabled": True}


def map_to_openinference(turn: Turn, span: SpanData) -> tuple[str, Attributes]:
    """Map a span to the OpenInference conventions."""
    input_text, output_text = _format_input_and_output(span)
    media_type = "application/json" if span.kind in ("llm", "tool") else "text/plain"
    model = {"provider": span.service.provider, "model": span.service.model} if span.service else {}
    metadata = {
        name: value for name, value in (_get_custom_values(turn, span) | model).items() if value is not None
    }
    attributes = {
        "openinference.span.kind": _OPENINFERENCE_KINDS.get(span.kind, "CHAIN"),
        "session.id": turn.session_id,
        "user.id": turn.call.caller_id,
        "tag.tags": turn.call.tags or None,
        "input.value": input_text,
        "input.mime_type": input_text and media_type,
        "output.value": output_text,
        "output.mime_type": output_text and media_type,
        "metadata": to_json(metadata),
    }
    if span.kind == "tool":
        attributes |= {"tool.name": span.name, "tool.id": span.metadata["tool_call_id"]}
    elif span.kind == "llm":
        attributes |= _add_prefix("llm.", _map_openinference_llm(span))
    return span.name, attributes


def _map_openinference_llm(span: SpanData) -> Attributes:
    attributes: Attributes = {
        "provider": span.service and span.service.provider,
        "system": span.service and span.service.provider,
        "model_name": span.service and span.service.model,
        "invocation_parameters": to_json(span.parameters) if span.parameters else None,
        "cost.total": span.cost_usd,
    }
    for index, tool in enumerate(span.tools):
        attributes[f"tools.{index}.tool.json_schema"] = to_json({"type": "function", "function": tool})
    replies = (span.reply,) if span.reply else ()
    for direction, messages in (("input", span.messages), ("output", replies)):
        for index, message in enumerate(messages):
            attributes |= _add_prefix(
                f"{direction}_messages.{index}.message.", _map_openinference_message(message)
            )
    if usage := span.usage:
        counts = {
            "prompt": usage.input_tokens,
            "completion": usage.output_tokens,
            "total": usage.input_tokens + usage.output_tokens,
            "prompt_details.cache_read": usage.cached_tokens,
            "prompt_details.cache_write": usage.cache_write_tokens,
            "completion_details.reasoning": usage.reasoning_tokens,
        }
        attributes |= _add_prefix("token_count.", counts)
    return attributes


def _map_openinference_message(message: Message) -> Attributes:
    attributes = {"role": message.role, "content": message.text or None}
    if message.role == "tool" and message.content:
        attributes["tool_call_id"] = message.content[0].get("id")
    for index, call in enumerate(message.tool_calls):
        function = {"function.name": call["name"], "function.arguments": json.dumps(call["arguments"])}
        attributes |= _add_prefix(f"tool_calls.{index}.tool_call.", {"id": call["id"], **function})
    return attributes


def map_to_weave(turn: Turn, span: SpanData) -> tuple[str, Attributes]:
    """Map a span to the OpenInference conventions, with Weave's thread attributes."""
    name, attributes = map_to_openinference(turn, span)
    return name, attributes | {
        "wandb.thread_id": turn.session_id,
        "wandb.is_turn": span.kind == "turn" or None,
    }


def map_to_freeplay(turn: Turn, span: SpanData) -> tuple[str, Attributes] | None:
    """Map a turn, LLM or tool span to the OpenInference conventions. Omit block_type spans."""
    if span.kind not in _OPENINFERENCE_KINDS:
        return None
    name, attributes = map_to_openinference(turn, span)
    freeplay_attributes = {"session.id": turn.session_id, "environment": turn.call.environment}
    return name, attributes | _add_prefix("freeplay.", freeplay_attributes)


def map_to_coval(turn: Turn, span: SpanData) -> tuple[str, Attributes]:
    """Map a span to Coval's attributes."""
    attributes = {
        "session.id": turn.session_id,
        "metrics.ttfb": span.first_output_s,
        "gen_ai.provider.name": span.service and span.service.provider,
        "gen_ai.request.model": span.service and span.service.model,
        "gen_ai.usage.input_tokens": span.usage and span.usage.input_tokens,
        "gen_ai.usage.output_tokens": span.usage and span.usage.output_tokens,
        "llm.finish_reason": _get_finish_reason(span) if span.kind == "llm" else None,
        "transcript": span.output if span.kind == "stt" else None,
        **_add_prefix("turntape.", _get_custom_values(turn, span)),
    }
    if span.kind != "tool":
        return span.name, attributes
    function = {"function.name": span.name, "function.arguments": span.input}
    return "llm_tool_call", attributes | function | {"tool_call_id": span.metadata["tool_call_id"]}


def _format_input_and_output(span: SpanData) -> tuple[str | None, str | None]:
    """Return the input and the output as text or, for an LLM span, as JSON in OpenAI's format."""
    if span.kind != "llm":
        return span.input, span.output
    request: Attributes = {"messages": [message.to_openai() for message in span.messages]}
    if span.tools:
        request["tools"] = [{"type": "function", "function": tool} for tool in span.tools]
    input_text = to_json(request) if span.messages else None
    output_text = to_json(span.reply.to_openai()) if span.reply else None
    return input_text, output_text


def _get_custom_values(turn: Turn, span: SpanData) -> Attributes:
    """Return the values for which the conventions define no attribute."""
    timing = {"first_output_s": span.first_output_s, "warning": span.warning}
    # A turn's cost is the sum of its children's, so it has a different name to avoid double counting.
    metadata = {
        "turn_cost_usd" if name == "cost_usd" else name: value for name, value in span.metadata.items()
    }
    return {"turn_number": turn.turn_number, "cost_usd": span.cost_usd, **timing, **metadata}


def _add_prefix(prefix: str, values: Mapping[str, Any]) -> Attributes:
    return {prefix + name: value for name, value in values.items()}
