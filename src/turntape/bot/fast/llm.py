"""Prevents side effects of a speculative LLM request until it is confirmed."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipecat.frames.frames import Frame, FunctionCallFromLLM, LLMContextFrame
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.llm_service import LLMService

from turntape.bot.fast import compat
from turntape.bot.fast.hooks import require_attributes, wrap_method
from turntape.bot.fast.speculation import SPECULATION_KEY, Speculation

_POLL_INTERVAL_S = 0.005


def guard_speculation(llm: LLMService[Any], context: LLMContext) -> None:
    """Drop cancelled speculations and defer tool calls. Pipecat's SpeculationGate holds back only text."""
    require_attributes(llm, "run_function_calls")
    gate = compat.get_speculation_gate(llm)
    speculation: Speculation | None = None

    @wrap_method(llm, "process_frame")
    async def process_frame(process: Any, frame: Frame, direction: FrameDirection) -> None:
        nonlocal speculation
        if isinstance(frame, LLMContextFrame):
            speculation = frame.metadata.get(SPECULATION_KEY)
            if speculation and speculation.is_cancelled:
                # The speculation was cancelled before this LLMContextFrame arrived. Drop the frame, or
                # SpeculationGate would release its response in the next turn.
                return
        await process(frame, direction)

    @wrap_method(llm, "run_function_calls")
    async def run_function_calls(run: Any, calls: Sequence[FunctionCallFromLLM]) -> None:
        if current := speculation:
            while gate.is_speculating and not current.is_cancelled:
                await asyncio.sleep(_POLL_INTERVAL_S)
            if current.is_cancelled:
                return
            # A tool may modify its context, and the speculation ran on a copy.
            calls = [replace(call, context=context) for call in calls]
        await run(calls)
