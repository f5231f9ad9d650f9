"""OpenAI's Responses API, over HTTP."""

import time
from itertools import groupby

from turntape.testing.llm import rules
from turntape.testing.llm.base import Completion, Events, Json, get_text, split_tokens


class Responses(Completion):
    path = "/v1/responses"
    vendor = rules.OPENAI

    def validate(self) -> rules.ApiError | None:
        return rules.validate_responses_request(self.body)

    def read_messages(self) -> list[tuple[str, str]]:
        items = self.body["input"]
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        messages = [("system", self.body.get("instructions") or "")]
        for role, group in groupby(items, _get_role):
            texts = [get_text(item.get("content")) for item in group]
            if role == "assistant":  # One reply consists of several items.
                texts = ["".join(texts)]
            messages += [(role, text) for text in texts]
        return messages

    def build_response(self) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "completed",
            "output": self._build_output(),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": self.body.get("tools", []),
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": self.reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.input_tokens + self.output_tokens,
            },
        }

    def generate_events(self) -> Events:
        for sequence_number, event in enumerate(self._build_events()):
            yield event | {"sequence_number": sequence_number}, event["type"].endswith(".delta")

    def encode(self, event: Json) -> bytes:
        return f"event: {event['type']}\n".encode() + super().encode(event)

    def _build_output(self) -> list[Json]:
        output: list[Json] = []
        if rules.is_reasoning(self.body):
            output.append(
                {"type": "reasoning", "id": f"rs_{self.id}", "summary": [], "encrypted_content": self.id}
            )
        if self.reply.text:
            part = {"type": "output_text", "text": self.reply.text, "annotations": []}
            output.append({"type": "message", "id": f"msg_{self.id}", "role": "assistant", "content": [part]})
        for call in self.tool_calls:
            ids = {"id": f"fc_{call.id}", "call_id": f"call_{call.id}"}
            output.append(
                {"type": "function_call", "name": call.name, "arguments": call.arguments_json, **ids}
            )
        return [item | {"status": "completed"} for item in output]

    def _build_events(self) -> list[Json]:
        response = self.build_response()
        created: Json = response | {"status": "in_progress", "output": [], "usage": None}
        events: list[Json] = [{"type": "response.created", "response": created}]
        for output_index, item in enumerate(response["output"]):
            events += [event | {"output_index": output_index} for event in _build_item_events(item)]
        return [*events, {"type": "response.completed", "response": response}]


def _get_role(item: Json) -> str:
    default_role = "tool" if item.get("type") == "function_call_output" else "assistant"
    return str(item.get("role", default_role))


def _build_item_events(item: Json) -> list[Json]:
    added = item | {"status": "in_progress"}
    events: list[Json] = []
    if item["type"] == "message":
        added["content"] = []
        events = _build_text_events(item["content"][0])
    elif item["type"] == "function_call":
        added["arguments"] = ""
        prefix = "response.function_call_arguments"
        events = [{"type": f"{prefix}.delta", "delta": token} for token in split_tokens(item["arguments"])]
        events.append({"type": f"{prefix}.done", "name": item["name"], "arguments": item["arguments"]})
    return [
        {"type": "response.output_item.added", "item": added},
        *(event | {"item_id": item["id"]} for event in events),
        {"type": "response.output_item.done", "item": item},
    ]


def _build_text_events(part: Json) -> list[Json]:
    tokens = split_tokens(part["text"])
    events: list[Json] = [
        {"type": "response.content_part.added", "part": part | {"text": ""}},
        *({"type": "response.output_text.delta", "delta": token, "logprobs": []} for token in tokens),
        {"type": "response.output_text.done", "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", "part": part},
    ]
    return [event | {"content_index": 0} for event in events]
