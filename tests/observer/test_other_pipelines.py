"""Pipecat's less common services, transports and turn strategies, on a real pipeline."""

import asyncio
import base64
import json
import time

import pytest
from pipecat.bus import BusBridgeProcessor
from pipecat.frames import frames
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.serializers.twilio import TwilioFrameSerializer
from pipecat.services.cartesia.tts import CartesiaTTSService
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.settings import STTSettings, TTSSettings
from pipecat.services.stt_service import SegmentedSTTService
from pipecat.services.tts_service import TextAggregationMode, TTSService
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from pipecat.turns.user_mute import MuteUntilFirstBotCompleteUserMuteStrategy
from pipecat.workers.llm import LLMWorker
from pipecat.workers.runner import WorkerRunner
from pytest import approx  # noqa: PT013
from starlette.websockets import WebSocket
from support.pipeline_call import CollectingSink, PipelineCall, create_user_params, find_sound_intervals
from support.waiting import wait_until

import turntape
from turntape.caller.speech import RATE
from turntape.core import events as ev
from turntape.observer.context_log import ContextLog, take_snapshot
from turntape.recording.privacy import PrivacyFilter
from turntape.testing import Reply, ToolCall, speak

pytestmark = pytest.mark.usefixtures("simulated_clock")

NAME = "What is your name?"
LONG_REPLY = "Once upon a time there was a fox. It lived in a deep wood, and it never once told the truth."


class SegmentedStt(SegmentedSTTService):
    def __init__(self, env):
        super().__init__(settings=STTSettings(model="mine", language=None), ttfs_p99_latency=0.3)

    async def run_stt(self, audio):
        await asyncio.sleep(0.2)
        yield frames.TranscriptionFrame(NAME, "", "")


class HttpTts(TTSService):
    """Synthesizes the first sentence in 0.1 s, and hangs on any other."""

    def __init__(self, env):
        settings = TTSSettings(model="mine", voice=None, language=None)
        super().__init__(settings=settings, push_start_frame=True, push_stop_frames=True)

    async def run_tts(self, text, context_id):
        await asyncio.sleep(0.1 if text.startswith("Sure") else 60)
        yield frames.TTSAudioRawFrame(speak(text).samples.tobytes(), RATE, 1, context_id=context_id)


async def test_segmented_stt_and_http_tts_interrupted_between_sentences(rig):
    rig.answer("name", "Sure thing. My name is Tape.")
    async with PipelineCall(rig, stt=SegmentedStt, tts=HttpTts).call() as call:
        latency_s = await call.ask(NAME)
    (turn,) = call.turns
    assert (turn.latency_source, turn.server_gap_s) == ("audio", approx(latency_s, abs=0.04))
    assert (turn.user_speech_text, turn.llm_response_text, turn.interrupted) == (NAME, "Sure thing.", True)
    assert (turn.stages.stt_s > 0.19, turn.stages.tts_s > 0.09, turn.stt_audio_s > 1) == (True, True, True)


async def test_tts_in_token_mode(rig):
    def create_token_mode_tts(env):
        return CartesiaTTSService(
            api_key=env["CARTESIA_API_KEY"],
            url=f"{env['CARTESIA_BASE_URL']}/tts/websocket",
            settings=CartesiaTTSService.Settings(voice="a-voice"),
            text_aggregation_mode=TextAggregationMode.TOKEN,
        )

    async with PipelineCall(rig, tts=create_token_mode_tts).call() as call:
        text_frames = map(frames.LLMTextFrame, ("Hel", "lo", ",", " Os", "lo", "."))
        for frame in (frames.LLMFullResponseStartFrame(), *text_frames, frames.LLMFullResponseEndFrame()):
            await call.llm.push_frame(frame)
        await call.wait_for_reply(0)
        await call.wait_for_quiet()
    (turn,) = call.turns
    assert (turn.tts_text, turn.tts_characters, turn.interrupted) == ("Hello, Oslo.", 12, False)


async def test_interrupted_greeting_with_one_second_output_buffer(rig):
    call = PipelineCall(rig)
    call.speaker.ahead_s = 1.0  # Like LiveKit's transport, which clears its queue on an interruption.
    async with call.call():
        await call.worker.queue_frame(frames.TTSSpeakFrame(LONG_REPLY))
        await call.wait_for_reply(0)
        await asyncio.sleep(0.5)
        await call.user.broadcast_interruption()
        played_s = time.monotonic() - call.speaker.onsets[0]
        await asyncio.sleep(0.3)
    (turn,) = call.turns
    assert (turn.interrupted, turn.timeline.playback.duration_s) == (True, approx(played_s, abs=0.1))
    audio, rate = call.read_wav()
    assert find_sound_intervals(audio[:, 1], rate)[-1][1] == approx(turn.audio_end_s, abs=0.01)


async def test_audio_clip_is_interruptible_turn(rig):
    async with PipelineCall(rig).call() as call:
        await call.worker.queue_frame(
            frames.OutputAudioRawFrame(speak(LONG_REPLY).samples.tobytes(), RATE, 1)
        )
        await call.wait_for_reply(0)
        await asyncio.sleep(0.3)
        await call.user.broadcast_interruption()
        await call.wait_for_quiet()
    (turn,) = call.turns
    assert (turn.interrupted, turn.llm_response_text, turn.spoken_text_estimated) == (True, None, False)


async def test_muted_transcript_is_not_user_speech(rig):
    def create_muted_params():
        params = create_user_params()
        params.user_mute_strategies = [MuteUntilFirstBotCompleteUserMuteStrategy()]
        return params

    async with PipelineCall(rig, user=create_muted_params).call() as call:
        await call.stt.push_frame(frames.TranscriptionFrame("Hello?", "", ""))
        await call.worker.queue_frame(frames.TTSSpeakFrame("Hi."))
        await call.wait_for_reply(0)
        await call.wait_for_quiet()
    assert [(turn.user_speech_text, turn.latency_missing_reason) for turn in call.turns] == [
        (None, "bot_spoke_first")
    ]
    assert [event.text for event in call.heard.events if isinstance(event, ev.Transcript)] == ["Hello?"]


async def hang_up(params: FunctionCallParams):
    """End the call."""
    await params.llm.push_frame(frames.TTSSpeakFrame("Goodbye."))
    await params.llm.push_frame(frames.EndWorkerFrame())
    await params.result_callback("done", properties=frames.FunctionCallResultProperties(run_llm=False))


async def test_tool_ends_call(rig):
    rig.answer("name", Reply(tools=[ToolCall("hang_up")]))
    async with PipelineCall(rig, tools=[hang_up]).call() as call:
        latency_s = await call.wait_for_reply(call.say(NAME))
        await wait_until(call.worker.has_finished)
    (turn,) = call.turns
    assert (turn.llm_response_text, turn.interrupted, turn.tool_calls[0].result) == (
        "Goodbye.",
        False,
        "done",
    )
    assert (turn.server_gap_s, call.heard.calls[-1].end_reason) == (approx(latency_s, abs=0.04), "ended")


async def test_summary_is_separate_request_with_cost(rig):
    call = PipelineCall(rig)
    current_requests = []

    async def run_inference(context, **_):
        current_requests.append(ev.current_request.get())
        return "They spoke of names."

    call.llm.run_inference = run_inference
    async with call.call():
        call.context.add_messages([{"role": "user", "content": NAME}] * 6)
        await call.worker.queue_frame(frames.LLMRunFrame())
        await call.wait_for_reply(0)
        await call.llm.queue_frame(frames.LLMContextSummaryRequestFrame("1", call.context, 1, 100, "Sum up."))
        await call.wait_for_quiet()
    (turn,) = call.turns
    summary, reply = turn.llm_calls
    assert [request.request_id for request in current_requests] == [summary.id]  # The proxy links by this id.
    assert (summary.estimated, turn.llm_generated_text, turn.unheard_cost_usd) == (True, "Sure thing.", 0)
    assert turn.llm_cost_usd == approx(summary.cost_usd + reply.cost_usd)


async def test_llm_in_separate_worker_belongs_to_call(rig):
    runner = WorkerRunner(handle_sigint=False)
    agent_sink = CollectingSink()
    bridge = BusBridgeProcessor(bus=runner.bus, worker_name="main")
    call = PipelineCall(
        rig, arrange=lambda stages: [*stages[:3], bridge, *stages[4:]], worker={"name": "main"}
    )
    agent = LLMWorker("agent", llm=call.llm, active=True, bridged=())
    turntape.attach(agent, [agent_sink])  # As `turntape run` does to every worker.
    await runner.add_workers(agent)
    async with call.call(runner=runner):
        latency_s = await call.ask(NAME)
        await runner.cancel()
    (turn,) = call.turns
    assert (turn.llm_generated_text, turn.server_gap_s) == ("Sure thing.", approx(latency_s, abs=0.04))
    assert ([request.model for request in turn.llm_calls], turn.cost_usd > 0, agent_sink.calls) == (
        ["gpt-4o"],
        True,
        [],
    )


def test_context_image_is_stored_as_hash():
    image = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64," + "A" * 10**6}}
    context = LLMContext([{"role": "user", "content": [{"type": "text", "text": "Look. " * 1000}, image]}])
    request = ev.LlmRequested(at_s=0, request_id="1", service=ev.Service("openai"))
    (node,) = (
        ContextLog(PrivacyFilter(redacts=False)).attach_context(request, take_snapshot(context)).new_nodes
    )
    assert node.message.text.count("Look.") == 1000
    assert node.message.content[1]["image_url"]["url"].startswith("[1000023 bytes, sha256 ")


async def test_twilio_over_websocket_transport(rig):
    incoming = asyncio.Queue()
    sent = []

    async def send(message):
        if '"media"' in message.get("text", ""):
            sent.append((time.monotonic(), base64.b64decode(json.loads(message["text"])["media"]["payload"])))

    socket = WebSocket({"type": "websocket", "headers": []}, incoming.get, send)
    incoming.put_nowait({"type": "websocket.connect"})
    await socket.accept()
    serializer = TwilioFrameSerializer("s", params=TwilioFrameSerializer.InputParams(auto_hang_up=False))
    params = FastAPIWebsocketParams(audio_in_enabled=True, audio_out_enabled=True, serializer=serializer)
    twilio = FastAPIWebsocketTransport(socket, params)
    call = PipelineCall(
        rig, arrange=lambda stages: [twilio.input(), *stages[1:-2], twilio.output(), stages[-1]]
    )

    @twilio.event_handler("on_client_disconnected")
    async def cancel(*_):
        await call.worker.cancel()

    async with call.call():
        await call.worker.queue_frame(frames.TTSSpeakFrame("Hello there, caller."))
        await wait_until(lambda: sent and time.monotonic() > sent[-1][0] + 0.3)
        incoming.put_nowait({"type": "websocket.disconnect", "code": 1000})
        await wait_until(call.worker.has_finished)
    (turn,) = call.turns
    assert (turn.interrupted, call.heard.calls[-1].end_reason) == (False, "hangup")
    assert turn.timeline.playback.duration_s == approx(sum(len(audio) for _, audio in sent) / 8000, abs=0.2)
