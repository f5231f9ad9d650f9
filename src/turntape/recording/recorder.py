"""Converts events and audio to records, on a thread, so that the call's event loop only has to enqueue."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from turntape.audio.stereo_mixer import AudioChunk, LevelReport, StereoMixer
from turntape.core import events as ev
from turntape.core.errors import logger
from turntape.recording.dispatcher import Dispatcher
from turntape.recording.errors import format_error
from turntape.recording.privacy import BYTES_PER_STEREO_SAMPLE, PrivacyFilter
from turntape.sinks.base import Sink
from turntape.turns.assembler import Assembler
from turntape.turns.prices import BUILT_IN_PRICES, PriceTable
from turntape.turns.records import Audio, Call, Events, Record, Turn

STEP_INTERVAL_S = 0.5
_HEARTBEAT_INTERVAL_S = 30.0
_DROP_REPORT_INTERVAL_S = 1.0
_MAX_EVENT_DELAY_S = 0.05


class Recorder:
    """`emit`, `defer` and the `add_*` methods append to a queue, which `step` processes."""

    def __init__(self, privacy_filter: PrivacyFilter, clock: Callable[[], float] = time.monotonic) -> None:
        self.privacy_filter = privacy_filter
        self.dispatcher = Dispatcher()
        self.closed = threading.Event()
        self.mixer: StereoMixer | None = None
        self.on_latency: Callable[[int, float | None], None] = lambda *_: None
        self._clock = clock
        self._clock_origin = math.inf
        self._tasks: deque[Callable[[], object]] = deque()
        self._sequence_numbers = itertools.count()
        self._pending_events: list[ev.Event] = []
        self._end_requested = threading.Event()
        self._sample_count = 0
        self._error_count = 0
        self._published_call: Call | None = None
        self._call_published_at_s = 0.0

    @property
    def has_ended(self) -> bool:
        return self._end_requested.is_set()

    @property
    def call(self) -> Call:
        """The call so far, with its drop counts."""
        counts = {
            "recorder": self._error_count,
            "late audio": self.mixer.late_frame_count if self.mixer else 0,
            **self.dispatcher.dropped,
        }
        dropped = {name: count for name, count in counts.items() if count}
        return replace(self._assembler.call, dropped=dropped) if dropped else self._assembler.call

    # Called on the call's event loop

    def start_clock(self, mixer: StereoMixer | None) -> float:
        """Set the call's time to zero, and return the Unix time of that moment."""
        self._clock_origin = self._clock()
        self.mixer = mixer
        return time.time()

    def now_s(self) -> float:
        """Return the time since `start_clock`, or 0 before it."""
        return max(0.0, self._clock() - self._clock_origin)

    def emit(self, event_type: type[ev.Event], at_s: float | None = None, **fields: Any) -> None:
        """Queue an event. `at_s` defaults to the current time."""
        self.defer(self.record, event_type(at_s=self.now_s() if at_s is None else at_s, **fields))

    def defer(self, function: Callable[..., object], *args: object) -> None:
        """Queue a call of `function` on the recorder's thread. Does nothing after `end`."""
        if not self.has_ended:
            self._tasks.append(partial(function, *args))

    def add_input_audio(self, chunk: AudioChunk, source: str | None = None) -> None:
        if self.mixer:
            self.defer(self.mixer.hear, chunk, source)

    def add_output_audio(self, chunk: AudioChunk, not_before_s: float, background: bool = False) -> None:
        if self.mixer:
            self.defer(self.mixer.play, chunk, not_before_s, background)

    def add_level_report(self, report: LevelReport) -> None:
        if self.mixer:
            self.defer(self.mixer.add_level_report, report)

    def cut_playback(self) -> None:
        if self.mixer:
            self.defer(self.mixer.cut, self.now_s())

    def add_sink(self, sink: Sink) -> None:
        """Add `sink`. Even in the middle of a call, it first receives `CallStarted` and the `Call`."""
        self.defer(self._start_sink, sink)

    def end(self, reason: str) -> None:
        self.emit(ev.CallEnded, reason=reason)
        self._end_requested.set()

    def report_error(self, error: Exception) -> None:
        """Count an internal error, and log the first. It loses part of the recording, never the call."""
        self._error_count += 1
        if self._error_count == 1:
            logger.error("The recorder failed, and lost part of a call: %s", format_error(error))

    # Called on the recorder's thread

    def open(self, start_event: ev.CallStarted, prices: PriceTable = BUILT_IN_PRICES) -> None:
        """Begin assembling turns. This must precede `run` and `step`."""
        self._start_event = replace(start_event, seq=next(self._sequence_numbers))
        self._assembler = Assembler(
            self._start_event, prices, self.privacy_filter.redact_turn, self.on_latency
        )
        self._published_call = self.call

    def record(self, event: ev.Event) -> None:
        """Number `event`, filter it, and add it to the next batch."""
        numbered_event = replace(event, seq=next(self._sequence_numbers))
        self._pending_events.append(self.privacy_filter.filter_event(numbered_event))

    def run(self, after_step: Callable[[], None]) -> None:
        """Call `step` and `after_step` every `STEP_INTERVAL_S` until `end`, then close."""
        try:
            # Start the sinks' threads now, since Python refuses new threads once it is exiting.
            self._call_safely(self.step)
            while not self._end_requested.wait(STEP_INTERVAL_S):
                self._call_safely(self.step)
                self._call_safely(after_step)
            self._call_safely(partial(self.step, is_final=True))
            self.close()
        finally:
            self.closed.set()

    def step(self, *, is_final: bool = False) -> None:
        """Process the queue, and publish the records that are complete."""
        now_s = self.now_s()
        for _ in range(len(self._tasks)):
            self._call_safely(self._tasks.popleft())
        records: list[Record] = []
        settled_s = now_s - _MAX_EVENT_DELAY_S
        if self.mixer:
            records += self._mix_audio(self.mixer, now_s, is_final)
            settled_s = self.mixer.settled_s
        if self._pending_events:
            records.append(Events(self._start_event.session_id, tuple(self._pending_events)))
            self._assembler.add(self._pending_events)
            self._pending_events = []
        turns = self._assemble_turns(settled_s, is_final)
        dropped = self.call.dropped
        records += [replace(turn, call=replace(turn.call, dropped=dropped)) for turn in turns]

        def get_complete_until_s() -> float:
            return math.inf if is_final else self._assembler.oldest_open_turn_s

        for record in self.privacy_filter.release(records, get_complete_until_s):
            self.dispatcher.publish(record)
        interval_s = _DROP_REPORT_INTERVAL_S if self._has_new_drops() else _HEARTBEAT_INTERVAL_S
        if is_final or now_s - self._call_published_at_s > interval_s:
            self._publish_call(now_s)

    def close(self) -> None:
        """Flush and close the sinks, after reporting any drops to them."""
        self.dispatcher.flush()
        if self._has_new_drops():
            self._publish_call(self.now_s())
            self.dispatcher.flush()
        if dropped := self.call.dropped:
            summary = ", ".join(f"{count} by {name}" for name, count in dropped.items())
            logger.warning("Call %s lost records: %s.", self.call.session_id, summary)
        self.dispatcher.close()

    def _start_sink(self, sink: Sink) -> None:
        self.dispatcher.add(sink, Events(self.call.session_id, (self._start_event,)), self.call)

    def _mix_audio(self, mixer: StereoMixer, now_s: float, is_final: bool) -> list[Audio]:
        """Advance `mixer` to `now_s`, record the sound events that it detects, and return any new audio."""
        pcm, sound_events = mixer.advance(now_s, last=is_final)
        for event in sound_events:
            self.record(event)
        if not pcm:
            return []
        audio = Audio(self._start_event.session_id, mixer.rate, self._sample_count, pcm)
        self._sample_count += len(pcm) // BYTES_PER_STEREO_SAMPLE
        return [audio]

    def _assemble_turns(self, settled_s: float, is_final: bool) -> list[Turn]:
        try:
            return self._assembler.finish() if is_final else self._assembler.advance(settled_s)
        except Exception as error:
            self.report_error(error)
            return []

    def _has_new_drops(self) -> bool:
        return self._published_call is not None and self.call.dropped != self._published_call.dropped

    def _publish_call(self, now_s: float) -> None:
        self._published_call = self.call
        self._call_published_at_s = now_s
        self.dispatcher.publish_call(self._published_call)

    def _call_safely(self, function: Callable[[], object]) -> None:
        try:
            function()
        except Exception as error:
            self.report_error(error)
