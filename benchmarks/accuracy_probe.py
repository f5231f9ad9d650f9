"""Loaded into the bot by accuracy.py: notes Pipecat's two figures, and adds a tool that takes a set time."""

import asyncio
import json
import time
from pathlib import Path

from pipecat.frames.frames import BotStartedSpeakingFrame, UserStoppedSpeakingFrame
from pipecat.observers.base_observer import BaseObserver
from pipecat.observers.user_bot_latency_observer import UserBotLatencyObserver
from pipecat.services.llm_service import LLMService


def write_figure(figure, seconds):
    with Path("pipecat.jsonl").open("a") as file:
        print(json.dumps({"figure": figure, "at": time.time(), "seconds": seconds}), file=file)


class StoppedToStarted(BaseObserver):
    stopped_ns = None

    async def on_push_frame(self, data):
        if isinstance(data.frame, UserStoppedSpeakingFrame):
            self.stopped_ns = data.timestamp
        elif isinstance(data.frame, BotStartedSpeakingFrame) and self.stopped_ns:
            write_figure("stopped_to_started", (data.timestamp - self.stopped_ns) / 1e9)
            self.stopped_ns = None


async def sleep_tool(params):
    await asyncio.sleep(params.arguments["seconds"])
    await params.result_callback("done")


async def setup_pipeline_worker(worker):
    observer = UserBotLatencyObserver()
    observer.add_event_handler("on_latency_measured", lambda _, seconds: write_figure("observer", seconds))
    worker.add_observer(observer)
    worker.add_observer(StoppedToStarted(observe_every_push=False))
    for llm in worker._iter_processors(worker.pipeline, LLMService):
        llm.register_function("wait", sleep_tool)
