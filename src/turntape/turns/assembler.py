"""Derives turns from a call's events, with the same result for live and for stored events."""

import heapq
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace

from turntape.core import events as ev
from turntape.core.errors import TurntapeError
from turntape.core.messages import Node
from turntape.turns.bot_response import BotResponse
from turntape.turns.cost import add_costs, sum_costs, sum_stt_costs
from turntape.turns.event_queries import (
    TTS_EVENTS,
    filter_events,
    find_first_event,
    find_first_time_s,
    join_strings,
    sort_events,
)
from turntape.turns.latency import get_reported_network_s, measure_stop_delay_s, split_latency
from turntape.turns.open_turn import RESPONSE_TIMEOUT_S
from turntape.turns.prices import BUILT_IN_PRICES, PriceTable
from turntape.turns.records import Call, Failure, Interval, LatencySource, Timeline, Turn
from turntape.turns.requests import build_llm_calls, build_tool_calls
from turntape.turns.segmentation import CALLER_AUDIO_EVENTS, TurnSegmenter
from turntape.turns.user_utterance import UserUtterance

_MAX_NETWORK_SAMPLES = 9
# A turn holds these events, but they do not extend its audio range.
_BACKGROUND_EVENTS = (
    *CALLER_AUDIO_EVENTS,
    ev.SttUsageReported,
    ev.LoopStalled,
    ev.Interrupted,
    ev.CallEnded,
    ev.CallerReported,
    ev.LlmInferenceFinished,
)


@dataclass(frozen=True, slots=True)
class _Latency:
    gap: Interval  # From the end of the caller's speech to the bot's first sound, at the server.
    network_s: float | None
    source: LatencySource
    is_from_audio: bool

    @property
    def total_s(self) -> float:
        return self.gap.duration_s + (self.network_s or 0.0)


def derive(events: Iterable[ev.Event], prices: PriceTable = BUILT_IN_PRICES) -> tuple[Call, list[Turn]]:
    """Derive a call and its turns from `events`, in any order. A call without `CallEnded` has crashed."""
    events = list(events)
    if (start := find_first_event(events, ev.CallStarted)) is None:
        raise TurntapeError("The call's CallStarted event was not stored, so its turns cannot be derived.")
    assembler = Assembler(start, prices)
    assembler.add(events)
    turns = assembler.finish()
    return assembler.call, turns


class Assembler:
    """Builds the turns of one call as its events arrive.

    Args:
        start: The call's first event.
        prices: The table that costs are calculated from.
        redact_events: Receives each turn's complete events, and may change their text.
        on_latency: Receives a client's `report_id` and its turn's latency, when the report arrives and
            again when the turn is complete.
    """

    def __init__(
        self,
        start: ev.CallStarted,
        prices: PriceTable = BUILT_IN_PRICES,
        redact_events: Callable[[list[ev.Event]], list[ev.Event]] = list,
        on_latency: Callable[[int, float | None], None] = lambda *_: None,
    ) -> None:
        self._prices = prices
        self._redact_events = redact_events
        self._on_latency = on_latency
        shared_fields = {field.name for field in fields(Call)} & {field.name for field in fields(start)}
        self.call = Call(**{name: getattr(start, name) for name in shared_fields}, cost_usd=0.0)
        self._segmenter = TurnSegmenter(has_audio_output=start.speaks)
        self._event_heap: list[tuple[float, int, ev.Event]] = []
        self._queued_seqs: set[int] = set()
        self._last_event_s = 0.0
        self._complete_until_s = 0.0
        self._has_only_turn_signals = True
        self._end: ev.CallEnded | None = None
        self._nodes: dict[str, Node] = {}
        self._link: ev.LinkMeasured | None = None
        self._network_samples_s: deque[float] = deque(maxlen=_MAX_NETWORK_SAMPLES)
        self._unresolved_stt_error: ev.ErrorReported | None = None

    @property
    def oldest_open_turn_s(self) -> float:
        """The earliest time that can belong to a turn that has not been returned."""
        return self._segmenter.get_oldest_open_time_s(self._complete_until_s)

    def add(self, events: Iterable[ev.Event]) -> None:
        """Queue `events`, ignoring any whose `seq` is already queued."""
        for event in events:
            if event.seq not in self._queued_seqs:
                self._queued_seqs.add(event.seq)
                heapq.heappush(self._event_heap, (event.at_s, event.seq, event))

    def advance(self, until_s: float) -> list[Turn]:
        """Return the turns that have closed. Every event up to `until_s` must have been added."""
        self._complete_until_s = until_s
        turns = self._process_events(until_s)
        turns += map(self._build_turn, self._segmenter.pop_closed_turns(until_s))
        return turns

    def finish(self) -> list[Turn]:
        """End the call, and return its remaining turns."""
        turns = self._process_events(math.inf)
        if self._end is None:
            self._end = ev.CallEnded(at_s=self._last_event_s, reason="crashed")
            self._segmenter.add_event(self._end)
        turns += map(self._build_turn, self._segmenter.pop_all_turns(self._last_event_s))
        unassigned = self._segmenter.unassigned_events
        inference_calls = build_llm_calls(unassigned, self.call.started_at, {}, self._prices)
        costs = [self.call.cost_usd, sum_stt_costs(unassigned, self._prices)]
        costs += [call.cost_usd for call in inference_calls]
        self.call = replace(
            self.call,
            ended_at=self.call.started_at + self._last_event_s,
            end_reason=self._end.reason,
            cost_usd=sum_costs(costs),
        )
        return turns

    def _process_events(self, until_s: float) -> list[Turn]:
        turns: list[Turn] = []
        while self._event_heap and self._event_heap[0][0] <= until_s:
            at_s, seq, event = heapq.heappop(self._event_heap)
            self._queued_seqs.remove(seq)
            self._last_event_s = max(self._last_event_s, at_s)
            turns += map(self._build_turn, self._segmenter.pop_closed_turns(at_s))
            self._update_call_state(event)
            self._segmenter.add_event(event)
            if isinstance(event, ev.CallerReported) and (turn := self._segmenter.last_answered_turn):
                self._answer_report(event, turn.events)
        return turns

    def _answer_report(self, report: ev.CallerReported, events: list[ev.Event]) -> None:
        if report.report_id is not None:
            latency = self._measure_latency(*self._split_sides(sort_events(events)))
            self._on_latency(report.report_id, latency.total_s if latency else None)

    def _split_sides(self, events: list[ev.Event]) -> tuple[UserUtterance, BotResponse]:
        events = [event for event in events if not (isinstance(event, ev.Transcript) and event.ignored)]
        response = BotResponse(events)
        answered_s = response.playback.start_s if response.playback else math.inf
        return UserUtterance(events, answered_s, self._has_only_turn_signals), response

    def _update_call_state(self, event: ev.Event) -> None:
        match event:
            case ev.LlmRequested():
                self._nodes.update((node.hash, node) for node in event.new_nodes)
                if self.call.prompt_hash is None:
                    messages = (node.message for node in event.new_nodes)
                    prompts = (
                        message.text for message in messages if message.role in ("system", "developer")
                    )
                    prompt = next(prompts, None)
                    self.call = replace(self.call, prompt_hash=prompt and ev.hash_prompt(prompt))
            case ev.CallerSoundStarted() | ev.VoiceStarted() | ev.VoiceStopped():
                self._has_only_turn_signals = False
            case ev.LinkMeasured():
                self._link = event
            case ev.ErrorReported(stage="stt"):
                self._unresolved_stt_error = event
            case ev.Transcript():
                self._unresolved_stt_error = None
            case ev.CallEnded():
                self._end = event

    def _build_turn(self, events: list[ev.Event]) -> Turn:
        utterance, response = self._split_sides(self._redact_events(sort_events(events)))
        turn = self._create_turn(utterance, response)
        turn = self._add_latency(turn, utterance, response)
        turn = add_costs(turn, response, self._prices)
        for report in filter_events(response.turn_events, ev.CallerReported):
            if report.report_id is not None:
                self._on_latency(report.report_id, turn.voice_to_voice_response_time)
        self.call = replace(
            self.call, turn_count=turn.turn_number, cost_usd=sum_costs((self.call.cost_usd, turn.cost_usd))
        )
        return replace(turn, call=self.call)

    def _create_turn(self, utterance: UserUtterance, response: BotResponse) -> Turn:
        """Return the turn without its latency and cost fields."""
        events = response.turn_events
        user_text = join_strings(transcript.text for transcript in utterance.transcripts)
        llm_calls = build_llm_calls(events, self.call.started_at, self._nodes, self._prices)
        # If a response was played, the text of earlier attempts is excluded.
        requests = filter_events(response.events or events, ev.LlmRequested)
        request_ids = {request.request_id for request in requests}
        generated_text = join_strings(
            call.reply.message.text
            for call in llm_calls
            if call.reply and call.id in request_ids and call.outcome != "discarded"
        )

        # Typed input may get a text response, even from a bot with audio output.
        is_typed = any(transcript.typed for transcript in utterance.transcripts)
        has_speech = response.playback is not None or bool(filter_events(events, ev.SpeechRequested))
        if self._segmenter.has_audio_output and (has_speech or not is_typed):
            response_text = response.spoken_text
            interrupted = response.interruption is not None
        else:
            response_text = generated_text
            interrupted = any(call.outcome == "cancelled" and call.reply for call in llm_calls)

        errors = filter_events(events, ev.ErrorReported)
        if utterance.exists and not user_text and not errors and self._unresolved_stt_error:
            errors = [self._unresolved_stt_error]  # The STT failed in an earlier turn and has not recovered.
        audio_range = _get_audio_range(utterance, response)
        stalls_s = [
            stall.duration_s
            for stall in filter_events(events, ev.LoopStalled)
            if stall.at_s - stall.duration_s <= audio_range.end_s
        ]
        return Turn(
            call=self.call,
            turn_number=self.call.turn_count + 1,
            audio_start_s=audio_range.start_s,
            audio_end_s=audio_range.end_s,
            user_speech_text=user_text,
            llm_generated_text=generated_text,
            llm_response_text=response_text,
            spoken_text_estimated=response.is_spoken_text_estimated,
            interrupted=interrupted,
            kept_talking_s=measure_stop_delay_s(response),
            talked_over=utterance.talked_over,
            loop_stall_s=max(stalls_s, default=0.0),
            llm_calls=llm_calls,
            tool_calls=build_tool_calls(events, self.call.started_at),
            errors=tuple(Failure(error.at_s, error.stage, error.message) for error in errors),
            timeline=_build_timeline(utterance, response),
        )

    def _measure_latency(self, utterance: UserUtterance, response: BotResponse) -> _Latency | None:
        speech = utterance.speech
        playback = response.playback
        if self._lacks_transcript(utterance) or not (speech and playback and speech.end_s < playback.start_s):
            return None
        gap = Interval(speech.end_s, playback.start_s)
        is_from_audio = utterance.is_end_from_audio and response.first_sound is not None
        if (network_s := get_reported_network_s(utterance.turn_events, gap)) is not None:
            return _Latency(gap, network_s, "caller", is_from_audio)
        return _Latency(
            gap, self._estimate_network_s(), "audio" if is_from_audio else "events", is_from_audio
        )

    def _add_latency(self, turn: Turn, utterance: UserUtterance, response: BotResponse) -> Turn:
        latency = self._measure_latency(utterance, response)
        if latency is None:
            return replace(turn, latency_missing_reason=self._get_missing_reason(turn, utterance, response))
        if latency.source == "caller" and latency.is_from_audio and latency.network_s is not None:
            self._network_samples_s.append(latency.network_s)
        return replace(
            turn,
            voice_to_voice_response_time=latency.total_s,
            server_gap_s=latency.gap.duration_s,
            latency_source=latency.source,
            stages=split_latency(utterance, response, latency.gap, latency.network_s),
        )

    def _lacks_transcript(self, utterance: UserUtterance) -> bool:
        """Return True for a sound without words, such as a cough, after which no response is due."""
        return self.call.stt is not None and not utterance.transcripts

    def _estimate_network_s(self) -> float | None:
        """Return the median of the client's reports in earlier turns, or else the transport's measurement."""
        if self._network_samples_s:
            return statistics.median(self._network_samples_s)
        if self._link is None:
            return None
        return (self._link.round_trip_s or 0.0) + (self._link.buffer_s or 0.0)

    def _get_missing_reason(self, turn: Turn, utterance: UserUtterance, response: BotResponse) -> str:
        """Return the key in `MISSING_REASONS` that explains why `turn` has no latency."""
        transcripts = utterance.transcripts
        if response.playback is None and turn.llm_response_text is None:
            if turn.errors:
                return f"{turn.errors[-1].stage}_error"
            if utterance.exists and not transcripts and not turn.llm_calls:
                return "no_words"
            if utterance.exists:
                return "call_ended" if _is_ended_before_timeout(utterance) else "no_reply"
        if not utterance.exists:
            return "bot_spoke_first"
        if not self._segmenter.has_audio_output:
            return "no_audio"
        if self._lacks_transcript(utterance) and not utterance.talked_over:
            return "no_words"
        if transcripts and all(transcript.typed for transcript in transcripts):
            return "typed"
        return "talked_over" if utterance.speech or utterance.talked_over else "no_end_of_speech"


def _is_ended_before_timeout(utterance: UserUtterance) -> bool:
    """Return True if the call ended within `RESPONSE_TIMEOUT_S`. A later hang-up counts as unanswered."""
    ended_s = find_first_time_s(utterance.turn_events, ev.CallEnded)
    if ended_s is None:
        return False
    stopped_s = utterance.speech.end_s if utterance.speech else utterance.transcribed_s
    return stopped_s is None or ended_s - stopped_s <= RESPONSE_TIMEOUT_S


def _get_audio_range(utterance: UserUtterance, response: BotResponse) -> Interval:
    times_s = [event.at_s for event in response.turn_events if not isinstance(event, _BACKGROUND_EVENTS)]
    start_s = min([*times_s, utterance.speech.start_s] if utterance.speech else times_s)
    end_s = response.playback.end_s if response.playback else max(times_s)
    return Interval(start_s, max(start_s, end_s))


def _get_interval_after_speech(utterance: UserUtterance, end_s: float | None) -> Interval | None:
    if end_s is None:
        return None
    start_s = min(end_s, utterance.speech.end_s) if utterance.speech else end_s
    return Interval(start_s, end_s)


def _build_timeline(utterance: UserUtterance, response: BotResponse) -> Timeline:
    events = response.events or response.turn_events
    tts_events = [event for event in events if isinstance(event, TTS_EVENTS)]
    has_tts_request = bool(filter_events(tts_events, ev.SpeechRequested))
    return Timeline(
        caller_speech=utterance.speech,
        stt=_get_interval_after_speech(utterance, utterance.stt_finished_s),
        turn_decision=_get_interval_after_speech(utterance, utterance.turn_ended_s),
        tts=Interval(tts_events[0].at_s, tts_events[-1].at_s) if has_tts_request else None,
        tts_first_audio_s=find_first_time_s(tts_events, ev.SpeechStarted),
        playback=response.playback,
        interrupted_at_s=response.interruption.at_s if response.interruption else None,
    )
