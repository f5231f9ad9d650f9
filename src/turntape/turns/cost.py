"""Calculates a turn's usage and cost, and the part of the cost whose output was never played."""

from collections.abc import Iterable
from dataclasses import replace

from turntape.core import events as ev
from turntape.turns.bot_response import BotResponse
from turntape.turns.event_queries import filter_events, join_text
from turntape.turns.prices import PriceTable
from turntape.turns.records import LlmCall, Turn
from turntape.turns.requests import calculate_cost


def sum_costs(costs: Iterable[float | None]) -> float | None:
    """Return the sum of `costs`, or None if any is unknown."""
    parts = list(costs)
    return None if None in parts else sum((part for part in parts if part), 0.0)


def sum_stt_costs(events: Iterable[ev.Event], prices: PriceTable) -> float | None:
    usages = filter_events(events, ev.SttUsageReported)
    return sum_costs(prices.calculate_stt_cost(usage.service, usage.audio_s) for usage in usages)


def add_costs(turn: Turn, response: BotResponse, prices: PriceTable) -> Turn:
    """Return `turn` with its usage and cost fields set."""
    events = response.turn_events
    stt_usages = filter_events(events, ev.SttUsageReported)
    tts_requests = filter_events(events, ev.SpeechRequested)
    llm_usages = [call.usage for call in turn.llm_calls if call.usage]
    used_stt = any(not (event.typed or event.trailing) for event in filter_events(events, ev.Transcript))
    lacks_stt_usage = used_stt and not stt_usages
    character_count = sum(request.characters for request in tts_requests)

    stt_usd = None if lacks_stt_usage else sum_stt_costs(stt_usages, prices)
    llm_usd = sum_costs(call.cost_usd for call in turn.llm_calls)
    tts_usd = sum_costs(
        prices.calculate_tts_cost(request.service, request.characters) for request in tts_requests
    )

    missing_reason = None
    if unpriced := next((call for call in turn.llm_calls if call.cost_usd is None), None):
        service = ev.Service(unpriced.provider, unpriced.model)
        missing_reason = _format_no_price(service) if unpriced.usage else "an LLM request reported no usage"
    elif lacks_stt_usage:
        missing_reason = "speech-to-text reported no usage"
    elif stt_usd is None:
        missing_reason = _format_no_price(stt_usages[0].service)
    elif tts_usd is None:
        missing_reason = _format_no_price(tts_requests[0].service)

    unplayed_costs = [_calculate_unplayed_llm_cost(call, turn, response, prices) for call in turn.llm_calls]
    unplayed_fraction = _calculate_unplayed_fraction(join_text(tts_requests), turn, response)
    unplayed_costs.append(None if tts_usd is None else tts_usd * unplayed_fraction)
    return replace(
        turn,
        input_tokens=sum(usage.input_tokens for usage in llm_usages) if llm_usages else None,
        cached_tokens=sum(usage.cached_tokens for usage in llm_usages) if llm_usages else None,
        output_tokens=sum(usage.output_tokens for usage in llm_usages) if llm_usages else None,
        context_tokens=max((usage.input_tokens for usage in llm_usages), default=None),
        stt_audio_s=None if lacks_stt_usage else sum((usage.audio_s for usage in stt_usages), 0.0),
        tts_text=join_text(filter_events(response.events or events, ev.SpeechRequested)),
        tts_characters=character_count if character_count or not tts_requests else None,
        stt_cost_usd=stt_usd,
        llm_cost_usd=llm_usd,
        tts_cost_usd=tts_usd,
        cost_usd=sum_costs((stt_usd, llm_usd, tts_usd)),
        unheard_cost_usd=sum_costs(unplayed_costs),
        cost_estimated=any(call.estimated for call in turn.llm_calls),
        cost_missing_reason=missing_reason,
    )


def _format_no_price(service: ev.Service) -> str:
    return f"no price for {service.provider}/{service.model}"


def _calculate_unplayed_fraction(text: str | None, turn: Turn, response: BotResponse) -> float:
    played_text = turn.llm_response_text if response.interruption else response.requested_text
    return max(0.0, 1 - len(played_text or "") / len(text)) if text else 0.0


def _calculate_unplayed_llm_cost(
    call: LlmCall, turn: Turn, response: BotResponse, prices: PriceTable
) -> float | None:
    """Return the full cost of an unplayed request, or the cost of an interrupted one's unplayed output."""
    inferences = filter_events(response.turn_events, ev.LlmInferenceFinished)
    if any(inference.request_id == call.id for inference in inferences):
        return 0.0  # Its output is not meant to be played.
    is_played = any(event.request_id == call.id for event in filter_events(response.events, ev.LlmRequested))
    if call.outcome == "discarded" or turn.llm_response_text is None or (response.playback and not is_played):
        return call.cost_usd
    if not response.interruption or call is not turn.llm_calls[-1]:
        return 0.0
    if call.usage is None or call.cost_usd is None or call.reply is None:
        return call.cost_usd
    input_usage = replace(call.usage, output_tokens=0, reasoning_tokens=0, output_audio_tokens=0)
    input_usd = calculate_cost(call, input_usage, turn.llm_calls, prices) or 0.0
    return (call.cost_usd - input_usd) * _calculate_unplayed_fraction(turn.llm_generated_text, turn, response)
