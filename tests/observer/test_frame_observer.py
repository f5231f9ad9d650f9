"""`TurntapeObserver` and `get_recording` on real workers."""

import asyncio
import os
from importlib import metadata

import pytest
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.filters.identity_filter import IdentityFilter
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.workers.runner import WorkerRunner
from support.waiting import wait_until

import turntape
from turntape.bot.fast.compat import spare_observers
from turntape.cli.run import SETUP_FILE
from turntape.core import events as ev
from turntape.recording.privacy import HIDDEN_TEXT

pytestmark = pytest.mark.usefixtures("quiet_pipecat")


class EventSink:
    accepts = (turntape.Call, turntape.Events)

    def __init__(self):
        self.calls = []
        self.events = []

    def write(self, record):
        if isinstance(record, turntape.Call):
            self.calls.append(record)
        else:
            self.events += record.events

    def get_values(self, event_type, field_name):
        return [getattr(event, field_name) for event in self.events if isinstance(event, event_type)]


class Transcriber(FrameProcessor):
    """Pushes a transcript directly after its StartFrame."""

    def __init__(self, text="Hello"):
        super().__init__()
        self.text = text

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        await self.push_frame(frame, direction)
        if isinstance(frame, frames.StartFrame):
            await self.push_frame(frames.TranscriptionFrame(self.text, "caller", ""))


class ErrorInSetup(IdentityFilter):
    """Pushes an error before the StartFrame."""

    async def setup(self, setup):
        await super().setup(setup)
        await self.push_error("Connection refused")


class BlockingSetup(IdentityFilter):
    async def setup(self, setup):
        await super().setup(setup)
        await asyncio.Event().wait()


def create_worker(*observers, processors=None, **options):
    pipeline = Pipeline(processors or [Transcriber()])
    return PipelineWorker(pipeline, observers=list(observers), enable_rtvi=False, **options)


async def run_worker(worker, *, stop=True):
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    if stop:
        await worker.stop_when_done()
    await runner.run()
    await asyncio.wait_for(turntape.get_recording(worker).wait_closed(), 20)


async def test_records_call_with_labels():
    sink = EventSink()
    observer = turntape.TurntapeObserver(sinks=[sink], session_id="room-1", caller_id="alex", tags=["a"])
    recording = observer.recording
    assert recording.session_id == "room-1"
    worker = create_worker(observer)
    await run_worker(worker)
    call = sink.calls[-1]
    assert (call.session_id, call.caller_id, call.tags, call.end_reason) == (
        "room-1",
        "alex",
        ("a",),
        "ended",
    )
    assert turntape.get_recording(worker) is observer.recording is recording


@pytest.mark.parametrize("observer_count", [1, 2])
async def test_first_frames_are_recorded_once(observer_count):
    sink = EventSink()
    observers = [turntape.TurntapeObserver(sinks=[sink]) for _ in range(observer_count)]
    await run_worker(create_worker(*observers, processors=[ErrorInSetup(), Transcriber()]))
    assert sink.get_values(ev.ErrorReported, "message") == ["Connection refused"]
    assert sink.get_values(ev.Transcript, "text") == ["Hello"]
    assert len(sink.get_values(ev.CallStarted, "session_id")) == 1


async def test_frames_before_processor_setup_event_are_replayed(monkeypatch):
    started = asyncio.Event()
    on_processor_setup = turntape.TurntapeObserver.on_processor_setup

    async def delay_until_started(self, data):
        await started.wait()
        await on_processor_setup(self, data)

    monkeypatch.setattr(turntape.TurntapeObserver, "on_processor_setup", delay_until_started)
    sink = EventSink()
    observer = turntape.TurntapeObserver(sinks=[sink])
    worker = create_worker(observer, processors=[ErrorInSetup(), Transcriber()])
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    running = asyncio.create_task(run_worker(worker, stop=False))
    await wait_until(lambda: sink.get_values(ev.Transcript, "text"))
    await worker.stop_when_done()
    await running
    assert sink.get_values(ev.ErrorReported, "message") == ["Connection refused"]
    assert sink.get_values(ev.Transcript, "text") == ["Hello"]


async def test_setup_timeout_is_recorded():
    sink = EventSink()
    observer = turntape.TurntapeObserver(sinks=[sink])
    await run_worker(
        create_worker(observer, processors=[BlockingSetup()], setup_timeout_secs=0.2), stop=False
    )
    assert sink.calls[-1].end_reason == "error"


async def test_pause_before_worker_exists():
    sink = EventSink()
    observer = turntape.TurntapeObserver(sinks=[sink])
    observer.recording.pause()
    await run_worker(create_worker(observer))
    assert sink.get_values(ev.Transcript, "text") == [HIDDEN_TEXT]


async def test_get_recording_finds_observer_before_setup():
    sink = EventSink()
    observer = turntape.TurntapeObserver(sinks=[sink])
    recording = observer.recording
    worker = create_worker(observer)
    assert turntape.get_recording(worker) is recording
    turntape.get_recording(worker).pause()
    await run_worker(worker)
    assert sink.get_values(ev.Transcript, "text") == [HIDDEN_TEXT]


async def test_get_recording_returns_none_without_observer():
    assert turntape.get_recording(create_worker()) is None


@pytest.mark.parametrize("is_concurrent", [False, True])
async def test_reused_observer_records_each_worker_separately(is_concurrent):
    sink = EventSink()
    observer = turntape.TurntapeObserver(sinks=iter([sink]), tags=iter(["a"]))
    workers = [create_worker(observer, processors=[Transcriber(text)]) for text in ("First", "Second")]
    if is_concurrent:
        await asyncio.gather(*map(run_worker, workers))
    else:
        for worker in workers:
            await run_worker(worker)
    recordings = [turntape.get_recording(worker) for worker in workers]
    session_ids = {recording.session_id for recording in recordings}
    assert len(session_ids) == 2
    assert {call.session_id for call in sink.calls if call.end_reason == "ended"} == session_ids
    assert {call.tags for call in sink.calls} == {("a",)}
    assert sorted(sink.get_values(ev.Transcript, "text")) == ["First", "Second"]
    assert observer.recording is recordings[1]


async def test_pause_applies_to_one_worker_of_reused_observer():
    sink = EventSink()
    observer = turntape.TurntapeObserver(sinks=[sink])
    first_worker = create_worker(observer)
    second_worker = create_worker(observer)
    turntape.get_recording(second_worker).pause()
    await run_worker(first_worker)
    await run_worker(second_worker)
    assert sink.get_values(ev.Transcript, "text") == ["Hello", HIDDEN_TEXT]


async def test_attach_adds_to_observer_recording():
    sinks = [EventSink(), EventSink()]
    observer = turntape.TurntapeObserver(sinks=sinks[:1], tags=["a"])
    worker = create_worker(observer)
    assert turntape.attach(worker, sinks=sinks, tags=["b"]) is observer.recording
    await run_worker(worker)
    for sink in sinks:
        assert sink.get_values(ev.Transcript, "text") == ["Hello"]
        assert sink.calls[-1].tags == ("a", "b")


async def test_observer_added_after_attach_keeps_pause_and_labels():
    sink = EventSink()
    worker = create_worker()
    attached_recording = turntape.attach(worker, sinks=[], tags=["a"])
    observer = turntape.TurntapeObserver(sinks=[sink], session_id="room-1", tags=["b"])
    early_recording = observer.recording
    early_recording.pause()
    worker.add_observer(observer)
    await run_worker(worker)
    assert attached_recording.session_id == early_recording.session_id == "room-1"
    assert sink.get_values(ev.Transcript, "text") == [HIDDEN_TEXT]
    assert sink.calls[-1].tags == ("a", "b")


async def test_setup_files_add_to_observer_recording(store, repo, monkeypatch):
    monkeypatch.setenv(
        "PIPECAT_SETUP_FILES", os.pathsep.join([str(repo / "observers/jsonl.py"), str(SETUP_FILE)])
    )
    sink = EventSink()
    await run_worker(create_worker(turntape.TurntapeObserver(sinks=[sink], session_id="room-1")))
    assert [path.name for path in store.data_dir.glob("*.jsonl")] == ["conversation-room-1.jsonl"]
    assert sink.get_values(ev.CallStarted, "session_id") == ["room-1"]


async def test_observer_added_to_running_worker():
    sink = EventSink()
    worker = create_worker()
    started = asyncio.Event()
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    running = asyncio.create_task(run_worker(worker, stop=False))
    await asyncio.wait_for(started.wait(), 20)
    worker.add_observer(turntape.TurntapeObserver(sinks=[sink]))
    await worker.queue_frame(frames.TranscriptionFrame("Later", "caller", ""))
    await wait_until(lambda: "Later" in sink.get_values(ev.Transcript, "text"), 20)
    await worker.stop_when_done()
    await running
    assert sink.calls[-1].end_reason == "ended"


async def test_old_pipecat_logs_one_error(monkeypatch, caplog):
    monkeypatch.setattr(metadata, "version", lambda _: "1.14.0")
    sink = EventSink()
    observer = turntape.TurntapeObserver(sinks=[sink], session_id="room-1")
    observer.recording.pause()
    worker = create_worker(observer)
    assert turntape.attach(worker).session_id == "room-1"
    await run_worker(worker)
    (error,) = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert "but 1.14.0 is installed" in error
    assert sink.calls == []


async def test_fast_bot_records_audio_without_queueing_it(monkeypatch):
    queued_frame_types = set()
    on_push_frame = turntape.TurntapeObserver.on_push_frame

    async def track_frame_type(self, data):
        queued_frame_types.add(type(data.frame))
        await on_push_frame(self, data)

    monkeypatch.setattr(turntape.TurntapeObserver, "on_push_frame", track_frame_type)
    observer = turntape.TurntapeObserver(sinks=[])
    worker = create_worker(observer)
    spare_observers(worker)
    await worker.queue_frames([frames.InputAudioRawFrame(bytes(640), 16000, 1), frames.TextFrame("Hi")])
    await run_worker(worker)
    assert frames.TextFrame in queued_frame_types
    assert frames.InputAudioRawFrame not in queued_frame_types
    assert observer.recording.lifecycle.recorder.mixer is not None
