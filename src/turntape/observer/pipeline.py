"""Finds a pipeline's stages by type, and routes each pushed frame to the listener for its stage."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from pipecat.bus import BusBridgeProcessor
from pipecat.frames import frames
from pipecat.pipeline.pipeline import PipelineSink, PipelineSource
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_response_universal import LLMUserAggregator
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.services.stt_service import STTService
from pipecat.services.tts_service import TTSService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport

from turntape.audio.stereo_mixer import StereoMixer
from turntape.core import events as ev
from turntape.core.messages import Message, sanitize_json
from turntape.core.settings import mask_secrets
from turntape.observer import compat
from turntape.observer.context_log import ContextLog
from turntape.observer.hooks import describe_service, get_service_setting
from turntape.observer.llm import LlmListener
from turntape.observer.probes import monitor_loop_stalls, monitor_network_delay
from turntape.observer.tools import TOOL_FRAME_TYPES, ToolListener
from turntape.observer.transport import TransportListener
from turntape.observer.tts import TtsListener
from turntape.observer.user import USER_FRAME_TYPES, UserListener
from turntape.recording.lifecycle import get_active_lifecycles
from turntape.recording.recorder import Recorder

_STAGE_BY_TYPE: dict[type, ev.Stage] = {STTService: "stt", LLMService: "llm", TTSService: "tts"}
_MAX_ERROR_LENGTH = 2000
_MAX_END_REASON_LENGTH = 200
_MAX_SEEN_FRAME_IDS = 1024
_TOOL_ERROR_PREFIX = "Error executing function call"  # The LLM service reports it, but did not fail.
_GENERIC_END_REASONS = ("", "runner exiting")
# These mean the same whichever processor pushes them, so only the first push is handled.
_SIGNAL_FRAME_TYPES = (
    *USER_FRAME_TYPES,
    *TOOL_FRAME_TYPES,
    frames.InputTransportMessageFrame,
    frames.InputTextRawFrame,
    frames.LLMMessagesAppendFrame,
    frames.ErrorFrame,
    frames.CancelFrame,
    frames.EndFrame,
)


def iter_leaf_processors(
    processor: FrameProcessor, descend_into: Callable[[FrameProcessor], bool] = lambda _: True
) -> Iterator[FrameProcessor]:
    """Yield each processor in `processor` that contains no others, in pipeline order.

    A nested processor for which `descend_into` returns False is yielded instead of its contents.
    """
    if not processor.processors:
        yield processor
    for child in processor.processors:
        if descend_into(child):
            yield from iter_leaf_processors(child, descend_into)
        else:
            yield child


class PipelineListener:
    """The `CallSource` of a Pipecat worker.

    A worker that is bridged to another's transport has no call of its own. Its LLM and TTS services are
    added to the other worker's listener.

    Args:
        on_start: Called at the pipeline's first frame.
        tag_request: Returns the ids for the headers of an LLM request, given its request id.
    """

    def __init__(
        self,
        worker: PipelineWorker,
        recorder: Recorder,
        on_start: Callable[[], None],
        tag_request: Callable[[str], ev.Request],
    ) -> None:
        self._worker = worker
        self._recorder = recorder
        self._on_start = on_start
        self._tag_request = tag_request
        self._processors = [
            leaf
            for leaf in iter_leaf_processors(worker.pipeline)
            if not isinstance(leaf, PipelineSource | PipelineSink)
        ]
        self._input = self._find_first(BaseInputTransport)
        self._output = self._find_first(BaseOutputTransport)
        self._has_audio_input = bool(self._input and self._input.capabilities.audio_in)
        self._has_audio_output = bool(self._output and self._output.capabilities.audio_out)
        self._audio_input_processor: FrameProcessor | None = self._input
        self._audio_output_processor = self._output or next(reversed(self._processors), None)
        self._is_audio_output_known = self._output is not None

        self._context_log = ContextLog(recorder.privacy_filter)
        self._transport_listener = TransportListener(recorder, self._output)
        self._user_listener = UserListener(recorder)
        self._tool_listener = ToolListener(recorder)
        self._llm_listeners: dict[FrameProcessor, LlmListener] = {}
        self._tts_listeners: dict[FrameProcessor, TtsListener] = {}

        self._seen_frame_ids: dict[int, None] = {}  # An ordered set.
        self._network_monitor: asyncio.Task[None] | None = None
        self._has_started = False
        self._is_client_disconnected = False
        self._end_reason: str | None = None
        self._has_bridge = self._find_first(BusBridgeProcessor) is not None
        self._is_bridged = bool(worker.bridged) and not (self._input or self._output)
        self._host: PipelineListener | None = None

        if self._is_bridged:
            self._processors[0].add_event_handler("on_before_process_frame", self._join_host)
            return
        self._add_listeners(self._processors)
        self._discovery_frame_types = self._get_discovery_frame_types()
        self._user_listener.add_stt_listeners(self._find_all(STTService), self._find_first(LLMUserAggregator))
        self._add_lifecycle_handlers()

    @property
    def has_tracing(self) -> bool:
        return self._worker.turn_trace_observer is not None

    def create_mixer(self) -> StereoMixer | None:
        if self._has_audio_input or self._has_audio_output:
            return StereoMixer(*self._get_sample_rates())
        return None

    def describe_call(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"hears": self._has_audio_input, "speaks": self._has_audio_output}
        for service_type, stage in _STAGE_BY_TYPE.items():
            service: FrameProcessor | None = self._find_first(service_type)
            fields[stage] = describe_service(service) if service else None
        llm = self._find_first(LLMService)
        prompt = get_service_setting(llm, "system_instruction") if llm else None
        fields["prompt_hash"] = ev.hash_prompt(prompt) if prompt else None
        return fields

    def has_finished(self) -> bool:
        return self._worker.has_finished()

    def end_call(self, reason: str) -> None:
        for tts_listener in self._tts_listeners.values():
            tts_listener.finish_open_contexts()
        self._transport_listener.end()
        self._recorder.end(self._end_reason or reason)

    def replay_frame(self, source: FrameProcessor, frame: frames.Frame) -> None:
        """Handle a frame that `source` pushed before this listener existed."""
        if not self._is_bridged and source in self._processors:
            self._on_push_frame(source, frame)

    # Setup

    def _find_all[P](self, processor_type: type[P]) -> list[P]:
        return [processor for processor in self._processors if isinstance(processor, processor_type)]

    def _find_first[P](self, processor_type: type[P]) -> P | None:
        return next(iter(self._find_all(processor_type)), None)

    def _get_sample_rates(self) -> tuple[int, int]:
        params = self._worker.params
        input_rate = compat.get_input_sample_rate(self._input) if self._input else None
        output_rate = compat.get_output_sample_rate(self._output) if self._output else None
        return input_rate or params.audio_in_sample_rate, output_rate or params.audio_out_sample_rate

    def _get_peer_connection(self) -> Any:
        return compat.get_peer_connection(self._input) if self._input else None

    def _get_discovery_frame_types(self) -> tuple[type[frames.Frame], ...]:
        """Return the frame types that identify a stage for which the pipeline has no Pipecat class."""
        frame_types: list[type[frames.Frame]] = []
        if not self._input:
            frame_types += [frames.InputAudioRawFrame]
        if not self._llm_listeners:
            frame_types += [frames.LLMFullResponseStartFrame]
        if not self._tts_listeners:
            frame_types += [frames.TTSStartedFrame, frames.TTSAudioRawFrame]
        if not self._output:
            frame_types += [frames.BotStartedSpeakingFrame, frames.OutputAudioRawFrame]
        return tuple(frame_types)

    def _add_listeners(self, processors: list[FrameProcessor]) -> None:
        for processor in processors:
            processor.add_event_handler("on_before_push_frame", self._on_push_frame)
            if isinstance(processor, TTSService):
                self._add_tts_listener(processor)
            elif isinstance(processor, LLMService):
                self._add_llm_listener(processor)
                # Some services fire this event and push no ErrorFrame.
                on_timeout = partial(self._emit_error, error="The request timed out.")
                processor.add_event_handler("on_completion_timeout", on_timeout)

    def _add_llm_listener(self, llm: FrameProcessor) -> None:
        self._llm_listeners[llm] = LlmListener(llm, self._recorder, self._context_log, self._tag_request)

    def _add_tts_listener(self, tts: FrameProcessor) -> None:
        self._tts_listeners[tts] = TtsListener(tts, self._recorder)

    def _add_lifecycle_handlers(self) -> None:
        self._worker.add_event_handler("on_pipeline_finished", self._on_pipeline_finished)
        self._worker.add_event_handler("on_setup_timeout", self._on_start_timeout)
        self._worker.add_event_handler("on_pipeline_timeout", self._on_start_timeout)
        if self._input and (transport := compat.get_client_transport(self._input)):
            transport.add_event_handler("on_client_connected", self._on_client_connected)
            transport.add_event_handler("on_client_disconnected", self._on_client_disconnected)

    def _join_host(self, *_: object) -> None:
        """Add this worker's services to the only recorded worker of the same runner that has a bridge."""
        if self._host:
            return
        hosts = [
            source
            for lifecycle in get_active_lifecycles()
            if isinstance(source := lifecycle.source, PipelineListener)
            and source._has_bridge
            and source._worker.worker_runner is self._worker.worker_runner
        ]
        if len(hosts) == 1:
            self._host = hosts[0]
            self._host._add_listeners([*self._find_all(LLMService), *self._find_all(TTSService)])

    # Start and end

    def _start_call(self) -> None:
        self._has_started = True
        self._on_start()
        monitor_loop_stalls(self._recorder)
        if peer_connection := self._get_peer_connection():
            self._network_monitor = asyncio.create_task(
                monitor_network_delay(self._recorder, peer_connection)
            )

    def _on_pipeline_finished(self, *_: object) -> None:
        self.end_call("ended")
        if self._network_monitor:
            self._network_monitor.cancel()

    def _on_start_timeout(self, *_: object) -> None:
        """Record a call even though its pipeline never started."""
        if not self._has_started:
            self._start_call()
        if self._end_reason is None:
            self._end_reason = "error"
            self._emit_error(None, "The pipeline did not start in time.")

    def _on_client_connected(self, *_: object) -> None:
        self._is_client_disconnected = False

    def _on_client_disconnected(self, *_: object) -> None:
        self._is_client_disconnected = True

    def _get_end_reason(self, frame: frames.CancelFrame | frames.EndFrame) -> str:
        if isinstance(frame.reason, str) and frame.reason not in _GENERIC_END_REASONS:
            return str(sanitize_json(mask_secrets(frame.reason)))[:_MAX_END_REASON_LENGTH]
        if self._is_client_disconnected:
            return "hangup"
        peer_connection = self._get_peer_connection()
        if peer_connection and peer_connection.connectionState in ("closed", "failed"):
            return "hangup"
        return "cancelled" if isinstance(frame, frames.CancelFrame) else "ended"

    # Frames

    def _on_push_frame(self, source: FrameProcessor, frame: frames.Frame) -> None:
        try:
            if not self._has_started:
                self._start_call()
            if self._discovery_frame_types and isinstance(frame, self._discovery_frame_types):
                self._discover_stage(source, frame)
            if isinstance(frame, frames.InputAudioRawFrame):
                if source is self._audio_input_processor:
                    self._transport_listener.handle_input_audio(frame)
                return
            if isinstance(frame, _SIGNAL_FRAME_TYPES) and self._mark_seen(frame):
                self._handle_signal(source, frame)
            if source in self._tts_listeners:
                self._tts_listeners[source].pushed(frame)
            if source is self._audio_output_processor:
                self._transport_listener.handle_output_frame(frame)
        except Exception as error:
            self._recorder.report_error(error)

    def _discover_stage(self, source: FrameProcessor, frame: frames.Frame) -> None:
        """Treat the first processor that pushes a stage's frames as that stage, as in an agent framework."""
        match frame:
            case frames.InputAudioRawFrame():
                self._audio_input_processor = self._audio_input_processor or source
            case frames.LLMFullResponseStartFrame() if not self._llm_listeners:
                self._add_llm_listener(source)
                self._llm_listeners[source].handle_output_frame(frame)
            case frames.TTSStartedFrame() | frames.TTSAudioRawFrame() if not self._tts_listeners:
                speech_sources = list(self._llm_listeners) if isinstance(source, LLMService) else [source]
                for processor in speech_sources:
                    self._add_tts_listener(processor)
            case frames.BotStartedSpeakingFrame() if not self._is_audio_output_known:
                self._audio_output_processor = source
                self._is_audio_output_known = True
        if isinstance(frame, frames.AudioRawFrame) and self._recorder.mixer is None:
            self._recorder.mixer = StereoMixer(*self._get_sample_rates())

    def _mark_seen(self, frame: frames.Frame) -> bool:
        """Remember `frame`. Return False if it or its broadcast sibling has been seen before."""
        if frame.id in self._seen_frame_ids or frame.broadcast_sibling_id in self._seen_frame_ids:
            return False
        self._seen_frame_ids[frame.id] = None
        if len(self._seen_frame_ids) > _MAX_SEEN_FRAME_IDS:
            del self._seen_frame_ids[next(iter(self._seen_frame_ids))]
        return True

    def _handle_signal(self, source: FrameProcessor, frame: frames.Frame) -> None:
        match frame:
            case frames.InputTransportMessageFrame():
                self._transport_listener.message(frame.message)
            case frames.InputTextRawFrame() if source is self._input:
                self._transport_listener.typed(frame.text)
            case frames.LLMMessagesAppendFrame() if self._input is None:
                # With a transport, an appended "user" message is the bot's own instruction to the LLM.
                for message in frame.messages:
                    if isinstance(message, Mapping) and message.get("role") == "user":
                        self._transport_listener.typed(Message.from_openai(message).text)
            case frames.ErrorFrame() if str(frame.error).startswith(_TOOL_ERROR_PREFIX):
                self._emit_error(None, frame.error)
            case frames.ErrorFrame():
                self._emit_error(frame.processor or source, frame.error)
            case frames.CancelFrame() | frames.EndFrame() if source in self._processors:
                self._end_reason = self._end_reason or self._get_end_reason(frame)
            case _ if isinstance(frame, TOOL_FRAME_TYPES):
                self._tool_listener.handle_frame(frame)
            case _:
                self._user_listener.handle_frame(source, frame)

    def _emit_error(self, source: FrameProcessor | None, error: object) -> None:
        stages = (stage for service_type, stage in _STAGE_BY_TYPE.items() if isinstance(source, service_type))
        request_id = self._llm_listeners[source].open_request_id if source in self._llm_listeners else None
        message = sanitize_json(mask_secrets(str(error))[:_MAX_ERROR_LENGTH])
        self._recorder.emit(
            ev.ErrorReported, stage=next(stages, "pipeline"), message=message, request_id=request_id
        )
