"""Builds a turn's `LlmCall` and `ToolCall` records from its events."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from turntape.core import events as ev
from turntape.core.messages import Message, Node, Usage
from turntape.turns.event_queries import filter_events, find_first_event
from turntape.turns.prices import PriceTable, estimate_usage
from turntape.turns.records import LlmCall, ToolCall


def build_llm_calls(
    events: Sequence[ev.Event], call_started_at: float, nodes: Mapping[str, Node], prices: PriceTable
) -> tuple[LlmCall, ...]:
    """Return the priced requests in `events`. `nodes` holds the call's messages by hash."""
    calls = [
        _build_inference_call(event, call_started_at)
        for event in filter_events(events, ev.LlmInferenceFinished)
    ]
    for request in filter_events(events, ev.LlmRequested):
        request_events = [
            event for event in events if getattr(event, "request_id", None) == request.request_id
        ]
        context = _resolve_context(request.context_hash, nodes)
        calls.append(_build_llm_call(request, request_events, call_started_at, context))
    return tuple(replace(call, cost_usd=calculate_cost(call, call.usage, calls, prices)) for call in calls)


def calculate_cost(
    call: LlmCall, usage: Usage | None, turn_calls: Sequence[LlmCall], prices: PriceTable
) -> float | None:
    """Price `usage` as `call`'s. With no `response_model`, use that of the same alias in `turn_calls`."""
    if usage is None:
        return None
    same_model = (
        other for other in turn_calls if (other.provider, other.model) == (call.provider, call.model)
    )
    response_model = next(
        (other.response_model for other in (call, *same_model) if other.response_model), None
    )
    return prices.calculate_llm_cost(call.provider, call.model, usage, call.started_at, response_model)


def _build_inference_call(event: ev.LlmInferenceFinished, call_started_at: float) -> LlmCall:
    return LlmCall(
        id=event.request_id,
        provider=event.service.provider,
        model=event.service.model,
        started_at=call_started_at + event.at_s - event.duration_s,
        outcome=event.outcome,
        duration_s=event.duration_s,
        usage=event.usage,
        estimated=event.usage is not None,
    )


def _resolve_context(head_hash: str | None, nodes: Mapping[str, Node]) -> tuple[Node, ...]:
    """Return the chain that ends at `head_hash`, root first. Empty if any node is missing."""
    chain = []
    while head_hash is not None and head_hash in nodes:
        chain.append(nodes[head_hash])
        head_hash = chain[-1].parent_hash
    return () if head_hash else tuple(reversed(chain))


def _build_llm_call(
    request: ev.LlmRequested, events: Sequence[ev.Event], call_started_at: float, context: tuple[Node, ...]
) -> LlmCall:
    end = find_first_event(events, ev.LlmFinished)
    first_token = find_first_event(events, ev.LlmFirstToken)
    error = next((event.message for event in filter_events(events, ev.ErrorReported)), None)
    outcome: ev.LlmOutcome = end.outcome if end else "cancelled"
    if error:
        outcome = "error"

    reply = None
    if end and (end.text.strip() or end.tool_calls):
        parent_hash = context[-1].hash if context else None
        reply = Node.after(parent_hash, Message.of("assistant", end.text, end.tool_calls))
    # Some services report zeros for a request that ended before its usage arrived.
    reported_usages = [
        event.usage for event in filter_events(events, ev.LlmUsageReported) if event.usage != Usage(0, 0)
    ]
    usage = reported_usages[-1] if reported_usages else None
    if usage is None and context and (outcome != "error" or reply):
        usage = estimate_usage(context, reply, request.tools)

    return LlmCall(
        id=request.request_id,
        provider=request.service.provider,
        model=request.service.model,
        started_at=call_started_at + request.at_s,
        outcome="discarded" if filter_events(events, ev.LlmDiscarded) else outcome,
        duration_s=end.at_s - request.at_s if end else None,
        first_token_s=first_token.at_s - request.at_s if first_token else None,
        response_model=end.response_model if end else None,
        context=context,
        reply=reply,
        parameters=request.parameters,
        tools=request.tools,
        usage=usage,
        # For a cancelled stream, the output tokens that Pipecat reports are its own estimate.
        estimated=usage is not None and (not reported_usages or outcome == "cancelled"),
        error=error,
    )


def build_tool_calls(events: Sequence[ev.Event], call_started_at: float) -> tuple[ToolCall, ...]:
    """Return the tool calls in `events`.

    A call that outlasts its turn is listed there as unfinished, and again in the turn that gets its result.
    """
    starts = {start.call_id: start for start in filter_events(events, ev.ToolStarted)}
    ends = {end.call_id: end for end in reversed(filter_events(events, ev.ToolFinished))}
    calls = []
    for call_id in starts | ends:
        start = starts.get(call_id)
        end = ends.get(call_id)
        first_event = start or ends[call_id]
        calls.append(
            ToolCall(
                id=call_id,
                name=first_event.name,
                started_at=call_started_at + first_event.at_s,
                duration_s=max(0.0, end.at_s - start.at_s) if start and end else None,
                outcome=end.outcome if end else None,
                arguments=start.arguments if start else None,
                result=end.result if end else None,
                error=end.error if end else None,
            )
        )
    return tuple(calls)
