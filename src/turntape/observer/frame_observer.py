"""The Pipecat observer that records a call."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, final, override
from weakref import WeakKeyDictionary, WeakSet

from pipecat.observers.base_observer import BaseObserver, FramePushed

from turntape.observer.binding import (
    RecordingObserver,
    WorkerBinding,
    bind_observers,
    create_recording,
    get_binding,
)
from turntape.recording.errors import call_and_log_error
from turntape.recording.handle import Recording, configure_recording, redirect_recording, to_list
from turntape.sinks.base import Sink

if TYPE_CHECKING:
    from pipecat.observers.base_observer import ProcessorSetUp
    from pipecat.pipeline.worker import PipelineWorker
    from pipecat.processors.frame_processor import FrameProcessor


@final
class TurntapeObserver(BaseObserver, RecordingObserver):
    """Records a worker's call: `PipelineWorker(pipeline, observers=[TurntapeObserver()])`.

    Pipecat delivers frames to observers through a queue that it does not drain at the end of a call. So this
    observer uses the queue only to find its worker and the frames that were pushed until then. It gets all
    later frames from the processors' synchronous events, which also give the exact time.

    Errors are logged and never raised. Each worker that the observer is given to gets its own recording.

    Args:
        sinks: Sinks and names of sinks. The default is console, otel, store and wav.
        session_id: The id to store the call under. The default is a generated one.
        caller_id: Identifies the caller across calls.
        tags: Labels to filter calls by.
    """

    def __init__(
        self,
        sinks: Iterable[Sink | str] | None = None,
        session_id: str | None = None,
        caller_id: str | None = None,
        tags: Iterable[str] = (),
    ) -> None:
        super().__init__(observe_every_push=False)
        # Copied, since an iterator would be empty for a second worker.
        sink_list = None if sinks is None else call_and_log_error(partial(to_list, sinks)) or []
        tag_list = call_and_log_error(partial(to_list, tags)) or []
        self._configure = partial(
            configure_recording, sinks=sink_list, session_id=session_id, caller_id=caller_id, tags=tag_list
        )
        self._recording = create_recording()
        self._configure(self._recording)
        self._is_recording_unused = True
        self._bound_workers: WeakSet[PipelineWorker] = WeakSet()
        # The pipeline clock's time at which this observer added the listeners.
        self._connected_at_ns: WeakKeyDictionary[PipelineWorker, int] = WeakKeyDictionary()

    @property
    def recording(self) -> Recording:
        """The recording, which exists before the worker does. With several workers, the latest one's."""
        return self._recording

    @override
    def bind_worker(self, worker: PipelineWorker) -> WorkerBinding:
        binding = get_binding(worker)
        if binding and worker in self._bound_workers:
            return binding
        if binding:
            if self._is_recording_unused:
                redirect_recording(self._recording, binding.recording)
            self._configure(binding.recording)
        elif self._is_recording_unused:
            binding = WorkerBinding(worker, self._recording)
        else:
            binding = WorkerBinding(worker, create_recording())
            self._configure(binding.recording)
        self._recording = binding.recording
        self._is_recording_unused = False
        self._bound_workers.add(worker)
        return binding

    @override
    async def on_processor_setup(self, data: ProcessorSetUp) -> None:
        """Start listening to the worker."""
        if worker := _get_worker(data.processor):
            self._connect(worker, data.processor)

    @override
    async def on_push_frame(self, data: FramePushed) -> None:
        """Replay a frame that was pushed before the listeners were added, such as an error in `setup`."""
        if not (worker := _get_worker(data.source)):
            return
        listener = self._connect(worker, data.source).listener
        if listener and data.timestamp <= self._connected_at_ns.get(worker, -1):
            listener.replay_frame(data.source, data.frame)

    def _connect(self, worker: PipelineWorker, processor: FrameProcessor) -> WorkerBinding:
        binding = self.bind_worker(worker)
        if not binding.is_connected:
            bind_observers(worker)
            binding.connect()
            self._connected_at_ns[worker] = processor.get_clock().get_time()
        return binding


def _get_worker(processor: FrameProcessor) -> PipelineWorker | None:
    try:
        return processor.pipeline_worker
    except Exception:  # The processor's `setup` failed, or Pipecat is too old, which has been logged.
        return None
