"""Reduces a Pipecat bot's latency and CPU use.

Each optimization imports its own modules, so that an import that fails disables only that one.
"""

import gc
from functools import partial
from typing import Any

from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import Frame, InputAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline, PipelineSink, PipelineSource
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_response_universal import (
    LLMAssistantAggregator,
    LLMUserAggregator,
    LLMUserAggregatorParams,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.services.stt_service import STTService
from pipecat.services.tts_service import TTSService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport

from turntape.bot.fast import compat, models
from turntape.bot.fast.early_transcription import EarlyTranscriber
from turntape.bot.fast.hooks import is_instance, require_attributes, wrap_method
from turntape.bot.fast.optimizations import Optimization, try_enable
from turntape.bot.fast.preconnect import enable_preconnect
from turntape.bot.fast.stop_strategy import CompleteTranscriptStrategy
from turntape.bot.fast.transcripts import TranscriptTracker
from turntape.core.settings import Settings, SettingsSection
from turntape.observer.pipeline import iter_leaf_processors

__all__ = ["FastSettings", "prepare", "tune", "user_params"]


class FastSettings(SettingsSection):
    fast: bool = True


_prepared_settings: FastSettings | None = None


def _is_enabled() -> bool:
    """Return TURNTAPE_FAST as `prepare` found it. Without `prepare`, the settings are loaded now."""
    return (_prepared_settings or Settings.load().get_section(FastSettings)).fast


def prepare(settings: Settings | None = None) -> None:
    """Apply the process-wide optimizations. Call it once, after the imports and before the first call."""
    global _prepared_settings
    _prepared_settings = (settings or Settings.load()).get_section(FastSettings)
    if not _prepared_settings.fast:
        return
    with try_enable(Optimization.BLAS_THREAD_LIMIT):
        from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

        # Smart Turn's one small matrix product otherwise leaves BLAS threads spinning for 100 ms.
        threadpool_limits(1, "blas")
    with try_enable(Optimization.MODEL_WARM_UP):
        compat.warm_up_model(models.create_smart_turn())
    with try_enable(Optimization.SHARED_CERTIFICATES):
        compat.share_certificates()
    # A full collection would otherwise walk every imported module, in the middle of a call.
    gc.freeze()


def user_params(**params: Any) -> LLMUserAggregatorParams:
    """Return Pipecat's default VAD and Smart Turn for `tune`. Takes any LLMUserAggregatorParams field."""
    is_fast = _is_enabled()
    if "vad_analyzer" not in params:
        params["vad_analyzer"] = models.create_vad() if is_fast else SileroVADAnalyzer()
    aggregator_params = LLMUserAggregatorParams(**params)
    # With MergeMode.EXTEND, our strategy would run beside Pipecat's default instead of replacing it.
    replaces_defaults = aggregator_params.user_turn_strategies_params.replaces_service_strategies
    if "user_turn_strategies" in params or not replaces_defaults:
        return aggregator_params
    strategy_type = CompleteTranscriptStrategy
    if is_fast:
        with try_enable(Optimization.SPECULATION):
            from turntape.bot.fast.speculation import SpeculativeStopStrategy

            strategy_type = SpeculativeStopStrategy
    analyzer = models.create_smart_turn() if is_fast else LocalSmartTurnAnalyzerV3()
    strategy_type(aggregator_params, turn_analyzer=analyzer).install()
    return aggregator_params


def tune(worker: PipelineWorker) -> None:
    """Optimize `worker` before it starts. A stage that is missing or duplicated is left unchanged."""
    stages = _get_stages(worker)

    def find_single_stage[Stage](stage_type: type[Stage]) -> Stage | None:
        matches = [stage for stage in stages if isinstance(stage, stage_type)]
        return matches[0] if len(matches) == 1 else None

    stt = find_single_stage(STTService)
    user = find_single_stage(LLMUserAggregator)
    llm = find_single_stage(LLMService)
    tts = find_single_stage(TTSService)
    if stt and user and is_instance(stt, "pipecat.services.deepgram.stt", "DeepgramSTTService"):
        # Also with TURNTAPE_FAST=false: without it, a late final splits the turn.
        with try_enable(Optimization.TRANSCRIPT_TRACKING):
            if strategy := _find_strategy(user):
                strategy.tracker = TranscriptTracker(stt)
    if not _is_enabled():
        return

    transcriber = None
    vad = None
    if stt and user and llm and not stt.service_metadata_frame().user_turn_strategies:
        with try_enable(Optimization.SPECULATION):
            from turntape.bot.fast.llm import guard_speculation
            from turntape.bot.fast.speculation import SpeculativeStopStrategy

            if isinstance(strategy := _find_strategy(user), SpeculativeStopStrategy):
                require_attributes(strategy, "start_user_turn_speculation", "cancel_user_turn_speculation")
                require_attributes(user, "aggregation_string")
                guard_speculation(llm, user.context)
                transcriber = EarlyTranscriber(stt, strategy.tracker)
                vad = strategy.aggregator_params.vad_analyzer
                strategy.connect(user, transcriber)
    if llm and compat.has_http_sdk(llm):
        with try_enable(Optimization.LLM_PRECONNECT):
            enable_preconnect(llm)
    if tts:
        _tune_tts(worker, llm, tts, transcriber)
    if transport := find_single_stage(BaseInputTransport):
        _tune_transport(transport, transcriber, vad)
    with try_enable(Optimization.INPUT_AUDIO_FILTER):
        _filter_input_audio(stages)
    with try_enable(Optimization.OBSERVER_FILTER):
        compat.spare_observers(worker)


def _find_strategy(user: LLMUserAggregator) -> CompleteTranscriptStrategy | None:
    strategies = compat.get_stop_strategies(user)
    return next(
        (strategy for strategy in strategies if isinstance(strategy, CompleteTranscriptStrategy)), None
    )


def _tune_tts(
    worker: PipelineWorker, llm: LLMService[Any] | None, tts: TTSService, transcriber: EarlyTranscriber | None
) -> None:
    with try_enable(Optimization.SILENCE_TRIMMING):
        from turntape.bot.fast.tts_start import ResponseStartFilter

        ResponseStartFilter(tts, transcriber.pause_detector if transcriber else None)
    with try_enable(Optimization.FIRST_CLAUSE):
        from turntape.bot.fast.clauses import FirstClauseAggregator

        if not worker.params.enable_expressive_conversation:
            # A local LLM is so slow that the latency saved outweighs a break in the prosody.
            is_slow_llm = all(getattr(stage, "turntape_provider", None) == "local" for stage in (llm, tts))
            compat.wrap_sentence_aggregator(
                tts, partial(FirstClauseAggregator, is_slow_llm=is_slow_llm), is_slow_llm
            )


def _tune_transport(transport: BaseInputTransport, transcriber: EarlyTranscriber | None, vad: object) -> None:
    def get_slack_s() -> float:
        """Return how much input audio can be batched with no delay. It is 0 for other turn strategies."""
        if transcriber and isinstance(vad, models.SharedSilero):
            return min(transcriber.slack_s, vad.slack_s)
        return 0.0

    if is_instance(transport, "pipecat.transports.smallwebrtc.transport", "SmallWebRTCInputTransport"):
        with try_enable(Optimization.OPUS_INPUT):
            compat.replace_webrtc_input(transport, get_slack_s)
        with try_enable(Optimization.OPUS_OUTPUT):
            compat.replace_webrtc_output(transport)
    with try_enable(Optimization.DIRECT_INPUT):
        compat.enable_direct_input(transport)


def _get_stages(worker: PipelineWorker) -> list[FrameProcessor]:
    """Return the processors in order. A ParallelPipeline or a switcher is one stage of unknown type."""
    processors = iter_leaf_processors(worker.pipeline, descend_into=lambda child: type(child) is Pipeline)
    return [processor for processor in processors if not isinstance(processor, PipelineSource | PipelineSink)]


def _filter_input_audio(stages: list[FrameProcessor]) -> None:
    def may_consume_audio(stage: FrameProcessor) -> bool:
        if isinstance(stage, LLMService):
            return stage.service_metadata_frame().is_realtime_service
        return not isinstance(stage, TTSService | BaseOutputTransport | LLMAssistantAggregator)

    last_consumer = next(filter(may_consume_audio, reversed(stages)), None)
    if last_consumer is None or isinstance(last_consumer, BaseInputTransport):
        return

    @wrap_method(last_consumer, "push_frame")
    async def push_non_audio_frame(
        push: Any, frame: Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM
    ) -> None:
        if not isinstance(frame, InputAudioRawFrame):
            await push(frame, direction)
