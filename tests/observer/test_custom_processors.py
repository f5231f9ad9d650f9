"""Pipelines as users build them for their own tests: scripted frames, tones, and unpaced transports."""

import asyncio
import time
from contextlib import asynccontextmanager

import numpy as np
import pytest
import soundfile
from pipecat.frames import frames
from pipecat.metrics.metrics import LLMTokenUsage, LLMUsageMetricsData
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.filters.identity_filter import IdentityFilter
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner
from pytest import approx  # noqa: PT013
from support.pipeline_call import AudioOutputTransport, CollectingSink, find_sound_intervals
from support.tables import read_rows

import turntape
from turntape.store.schema import conversation

pytestmark = pytest.mark.usefixtures("simulated_clock", "quiet_pipecat")

PARAMS = TransportParams(audio_in_enabled=True, audio_out_enabled=True, audio_out_end_silence_secs=0)


class UnpacedOutput(AudioOutputTransport):
    async def start(self, frame):
        await self.set_transport_ready(frame)

    async def play_audio(self, frame):
        return True


def generate_tone(seconds, rate, level=8000):
    return (level * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)).astype("<i2").tobytes()


@asynccontextmanager
async def run_pipeline(*stages, **options):
    """Yield `push` and the sink. `push` sends frames from the first stage, and sleeps for each float."""
    worker = PipelineWorker(Pipeline(list(stages)), **options)
    sink = CollectingSink()
    started = asyncio.Event()
    recording = turntape.attach(worker, ["store", "wav", sink])
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    runner_task = asyncio.create_task(runner.run())
    await started.wait()

    async def push(*steps):
        for step in steps:
            await (asyncio.sleep(step) if isinstance(step, float) else stages[0].push_frame(step))
        return time.monotonic()

    try:
        yield push, sink
    finally:
        await worker.stop_when_done()
        await runner_task
        await recording.wait_closed()


def build_llm_frames(text):
    return (
        frames.LLMFullResponseStartFrame(),
        0.1,
        frames.LLMTextFrame(text),
        frames.LLMFullResponseEndFrame(),
    )


def build_tts_frames(seconds, level=8000):
    return (
        frames.TTSStartedFrame(),
        frames.TTSAudioRawFrame(generate_tone(seconds, 24000, level), 24000, 1),
        frames.TTSStoppedFrame(),
    )


async def test_frames_without_transport_service_or_audio():
    usage = LLMUsageMetricsData(
        processor="mine", value=LLMTokenUsage(prompt_tokens=12, completion_tokens=3, total_tokens=15)
    )
    tool = {"function_name": "roll", "tool_call_id": "1", "arguments": {"sides": 6}}
    latencies_s = []
    async with run_pipeline(IdentityFilter(), IdentityFilter()) as (push, sink):
        for number in "12":
            transcript = frames.TranscriptionFrame(f"Question {number}", "", "")
            stopped_at = await push(
                frames.UserStartedSpeakingFrame(), 0.05, transcript, frames.UserStoppedSpeakingFrame()
            )
            await push(
                frames.FunctionCallInProgressFrame(**tool), frames.FunctionCallResultFrame(**tool, result=4)
            )
            await push(*build_llm_frames(f"Answer {number}"), frames.MetricsFrame([usage]), 0.1)
            latencies_s.append(await push(frames.BotStartedSpeakingFrame()) - stopped_at)
            await push(0.05, frames.BotStoppedSpeakingFrame(), 0.05)
    for number, turn, latency_s in zip("12", sink.turns, latencies_s, strict=True):
        assert (turn.user_speech_text, turn.llm_response_text) == (f"Question {number}", f"Answer {number}")
        assert (turn.latency_source, turn.server_gap_s) == ("events", approx(latency_s, abs=0.04))
        assert (turn.input_tokens, turn.cost_usd, turn.interrupted) == (12, None, False)
        assert [(tool.arguments, tool.result) for tool in turn.tool_calls] == [({"sides": 6}, 4)]


@pytest.mark.parametrize("level", [8000, 0], ids=["a tone", "zeros"])
@pytest.mark.parametrize("transports", [True, False], ids=["unpaced transports", "no transports"])
async def test_audio_in_single_frame(store, transports, level):
    stages = (BaseInputTransport(PARAMS), UnpacedOutput(PARAMS)) if transports else (IdentityFilter(),)
    latencies_s = []
    async with run_pipeline(*stages) as (push, sink):
        for number in "12":
            await push(frames.VADUserStartedSpeakingFrame(), frames.UserStartedSpeakingFrame(), 0.01)
            await push(frames.InputAudioRawFrame(generate_tone(0.4, 16000), 16000, 1), 0.4)
            await push(frames.TranscriptionFrame(f"Question {number}", "", ""))
            stopped_at = await push(frames.VADUserStoppedSpeakingFrame(), frames.UserStoppedSpeakingFrame())
            latencies_s.append(await push(*build_llm_frames(f"Answer {number}")) - stopped_at)
            if transports:
                await push(*build_tts_frames(2, level), 0.2)
            else:
                await push(
                    frames.BotStartedSpeakingFrame(),
                    *build_tts_frames(2, level),
                    0.2,
                    frames.BotStoppedSpeakingFrame(),
                )
    for number, turn, latency_s in zip("12", sink.turns, latencies_s, strict=True):
        assert (turn.user_speech_text, turn.llm_response_text) == (f"Question {number}", f"Answer {number}")
        assert (turn.server_gap_s, turn.interrupted) == (approx(latency_s, abs=0.06), False)
    audio, rate = soundfile.read(next(store.data_dir.glob("*.wav")), dtype="int16")
    assert sum(end - start for start, end in find_sound_intervals(audio[:, 0], rate, 0.01)) == approx(
        0.8, abs=0.05
    )
    if level:  # The last reply is complete, although the call ended before its playback could.
        start_s, end_s = find_sound_intervals(audio[:, 1], rate)[-1]
        assert end_s - start_s == approx(2, abs=0.02)


async def test_paced_audio_without_transport_is_timed_from_audio():
    async with run_pipeline(IdentityFilter()) as (push, sink):
        started_at = await push(frames.UserStartedSpeakingFrame())
        for number in range(1, 41):
            pcm = generate_tone(0.02, 16000, 8000 if number <= 25 else 0)
            await push(
                started_at + number * 0.02 - time.monotonic(), frames.InputAudioRawFrame(pcm, 16000, 1)
            )
        await push(frames.TranscriptionFrame("Hello", "", ""), frames.UserStoppedSpeakingFrame())
        latency_s = await push(*build_llm_frames("Hi")) - started_at - 0.5
        await push(*build_tts_frames(0.5))
    (turn,) = sink.turns
    assert (turn.latency_source, turn.server_gap_s) == ("audio", approx(latency_s, abs=0.04))


async def test_worker_waits_for_sinks():
    class SlowSink(CollectingSink):
        def write(self, record):
            time.sleep(0.05)
            super().write(record)

    worker = PipelineWorker(Pipeline([IdentityFilter()]))
    sink = SlowSink()
    turntape.prepare([])
    turntape.attach(worker, [sink])
    await worker.queue_frames([frames.TranscriptionFrame("Hello", "", ""), frames.EndFrame()])
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()
    assert ([turn.user_speech_text for turn in sink.turns], sink.calls[-1].end_reason) == (
        ["Hello"],
        "ended",
    )


async def test_setup_timeout_ends_call_with_error(store):
    class HangingProcessor(IdentityFilter):
        async def setup(self, setup):
            await super().setup(setup)
            await asyncio.sleep(60)

    worker = PipelineWorker(Pipeline([HangingProcessor()]), setup_timeout_secs=0.3)
    recording = turntape.attach(worker, ["store"])
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()
    await recording.wait_closed()
    (call,) = read_rows(store, conversation)
    (turn,) = read_rows(store)
    assert (call.end_reason, turn.latency_missing_reason) == ("error", "pipeline_error")
    assert call.ended_at - call.started_at < 30
