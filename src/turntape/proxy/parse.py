"""Derives messages, usage and cost from a raw call, without accessing the store."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from turntape.core.events import LlmOutcome
from turntape.core.messages import Node, sanitize_json
from turntape.llm import FORMATS, Completion, Prompt, parse_json, parse_response_body
from turntape.llm.types import get_error_text
from turntape.store.raw import RawCall
from turntape.turns.prices import PriceTable, estimate_usage
from turntape.turns.records import LlmCall

# What the `llm` parsers raise for a body with an unexpected structure.
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)
_MAX_TEXT_LENGTH = 2000


@dataclass(slots=True)
class ParsedCall:
    raw: RawCall
    prompt: Prompt = field(default_factory=lambda: Prompt(None, [], {}, []))
    completion: Completion = field(default_factory=Completion)
    error: str | None = None

    @property
    def has_success_status(self) -> bool:
        return self.raw.status is not None and self.raw.status < 300


def parse_call(raw: RawCall) -> ParsedCall:
    """Parse both bodies. If one fails, set `error` and keep the result of the other."""
    parsed_call = ParsedCall(raw, error=raw.problem)
    try:
        parsed_call.prompt = FORMATS[raw.api or ""].parse_request(parse_json(raw.request_body))
    except _PARSE_ERRORS as error:
        parsed_call.error = parsed_call.error or f"Could not read the request ({type(error).__name__})."
    try:
        if parsed_call.has_success_status:
            parsed_call.completion = parse_response_body(raw.api or "", raw.response_body)
    except _PARSE_ERRORS as error:
        parsed_call.error = parsed_call.error or f"Could not read the response ({type(error).__name__})."
    return parsed_call


def build_llm_call(
    parsed_call: ParsedCall, context: Sequence[Node], prices: PriceTable
) -> tuple[LlmCall, list[Node]]:
    """Return the `LlmCall`, and the replies after the first if the request had n > 1."""
    raw = parsed_call.raw
    prompt = parsed_call.prompt
    completion = parsed_call.completion
    parent_hash = context[-1].hash if context else None
    replies = [Node.after(parent_hash, message) for message in completion.replies if message.content]
    outcome, error = _get_outcome(parsed_call)
    usage = completion.usage
    estimated = bool(replies or usage) and not (usage and completion.is_complete)
    if estimated:
        estimate = estimate_usage(context, replies[0] if replies else None, prompt.tools)
        # Anthropic counts the input at the start of a stream, but the output only at its end.
        usage = (
            replace(usage, output_tokens=max(usage.output_tokens, estimate.output_tokens))
            if usage
            else estimate
        )
    model = _sanitize_text(prompt.model or completion.model)
    response_model = _sanitize_text(completion.model)
    cost_usd = None
    if usage:
        cost_usd = prices.calculate_llm_cost(raw.provider, model, usage, raw.started_at, response_model)
    call = LlmCall(
        # A failure gets a unique id, since the client may retry with the same call_id.
        id=raw.call_id if raw.call_id and outcome != "error" else raw.id,
        provider=raw.provider,
        model=model,
        started_at=raw.started_at,
        outcome=outcome,
        duration_s=raw.duration_s,
        first_token_s=_get_arrival_time_s(raw, completion.first_token_offset),
        response_model=response_model,
        stop_reason=_sanitize_text(completion.stop_reason),
        context=tuple(context),
        reply=replies[0] if replies else None,
        parameters=prompt.parameters or None,
        tools=tuple(prompt.tools),
        usage=usage,
        cost_usd=cost_usd,
        estimated=estimated,
        error=_sanitize_text(error),
    )
    return call, replies[1:]


def _get_outcome(parsed_call: ParsedCall) -> tuple[LlmOutcome, str | None]:
    raw = parsed_call.raw
    completion = parsed_call.completion
    if raw.status is not None and not parsed_call.has_success_status:
        return "error", f"HTTP {raw.status}: {_extract_error(raw.response_body)}"
    if completion.error:
        return "error", completion.error
    if completion.is_complete:  # The SDKs disconnect after the last event, which is not an error.
        return "ok", None
    if raw.ending == "disconnected":
        return "cancelled", None
    if parsed_call.error and raw.ending == "complete":
        return "ok", parsed_call.error  # The client received everything. Only the record is incomplete.
    return "error", parsed_call.error or "The response ended before the reply did."


def _extract_error(body: bytes) -> str:
    with suppress(*_PARSE_ERRORS):
        if message := get_error_text(parse_json(body)):
            return message
    return body[:_MAX_TEXT_LENGTH].decode(errors="replace").strip()


def _get_arrival_time_s(raw: RawCall, offset: int | None) -> float | None:
    """Return when the first `offset` bytes of the response had arrived, from the request's start."""
    received_bytes = 0
    for time_s, size in raw.chunks:
        received_bytes += size
        if offset and received_bytes >= offset:
            return time_s
    return None


def _sanitize_text(value: object) -> str | None:
    return None if value is None else str(sanitize_json(str(value)[:_MAX_TEXT_LENGTH]))
