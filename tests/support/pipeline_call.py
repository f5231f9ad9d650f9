"""A call on a real Pipecat pipeline, with a paced transport that logs the true timing of its audio."""

import asyncio
import time
from contextlib import asynccontextmanager

import numpy as np
import soundfile
from anthropic import AsyncAnthropic
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import InputAudioRawFrame, OutputAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.services.anthropic.llm import AnthropicLLMService
from pipecat.services.cartesia.tts import CartesiaTTSService
from pipecat.services.deepgram.flux.stt import DeepgramFluxSTTService
from pipecat.services.deepgram.stt import DeepgramSTTService
from pipecat.services.deepgram.tts import DeepgramTTSService
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.turns.user_stop import SpeechTimeoutUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner
from support.waiting import wait_until

import turntape
from turntape.caller.speech import RATE, find_audible_indices, resample
from turntape.store import Store
from turntape.store.files import get_wav_path
from turntape.testing import speak

FRAME_S = 0.02
PROMPT = "Answer in a few words."


class Microphone(BaseInputTransport):
    def __init__(self, params):
        super().__init__(params)
        self.pending_samples = np.zeros(0, np.float32)
        self.muted = False
        self.stalled_until = 0.0
        self.background = lambda sample_count: 0

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)
        self.next_frame_at = time.monotonic()
        self.task = self.create_task(self.stream_audio())

    async def cleanup(self):
        await self.cancel_task(self.task)
        await super().cleanup()

    async def stream_audio(self):
        sample_count = round(FRAME_S * self.sample_rate)
        channels = self._params.audio_in_channels
        while True:
            await asyncio.sleep(max(self.next_frame_at + FRAME_S, self.stalled_until) - time.monotonic())
            voice = self.pending_samples[:sample_count]
            self.pending_samples = self.pending_samples[sample_count:]
            self.next_frame_at += FRAME_S
            samples = (np.pad(voice, (0, sample_count - len(voice))) + self.background(sample_count)).astype(
                np.int16
            )
            if not self.muted:
                pcm = np.repeat(samples, channels).tobytes()
                await self.push_audio_frame(InputAudioRawFrame(pcm, self.sample_rate, channels))

    def say(self, speech):
        """Queue `speech`, and return the time of its last audible sample."""
        starts_at = self.next_frame_at + len(self.pending_samples) / self.sample_rate
        self.pending_samples = np.concatenate(
            (self.pending_samples, resample(speech.samples, RATE, self.sample_rate))
        )
        audible_indices = find_audible_indices(speech.samples)
        return starts_at + (audible_indices[-1] if len(audible_indices) else len(speech.samples)) / RATE


class AudioOutputTransport(BaseOutputTransport):
    """Calls `play_audio` from the method that the installed Pipecat writes audio through."""

    if hasattr(BaseOutputTransport, "write_frame"):

        async def write_frame(self, frame):
            return isinstance(frame, OutputAudioRawFrame) and await self.play_audio(frame)
    else:

        async def write_audio_frame(self, frame):
            return await self.play_audio(frame)


class Speaker(AudioOutputTransport):
    def __init__(self, params):
        super().__init__(params)
        self.onsets = []
        self.last_sound_at = 0.0
        self.buffer_end_at = 0.0
        self.played = []
        self.connected = True
        self.ahead_s = 0.01

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def play_audio(self, frame):
        if not self.connected:
            return False
        starts_at = max(self.buffer_end_at, time.monotonic())
        self.buffer_end_at = starts_at + frame.num_frames / frame.sample_rate
        samples = np.frombuffer(frame.audio, np.int16)[:: frame.num_channels]
        self.played.append(samples)
        if len(audible_indices := find_audible_indices(samples)):
            if starts_at - self.last_sound_at > 0.3:
                self.onsets.append(starts_at + audible_indices[0] / frame.sample_rate)
            self.last_sound_at = starts_at + audible_indices[-1] / frame.sample_rate
        await asyncio.sleep(self.buffer_end_at - self.ahead_s - time.monotonic())
        return True


class CollectingSink:
    """A sink that stores the records it receives."""

    accepts = (turntape.Turn, turntape.Call, turntape.Events)

    def __init__(self):
        self.turns = []
        self.calls = []
        self.events = []

    def write(self, record):
        if isinstance(record, turntape.Events):
            self.events += record.events
        elif isinstance(record, turntape.Turn):
            self.turns.append(record)
        else:
            self.calls.append(record)


def create_nova_stt(env):
    return DeepgramSTTService(api_key=env["DEEPGRAM_API_KEY"], base_url=env["DEEPGRAM_BASE_URL"])


def create_flux_stt(env):
    return DeepgramFluxSTTService(
        api_key=env["DEEPGRAM_API_KEY"], url=f"{env['DEEPGRAM_BASE_URL']}/v2/listen"
    )


def create_openai_llm(env):
    settings = OpenAILLMService.Settings(model="gpt-4o", system_instruction=PROMPT)
    llm = OpenAILLMService(api_key=env["OPENAI_API_KEY"], base_url=env["OPENAI_BASE_URL"], settings=settings)
    llm._client.max_retries = 0
    return llm


def create_anthropic_llm(env):
    client = AsyncAnthropic(api_key=env["ANTHROPIC_API_KEY"], base_url=env["ANTHROPIC_BASE_URL"])
    settings = AnthropicLLMService.Settings(model="claude-haiku-4-5", system_instruction=PROMPT)
    return AnthropicLLMService(api_key=env["ANTHROPIC_API_KEY"], client=client, settings=settings)


def create_cartesia_tts(env):
    url = f"{env['CARTESIA_BASE_URL']}/tts/websocket"
    settings = CartesiaTTSService.Settings(voice="a-voice")
    return CartesiaTTSService(api_key=env["CARTESIA_API_KEY"], url=url, settings=settings)


def create_aura_tts(env):
    return DeepgramTTSService(api_key=env["DEEPGRAM_API_KEY"], base_url=env["DEEPGRAM_BASE_URL"])


def create_user_params(timeout_s=0.1):
    """Return Silero VAD with a timeout in place of Smart Turn, which is unreliable on test speech."""
    stop = [SpeechTimeoutUserTurnStopStrategy(user_speech_timeout=timeout_s)]
    return LLMUserAggregatorParams(
        vad_analyzer=SileroVADAnalyzer(), user_turn_strategies=UserTurnStrategies(stop=stop)
    )


class PipelineCall:
    """A pipeline on the rig's providers. `stt`, `llm` and `tts` are factories that take `rig.env`."""

    def __init__(
        self,
        rig,
        *,
        stt=create_nova_stt,
        llm=create_openai_llm,
        tts=create_cartesia_tts,
        user=create_user_params,
        tools=(),
        arrange=list,
        worker=None,
        **audio,
    ):
        params = TransportParams(audio_in_enabled=True, audio_out_enabled=True, **audio)
        self.microphone = Microphone(params)
        self.speaker = Speaker(params)
        self.stt, self.llm, self.tts = (factory and factory(rig.env) for factory in (stt, llm, tts))
        self.context = LLMContext(tools=list(tools)) if tools else LLMContext()
        self.user, assistant = LLMContextAggregatorPair(self.context, user_params=user())
        stages = [self.microphone, self.stt, self.user, self.llm, self.tts, self.speaker, assistant]
        rates = {name: rate for name, rate in audio.items() if name.endswith("sample_rate")}
        self.worker = PipelineWorker(
            Pipeline(arrange([stage for stage in stages if stage])),
            params=PipelineParams(**rates),
            **(worker or {}),
        )
        self.heard = CollectingSink()
        self.turns = self.heard.turns

    @asynccontextmanager
    async def call(self, sinks=("store", "wav"), runner=None, **labels):
        self.recording = turntape.attach(self.worker, sinks=[*sinks, self.heard], **labels)
        started = asyncio.Event()
        self.worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
        runner = runner or WorkerRunner(handle_sigint=False)
        await runner.add_workers(self.worker)
        runner_task = asyncio.create_task(runner.run())
        try:
            await asyncio.wait_for(started.wait(), 20)
            await asyncio.sleep(0.3)
            yield self
        finally:
            await self.worker.cancel(reason="hangup")
            await runner_task
            await self.recording.wait_closed()

    def say(self, utterance):
        return self.microphone.say(speak(utterance) if isinstance(utterance, str) else utterance)

    async def wait_for_reply(self, after):
        """Wait for the bot's first sound after the time `after`, and return the delay."""
        await wait_until(lambda: self.speaker.onsets and self.speaker.onsets[-1] > after)
        return next(onset for onset in self.speaker.onsets if onset > after) - after

    async def wait_for_quiet(self, for_s=0.4):
        await wait_until(lambda: time.monotonic() > self.speaker.buffer_end_at + for_s)

    async def ask(self, utterance):
        """Say `utterance`, wait for the end of the reply, and return the true latency."""
        latency_s = await self.wait_for_reply(self.say(utterance))
        await self.wait_for_quiet()
        return latency_s

    def read_wav(self):
        return soundfile.read(get_wav_path(Store.open().data_dir, self.recording.session_id), dtype="int16")


def find_sound_intervals(channel, rate, gap_s=0.3):
    """Return the (start, end) of each interval of sound, in seconds."""
    audible_indices = find_audible_indices(channel) / rate
    runs = np.split(audible_indices, np.flatnonzero(np.diff(audible_indices) > gap_s) + 1)
    return [(run[0], run[-1]) for run in runs if len(run)]
