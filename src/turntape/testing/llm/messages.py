"""Anthropic's Messages API."""

import json
from dataclasses import replace

from turntape.testing.llm import rules
from turntape.testing.llm.base import Completion, Events, Json, split_tokens
from turntape.testing.script import ProviderScript, Reply


class Anthropic(Completion):
    path = "/v1/messages"
    vendor = rules.ANTHROPIC

    def validate(self) -> rules.ApiError | None:
        return rules.validate_messages_request(self.body)

    def choose_reply(self, script: ProviderScript, messages: list[tuple[str, str]]) -> Reply:
        """With `disable_parallel_tool_use`, each tool of a scripted reply takes its own request."""
        if not self.body.get("tool_choice", {}).get("disable_parallel_tool_use"):
            return script.select_reply(messages)
        roles = [role for role, _ in messages]
        turn_start = len(roles) - roles[::-1].index("user") if "user" in roles else len(roles)
        reply_index = roles[turn_start:].count("assistant")
        history = messages[:turn_start]
        replies: list[Reply] = []
        while len(replies) <= reply_index:
            reply = script.select_reply(history)
            replies.append(replace(reply, tools=reply.tools[:1]))
            replies += [Reply(tools=[tool]) for tool in reply.tools[1:]]
            history.append(("assistant", reply.text))
        return replies[reply_index]

    def build_response(self) -> Json:
        text = [{"type": "text", "text": self.reply.text}] if self.reply.text else []
        tool_calls = [
            {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": tool.arguments}
            for call, tool in zip(self.tool_calls, self.reply.tools, strict=True)
        ]
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": text + tool_calls,
            "stop_reason": "tool_use" if tool_calls else "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": self.input_tokens - self.reply.cached_tokens,
                "cache_read_input_tokens": self.reply.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": self.output_tokens,
            },
        }

    def generate_events(self) -> Events:
        message = self.build_response()
        initial_message: Json = message | {
            "content": [],
            "stop_reason": None,
            "usage": message["usage"] | {"output_tokens": 1},
        }
        yield {"type": "message_start", "message": initial_message}, False
        for index, block in enumerate(message["content"]):
            if block["type"] == "text":
                initial_block = block | {"text": ""}
                deltas = [{"type": "text_delta", "text": token} for token in split_tokens(block["text"])]
            else:
                initial_block = block | {"input": {}}
                tokens = split_tokens(json.dumps(block["input"]))
                deltas = [{"type": "input_json_delta", "partial_json": token} for token in tokens]
            yield {"type": "content_block_start", "index": index, "content_block": initial_block}, False
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}, True
            yield {"type": "content_block_stop", "index": index}, False
        final_delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": final_delta, "usage": message["usage"]}, False
        yield {"type": "message_stop"}, False

    def encode(self, event: Json) -> bytes:
        return f"event: {event['type']}\n".encode() + super().encode(event)
