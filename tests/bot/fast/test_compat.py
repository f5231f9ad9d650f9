"""Every optimization is on with the installed libraries, and turns off alone if its private part is renamed.

test_speculation.py, test_transcripts.py, test_opus.py and test_components.py test what the optimizations do.
"""

import asyncio
import gc
import re
import sys
from contextlib import asynccontextmanager
from importlib import import_module

import pytest
from loguru import logger
from pipecat.audio.filters.base_audio_filter import BaseAudioFilter
from pipecat.frames.frames import InputAudioRawFrame, LLMContextUserTurnFrame, TTSSpeakFrame
from pipecat.observers.base_observer import BaseObserver
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.deepgram.stt import DeepgramSTTService
from pipecat.services.websocket_service import WebsocketService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner
from support.renaming import rename_attribute
from support.serving import serve_bot
from support.stepped_call import start_stepped_call
from support.waiting import wait_until

from turntape.bot import Call, Providers, fast
from turntape.bot.fast import compat, models, optimizations
from turntape.bot.fast.optimizations import Optimization
from turntape.bot.fast.opus import OpusTrack
from turntape.testing import Caller, Speech, speak

QUESTION = "What is your name?"
ANSWER = "I am Sam."
USES_DEEPGRAM_SDK = not issubclass(DeepgramSTTService, WebsocketService)
OPUS = {Optimization.OPUS_INPUT, Optimization.OPUS_OUTPUT}

PIPELINE_PARTS = [
    ("pipecat.audio", "_run_analyzer", {Optimization.INLINE_VAD}),
    ("pipecat.audio", "_executor", {Optimization.SMART_TURN_THREAD}),
    ("pipecat.audio", "_predict_endpoint", {Optimization.MODEL_WARM_UP}),
    ("pipecat.audio", "_session", set()),
    ("pipecat.audio", "_model", set()),
    ("pipecat.audio", "_vad_state", set()),
    ("pipecat.services.websocket_service", "websocket_connect", {Optimization.SHARED_CERTIFICATES}),
    ("deepgram", "websockets_client_connect", {Optimization.SHARED_CERTIFICATES}),
    ("httpx2", "create_ssl_context", {Optimization.SHARED_CERTIFICATES}),
    (
        "pipecat.services",
        "_connection" if USES_DEEPGRAM_SDK else "_websocket",
        {Optimization.TRANSCRIPT_TRACKING},
    ),
    ("pipecat.services.deepgram", "_on_message", {Optimization.TRANSCRIPT_TRACKING}),
    ("pipecat.services.deepgram", "_channels", {Optimization.TRANSCRIPT_TRACKING}),
    ("pipecat", "_user_turn_controller", {Optimization.TRANSCRIPT_TRACKING, Optimization.SPECULATION}),
    ("pipecat", "_speculation_gate", {Optimization.SPECULATION}),
    ("pipecat", "is_speculating", {Optimization.SPECULATION}),
    ("pipecat", "UserTurnSpeculation", {Optimization.SPECULATION}),
    ("pipecat.services.openai", "_client", {Optimization.LLM_PRECONNECT}),
    ("httpx2", "_pool", {Optimization.LLM_PRECONNECT}),
    ("httpx2", "_mounts", {Optimization.LLM_PRECONNECT}),
    ("pipecat", "WordTimestamp", {Optimization.SILENCE_TRIMMING}),
    ("pipecat", "append_to_audio_context", {Optimization.SILENCE_TRIMMING}),
    ("pipecat", "_text_aggregator", {Optimization.FIRST_CLAUSE}),
    ("pipecat", "_append_trailing_space", {Optimization.FIRST_CLAUSE}),
    ("pipecat", "_reuse_context_id_within_turn", {Optimization.FIRST_CLAUSE}),
    ("pipecat", "_observer", {Optimization.OBSERVER_FILTER}),
    ("pipecat.pipeline", "_observers", {Optimization.OBSERVER_FILTER}),
    ("pipecat", "_idle_timeout_frames", {Optimization.OBSERVER_FILTER}),
    ("pipecat.processors.frameworks.rtvi", "_params", {Optimization.OBSERVER_FILTER}),
    ("pipecat", "IdleFrameObserver", {Optimization.OBSERVER_FILTER}),
    ("threadpoolctl", "threadpool_limits", {Optimization.BLAS_THREAD_LIMIT}),
]
if USES_DEEPGRAM_SDK:
    PIPELINE_PARTS.append((("pipecat", "deepgram"), "ListenV1Finalize", {Optimization.EARLY_FINALIZE}))
    PIPELINE_PARTS.append((("pipecat", "deepgram"), "send_finalize", {Optimization.EARLY_FINALIZE}))

TRANSPORT_PARTS = [
    ("aiortc", "_codecs", OPUS),
    # The test's caller runs in this process, and also uses this name.
    (("aiortc", "turntape.caller"), "_RTCRtpReceiver__jitter_buffer", {Optimization.OPUS_INPUT}),
    (("aiortc", "pipecat.transports"), "_enabled", {Optimization.OPUS_INPUT}),
    ("pipecat.transports", "_client", OPUS),
    ("pipecat.transports", "_callbacks", OPUS),
    ("pipecat.transports", "_webrtc_connection", OPUS),
    ("pipecat.transports", "_handle_client_connected", OPUS),
    ("pipecat.transports", "_params", {*OPUS, Optimization.DIRECT_INPUT}),
    ("pipecat.transports", "_audio_in_queue", {Optimization.OPUS_INPUT, Optimization.DIRECT_INPUT}),
    ("pipecat.transports", "_audio_task_handler", {Optimization.DIRECT_INPUT}),
    ("pipecat.transports", "_audio_task", {Optimization.OPUS_INPUT}),
    ("pipecat.transports", "_paused", {Optimization.OPUS_INPUT}),
    ("pipecat.transports", "_in_sample_rate", {Optimization.OPUS_INPUT}),
    ("pipecat.transports", "_audio_in_layout", {Optimization.OPUS_INPUT}),
    ("pipecat.transports", "_audio_input_track", {Optimization.OPUS_INPUT}),
    ("pipecat.transports", "_out_sample_rate", {Optimization.OPUS_OUTPUT}),
    ("pipecat.transports", "_audio_output_track", {Optimization.OPUS_OUTPUT}),
]


@pytest.fixture
def rig(rig):
    rig.set(stt_s=0.01, llm_s=0.01, tts_s=0.01, seconds_per_character=0.02)
    rig.answer("name", ANSWER)
    return rig


@pytest.fixture
def get_logged(monkeypatch, rig):
    """Reset the process-wide state of `fast`. Returns a function that lists what was logged as on or off."""
    for name, value in rig.env.items():
        monkeypatch.setenv(name, value)
    Providers().build()  # Loads the SDKs before anything in them is renamed.
    for module in ("pipecat.transports.smallwebrtc.transport", "threadpoolctl", "deepgram.listen.v1.client"):
        import_module(module)
    for module, name in (
        ("pipecat.services.websocket_service", "websocket_connect"),
        ("deepgram.listen.v1.client", "websockets_client_connect"),
        ("httpx._transports.default", "create_ssl_context"),
        ("httpx2._transports.default", "create_ssl_context"),
    ):
        monkeypatch.setattr(sys.modules[module], name, getattr(sys.modules[module], name))  # Restored later.
    for module in ("speculation", "llm", "tts_start"):
        monkeypatch.delitem(sys.modules, f"turntape.bot.fast.{module}", raising=False)
    monkeypatch.setattr(gc, "freeze", lambda: None)  # `rename_attribute` cannot find frozen objects.
    monkeypatch.setattr(fast, "_prepared_settings", None)
    gc.unfreeze()
    caches = (models.load_prototypes, compat.share_certificates, optimizations._log_disabled)
    for cache in caches:
        cache.cache_clear()
    lines = []
    handler_id = logger.add(lines.append, format="{message}", filter=optimizations.__name__)
    yield lambda state: re.findall(f'"(.+?)" is {state}', "".join(lines))
    logger.remove(handler_id)
    for cache in caches:
        cache.cache_clear()


@asynccontextmanager
async def start_webrtc_call():
    """Connect to a tuned bot that has no telemetry. Yields the caller, the context and the transport."""
    context = LLMContext()
    transports = []

    async def bot(runner_args):
        call = await Call.accept(runner_args)
        transports.append(call.transport)
        stt, llm, tts = await Providers().services()
        user, assistant = LLMContextAggregatorPair(context, user_params=fast.user_params())
        stages = [call.transport.input(), stt, user, llm, tts, call.transport.output(), assistant]
        worker = PipelineWorker(Pipeline(stages))
        fast.tune(worker)
        await call.run(worker, TTSSpeakFrame("Hi."))

    async with serve_bot(bot) as server, Caller(server.url) as caller:
        assert await caller.listen(quiet_s=0.1)
        yield caller, context, transports[0]


async def assert_question_is_answered(caller, context):
    assert (await caller.ask(QUESTION, quiet_s=0.1)).latency_s
    assert [message["content"] for message in context.messages if message["role"] == "user"] == [QUESTION]


@pytest.mark.usefixtures("simulated_clock")
async def test_every_optimization_is_on(get_logged):
    fast.prepare()
    async with start_webrtc_call() as (caller, context, transport):
        await assert_question_is_answered(caller, context)
        client = transport.input()._client
        assert isinstance(client._audio_output_track, OpusTrack)
        assert isinstance(client._audio_input_track, compat._FallbackTrack)
    assert get_logged("off") == []
    assert set(get_logged("on")) == set(Optimization)


@pytest.mark.usefixtures("simulated_clock")
async def test_opus_stays_on_after_a_renegotiation(get_logged):
    async with start_webrtc_call() as (caller, context, transport):
        client = transport.input()._client
        await client._handle_client_connected()  # Pipecat calls this at each renegotiation.
        assert isinstance(client._audio_output_track, OpusTrack)
        await assert_question_is_answered(caller, context)


@pytest.mark.parametrize(
    ("package", "name", "expected"), PIPELINE_PARTS, ids=[part[1] for part in PIPELINE_PARTS]
)
@pytest.mark.usefixtures("simulated_clock")
async def test_renamed_pipeline_part_disables_only_its_optimization(
    rig, get_logged, monkeypatch, package, name, expected
):
    rename_attribute(monkeypatch, package, name)
    fast.prepare()
    fast.user_params()  # A second use must not log again.
    async with start_stepped_call(rig) as call:
        await call.feed(speak(QUESTION))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert (call.get_texts("user"), call.get_texts("assistant")) == ([QUESTION], [ANSWER])
        assert call.llm_inputs[-1] == QUESTION
    assert sorted(get_logged("off")) == sorted(expected)


@pytest.mark.parametrize(
    ("package", "name", "expected"), TRANSPORT_PARTS, ids=[part[1] for part in TRANSPORT_PARTS]
)
# Without the Opus optimizations aiortc decodes on a thread, which the simulated clock cannot see.
@pytest.mark.realtime
async def test_renamed_transport_part_disables_only_its_optimization(
    get_logged, monkeypatch, package, name, expected
):
    rename_attribute(monkeypatch, package, name)
    async with start_webrtc_call() as (caller, context, _):
        await assert_question_is_answered(caller, context)
    assert sorted(get_logged("off")) == sorted(expected)


def test_training_is_not_allowed_if_a_call_could_not_opt_out(get_logged, monkeypatch):
    monkeypatch.setenv("TURNTAPE_DEEPGRAM_TRAINING", "true")
    rename_attribute(monkeypatch, "pipecat.services.deepgram", "_mip_opt_out")
    assert Providers().build_stt()._mip_opt_out_renamed is True


@pytest.mark.usefixtures("simulated_clock")
async def test_speculation_announces_the_text_of_the_turn_once(rig):
    async with start_stepped_call(rig) as call:
        await call.feed_until_pause(speak(QUESTION))
        await wait_until(lambda: any(isinstance(frame, LLMContextUserTurnFrame) for frame in call.tts_frames))
        assert [frame.text for frame in call.tts_frames if isinstance(frame, LLMContextUserTurnFrame)] == [
            QUESTION
        ]


@pytest.mark.usefixtures("simulated_clock")
async def test_observer_added_after_tuning_receives_audio_frames(rig):
    class FrameCounter(BaseObserver):
        pushed_count = processed_count = 0

        async def on_push_frame(self, data):
            self.pushed_count += isinstance(data.frame, InputAudioRawFrame)

        async def on_process_frame(self, data):
            self.processed_count += isinstance(data.frame, InputAudioRawFrame)

    async with start_stepped_call(rig) as call:
        call.worker.add_observer(counter := FrameCounter())
        await call.feed(Speech.silence(0.1))
        await wait_until(lambda: counter.pushed_count >= 5 and counter.processed_count >= 5, timeout_s=10)


@pytest.mark.usefixtures("simulated_clock")
async def test_input_audio_filter_still_runs():
    class ReversingFilter(BaseAudioFilter):
        async def start(self, sample_rate): ...
        async def stop(self): ...
        async def process_frame(self, frame): ...

        async def filter(self, audio):
            return audio[::-1]

    transport = BaseInputTransport(TransportParams(audio_in_enabled=True, audio_in_filter=ReversingFilter()))
    pushed = []
    transport.add_event_handler("on_before_push_frame", lambda _, frame: pushed.append(frame))
    worker = PipelineWorker(Pipeline([transport]))
    fast.tune(worker)
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    runner_task = asyncio.create_task(runner.run())
    await wait_until(lambda: pushed)
    await transport.set_transport_ready(pushed[0])
    await transport.push_audio_frame(InputAudioRawFrame(b"abcd", 16000, 1))
    await wait_until(lambda: any(isinstance(frame, InputAudioRawFrame) for frame in pushed))
    await worker.cancel()
    await runner_task
    assert [frame.audio for frame in pushed if isinstance(frame, InputAudioRawFrame)] == [b"dcba"]
