"""Pipecat's Smart Turn stop strategy, ending the turn when the transcript is complete."""

from typing import Any

from pipecat.frames.frames import (
    Frame,
    InputAudioRawFrame,
    ServiceMetadataFrame,
    TranscriptionFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.processors.aggregators.llm_response_universal import LLMUserAggregatorParams
from pipecat.turns.user_stop import TurnAnalyzerUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies

from turntape.bot.fast.transcripts import TranscriptTracker


class CompleteTranscriptStrategy(TurnAnalyzerUserTurnStopStrategy):
    """With a `tracker`, that decides whether the transcript is complete, instead of Pipecat's STT timeout.

    Like Pipecat's default strategy, it is replaced by those of a service that ends turns itself.
    """

    def __init__(self, aggregator_params: LLMUserAggregatorParams, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.aggregator_params = aggregator_params
        self.tracker: TranscriptTracker | None = None
        self._default_strategies = UserTurnStrategies(stop=[self])
        self._last_transcript: TranscriptionFrame | None = None
        self._awaits_transcript = False
        self._is_reporting = False
        self._deferred_report: dict[str, Any] | None = None

    def install(self) -> None:
        """Make this the only stop strategy in `aggregator_params`."""
        self.aggregator_params.user_turn_strategies = self._default_strategies

    def is_transcript_ready(self) -> bool:
        return self.tracker is None or self.tracker.is_complete() or self.tracker.has_timed_out()

    async def handle_user_turn_stopped(self) -> None:
        self._last_transcript = None
        self._awaits_transcript = False
        self._deferred_report = None
        await super().handle_user_turn_stopped()  # type: ignore[no-untyped-call]

    async def process_frame(self, frame: Frame) -> None:
        match frame:
            case InputAudioRawFrame():
                pass  # By far the most frequent frame, and the clock of `_check_transcript`.
            case VADUserStartedSpeakingFrame():
                self._awaits_transcript = False
                self._deferred_report = None
            case VADUserStoppedSpeakingFrame():
                self._awaits_transcript = True
            case TranscriptionFrame() if self.tracker:
                self._last_transcript = frame
                self.tracker.acknowledge_transcript(frame)
            case ServiceMetadataFrame() if frame.user_turn_strategies:
                await self._adopt_service_strategies(frame)
        await super().process_frame(frame)
        await self._check_transcript()

    async def report_user_turn_stopped(self, **kwargs: Any) -> None:
        # Audio, transcripts and the timeout run in separate tasks. A second report would run the LLM again.
        if self._is_reporting:
            return
        if not self.is_transcript_ready():
            self._deferred_report = kwargs
            return
        self._deferred_report = None
        self._awaits_transcript = False
        self._is_reporting = True
        try:
            await super().report_user_turn_stopped(**kwargs)
        finally:
            self._is_reporting = False

    async def _check_transcript(self) -> None:
        if self._deferred_report is not None:
            await CompleteTranscriptStrategy.report_user_turn_stopped(self, **self._deferred_report)
        elif self._awaits_transcript and (last := self._last_transcript) and self.is_transcript_ready():
            self._awaits_transcript = False
            # Only the base class sees this frame. It stands for the response to Finalize.
            await super().process_frame(
                TranscriptionFrame(last.text, last.user_id, last.timestamp, finalized=True)
            )

    async def _adopt_service_strategies(self, frame: ServiceMetadataFrame) -> None:
        """The aggregator ignored the strategies in `frame` because its params had ours, so requeue it."""
        if self.aggregator_params.user_turn_strategies is self._default_strategies:
            self.aggregator_params.user_turn_strategies = None
            await self.push_frame(frame)
