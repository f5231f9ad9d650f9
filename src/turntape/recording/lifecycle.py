"""The lifecycle of a recording: created, connected to a source, started at the first frame, and closed."""

import asyncio
import atexit
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from turntape.audio.stereo_mixer import StereoMixer
from turntape.core import events as ev
from turntape.core import redaction
from turntape.core.errors import TurntapeError, logger
from turntape.core.ids import create_session_id
from turntape.core.messages import sanitize_json
from turntape.core.settings import Settings
from turntape.recording.errors import call_and_log_error
from turntape.recording.handle import to_list
from turntape.recording.privacy import PrivacyFilter
from turntape.recording.recorder import Recorder
from turntape.sinks import registry
from turntape.sinks.base import Sink
from turntape.turns.prices import UNKNOWN_PRICES, PriceTable

_MAX_EXIT_FLUSH_TIMEOUT_S = 5.0
_CLOSE_POLL_INTERVAL_S = 0.02
_MAX_SESSION_ID_LENGTH = 100
# A session id becomes part of a file name.
_UNSAFE_SESSION_ID_CHARACTER = re.compile(r"^\W|[^\w.@=+-]", re.ASCII)

_active_lifecycles: set[RecordingLifecycle] = set()


class CallSource(Protocol):
    """What supplies a recorder with events and audio, such as a listener on a Pipecat pipeline."""

    @property
    def has_tracing(self) -> bool:
        """Whether the bot exports traces of its own."""

    def create_mixer(self) -> StereoMixer | None:
        """Return a mixer for the call's sample rates, or None if the call has no audio."""

    def describe_call(self) -> dict[str, Any]:
        """Return the fields of `CallStarted` that the source knows."""

    def has_finished(self) -> bool:
        """Return whether the call is over. Called on the recorder's thread."""

    def end_call(self, reason: str) -> None:
        """Emit the last events and end the recorder, with `reason` unless the source knows a better one."""


class RecordingLifecycle:
    """Holds one call's labels, sinks and recorder, and runs the recorder's thread.

    Args:
        settings: None if they could not be loaded. Only sink objects are used then, and text is redacted.
        on_sink_created: Called with the name of each named sink, once it has been created.
    """

    def __init__(self, settings: Settings | None, on_sink_created: Callable[[str, Settings], None]) -> None:
        self.session_id = create_session_id()
        self.recorder = Recorder(PrivacyFilter(redacts=_is_redaction_required(settings)))
        self.source: CallSource | None = None
        self.is_paused = False
        self.was_paused = False
        self._settings = settings
        self._on_sink_created = on_sink_created
        self._caller_id: str | None = None
        self._tags = list(settings.tags) if settings else []
        self._sinks: list[Sink | str] = []
        self._has_custom_session_id = False
        self._has_started = False

    def pause(self) -> None:
        self.is_paused = True
        self.was_paused = True
        self.recorder.emit(ev.RecordingPaused)

    def resume(self) -> None:
        self.is_paused = False
        self.recorder.emit(ev.RecordingResumed)

    async def wait_closed(self) -> None:
        while self._has_started and not self.recorder.closed.is_set():
            await asyncio.sleep(_CLOSE_POLL_INTERVAL_S)

    def set_labels(self, session_id: str | None, caller_id: str | None, tags: Iterable[str]) -> None:
        """Set the ids that are given, and add `tags`. After the start, this only logs a warning."""
        tags = to_list(tags)
        if self._has_started and (session_id or caller_id or tags):
            logger.warning(
                "Call %s has started, so it is too late to set session_id, caller_id or tags.",
                self.session_id,
            )
            return
        if session_id:
            self.session_id = _UNSAFE_SESSION_ID_CHARACTER.sub("_", str(session_id))[:_MAX_SESSION_ID_LENGTH]
            self._has_custom_session_id = True
            if self.session_id != str(session_id):
                logger.warning("The session id %r is recorded as %s.", session_id, self.session_id)
        if caller_id:
            self._caller_id = sanitize_json(str(caller_id))
        self._tags += [sanitize_json(str(tag)) for tag in tags]

    def add_sinks(self, sinks: Iterable[Sink | str] | None) -> None:
        """Add the `sinks` that are new. They are opened once there is a source."""
        new_sinks = [sink for sink in resolve_sinks(sinks, self._settings) if sink not in self._sinks]
        self._sinks += new_sinks
        if self.source:
            self._open_sinks(new_sinks, self.source)

    def connect(self, source: CallSource) -> None:
        """Set the source, and open the sinks that have been added so far."""
        self.source = source
        self._open_sinks(self._sinks, source)

    def start(self) -> None:
        """Start the call's clock and the recorder's thread. Does nothing without a source."""
        if self.source is None:
            return
        try:
            started_at = self.recorder.start_clock(self.source.create_mixer())
            start_event = ev.CallStarted(
                at_s=0.0,
                session_id=self.session_id,
                started_at=started_at,
                caller_id=self._caller_id,
                tags=tuple(dict.fromkeys(self._tags)),
                release=self._settings.release if self._settings else None,
                environment=self._settings.environment if self._settings else None,
                **self.source.describe_call(),
            )
            _active_lifecycles.add(self)
            run_recorder = partial(self._run_recorder, start_event, self.source)
            threading.Thread(target=run_recorder, name="turntape-recorder", daemon=True).start()
        except Exception:
            self.close()
            raise
        self._has_started = True

    def close(self) -> None:
        """Stop queueing and unblock `wait_closed`, since no thread is reading the recorder's queue."""
        self.recorder.end("error")
        self.recorder.closed.set()
        _active_lifecycles.discard(self)

    def tag_request(self, request_id: str) -> ev.Request:
        """Return the ids that an LLM request sends to the proxy in its headers."""
        # An empty id tells the proxy not to record: every request after a pause repeats the paused text.
        return ev.Request(self.session_id, "" if self.was_paused else request_id)

    def _open_sinks(self, sinks: list[Sink | str], source: CallSource) -> None:
        for sink in sinks:
            call_and_log_error(partial(self._open_sink, sink, source))

    def _open_sink(self, sink: Sink | str, source: CallSource) -> None:
        if isinstance(sink, str):
            if self._settings:
                for instance in registry.create_sinks(sink, self._settings, self._sinks, source.has_tracing):
                    self.recorder.add_sink(instance)
                self._on_sink_created(sink, self._settings)
        elif isinstance(sink, type) or not callable(getattr(sink, "write", None)):
            logger.error("%r is not a sink: each item of sinks must be a name or have a write method.", sink)
        else:
            self.recorder.add_sink(sink)

    def _run_recorder(self, start_event: ev.CallStarted, source: CallSource) -> None:
        def end_if_finished() -> None:
            # A worker that fails to start, or whose task is cancelled, finishes without an event.
            if source.has_finished():
                source.end_call("cancelled")

        try:
            self._ensure_unique_session_id()
            prices = PriceTable.from_settings(self._settings) if self._settings else UNKNOWN_PRICES
            call_and_log_error(prices.raise_for_error)
            self.recorder.open(replace(start_event, session_id=self.session_id), prices)
            self.recorder.run(end_if_finished)
        finally:
            self.close()

    def _ensure_unique_session_id(self) -> None:
        """Add a suffix to a reused id, such as a room's name, so that the earlier call is not overwritten."""
        if self._has_custom_session_id and self._is_session_id_used():
            requested_id = self.session_id
            self.session_id = f"{requested_id}-{secrets.token_hex(4)}"
            logger.warning(
                "The session id %s has been used before, so this call is %s.", requested_id, self.session_id
            )

    def _is_session_id_used(self) -> bool:
        if any(
            other is not self and other.session_id == self.session_id for other in get_active_lifecycles()
        ):
            return True
        if self._settings:
            with suppress(TurntapeError, OSError):
                return registry.is_session_id_used(self.session_id, self._sinks, self._settings)
        return False


def get_active_lifecycles() -> list[RecordingLifecycle]:
    """Return this process's recordings that have started and are not closed."""
    return list(_active_lifecycles)


def was_any_recording_paused() -> bool:
    """Return whether an active call has text that must not be recorded, and so must not be logged."""
    return any(lifecycle.was_paused for lifecycle in get_active_lifecycles())


@atexit.register
def drain(timeout_s: float = 30.0) -> None:
    """End every active recording and wait up to `timeout_s` for the sinks. A stalled sink gets 5 seconds."""
    deadline = time.monotonic() + timeout_s
    lifecycles = get_active_lifecycles()
    for lifecycle in lifecycles:
        lifecycle.recorder.dispatcher.flush_timeout_s = min(timeout_s / 3, _MAX_EXIT_FLUSH_TIMEOUT_S)
        if lifecycle.source:
            lifecycle.source.end_call("shutdown")
    for lifecycle in lifecycles:
        lifecycle.recorder.closed.wait(max(0.0, deadline - time.monotonic()))


def resolve_sinks(sinks: Iterable[Sink | str] | None, settings: Settings | None) -> list[Sink | str]:
    """Return `sinks`, or the defaults if it is None, followed by `TURNTAPE_SINKS`, without duplicates."""
    requested = to_list(registry.DEFAULT_SINK_NAMES if sinks is None else sinks)
    if settings:
        requested += settings.sinks
    resolved: list[Sink | str] = []
    for sink in requested:
        if isinstance(sink, str) and ":" not in sink:  # A module:Class path is case-sensitive.
            sink = sink.lower()
        if sink not in resolved:
            resolved.append(sink)
    return resolved


def _is_redaction_required(settings: Settings | None) -> bool:
    """Return True also if the setting cannot be read, which must not be taken for "no redaction"."""
    return settings is None or call_and_log_error(partial(redaction.is_enabled, settings)) is not False
