"""Separates the response that was played from earlier attempts in the same turn.

If the caller speaks again before the first sound, Pipecat cancels the response and starts another.
"""

from collections.abc import Iterator, Sequence

from turntape.core import events as ev
from turntape.turns.event_queries import TTS_EVENTS, filter_events, find_first_time_s

_REQUEST_EVENTS = (ev.LlmRequested, ev.TtsSpeakRequested)
_PLAYBACK_EVENTS = (ev.PlaybackStarted, ev.PlaybackStopped, ev.TextPlayed)
_ATTEMPT_START_EVENTS = (*_REQUEST_EVENTS, ev.SpeechRequested, ev.SpeechStarted)


def select_played_attempt(turn_events: Sequence[ev.Event], first_sound_s: float) -> list[ev.Event]:
    """Return the events of the attempt whose first sound was at `first_sound_s`."""
    played_request_id = _find_played_request_id(turn_events, first_sound_s)
    # An interruption after the played request did not restart the response.
    requested_s = first_sound_s
    for event in turn_events:
        if isinstance(event, _REQUEST_EVENTS) and played_request_id and event.request_id == played_request_id:
            requested_s = event.at_s
    for interruption in reversed(filter_events(turn_events, ev.Interrupted)):
        if interruption.at_s >= requested_s:
            continue
        cancelled_ids = _find_cancelled_request_ids(turn_events, interruption.at_s, first_sound_s)
        cancelled_ids.discard(played_request_id)
        events = _drop_cancelled_events(turn_events, cancelled_ids, interruption.at_s, first_sound_s)
        start_s = find_first_time_s(events, _ATTEMPT_START_EVENTS)
        if start_s is not None and start_s <= first_sound_s:
            return [event for event in events if event.at_s >= start_s]
    return list(turn_events)


def _resolve_request_ids(events: Sequence[ev.Event]) -> Iterator[tuple[ev.Event, str | None]]:
    """Pair each event with its request id. A playback event gets that of its TTS context."""
    request_id_by_context: dict[str | None, str | None] = {}
    for event in events:
        if isinstance(event, ev.SpeechRequested | ev.SpeechStarted) and event.context_id is not None:
            request_id_by_context[event.context_id] = event.request_id
        if isinstance(event, _PLAYBACK_EVENTS):
            yield event, request_id_by_context.get(event.context_id)
        else:
            yield event, getattr(event, "request_id", None)


def _find_played_request_id(events: Sequence[ev.Event], first_sound_s: float) -> str | None:
    request_ids = [
        request_id
        for event, request_id in _resolve_request_ids(events)
        if isinstance(event, ev.PlaybackStarted) and event.at_s <= first_sound_s
    ]
    return request_ids[-1] if request_ids else None


def _find_cancelled_request_ids(
    events: Sequence[ev.Event], interrupted_s: float, first_sound_s: float
) -> set[str | None]:
    request_ids: set[str | None] = set()
    for event in events:
        match event:
            case ev.LlmRequested() | ev.TtsSpeakRequested() if event.at_s <= interrupted_s:
                request_ids.add(event.request_id)
            case ev.LlmFinished(outcome="cancelled") | ev.SpeechFinished(complete=False):
                if event.at_s < first_sound_s:
                    request_ids.add(event.request_id)
    return request_ids - {None}


def _drop_cancelled_events(
    events: Sequence[ev.Event], cancelled_ids: set[str | None], interrupted_s: float, first_sound_s: float
) -> list[ev.Event]:
    """Return the events after `interrupted_s`, without those of the requests in `cancelled_ids`.

    An interruption takes a few milliseconds to pass through the pipeline, so such events can follow it.
    """
    # For TTS events without a request id. A service may reuse a context id, so only the context's events
    # up to its cancellation are dropped.
    cancelled_s_by_context = {
        end.context_id: end.at_s
        for end in filter_events(events, ev.SpeechFinished)
        if not end.complete and end.at_s < first_sound_s
    }

    def is_cancelled(event: ev.Event, request_id: str | None) -> bool:
        if request_id is None and isinstance(event, TTS_EVENTS):
            return event.at_s <= cancelled_s_by_context.get(event.context_id, interrupted_s)
        return request_id in cancelled_ids

    return [
        event
        for event, request_id in _resolve_request_ids(events)
        if event.at_s > interrupted_s and not is_cancelled(event, request_id)
    ]
