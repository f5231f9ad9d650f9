"""A tuned pipeline of real services, whose input audio a test feeds frame by frame."""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager

from anthropic import AsyncAnthropic
from pipecat.frames.frames import (
    InputAudioRawFrame,
    TranscriptionFrame,
    TTSAudioRawFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.anthropic.llm import AnthropicLLMService
from pipecat.services.cartesia.tts import CartesiaTTSService
from pipecat.services.deepgram.stt import DeepgramSTTService
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.workers.runner import WorkerRunner

from turntape.bot import fast
from turntape.caller.speech import resample
from turntape.testing import RATE, Speech


def _build_llm(env, vendor):
    if vendor == "openai":
        return OpenAILLMService(api_key="key", base_url=env["OPENAI_BASE_URL"])
    client = AsyncAnthropic(api_key="key", base_url=env["ANTHROPIC_BASE_URL"])
    return AnthropicLLMService(api_key="key", client=client)


class SteppedCall:
    def __init__(self, rig, vendor="openai", before_llm=(), tools=None, stt=None, user_options=None):
        self.rig = rig
        self.context = LLMContext(tools=tools) if tools else LLMContext()
        self.predicts_complete = True  # Smart Turn's prediction.
        self.prediction_allowed = threading.Event()
        self.prediction_allowed.set()
        self.stt = stt or DeepgramSTTService(api_key="key", base_url=rig.env["DEEPGRAM_BASE_URL"])
        self.tts = CartesiaTTSService(
            api_key="key",
            url=f"{rig.env['CARTESIA_BASE_URL']}/tts/websocket",
            settings=CartesiaTTSService.Settings(voice="any"),
        )
        # With an audio_idle_timeout, a slow step would pass for the end of speech.
        params = fast.user_params(audio_idle_timeout=0, **user_options or {})
        if params.user_turn_strategies:
            params.user_turn_strategies.stop[0]._turn_analyzer._predict_endpoint = self._predict_endpoint
        user, assistant = LLMContextAggregatorPair(self.context, user_params=params)
        self.llm = _build_llm(rig.env, vendor)
        self.worker = PipelineWorker(Pipeline([self.stt, user, *before_llm, self.llm, self.tts, assistant]))
        fast.tune(self.worker)

        self.tts_frames = []
        self.user_frames = []
        self.finalize_count = 0
        self.tts.add_event_handler("on_before_push_frame", lambda _, frame: self.tts_frames.append(frame))
        user.add_event_handler("on_after_process_frame", lambda _, frame: self.user_frames.append(frame))
        request_finalize = self.stt.request_finalize

        def count_finalize():
            self.finalize_count += 1
            request_finalize()

        self.stt.request_finalize = count_finalize

    def _predict_endpoint(self, _audio):
        self.prediction_allowed.wait(10)
        return {"prediction": int(self.predicts_complete), "probability": float(self.predicts_complete)}

    @property
    def audio(self):
        return b"".join(frame.audio for frame in self.tts_frames if isinstance(frame, TTSAudioRawFrame))

    @property
    def transcript(self):
        """All of the finals that have reached the user aggregator."""
        return " ".join(frame.text for frame in self.user_frames if isinstance(frame, TranscriptionFrame))

    @property
    def llm_inputs(self):
        """The text of the last user message in each LLM request."""
        texts = []
        for request in self.rig.requests("llm"):
            user_messages = [message for message in request.body["messages"] if message["role"] == "user"]
            content = user_messages[-1]["content"]
            texts.append(content if isinstance(content, str) else content[0].get("text"))
        return texts

    def get_texts(self, role):
        return [
            message["content"]
            for message in self.context.messages
            if message["role"] == role and message.get("content")
        ]

    async def feed(self, speech):
        samples = resample(speech.samples, RATE, 16000)
        for start in range(0, len(samples) - 319, 320):
            frame = InputAudioRawFrame(samples[start : start + 320].tobytes(), 16000, 1)
            await self.worker.queue_frame(frame)
            async with asyncio.timeout(30):
                while not any(processed is frame for processed in self.user_frames[-20:]):
                    await asyncio.sleep(0)

    async def feed_until_pause(self, speech):
        """Feed `speech`, then silence until the pause detector, but not yet the VAD, reports a pause."""
        await self.feed(speech)
        finalize_count = self.finalize_count
        stop_count = self._count_vad_stops()
        while self.finalize_count == finalize_count:
            await self.feed(Speech.silence(0.02))
        assert self._count_vad_stops() == stop_count

    async def feed_until_vad_stop(self):
        stop_count = self._count_vad_stops()
        while self._count_vad_stops() == stop_count:
            await self.feed(Speech.silence(0.02))

    async def feed_silence_until(self, condition, noise=None):
        """Feed silence, or `noise` in a loop, at about real-time pace."""
        samples = (noise or Speech.silence(0.02)).samples
        chunks = itertools.cycle(samples.reshape(-1, round(0.02 * RATE)))
        async with asyncio.timeout(30):
            while not condition():
                await self.feed(Speech(next(chunks)))
                await asyncio.sleep(0.02)

    def _count_vad_stops(self):
        return sum(isinstance(frame, VADUserStoppedSpeakingFrame) for frame in self.user_frames)


@asynccontextmanager
async def start_stepped_call(rig, **options):
    call = SteppedCall(rig, **options)
    started = asyncio.Event()
    call.worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(call.worker)
    call.running = asyncio.create_task(runner.run())
    try:
        await started.wait()
        await call.feed(Speech.silence(0.5))
        yield call
    finally:
        await call.worker.cancel()
        await call.running
