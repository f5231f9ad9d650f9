"""No error in setting up a recording reaches the bot."""

import asyncio
import sys
from importlib import metadata

import pytest
from pipecat.frames.frames import TextFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.filters.identity_filter import IdentityFilter
from pipecat.workers.runner import WorkerRunner
from support.pipeline_call import CollectingSink

import turntape
from turntape.observer.version import get_min_pipecat_version

pytestmark = pytest.mark.usefixtures("quiet_pipecat")


def raise_error(*_, **__):
    raise RuntimeError("injected")


def create_worker():
    return PipelineWorker(Pipeline([IdentityFilter()]))


async def run_call(worker, recording):
    frames = []
    worker.pipeline.processors[-1].add_event_handler("on_after_process_frame", lambda _, f: frames.append(f))
    recording.pause()
    recording.resume()
    await worker.queue_frame(frame := TextFrame("Hello"))
    await worker.stop_when_done()
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()
    await asyncio.wait_for(recording.wait_closed(), 20)
    assert frame in frames


def get_errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    "target",
    [
        "turntape.recording.lifecycle.Recorder",
        "turntape.observer.pipeline.TransportListener",
        "turntape.observer.pipeline.PipelineListener._find_all",
        "turntape.observer.pipeline.PipelineListener.describe_call",
        "pipecat.pipeline.worker.PipelineWorker.add_event_handler",
    ],
)
async def test_internal_error_is_logged_once(monkeypatch, caplog, target):
    worker = create_worker()
    with monkeypatch.context() as patch:
        patch.setattr(target, raise_error)
        recording = turntape.attach(worker, sinks=[sink := CollectingSink()])
        if "describe" not in target:  # That one is first called when the call starts.
            patch.undo()
        await run_call(worker, recording)
    (error,) = get_errors(caplog)
    assert "RuntimeError: injected" in error
    assert sink.calls == []


async def test_import_error_is_logged(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "turntape.recording.lifecycle", None)
    await run_call(worker := create_worker(), turntape.attach(worker))
    (error,) = get_errors(caplog)
    assert error.startswith("This call will not be recorded. ModuleNotFoundError")


@pytest.mark.parametrize("worker", [None, "worker", int, Pipeline([])])
def test_invalid_worker_is_logged(caplog, worker):
    assert turntape.attach(worker).session_id
    assert len(get_errors(caplog)) == 1


async def test_invalid_tags_or_sink_do_not_affect_other_sinks(caplog):
    class BrokenSink:
        write = property(raise_error)

    sink = CollectingSink()
    worker = create_worker()
    await run_call(worker, turntape.attach(worker, [BrokenSink(), sink], tags=map(raise_error, "a")))
    assert len(get_errors(caplog)) == 2
    assert sink.calls[-1].end_reason == "ended"


@pytest.mark.parametrize(("suffix", "is_supported"), [(".0", True), (".1.dev3+g1a2b", True), ("rc1", False)])
def test_prepare_compares_with_min_version(monkeypatch, suffix, is_supported):
    version = f"{get_min_pipecat_version()}{suffix}"
    monkeypatch.setattr(metadata, "version", lambda _: version)
    if is_supported:
        assert turntape.prepare([]) == []
    else:
        with pytest.raises(turntape.TurntapeError, match=f"but {version} is installed"):
            turntape.prepare([])
