"""Parses and serializes OpenAI's Chat Completions API, which most other providers also implement."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from turntape.core.messages import Message, Usage
from turntape.llm.sse import DONE, Events
from turntape.llm.types import (
    Completion,
    Json,
    Prompt,
    build_thinking_blocks,
    extract_parameters,
    extract_tools,
    get_error_text,
)

_TEXT_FIELDS = ("content", "refusal", "reasoning_content", "reasoning")


def parse_request(body: Json) -> Prompt:
    messages = [_parse_message(message) for message in body["messages"]]
    return Prompt(body.get("model"), messages, extract_parameters(body, "messages"), extract_tools(body))


def serialize_request(messages: Sequence[Message], tools: Sequence[Json]) -> Json:
    body: Json = {"messages": [_serialize_message(message) for message in messages]}
    if tools:
        body["tools"] = [
            {"type": "function", "function": {name: value for name, value in tool.items() if value}}
            for tool in tools
        ]
    return body


def _serialize_message(message: Message) -> Json:
    if any(block["type"] in ("image_url", "input_audio", "file") for block in message.content):
        return {"role": message.role, "content": list(message.content)}
    return message.to_openai()


def parse_response(body: Json) -> Completion:
    choices = body.get("choices") or []
    return Completion(
        replies=[_parse_message({**choice["message"], "role": "assistant"}) for choice in choices],
        id=body.get("id"),
        model=body.get("model"),
        stop_reason=choices[0].get("finish_reason") if choices else None,
        usage=_parse_usage(body["usage"]) if body.get("usage") else None,
        error=get_error_text(body),
        is_complete=True,
    )


def _parse_message(message: Json) -> Message:
    parsed = Message.from_openai(message)
    thinking = build_thinking_blocks(message.get("reasoning_content") or message.get("reasoning"))
    return Message(parsed.role, (*thinking, *parsed.content))


def _parse_usage(usage: Json) -> Usage:
    input_details = usage.get("prompt_tokens_details") or {}
    output_details = usage.get("completion_tokens_details") or {}
    return Usage(
        input_tokens=int(usage.get("prompt_tokens") or 0),
        output_tokens=int(usage.get("completion_tokens") or 0),
        cached_tokens=int(input_details.get("cached_tokens") or 0),
        reasoning_tokens=int(output_details.get("reasoning_tokens") or 0),
        input_audio_tokens=int(input_details.get("audio_tokens") or 0),
        output_audio_tokens=int(output_details.get("audio_tokens") or 0),
    )


@dataclass(slots=True)
class _ChoiceAccumulator:
    texts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    tool_calls: list[Json] = field(default_factory=list)
    tool_calls_by_index: dict[int | None, Json] = field(default_factory=dict)
    finish_reason: str | None = None

    def add_delta(self, delta: Json) -> None:
        for name in _TEXT_FIELDS:
            if text := delta.get(name):
                self.texts[name].append(text)
        for part in delta.get("tool_calls") or ():
            call = self.tool_calls_by_index.get(part.get("index"))
            # Some compatible servers give parallel calls the same index, so a new id also starts a call.
            if call is None or (part.get("id") and part["id"] != call["id"]):
                call = {"id": part.get("id"), "name": None, "parts": []}
                self.tool_calls_by_index[part.get("index")] = call
                self.tool_calls.append(call)
            function = part.get("function") or part.get("custom") or {}
            call["name"] = call["name"] or function.get("name")
            call["parts"].append(function.get("arguments") or function.get("input") or "")

    def build_choice(self) -> Json:
        message: Json = {name: "".join(parts) for name, parts in self.texts.items()}
        message["tool_calls"] = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": "".join(call["parts"])}}
            for call in self.tool_calls
        ]
        return {"message": message, "finish_reason": self.finish_reason}


def parse_stream(events: Events) -> Completion:
    body: Json = {}
    choices: dict[int, _ChoiceAccumulator] = defaultdict(_ChoiceAccumulator)
    first_token_offset = None
    has_done_event = False
    for offset, event in events:
        has_done_event = has_done_event or event is DONE
        for name in ("id", "model", "usage", "error"):
            if value := event.get(name):
                body[name] = value
        for part in event.get("choices") or ():
            choice = choices[part.get("index") or 0]
            choice.add_delta(part.get("delta") or {})
            choice.finish_reason = part.get("finish_reason") or choice.finish_reason
            if first_token_offset is None and (choice.texts or choice.tool_calls):
                first_token_offset = offset
    completion = parse_response(
        {**body, "choices": [choices[index].build_choice() for index in sorted(choices)]}
    )
    completion.is_complete = has_done_event or (
        bool(choices) and all(choice.finish_reason for choice in choices.values())
    )
    completion.first_token_offset = first_token_offset
    return completion


def get_text_delta(event: Json) -> str:
    delta = (event.get("choices") or [{}])[0].get("delta") or {}
    return delta.get("content") or delta.get("refusal") or ""
