"""The request handling that the loopback LLM APIs share."""

import asyncio
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, get_args
from uuid import uuid4

from aiohttp import web

from turntape.testing.llm.rules import NO_CREDIT_KEY, ApiError, VendorRules
from turntape.testing.script import FailureMode, ProviderScript, Reply
from turntape.testing.sockets import abort_connection

Json = dict[str, Any]
Events = Iterator[tuple[Json, bool]]  # Each event, and whether it carries a token.

_TOKEN = re.compile(r"\s*(?:\w{1,8}|[^\w\s])|\s+")


def split_tokens(text: str) -> list[str]:
    return _TOKEN.findall(text)


def get_text(content: Any) -> str:
    if isinstance(content, list):
        return " ".join(part["text"] for part in content if "text" in part)
    return content or ""


def _get_key(http: web.Request) -> str:
    return http.headers.get("x-api-key") or http.headers.get("authorization", "").removeprefix("Bearer ")


def _send_error(error: ApiError) -> web.Response:
    return web.json_response(error.body, status=error.status)


@dataclass(frozen=True)
class EncodedToolCall:
    """A scripted tool call, with its id and serialized arguments."""

    id: str
    name: str
    arguments_json: str


class Completion:
    """The response to one LLM request."""

    path: ClassVar[str]
    vendor: ClassVar[VendorRules]
    stream_terminator: ClassVar[bytes] = b""

    def __init__(self, script: ProviderScript, body: Json) -> None:
        self.body = body
        self.id = uuid4().hex
        self.model = self.vendor.resolve_model(body["model"])
        self.reply = self.choose_reply(script, self.read_messages())
        self.tool_calls = [
            EncodedToolCall(f"{self.id[:20]}{index}", tool.name, json.dumps(tool.arguments))
            for index, tool in enumerate(self.reply.tools)
        ]
        prompt_json = json.dumps(
            [
                body.get("system", body.get("instructions")),
                body.get("messages", body.get("input")),
                body.get("tools"),
            ]
        )
        self.input_tokens = len(prompt_json) // 4 + self.reply.cached_tokens
        argument_tokens = sum(len(split_tokens(call.arguments_json)) for call in self.tool_calls)
        self.output_tokens = len(split_tokens(self.reply.text)) + argument_tokens

    def read_messages(self) -> list[tuple[str, str]]:
        """Return the request's messages as (role, text) pairs."""
        messages = [("system", get_text(self.body.get("system")))]
        for message in self.body["messages"]:
            content = message.get("content")
            is_result = isinstance(content, list) and any(part["type"] == "tool_result" for part in content)
            text = get_text(content)
            messages.append(("tool" if is_result and not text else message["role"], text))
        return messages

    def choose_reply(self, script: ProviderScript, messages: list[tuple[str, str]]) -> Reply:
        return script.select_reply(messages)

    def validate(self) -> ApiError | None:
        """Return the error with which the vendor rejects this request, if it does."""
        raise NotImplementedError

    def build_response(self) -> Json:
        raise NotImplementedError

    def generate_events(self) -> Events:
        raise NotImplementedError

    def encode(self, event: Json) -> bytes:
        return f"data: {json.dumps(event)}\n\n".encode()

    @classmethod
    def build_routes(cls, script: ProviderScript) -> list[web.RouteDef]:
        async def get_models(http: web.Request) -> web.Response:
            await script.simulate_handshake(http)
            if script.log_request("llm", "models", http, ("refuse",)).fault:
                return _send_error(cls.vendor.build_key_error(_get_key(http)))
            if http.match_info:
                return web.json_response(cls.vendor.describe_model(http.match_info["model"]))
            models = [cls.vendor.describe_model(model) for model in cls.vendor.models]
            return web.json_response({"object": "list", "data": models})

        async def handle_warmup(http: web.Request) -> web.Response:
            await script.simulate_handshake(http)
            script.log_request("llm", "warm", http)
            return web.Response(status=404, text="Not found")

        return [
            cls.build_completion_route(script),
            web.head("/{path:(v1/?)?}", handle_warmup),
            web.get("/v1/models", get_models),
            web.get("/v1/models/{model}", get_models),
        ]

    @classmethod
    def build_completion_route(cls, script: ProviderScript) -> web.RouteDef:
        async def handle_completion(http: web.Request) -> web.StreamResponse:
            await script.simulate_handshake(http)
            delay_s = script.draw_seconds("llm_s")
            first_token_time = time.monotonic() + delay_s
            completion = cls(script, await http.json())
            request = script.log_request(
                "llm",
                "completion",
                http,
                get_args(FailureMode),
                body=completion.body,
                text=completion.reply.text,
                delay_s=delay_s,
            )
            if error := completion._find_error(request.fault, _get_key(http)):
                return _send_error(error)
            try:
                await asyncio.sleep(
                    float("inf") if request.fault == "hang" else first_token_time - time.monotonic()
                )
                return await completion._send(
                    http, 1 / script.timing.tokens_per_s, should_drop=request.fault == "drop"
                )
            except asyncio.CancelledError, ConnectionError:
                request.cancelled = True
                raise asyncio.CancelledError from None

        return web.post(cls.path, handle_completion)

    def _find_error(self, fault: FailureMode | None, key: str) -> ApiError | None:
        if fault == "refuse":
            return self.vendor.build_key_error(key)
        if fault == "error":
            return self.vendor.server_error
        if key == NO_CREDIT_KEY:
            return self.vendor.no_credit_error
        return self.validate()

    async def _send(
        self, http: web.Request, token_interval_s: float, should_drop: bool
    ) -> web.StreamResponse:
        if not self.body.get("stream"):
            await asyncio.sleep(token_interval_s * max(0, self.output_tokens - 1))
            if should_drop:
                abort_connection(http)
            return web.json_response(self.build_response())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        start_time = time.monotonic()
        token_count = 0
        for event, is_token in self.generate_events():
            if is_token:
                await asyncio.sleep(start_time + token_count * token_interval_s - time.monotonic())
                token_count += 1
            await response.write(self.encode(event))
            if should_drop and is_token:
                abort_connection(http)
                return response
        await response.write_eof(self.stream_terminator)
        return response
