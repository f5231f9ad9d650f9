"""Gives each worker at most one recording, however many observers and `attach` calls ask for it.

The recorder and the listeners are imported only after the version check and inside `call_and_log_error`, so
that an incompatible Pipecat cannot raise into the bot.
"""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from turntape.core.settings import Settings
from turntape.observer import compat
from turntape.observer.version import check_pipecat_version
from turntape.recording.errors import NOT_RECORDED, call_and_log_error
from turntape.recording.handle import Recording

if TYPE_CHECKING:
    from pipecat.pipeline.worker import PipelineWorker

    from turntape.observer.pipeline import PipelineListener
    from turntape.recording.lifecycle import RecordingLifecycle

_BINDING_ATTRIBUTE = "_turntape_binding"
_SINK_WAIT_TIMEOUT_S = 2.0


class RecordingObserver(ABC):
    """The part of `TurntapeObserver` that `bind_observers` can find without importing Pipecat."""

    @abstractmethod
    def bind_worker(self, worker: PipelineWorker) -> WorkerBinding:
        """Give `worker` this observer's recording, or add to the one that it has. Idempotent."""


class WorkerBinding:
    """A worker and its recording. The constructor stores it on the worker, where `get_binding` finds it."""

    def __init__(self, worker: PipelineWorker, recording: Recording) -> None:
        self.recording = recording
        self.listener: PipelineListener | None = None
        self.is_connected = False
        self._worker = worker
        with suppress(AttributeError, TypeError):  # `worker` is not a worker, which `connect` logs.
            setattr(worker, _BINDING_ATTRIBUTE, self)

    def connect(self) -> None:
        """Add the listeners to the worker's processors and open the sinks, once. Errors are logged."""
        if self.is_connected:
            return
        self.is_connected = True
        if lifecycle := self.recording.lifecycle:
            self.listener = call_and_log_error(partial(self._create_listener, lifecycle), NOT_RECORDED)
            if self.listener:
                lifecycle.connect(self.listener)
            else:
                lifecycle.close()  # Listeners that were added before the error cannot be removed.

    def _create_listener(self, lifecycle: RecordingLifecycle) -> PipelineListener:
        from turntape.observer.pipeline import PipelineListener

        def start_recording() -> None:
            bind_observers(self._worker)  # One that was added after `attach` may have labels or a pause.
            lifecycle.start()

        listener = PipelineListener(self._worker, lifecycle.recorder, start_recording, lifecycle.tag_request)
        self._worker.add_event_handler("on_pipeline_finished", self._wait_for_sinks)
        return listener

    async def _wait_for_sinks(self, *_: object) -> None:
        """Delay the worker's return until the rows are stored, since a host may then freeze the process."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.recording.wait_closed(), _SINK_WAIT_TIMEOUT_S)


def get_binding(worker: PipelineWorker) -> WorkerBinding | None:
    binding = getattr(worker, _BINDING_ATTRIBUTE, None)
    return binding if isinstance(binding, WorkerBinding) else None


def bind_observers(worker: PipelineWorker) -> None:
    """Bind each `TurntapeObserver` of `worker`, even if Pipecat has not set it up yet."""
    if not hasattr(worker, "add_observer"):
        return
    for observer in call_and_log_error(partial(compat.get_observers, worker)) or ():
        if isinstance(observer, RecordingObserver):
            observer.bind_worker(worker)


def create_recording() -> Recording:
    """Load the settings and return a new recording. After an error, which is logged, it records nothing."""
    return Recording(call_and_log_error(_create_lifecycle, NOT_RECORDED))


def _create_lifecycle() -> RecordingLifecycle:
    check_pipecat_version()
    from turntape.observer.startup import prepare_sink_in_background
    from turntape.recording.lifecycle import RecordingLifecycle

    return RecordingLifecycle(call_and_log_error(Settings.load), prepare_sink_in_background)
