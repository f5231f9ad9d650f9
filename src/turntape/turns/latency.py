"""Splits a turn's latency into stages, and measures how long the bot took to stop after a barge-in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from turntape.core import events as ev
from turntape.turns.bot_response import BotResponse
from turntape.turns.event_queries import filter_events, find_first_time_s
from turntape.turns.open_turn import REPORT_TIMEOUT_S
from turntape.turns.records import STAGES, Interval, Stages
from turntape.turns.user_utterance import UserUtterance

_MAX_UPLINK_S = 1.0
_VAD_ONSET_TOLERANCE_S = 0.3
_MAX_BARGE_IN_DELAY_S = 2.0  # From the start of the caller's speech to the interruption.


@dataclass(frozen=True, slots=True)
class _StageInterval:
    stage: str
    start_s: float
    end_s: float


def measure_stop_delay_s(response: BotResponse) -> float | None:
    """Return the time from the start of a barge-in to the bot's last sound."""
    if response.playback is None or not isinstance(response.interruption, ev.Interrupted):
        return None
    barge_in_s = _find_barge_in_start_s(response.turn_events, response.interruption.at_s)
    return max(0.0, response.playback.end_s - barge_in_s)


def _find_barge_in_start_s(events: Sequence[ev.Event], interrupted_s: float) -> float:
    """Return when the interrupting speech started, which is well before the pipeline acts on it."""
    recent = [
        event for event in events if interrupted_s - _MAX_BARGE_IN_DELAY_S < event.at_s <= interrupted_s
    ]
    onsets_s = [event.at_s for event in filter_events(recent, ev.CallerSoundStarted)]
    if not (vad_starts := filter_events(recent, ev.VoiceStarted)):
        return onsets_s[-1] if onsets_s else interrupted_s
    vad_onset_s = vad_starts[-1].at_s - vad_starts[-1].delay_s
    return next((at_s for at_s in onsets_s if at_s > vad_onset_s - _VAD_ONSET_TOLERANCE_S), vad_onset_s)


def get_reported_network_s(events: Sequence[ev.Event], gap: Interval) -> float | None:
    """Return the client's reported latency minus the server's `gap`, or None if it is implausible."""
    for report in filter_events(events, ev.CallerReported):
        # The response cannot have taken longer to reach the caller than the report took to come back.
        if 0 <= (downlink_s := report.at_s - gap.end_s) <= REPORT_TIMEOUT_S:
            if report.gap_s is not None:
                network_s = report.gap_s - gap.duration_s
            elif report.heard_s is not None:
                network_s = report.heard_s - gap.end_s
            else:
                return None
            return network_s if 0 <= network_s <= downlink_s + max(downlink_s, _MAX_UPLINK_S) else None
    return None


def split_latency(
    utterance: UserUtterance, response: BotResponse, gap: Interval, network_s: float | None
) -> Stages:
    """Attribute each instant of `gap` to one stage: of those active then, the last in the pipeline."""
    intervals = _build_stage_intervals(utterance, response, gap)
    boundaries_s = {gap.start_s, gap.end_s}
    for interval in intervals:
        boundaries_s.update(
            at_s for at_s in (interval.start_s, interval.end_s) if gap.start_s < at_s < gap.end_s
        )
    totals_s = dict.fromkeys(STAGES[1:], 0.0)
    for start_s, end_s in pairwise(sorted(boundaries_s)):
        stage = next(interval.stage for interval in intervals if interval.start_s <= start_s < interval.end_s)
        totals_s[stage] += end_s - start_s
    return Stages(network_s, **totals_s)


def _build_stage_intervals(
    utterance: UserUtterance, response: BotResponse, gap: Interval
) -> list[_StageInterval]:
    """Return the intervals in which each stage was active, highest priority first."""
    events = [event for event in response.events if event.at_s <= gap.end_s]
    turn_ended_s = utterance.turn_ended_s or gap.start_s

    leading_silence_s = response.first_sound.after_silence_s if response.first_sound else 0.0
    playback_s = max((event.at_s for event in filter_events(events, ev.PlaybackStarted)), default=gap.end_s)
    playback_s = max(playback_s, gap.end_s - leading_silence_s)
    tts_audio_s = find_first_time_s(events, ev.SpeechStarted) or playback_s
    tts_request_s = find_first_time_s(events, ev.SpeechRequested) or tts_audio_s
    intervals = [
        _StageInterval("leading_silence_s", playback_s, gap.end_s),
        _StageInterval("output_s", max(tts_audio_s, turn_ended_s), playback_s),
        _StageInterval("tts_s", tts_request_s, tts_audio_s),
    ]

    discarded_ids = {event.request_id for event in filter_events(utterance.turn_events, ev.LlmDiscarded)}
    requests = [
        request
        for request in filter_events(events, ev.LlmRequested)
        if request.request_id not in discarded_ids
    ]
    output_s_by_request = {event.request_id: event.at_s for event in filter_events(events, ev.LlmFirstToken)}
    for end in filter_events(events, ev.LlmFinished):
        # All the time spent generating a tool call is LLM time, since none of it can be spoken.
        if end.tool_calls and not end.text:
            output_s_by_request[end.request_id] = end.at_s
    for request in requests:
        output_s = output_s_by_request.get(request.request_id, tts_audio_s)
        intervals.append(_StageInterval("llm_s", request.at_s, output_s))
    if (tool_start_s := find_first_time_s(events, ev.ToolStarted)) is not None:
        resumed_s = requests[-1].at_s if requests and requests[-1].at_s > tool_start_s else tts_request_s
        intervals.append(_StageInterval("tools_s", tool_start_s, resumed_s))
    if requests and any(isinstance(event, ev.SpeechRequested) for event in events):
        intervals.append(_StageInterval("text_wait_s", max(requests[0].at_s, turn_ended_s), tts_request_s))
    elif requests:
        # A speech-to-speech model starts without a request.
        intervals.append(_StageInterval("llm_s", turn_ended_s, tts_audio_s))

    after_speech = [event for event in utterance.events if event.at_s >= gap.start_s]
    stt_start_s = find_first_time_s(after_speech, (ev.TranscriptRequested, ev.VoiceStopped)) or gap.start_s
    vad_stop_s = find_first_time_s(after_speech, ev.VoiceStopped) or stt_start_s
    return [
        *intervals,
        _StageInterval("stt_s", stt_start_s, utterance.stt_finished_s or gap.start_s),
        _StageInterval("end_of_speech_s", gap.start_s, vad_stop_s),
        _StageInterval("turn_decision_s", -math.inf, math.inf),
    ]
