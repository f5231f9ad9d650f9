"""The error messages that a caller receives when a provider fails."""

import asyncio
import json

import pytest
import websockets
from pipecat.frames.frames import OutputTransportMessageUrgentFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.runner.types import RunnerArguments
from pipecat.transports.base_transport import BaseTransport, TransportParams
from pipecat.transports.smallwebrtc.transport import SmallWebRTCTransport
from pipecat.workers.runner import WorkerRunner
from support.serving import get_turntape_messages, serve_bot, serve_numbered_bot
from support.waiting import wait_until

from turntape.bot import Call
from turntape.bot.transports.channel import UNEXPLAINED_ERROR
from turntape.testing import Caller
from turntape.testing.llm.rules import NO_CREDIT_KEY

pytestmark = pytest.mark.usefixtures("simulated_clock")
RAW_TEXT = "Organization org-12345 is suspended."


def get_rtvi_errors(messages):
    return [
        message["data"]["error"]
        for message in messages
        if (message.get("label"), message["type"]) == ("rtvi-ai", "error")
    ]


async def call_over_webrtc(server):
    async with Caller(server.url) as caller:
        await wait_until(
            lambda: (
                get_turntape_messages(caller.messages, "error") and server.call_manager.live_call_count == 0
            ),
            20,
        )
    return caller.messages


async def call_over_websocket(server):
    async with (
        asyncio.timeout(20),
        websockets.connect(f"ws{server.url[4:]}/api/socket", proxy=None) as socket,
    ):
        await socket.send('{"sample_rate": 16000}')
        return [json.loads(message) async for message in socket if isinstance(message, str)]


@pytest.mark.parametrize(
    ("provider", "vendor", "make_call"),
    [("anthropic", "Anthropic", call_over_webrtc), ("openai", "OpenAI", call_over_websocket)],
)
async def test_empty_balance_ends_call_with_only_the_explanation(
    rig, monkeypatch, provider, vendor, make_call
):
    monkeypatch.setenv("TURNTAPE_LLM", provider)
    rig.env[f"{provider.upper()}_API_KEY"] = NO_CREDIT_KEY
    async with serve_numbered_bot(rig, monkeypatch) as server:
        messages = await make_call(server)
    expected = f"{vendor} (language model) says that the account is out of credit."
    [error] = get_turntape_messages(messages, "error")
    assert (error["message"], error["fatal"]) == (expected, True)
    assert set(get_rtvi_errors(messages)) == {expected}


class PassThrough(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        await self.push_frame(frame, direction)


class OtherTransport(BaseTransport):
    """Stands for Daily, or any transport whose messages turntape does not serialise."""

    def __init__(self):
        super().__init__()
        self._register_event_handler("on_client_connected")
        self._register_event_handler("on_client_disconnected")
        self._processor = PassThrough()
        self.messages = []
        self._processor.add_event_handler("on_before_process_frame", self._store_message)

    def _store_message(self, _, frame):
        if isinstance(frame, OutputTransportMessageUrgentFrame):
            self.messages.append(frame.message)

    def input(self):
        return self._processor

    def output(self):
        return self._processor


async def test_other_transport_receives_explanations_and_custom_errors():
    transport = OtherTransport()
    service = PassThrough()
    worker = PipelineWorker(Pipeline([service, transport.output()]))

    @worker.event_handler("on_pipeline_started")
    async def send_errors(*_):
        await worker.rtvi.send_error("That room is full.")
        await service.push_error(RAW_TEXT)

    call_task = asyncio.create_task(Call(RunnerArguments(), transport, PipelineParams()).run(worker))
    await wait_until(lambda: len(get_rtvi_errors(transport.messages)) == 2, 20)
    await worker.cancel()
    await call_task
    assert get_rtvi_errors(transport.messages) == ["That room is full.", UNEXPLAINED_ERROR]


async def test_bot_without_call_sends_no_raw_error():
    async def bot(runner_args):
        params = TransportParams(audio_in_enabled=True, audio_out_enabled=True)
        transport = SmallWebRTCTransport(runner_args.webrtc_connection, params)
        service = PassThrough()
        worker = PipelineWorker(Pipeline([transport.input(), service, transport.output()]))

        @worker.rtvi.event_handler("on_client_ready")
        async def push_error(_):
            await service.push_error(RAW_TEXT)

        @transport.event_handler("on_client_disconnected")
        async def cancel_worker(*_):
            await worker.cancel()

        runner = WorkerRunner(handle_sigint=False)
        await runner.add_workers(worker)
        await runner.run()

    async with serve_bot(bot) as server, Caller(server.url) as caller:
        await wait_until(lambda: get_rtvi_errors(caller.messages), 20)
    assert get_rtvi_errors(caller.messages) == [UNEXPLAINED_ERROR]
