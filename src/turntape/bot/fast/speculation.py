"""Runs the LLM speculatively at a pause, while Smart Turn still decides the end of the turn."""

import asyncio
import copy
import re
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from pipecat.frames.frames import (
    EagerTranscriptionFrame,
    EndFrame,
    Frame,
    InputAudioRawFrame,
    InterruptionFrame,
    LLMContextFrame,
    LLMContextUserTurnFrame,
    LLMMessagesAppendFrame,
    LLMMessagesTransformFrame,
    LLMMessagesUpdateFrame,
    LLMRunFrame,
    LLMUpdateSettingsFrame,
    MetricsFrame,
    TranscriptionFrame,
    TTSSpeakFrame,
    UserTurnResponseCancelFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.metrics.metrics import TurnMetricsData
from pipecat.processors.aggregators.llm_response_universal import LLMUserAggregator, LLMUserAggregatorParams
from pipecat.processors.frame_processor import FrameDirection
from pipecat.turns.types import UserTurnSpeculation

from turntape.bot.fast.early_transcription import EarlyTranscriber
from turntape.bot.fast.stop_strategy import CompleteTranscriptStrategy

SPECULATION_KEY = "turntape_speculation"

# A cancelled speculation costs one credit and a turn adds a quarter, which bounds the extra requests.
_CREDIT_PER_TURN = 0.25
_MAX_CREDIT = 2.0
# Smart Turn waits 3 s after an incomplete turn. Few callers resume after this delay, and the response is then
# ready in time.
_LATE_SPECULATION_DELAY_S = 1.8
_UNFINISHED_TIMEOUT_S = 0.8
_UNFINISHED_PATTERN = re.compile(r"(,|\b(and|but|or|because|the|an|my|your|uh|um|erm?)\W*(?<![?!]))$")
# These change the LLM request, or would be queued behind the speculation and dropped with it.
_INVALIDATING_FRAMES = (
    EndFrame,
    InterruptionFrame,
    LLMMessagesAppendFrame,
    LLMMessagesTransformFrame,
    LLMMessagesUpdateFrame,
    LLMRunFrame,
    LLMUpdateSettingsFrame,
    TTSSpeakFrame,
    UserTurnResponseCancelFrame,
)


@dataclass
class _ContextSnapshot:
    messages: list[Any]
    tools: Any
    tool_choice: Any


@dataclass
class Speculation:
    text: str
    context: _ContextSnapshot
    is_cancelled: bool = False


class SpeculativeStopStrategy(CompleteTranscriptStrategy):
    """Adds speculation, and never ends a turn earlier than its base class would.

    A speculation is confirmed only if the transcript and the context still equal those of its request. Until
    `connect` is called, this class behaves like its base class.
    """

    def __init__(self, aggregator_params: LLMUserAggregatorParams, **kwargs: Any) -> None:
        super().__init__(aggregator_params, **kwargs)
        self._aggregator: LLMUserAggregator | None = None
        self._transcriber: EarlyTranscriber | None = None
        self._credit = _MAX_CREDIT
        self._speculation: Speculation | None = None
        self._is_in_turn = False
        self._is_speaking = False
        self._vad_stop_time: float | None = None
        self._queued_frames: deque[Frame] = deque()
        self._prediction_task: asyncio.Task[None] | None = None
        self._reset_decision()

    def connect(self, aggregator: LLMUserAggregator, transcriber: EarlyTranscriber) -> None:
        self._aggregator = aggregator
        self._transcriber = transcriber
        aggregator.add_event_handler("on_before_push_frame", self._set_speculation_text)

    async def handle_user_turn_started(self) -> None:
        self._is_in_turn = True
        await super().handle_user_turn_started()  # type: ignore[no-untyped-call]

    async def handle_user_turn_stopped(self) -> None:
        self._is_in_turn = False
        self._reset_decision()
        if self._transcriber:
            self._transcriber.has_paused_in_turn = False
        await self._cancel_speculation()
        self._credit = min(_MAX_CREDIT, self._credit + _CREDIT_PER_TURN)
        await super().handle_user_turn_stopped()

    async def process_frame(self, frame: Frame) -> None:
        if isinstance(frame, InputAudioRawFrame):
            pass  # By far the most frequent frame, and the clock of `_update_speculation`.
        elif isinstance(frame, VADUserStartedSpeakingFrame):
            self._is_speaking = True
            self._reset_decision()
            await self._cancel_speculation()
        elif isinstance(frame, VADUserStoppedSpeakingFrame):
            self._is_speaking = False
            self._vad_stop_time = time.monotonic()
        elif isinstance(frame, EagerTranscriptionFrame):
            self._eager_text = frame.text.strip()
        elif isinstance(frame, TranscriptionFrame):
            self._eager_text = ""
            # Now, since the base class may not receive the frame until Smart Turn has finished.
            if self.tracker:
                self.tracker.acknowledge_transcript(frame)
        elif isinstance(frame, _INVALIDATING_FRAMES) and self._speculation:
            self._is_invalidated = True
            await self._cancel_speculation()
        await self._forward_to_base(frame)
        if isinstance(frame, InputAudioRawFrame | TranscriptionFrame | EagerTranscriptionFrame):
            await self._update_speculation()

    async def cleanup(self) -> None:
        if self._prediction_task:
            await self.cancel_task(self._prediction_task)
        await super().cleanup()  # type: ignore[no-untyped-call]

    async def push_frame(self, frame: Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM) -> None:
        if isinstance(frame, MetricsFrame) and isinstance(prediction := frame.data[0], TurnMetricsData):
            self._is_predicted_incomplete = not prediction.is_complete and not self._is_speaking
        await super().push_frame(frame, direction)

    async def report_user_turn_stopped(self, **kwargs: Any) -> None:
        if not self._transcriber:
            await super().report_user_turn_stopped(**kwargs)
        elif self._is_in_turn and not any(
            isinstance(frame, VADUserStartedSpeakingFrame) for frame in self._queued_frames
        ):
            self._is_turn_complete = not self._is_speaking
            await self._update_speculation()

    async def _forward_to_base(self, frame: Frame) -> None:
        """Forward `frame` in order. Smart Turn runs in a task, since the early transcript arrives then."""
        if self._prediction_task:
            self._queued_frames.append(frame)
        elif self._transcriber and isinstance(frame, VADUserStoppedSpeakingFrame):
            self._queued_frames.append(frame)
            self._prediction_task = self.create_task(self._process_queued_frames())
        else:
            await super().process_frame(frame)

    async def _process_queued_frames(self) -> None:
        try:
            while self._queued_frames:
                await super().process_frame(self._queued_frames.popleft())
        finally:
            self._prediction_task = None

    def _set_speculation_text(self, _: LLMUserAggregator, frame: Frame) -> None:
        """Pipecat 1.15 sends `UserTurnSpeculation.text` as is. From 1.17 it prepends the turn's finals."""
        if not self._speculation:
            return
        if isinstance(frame, LLMContextUserTurnFrame) and frame.speculation:
            frame.text = self._speculation.text
        elif isinstance(frame, LLMContextFrame) and frame.speculation:
            frame.metadata[SPECULATION_KEY] = self._speculation
            history = frame.context.messages[:-1]
            frame.context.set_messages([*history, {"role": "user", "content": self._speculation.text}])

    def _reset_decision(self) -> None:
        self._is_turn_complete = False
        self._has_reported_stop = False
        self._is_predicted_incomplete = False
        self._is_invalidated = False
        self._vad_stop_time = None
        self._eager_text = ""

    async def _update_speculation(self) -> None:
        aggregator = self._aggregator
        transcriber = self._transcriber
        if not (aggregator and transcriber and self._is_in_turn) or self._has_reported_stop:
            return
        final_text = aggregator.aggregation_string()
        text = f"{final_text} {self._eager_text}".strip()
        stopped_s = 0.0 if self._vad_stop_time is None else time.monotonic() - self._vad_stop_time
        is_unfinished = bool(_UNFINISHED_PATTERN.search(text[-20:].lower()))
        if self._speculation and self._speculation.text != text:
            await self._cancel_speculation()

        may_continue = is_unfinished and self._vad_stop_time and stopped_s < _UNFINISHED_TIMEOUT_S
        if self._is_turn_complete and not may_continue and self.is_transcript_ready():
            await self._end_turn(final_text, aggregator)
            return

        # Under load, even the transcript that Pipecat requests can precede Smart Turn's prediction.
        precedes_prediction = transcriber.has_paused_in_turn or self._prediction_task
        is_complete = precedes_prediction and self.tracker and self.tracker.is_complete()
        is_text_current = (self._eager_text and not transcriber.has_sound_since_request) or is_complete
        may_start_early = (
            is_text_current and self._credit >= 1 and not self._is_predicted_incomplete and not is_unfinished
        )
        if (
            text
            and not self._speculation
            and not self._is_invalidated
            and (may_start_early or stopped_s > _LATE_SPECULATION_DELAY_S)
        ):
            self._speculation = Speculation(text, _snapshot_context(aggregator))
            await self.start_user_turn_speculation(UserTurnSpeculation(text))

    async def _end_turn(self, final_text: str, aggregator: LLMUserAggregator) -> None:
        self._has_reported_stop = True
        is_confirmed = self._speculation == Speculation(final_text, _snapshot_context(aggregator))
        if is_confirmed:
            self._speculation = None
        await self._cancel_speculation()
        await super().report_user_turn_stopped(confirms_speculation=is_confirmed)

    async def _cancel_speculation(self) -> None:
        speculation = self._speculation
        self._speculation = None
        if speculation:
            speculation.is_cancelled = True
            self._credit -= 1
            await self.cancel_user_turn_speculation()  # type: ignore[no-untyped-call]


def _snapshot_context(aggregator: LLMUserAggregator) -> _ContextSnapshot:
    context = aggregator.context
    # A copy, since a tool's result is written into its placeholder message.
    return _ContextSnapshot(copy.deepcopy(context.messages), context.tools, context.tool_choice)
