"""Selects events by type and joins their text."""

from collections.abc import Iterable

from turntape.core import events as ev

TTS_EVENTS = (ev.SpeechRequested, ev.SpeechStarted, ev.SpeechFinished)


def filter_events[E: ev.Event](events: Iterable[ev.Event], kind: type[E]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


def find_first_event[E: ev.Event](events: Iterable[ev.Event], kind: type[E]) -> E | None:
    return next((event for event in events if isinstance(event, kind)), None)


def find_first_time_s(
    events: Iterable[ev.Event], kind: type[ev.Event] | tuple[type[ev.Event], ...]
) -> float | None:
    return next((event.at_s for event in events if isinstance(event, kind)), None)


def sort_events(events: Iterable[ev.Event]) -> list[ev.Event]:
    return sorted(events, key=lambda event: (event.at_s, event.seq))


def join_strings(texts: Iterable[str]) -> str | None:
    """Join the non-blank `texts` with spaces. Returns None if there are none."""
    return " ".join(text.strip() for text in texts if text.strip()) or None


def join_text(events: Iterable[ev.TextPlayed | ev.SpeechRequested]) -> str | None:
    """Join the text of `events`, with spaces around words and sentences but not around tokens."""
    text = "".join(event.text if event.spaced else f" {event.text} " for event in events)
    return " ".join(text.split()) or None
