"""Pipecat as its quickstart sets it up: its own runner, its defaults, and nothing of turntape's."""

import asyncio
import os
import random
import sys

from loguru import logger
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.runner.run import main
from pipecat.services.cartesia.tts import CartesiaTTSService
from pipecat.services.deepgram.stt import DeepgramSTTService
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.transports.base_transport import TransportParams
from pipecat.transports.smallwebrtc.transport import SmallWebRTCTransport
from pipecat.workers.runner import WorkerRunner


async def roll_dice(params, sides: int = 6):
    """Roll a die.

    Args:
        sides: How many sides it has.
    """
    await asyncio.sleep(float(os.environ.get("DICE_S", 0)))
    await params.result_callback(random.randint(1, sides))


async def bot(runner_args):
    logger.remove()  # In a benchmark, the runner's debug log would count against Pipecat.
    logger.add(sys.stderr, level="WARNING")
    params = TransportParams(audio_in_enabled=True, audio_out_enabled=True)
    transport = SmallWebRTCTransport(runner_args.webrtc_connection, params)
    stt = DeepgramSTTService(api_key="key", base_url=os.environ["DEEPGRAM_BASE_URL"])
    url = os.environ["CARTESIA_BASE_URL"] + "/tts/websocket"
    tts = CartesiaTTSService(api_key="key", url=url, settings=CartesiaTTSService.Settings(voice="voice"))
    llm = OpenAILLMService(api_key="key", base_url=os.environ["OPENAI_BASE_URL"])
    context = LLMContext(
        [{"role": "developer", "content": 'Open with exactly "Hello there."'}], tools=[roll_dice]
    )
    user, assistant = LLMContextAggregatorPair(
        context, user_params=LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer())
    )
    worker = PipelineWorker(Pipeline([transport.input(), stt, user, llm, tts, transport.output(), assistant]))

    @transport.event_handler("on_client_connected")
    async def greet(*_):
        await worker.queue_frame(LLMRunFrame())

    @transport.event_handler("on_client_disconnected")
    async def end(*_):
        await worker.cancel()

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()


if __name__ == "__main__":
    main()
