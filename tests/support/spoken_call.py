"""A call whose TTS service comes from `Providers`, with a log of what the output transport has played."""

import asyncio

from pipecat.frames import frames
from pipecat.processors.frame_processor import FrameProcessor
from support.pipeline_call import PipelineCall
from support.waiting import wait_until

from turntape.bot import Providers, fast


class LlmStall(FrameProcessor):
    """Delays the LLM's output by `duration_s`, after the token that completes `after_text`."""

    def __init__(self, after_text, duration_s):
        super().__init__()
        self._after_text = after_text
        self._duration_s = duration_s
        self._text = ""

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        await self.push_frame(frame, direction)
        if isinstance(frame, frames.LLMTextFrame):
            self._text += frame.text
            if self._text.endswith(self._after_text):
                await asyncio.sleep(self._duration_s)


class SpokenCall(PipelineCall):
    def __init__(self, rig, monkeypatch, provider, *, stall=None, tools=(), **tts_options):
        for name, value in (rig.env | {"TURNTAPE_TTS": provider}).items():
            monkeypatch.setenv(name, value)

        def insert_stall(stages):
            index = stages.index(self.tts)
            return [*stages[:index], *filter(None, [stall]), *stages[index:]]

        super().__init__(
            rig,
            stt=None,
            tts=lambda _: Providers().build_tts(**tts_options),
            tools=tools,
            arrange=insert_stall,
        )
        fast.tune(self.worker)
        self.errors = []
        self.word_offsets = []  # Each word, with the seconds of audio played before it.
        self.response_count = 0
        self.tts.add_event_handler("on_error", lambda _, error: self.errors.append(error))
        self.speaker.add_event_handler("on_before_push_frame", self._log_frame)

    def _log_frame(self, _, frame):
        if isinstance(frame, frames.TTSTextFrame):
            self.word_offsets.append((frame.text, self.played_s))
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            self.response_count += 1

    @property
    def played_s(self):
        return sum(map(len, self.speaker.played)) / (self.speaker.sample_rate or 1)

    @property
    def history(self):
        messages = self.context.messages
        return [
            message["content"]
            for message in messages
            if message["role"] == "assistant" and message.get("content")
        ]

    def clear_playback(self):
        self.speaker.played.clear()
        self.word_offsets.clear()

    async def request_reply(self, text="Go on."):
        message = {"role": "user", "content": text}
        await self.worker.queue_frame(frames.LLMMessagesAppendFrame([message], run_llm=True))

    async def play_reply(self, text="Go on.", response_count=1):
        """Request a reply, and wait until `response_count` LLM responses have been played."""
        expected_count = self.response_count + response_count
        await self.request_reply(text)
        await wait_until(lambda: self.response_count == expected_count, timeout_s=20)
        await self.wait_for_quiet(0.2)
        await asyncio.sleep(0.05)

    async def interrupt_at(self, played_s):
        await wait_until(lambda: self.played_s >= played_s, timeout_s=20)
        message_count = len(self.history)
        await self.worker.queue_frame(frames.InterruptionFrame())
        await wait_until(lambda: len(self.history) > message_count, timeout_s=5)
        await self.wait_for_quiet(0.2)
