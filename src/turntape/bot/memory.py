"""Caller memory for a bot: a processor that follows the LLM, and a sink."""

import asyncio
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from loguru import logger
from pipecat.frames.frames import (
    Frame,
    InterruptionFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    LLMUpdateSettingsFrame,
    StartFrame,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.services.settings import LLMSettings

from turntape import memory
from turntape.core.settings import Settings
from turntape.memory.prompt import TAG_INSTRUCTIONS, MemorySettings, format_facts
from turntape.memory.tags import TagOpened, TagSplitter
from turntape.store.database import Store

FIRST_READ_TIMEOUT_S = 1.0  # The maximum delay that a slow database adds to the greeting.
REFRESH_INTERVAL_S = 1.0  # For changes from the dashboard, the command line or another call.


class TagFilter(FrameProcessor):
    """Removes `[MEMORY: ...]` tags from the text that goes to the TTS service.

    A TTS service buffers a response's last sentence until the response ends. So a tag ends the response
    immediately, and any text after the tag is pushed as a second response.
    """

    def __init__(self) -> None:
        super().__init__(enable_direct_mode=True)
        self._reset()

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, LLMTextFrame):
            await self._filter_text(frame)
            return
        already_ended = self._text_after_tag is not None and isinstance(frame, LLMFullResponseEndFrame)
        if isinstance(frame, LLMFullResponseStartFrame | LLMFullResponseEndFrame | InterruptionFrame):
            self._reset()
        if not already_ended:
            await self.push_frame(frame, direction)

    def _reset(self) -> None:
        self._splitter = TagSplitter()
        self._has_pushed_words = False
        self._text_after_tag: str | None = None  # Not None once a tag has ended the reply.

    async def _filter_text(self, frame: LLMTextFrame) -> None:
        for segment in self._splitter.feed(frame.text):
            if isinstance(segment, str):
                await self._push_text(segment, frame)
            elif isinstance(segment, TagOpened) and self._has_pushed_words:
                self._has_pushed_words = False
                self._text_after_tag = ""
                await self._push_derived_frame(frame, LLMFullResponseEndFrame())

    async def _push_text(self, text: str, frame: LLMTextFrame) -> None:
        has_words = any(character.isalnum() for character in text)
        if self._text_after_tag is not None:
            self._text_after_tag += text
            if not has_words:
                return
            text = self._text_after_tag.lstrip(" \n.,")
            self._text_after_tag = None
            await self._push_derived_frame(frame, LLMFullResponseStartFrame())
        self._has_pushed_words |= has_words
        await self._push_derived_frame(frame, frame if text == frame.text else LLMTextFrame(text))

    async def _push_derived_frame(
        self,
        original: LLMTextFrame,
        frame: LLMTextFrame | LLMFullResponseStartFrame | LLMFullResponseEndFrame,
    ) -> None:
        frame.skip_tts = original.skip_tts
        await self.push_frame(frame)


class Memory(TagFilter):
    """Also updates the LLM's system prompt in the background, so no request waits for the database."""

    def __init__(
        self, llm: LLMService[Any], prompt: str, caller_id: str | None, *, settings: Settings | None = None
    ) -> None:
        super().__init__()
        # The local model cannot follow the tag instructions, and would repeat them to the caller.
        writes_tags = bool(caller_id) and getattr(llm, "turntape_provider", None) != "local"
        self._settings = settings or Settings.load()
        self.sink = memory.MemorySink(self._settings, reads_tags=writes_tags, on_change=self._notify_change)
        self._llm = llm
        self._caller_id = caller_id
        self._base_prompt_parts = [prompt, TAG_INSTRUCTIONS] if writes_tags else [prompt]
        self._facts_prompt = ""
        self._has_read_failed = False
        self._current_prompt = prompt
        self._change_event = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._refresh_task: asyncio.Task[None] | None = None

    @classmethod
    async def recall(
        cls, llm: LLMService[Any], prompt: str, caller_id: str | None, *, settings: Settings | None = None
    ) -> Self:
        """Create the processor and load the facts of `caller_id`. `prompt` is the LLM's system prompt.

        Record the call with the same `caller_id`, and with the result's `sink`. `settings` defaults to the
        current environment.
        """
        self = cls(llm, prompt, caller_id, settings=settings)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._refresh_facts(), FIRST_READ_TIMEOUT_S)
        return self

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, StartFrame) and self._caller_id:
            await self._update_llm_prompt()
            self._refresh_task = self.create_task(self._refresh_periodically())

    async def cleanup(self) -> None:
        if self._refresh_task:
            await self.cancel_task(self._refresh_task)
        await super().cleanup()  # type: ignore[no-untyped-call]

    def _notify_change(self) -> None:
        with suppress(RuntimeError):  # The last turn can be written after the loop has closed.
            self._loop.call_soon_threadsafe(self._change_event.set)

    async def _refresh_periodically(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_INTERVAL_S):
                    await self._change_event.wait()
            self._change_event.clear()
            await self._refresh_facts()
            await self._update_llm_prompt()

    async def _refresh_facts(self) -> None:
        if not self._caller_id:
            return
        try:
            self._facts_prompt = await asyncio.to_thread(self._load_facts_prompt, self._caller_id)
            self._has_read_failed = False
        except Exception as error:
            if not self._has_read_failed:
                logger.warning(f"Could not read the caller's memories. The call continues: {error}")
            self._has_read_failed = True

    def _load_facts_prompt(self, caller_id: str) -> str:
        max_characters = self._settings.get_section(MemorySettings).memory_prompt_characters
        return format_facts([fact.text for fact in memory.facts(self._store, caller_id)], max_characters)

    @cached_property
    def _store(self) -> Store:
        return Store.from_settings(self._settings)

    async def _update_llm_prompt(self) -> None:
        prompt = "\n\n".join(filter(None, [*self._base_prompt_parts, self._facts_prompt]))
        if prompt != self._current_prompt:
            self._current_prompt = prompt
            update = LLMUpdateSettingsFrame(delta=LLMSettings(system_instruction=prompt), service=self._llm)
            await self._llm.queue_frame(update)
