"""Runs concurrent scripted calls, and summarizes their latencies and failures."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from turntape.caller.client import PLAYOUT_BUFFER_S, Caller
from turntape.caller.speech import Speech
from turntape.caller.tape import Exchange
from turntape.core.errors import TurntapeError

_STAGGER_S = 0.37  # Keeps concurrent callers from all ending their speech at the same time.
_GREETING_TIMEOUT_S = 5


@dataclass(frozen=True)
class StoredTurn:
    """The result of the same turn in a stored call."""

    turn_number: int
    latency_s: float | None
    reply: str | None
    unanswered: bool
    latency_source: str | None


@dataclass(frozen=True)
class ScriptStep:
    """One utterance of a scripted call."""

    label: str
    speech: Speech
    barge_in_after_s: float | None = None  # Measured from the start of the previous reply.
    expects_reply: bool = True
    before: StoredTurn | None = None


@dataclass(frozen=True)
class TurnOutcome:
    """The result of one turn. The field names are the keys of `turntape call --json`.

    `heard` and `reply` come from the bot's RTVI messages, if it sends them.
    """

    call: int
    line: int
    said: str
    latency_s: float | None = None
    unanswered: bool = False
    talked_over: bool = False
    heard: str | None = None
    reply: str | None = None
    before: StoredTurn | None = None

    @property
    def change_s(self) -> float | None:
        if self.latency_s is None or self.before is None or self.before.latency_s is None:
            return None
        # Only a latency that was measured at the caller includes a playout buffer, as `latency_s` does.
        buffer_s = 0 if self.before.latency_source == "caller" else PLAYOUT_BUFFER_S
        return self.latency_s - self.before.latency_s - buffer_s


@dataclass(frozen=True)
class CallSummary:
    """Statistics over the turns of all calls."""

    turns: int
    unanswered: int
    talk_overs: int
    p50_s: float | None
    p95_s: float | None
    max_s: float | None
    change_s: float | None  # The median over the turns of latency minus the stored call's latency.

    @classmethod
    def of(cls, outcomes: Sequence[TurnOutcome]) -> CallSummary:
        latencies_s = [turn.latency_s for turn in outcomes if turn.latency_s is not None]
        changes_s = [turn.change_s for turn in outcomes if turn.change_s is not None]
        return cls(
            len(outcomes),
            sum(turn.unanswered for turn in outcomes),
            sum(turn.talked_over for turn in outcomes),
            _compute_percentile(latencies_s, 50),
            _compute_percentile(latencies_s, 95),
            _compute_percentile(latencies_s, 100),
            _compute_percentile(changes_s, 50),
        )

    def faults(self, max_p95_s: float | None, tolerance_s: float) -> list[str]:
        """Return a message for each check that the calls failed."""
        failures = []
        if self.unanswered:
            failures.append(f"{self.unanswered} of {self.turns} turns had no reply")
        if self.talk_overs:
            failures.append(f"the bot talked over the caller in {self.talk_overs} of {self.turns} turns")
        if self.p95_s is not None and max_p95_s is not None and self.p95_s > max_p95_s:
            failures.append(f"p95 is {self.p95_s:.3f} s, over the limit of {max_p95_s:g} s")
        if self.change_s is not None and self.change_s > tolerance_s:
            failures.append(f"the median turn is {self.change_s:.3f} s slower than in the stored call")
        return failures


@dataclass(frozen=True)
class CallRunner:
    """Speaks `steps` in each of several concurrent calls."""

    make_caller: Callable[[int], Caller]
    steps: Sequence[ScriptStep]
    quiet_s: float
    timeout_s: float
    output_directory: Path | None = None

    async def run_calls(self, call_count: int) -> tuple[list[TurnOutcome], list[str]]:
        """Return the outcome of every turn, and a message for each call that failed or ended early.

        Raises the first call's error if no call connected.
        """
        call_numbers = range(1, call_count + 1)
        results = await asyncio.gather(*map(self._run_call, call_numbers), return_exceptions=True)
        has_connected = any(isinstance(result, list) for result in results)
        outcomes = []
        failures = []
        for number, result in enumerate(results, 1):
            if isinstance(result, list):
                outcomes += result
                if len(result) < len(self.steps):
                    failures.append(f"call {number} ended after {len(result)} of {len(self.steps)} lines")
            elif isinstance(result, TurntapeError) and has_connected:
                failures.append(f"call {number} failed: {result}")
            else:
                raise result
        return outcomes, failures

    async def _run_call(self, call_number: int) -> list[TurnOutcome]:
        await asyncio.sleep((call_number - 1) * _STAGGER_S)
        async with self.make_caller(call_number) as caller:
            message_offsets = []
            reply_timeout_s: float = _GREETING_TIMEOUT_S
            for step in self.steps:
                await self._wait_for_turn(caller, step.barge_in_after_s, reply_timeout_s)
                if not caller.connected:
                    break
                message_offsets.append(len(caller.messages))
                await caller.say(step.speech)
                reply_timeout_s = self.timeout_s if step.expects_reply else 0
            await self._wait_for_turn(caller, None, reply_timeout_s)
        if self.output_directory:
            await asyncio.to_thread(caller.tape.write, self.output_directory / f"call-{call_number}.wav")
        texts = _parse_turn_texts(caller.messages, message_offsets)
        turns = zip(self.steps, caller.exchanges, texts, strict=False)
        return [_build_outcome(call_number, number, *turn) for number, turn in enumerate(turns, 1)]

    async def _wait_for_turn(self, caller: Caller, barge_in_after_s: float | None, timeout_s: float) -> None:
        reply_start_s = await caller.wait_for_reply(timeout_s)
        if reply_start_s is not None and barge_in_after_s is not None:
            await asyncio.sleep(reply_start_s + barge_in_after_s - caller.clock())
        else:
            await caller.wait_for_quiet(self.quiet_s, work_s=0 if reply_start_s is None else self.timeout_s)


@dataclass
class _TurnText:
    """The text fragments that the bot reported for one turn."""

    transcript: list[str] = field(default_factory=list)
    reply: list[str] = field(default_factory=list)


def _build_outcome(
    call_number: int, step_number: int, step: ScriptStep, exchange: Exchange, text: _TurnText
) -> TurnOutcome:
    # Audio after a talk-over may be its continuation, so it does not measure a latency.
    latency_s = None if exchange.talked_over else exchange.latency_s
    return TurnOutcome(
        call=call_number,
        line=step_number,
        said=step.label,
        latency_s=latency_s,
        unanswered=step.expects_reply and latency_s is None and not exchange.talked_over,
        talked_over=exchange.talked_over,
        heard=_join_text(text.transcript),
        reply=_join_text(text.reply),
        before=step.before,
    )


def _parse_turn_texts(messages: list[Any], message_offsets: list[int]) -> list[_TurnText]:
    """Assign RTVI text to turns. `message_offsets` has the message count at the start of each turn."""
    texts = [_TurnText() for _ in message_offsets]
    current = None  # A reply continues into the next turn until the bot has transcribed that turn.
    for index, message in enumerate(messages):
        match message:
            case {"type": "user-transcription", "data": {"text": str(text), "final": True}}:
                if turn_number := bisect_right(message_offsets, index):
                    current = texts[turn_number - 1]
                    current.transcript.append(text)
            case {"type": "bot-tts-text", "data": {"text": str(text)}} if current is not None:
                current.reply.append(text)
    return texts


def _join_text(fragments: list[str]) -> str | None:
    return " ".join(" ".join(fragments).split()) or None


def _compute_percentile(values: list[float], rank: float) -> float | None:
    return float(np.percentile(values, rank)) if values else None
