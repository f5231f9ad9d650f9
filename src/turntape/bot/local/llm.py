"""A Pipecat LLM service that runs a local chat model."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from pipecat.frames.frames import Frame, LLMContextFrame, LLMFullResponseEndFrame, LLMFullResponseStartFrame
from pipecat.metrics.metrics import LLMTokenUsage
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.llm_service import LLMService
from pipecat.services.settings import LLMSettings

from turntape.bot.fast import compat
from turntape.bot.local.model_cache import ModelCache
from turntape.bot.local.settings import get_local_settings
from turntape.core.settings import Settings as TurntapeSettings

if TYPE_CHECKING:
    from turntape.bot.local.chat import ChatModel

SYSTEM_PROMPT = "You are a friendly voice assistant. Answer in one short sentence."
_ROLES = {"system": "system", "developer": "user", "user": "user", "assistant": "assistant"}


def _load_model(name: str, thread_count: int) -> ChatModel:
    from turntape.bot.local.chat import ChatModel

    return ChatModel(name, thread_count)


models = ModelCache("llm", _load_model, "ctranslate2", "ml_dtypes", "safetensors", "tokenizers")


def prepare_llm(settings: TurntapeSettings | None = None) -> str:
    """Load and warm up the LLM, and return its name."""
    local_settings = get_local_settings(settings)
    name = local_settings.local_llm_model
    model = models.get(name, local_settings.local_threads)
    model.generate(model.build_prompt(SYSTEM_PROMPT, [("user", "Hello.")], 0, 2), 2, lambda _: False)
    return name


class LocalLLMService(LLMService):
    """SmolLM2, decoded greedily. It reads the text of the context, and calls no tools."""

    Settings = LLMSettings
    turntape_provider = "local"

    def __init__(
        self,
        *,
        settings: LLMSettings | None = None,
        turntape_settings: TurntapeSettings | None = None,
        **kwargs: Any,
    ) -> None:
        local_settings = get_local_settings(turntape_settings)
        defaults = LLMSettings(
            model=local_settings.local_llm_model,
            system_instruction=SYSTEM_PROMPT,
            max_tokens=local_settings.local_reply_tokens,
            temperature=None,
            top_p=None,
            top_k=None,
            frequency_penalty=None,
            presence_penalty=None,
            seed=None,
            filter_incomplete_user_turns=False,
            user_turn_completion_config=None,
        )
        if settings is not None:
            defaults.apply_update(settings)
        super().__init__(settings=defaults, **kwargs)
        self._local_settings = local_settings

    def can_generate_metrics(self) -> bool:
        return True

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if not isinstance(frame, LLMContextFrame):
            await self.push_frame(frame, direction)
            return
        try:
            await self.push_frame(LLMFullResponseStartFrame())
            await self.start_processing_metrics()
            await self._process_context(frame.context)
        except Exception as error:
            await self.push_error(f"The local model failed: {error}", exception=error)
        finally:
            await self.stop_processing_metrics()
            await self.push_frame(LLMFullResponseEndFrame())

    async def _process_context(self, context: LLMContext) -> None:
        await self.start_ttfb_metrics()
        async with aclosing(self._generate_response(context)) as response:
            async for text in response:
                await self.stop_ttfb_metrics()
                await self._push_llm_text(text)

    async def _generate_response(self, context: LLMContext) -> AsyncGenerator[str]:
        system, messages = self._extract_messages(context)
        max_tokens = compat.get_service_settings(self).max_tokens
        max_response_tokens = (
            max_tokens if isinstance(max_tokens, int) else self._local_settings.local_reply_tokens
        )
        loop = asyncio.get_running_loop()
        text_queue: asyncio.Queue[str | None] = asyncio.Queue()
        cancelled = threading.Event()
        usage = LLMTokenUsage(prompt_tokens=0, completion_tokens=0, total_tokens=0)

        def on_token(text: str) -> bool:
            usage.completion_tokens += 1
            if text and not cancelled.is_set():
                loop.call_soon_threadsafe(text_queue.put_nowait, text)
            return cancelled.is_set()

        def generate(model: ChatModel) -> None:
            prompt = model.build_prompt(
                system, messages, self._local_settings.local_history_tokens, max_response_tokens
            )
            usage.prompt_tokens = len(prompt)
            model.generate(prompt, max_response_tokens, on_token)

        generation = models.run(
            str(compat.get_service_settings(self).model), self._local_settings.local_threads, generate
        )
        generation.add_done_callback(lambda _: text_queue.put_nowait(None))
        try:
            while (text := await text_queue.get()) is not None:
                yield text
            await generation
        finally:
            cancelled.set()
            generation.cancel()
            if usage.prompt_tokens:
                final_usage = usage.model_copy()
                final_usage.total_tokens = final_usage.prompt_tokens + final_usage.completion_tokens
                await self.start_llm_usage_metrics(final_usage)

    def _extract_messages(self, context: LLMContext) -> tuple[str, list[tuple[str, str]]]:
        messages = [
            (_ROLES[message["role"]], text)
            for message in context.get_messages()
            if isinstance(message, dict) and message["role"] in _ROLES
            if (text := _get_text(message.get("content")))
        ]
        instructions = [
            compat.get_service_settings(self).system_instruction,
            *(text for role, text in messages if role == "system"),
        ]
        system = "\n\n".join(text for text in instructions if isinstance(text, str) and text)
        return system, [(role, text) for role, text in messages if role != "system"]


def _get_text(content: object) -> str:
    if isinstance(content, list):
        return " ".join(part["text"] for part in content if part.get("type") == "text")
    return content if isinstance(content, str) else ""
