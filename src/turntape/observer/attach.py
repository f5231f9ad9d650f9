"""Records a worker that already exists, and finds a worker's recording."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from turntape.observer.binding import WorkerBinding, bind_observers, create_recording, get_binding
from turntape.recording.handle import Recording, configure_recording
from turntape.sinks.base import Sink

if TYPE_CHECKING:
    from pipecat.pipeline.worker import PipelineWorker


def attach(
    worker: PipelineWorker,
    sinks: Iterable[Sink | str] | None = None,
    session_id: str | None = None,
    caller_id: str | None = None,
    tags: Iterable[str] = (),
) -> Recording:
    """Record the call of `worker`. If it has a recording or a `TurntapeObserver`, add to that recording.

    The other parameters are those of `TurntapeObserver`. Errors are logged and never raised, since telemetry
    must not stop a call; `prepare` raises instead.
    """
    bind_observers(worker)
    binding = get_binding(worker) or WorkerBinding(worker, create_recording())
    binding.connect()
    configure_recording(binding.recording, sinks, session_id, caller_id, tags)
    return binding.recording


def get_recording(worker: PipelineWorker) -> Recording | None:
    """Return the recording that a `TurntapeObserver` or `attach` gave `worker`, also before it runs."""
    bind_observers(worker)
    binding = get_binding(worker)
    return binding.recording if binding else None
