"""OpenAI's Chat Completions."""

import time

from aiohttp import web

from turntape.testing.llm import rules
from turntape.testing.llm.base import Completion, EncodedToolCall, Events, Json, split_tokens
from turntape.testing.llm.responses import Responses
from turntape.testing.script import ProviderScript


class OpenAI(Completion):
    path = "/v1/chat/completions"
    stream_terminator = b"data: [DONE]\n\n"
    vendor = rules.OPENAI

    @classmethod
    def build_routes(cls, script: ProviderScript) -> list[web.RouteDef]:
        return [*super().build_routes(script), Responses.build_completion_route(script)]

    def validate(self) -> rules.ApiError | None:
        return rules.validate_chat_request(self.body)

    def build_response(self) -> Json:
        message: Json = {"role": "assistant", "content": self.reply.text or None}
        if self.tool_calls:
            message["tool_calls"] = [
                self._build_tool_call(call, call.arguments_json) for call in self.tool_calls
            ]
        choice = {"index": 0, "message": message, "finish_reason": self._get_finish_reason()}
        return self._build_envelope("chat.completion", [choice]) | {"usage": self._build_usage()}

    def generate_events(self) -> Events:
        yield self._build_chunk({"role": "assistant", "content": ""}), False
        for token in split_tokens(self.reply.text):
            yield self._build_chunk({"content": token}), True
        for index, call in enumerate(self.tool_calls):
            yield (
                self._build_chunk({"tool_calls": [{"index": index, **self._build_tool_call(call, "")}]}),
                False,
            )
            for token in split_tokens(call.arguments_json):
                yield (
                    self._build_chunk({"tool_calls": [{"index": index, "function": {"arguments": token}}]}),
                    True,
                )
        yield self._build_chunk({}, self._get_finish_reason()), False
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield self._build_envelope("chat.completion.chunk", []) | {"usage": self._build_usage()}, False

    @staticmethod
    def _build_tool_call(call: EncodedToolCall, arguments: str) -> Json:
        function = {"name": call.name, "arguments": arguments}
        return {"id": f"call_{call.id}", "type": "function", "function": function}

    def _get_finish_reason(self) -> str:
        return "tool_calls" if self.tool_calls else "stop"

    def _build_chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        return self._build_envelope(
            "chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        )

    def _build_envelope(self, kind: str, choices: list[Json]) -> Json:
        metadata = {"id": f"chatcmpl-{self.id}", "created": int(time.time()), "model": self.model}
        return {"object": kind, "choices": choices, **metadata}

    def _build_usage(self) -> Json:
        return {
            "prompt_tokens": self.input_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.input_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.reply.cached_tokens},
        }
