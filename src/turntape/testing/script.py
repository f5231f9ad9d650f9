"""The configured behavior of the loopback providers, and their request log."""

import asyncio
import random
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from aiohttp import web

from turntape.caller.speech import LINES, Speech, speak
from turntape.testing.recognizer import Vocabulary

Stage = Literal["stt", "llm", "tts"]
FailureMode = Literal["refuse", "error", "hang", "drop"]
Seconds = float | tuple[float, float]

DEFAULT_REPLY = "Sure, I can help with that."
_REQUIRED_GREETING = re.compile(r"exactly[^\"“\n]{0,40}[\"“](.+?)[\"”]", re.I)


@dataclass(frozen=True)
class Timing:
    """The providers' delays and rates. A pair is a range, sampled uniformly for each request."""

    stt_s: Seconds = 0.05
    llm_s: Seconds = 0.05
    tts_s: Seconds = 0.05
    leading_silence_s: Seconds = 0.0
    connect_s: Seconds = 0.0
    tokens_per_s: float = 200
    seconds_per_character: float = 0.055
    endpoint_silence_s: float = 0.01
    min_finalize_audio_s: float = 0.5
    end_of_turn_silence_s: float = 0.4


@dataclass(frozen=True)
class ToolCall:
    """A tool call in a scripted `Reply`."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """One scripted LLM response."""

    text: str = ""
    tools: Sequence[ToolCall] = ()
    cached_tokens: int = 0


@dataclass
class Request:
    """A logged connection or request. `at` is in seconds since the Unix epoch."""

    stage: Stage
    kind: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    body: Any = None
    text: str = ""
    delay_s: float | None = None
    leading_silence_s: float | None = None
    fault: FailureMode | None = None
    cancelled: bool = False
    # The lambda looks `time.time` up on each call, so that it follows a simulated clock.
    at: float = field(default_factory=lambda: time.time())


class ProviderScript:
    """The state that the providers share. Tests change it from another thread, so each change is atomic."""

    def __init__(self, timing: Timing, seed: int) -> None:
        self.timing = timing
        self.vocabulary = Vocabulary.create_empty()
        self._seed = seed
        self._generators: dict[str, random.Random] = {}
        self._rules: list[tuple[str, list[Reply]]] = []
        self._failures: dict[Stage, tuple[FailureMode, float]] = {}
        self._requests: list[Request] = []
        self._connections: set[object] = set()
        self.learn(*map(speak, LINES))

    def update_timing(self, **timing: Any) -> None:
        self.timing = replace(self.timing, **timing)

    def learn(self, *speeches: Speech) -> None:
        for speech in speeches:
            self.vocabulary = self.vocabulary.with_speech(speech)

    def add_rule(self, keyword: str, *replies: str | Reply) -> None:
        responses = [Reply(reply) if isinstance(reply, str) else reply for reply in replies]
        self._rules = [(keyword.lower(), responses), *self._rules]

    def fail(self, stage: Stage, fault: FailureMode, remaining_count: int | None) -> None:
        if stage not in get_args(Stage) or fault not in get_args(FailureMode):
            raise ValueError(
                f"Invalid stage={stage!r} or fault={fault!r}. "
                f"Give one of {get_args(Stage)}, then one of {get_args(FailureMode)}."
            )
        self._failures[stage] = (fault, float("inf") if remaining_count is None else remaining_count)

    def heal(self) -> None:
        self._failures = {}

    def is_failing(self, stage: Stage) -> bool:
        fault, remaining_count = self._failures.get(stage, ("error", 0))
        return remaining_count > 0 and fault != "refuse"

    def get_requests(self) -> list[Request]:
        return list(self._requests)

    def draw_seconds(self, name: str) -> float:
        """Sample the `Timing` field `name`. Each field has its own generator, so stages stay independent."""
        value: Seconds = getattr(self.timing, name)
        generator = self._generators.setdefault(name, random.Random(f"{self._seed} {name}"))
        return generator.uniform(*value) if isinstance(value, Sequence) else value

    def select_reply(self, messages: list[tuple[str, str]]) -> Reply:
        """Return the reply to (role, text) pairs. It is stateless, so calls and retries cannot interfere."""
        roles = [role for role, _ in messages]
        if "assistant" not in roles and roles.count("user") <= 1:
            greeting = _REQUIRED_GREETING.search("\n".join(text for _, text in messages))
            if greeting and not self._find_replies(messages, include_default=False):
                return Reply(greeting[1])
        responses = self._find_replies(messages, include_default=True) or [Reply(DEFAULT_REPLY)]
        messages_since_user = roles[::-1].index("user") if "user" in roles else 0
        reply_index = roles[len(roles) - messages_since_user :].count("assistant")
        return responses[min(reply_index, len(responses) - 1)]

    def _find_replies(self, messages: list[tuple[str, str]], include_default: bool) -> list[Reply]:
        user_text = next((text.lower() for role, text in reversed(messages) if role == "user"), "")
        matching_rules = [
            (keyword, responses)
            for keyword, responses in self._rules
            if keyword in user_text and (keyword or include_default)
        ]
        return max(matching_rules, key=lambda rule: bool(rule[0]))[1] if matching_rules else []

    def log_request(
        self, stage: Stage, kind: str, http: web.Request, faults: Sequence[FailureMode] = (), **details: Any
    ) -> Request:
        """Log a request. If the stage's failure mode is in `faults`, assign it to the request."""
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = Request(stage, kind, http.path, dict(http.query), headers, **details)
        fault, remaining_count = self._failures.get(stage, ("error", 0))
        if remaining_count > 0 and fault in faults:
            self._failures[stage] = (fault, remaining_count - 1)
            request.fault = fault
        self._requests.append(request)
        return request

    async def simulate_handshake(self, http: web.Request) -> None:
        """Delay a connection's first request, to simulate the TCP and TLS handshakes."""
        if http.transport not in self._connections:
            self._connections.add(http.transport)
            await asyncio.sleep(self.draw_seconds("connect_s"))
