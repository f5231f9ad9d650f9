"""Records the context, output and usage of an LLM service, or of a processor that acts as one."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipecat.frames import frames
from pipecat.metrics.metrics import LLMTokenUsage, LLMUsageMetricsData
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.llm_service import LLMService

from turntape.core import events as ev
from turntape.core.messages import Block, Message, Usage, build_chain, create_tool_call_block, sanitize_json
from turntape.observer import compat
from turntape.observer.compat import get_response_model
from turntape.observer.context_log import ContextLog, take_snapshot
from turntape.observer.hooks import describe_service, get_service_setting, listen_before_processing
from turntape.recording.recorder import Recorder
from turntape.turns.prices import estimate_usage

# In the metadata of an LLMFullResponseStartFrame, so that the TTS listener can link speech to its request.
REQUEST_ID_KEY = "turntape_request_id"
_RECORDED_PARAMETERS = ("temperature", "max_tokens", "max_completion_tokens", "top_p", "top_k", "seed")


@dataclass
class _Request:
    id: str
    is_unconfirmed: bool  # Speculative, and the caller's turn has not ended yet.
    text_chunks: list[str] = field(default_factory=list)
    has_token: bool = False
    is_finished: bool = False
    has_usage: bool = False


class LlmListener:
    """Receives frames as they leave the service, before the gate that holds speculative responses.

    `tag_request` maps a request id to the `Request` that the service's HTTP client sends to the proxy.
    """

    def __init__(
        self,
        llm: FrameProcessor,
        recorder: Recorder,
        context_log: ContextLog,
        tag_request: Callable[[str], ev.Request],
    ) -> None:
        self._llm = llm
        self._recorder = recorder
        self._context_log = context_log
        self._tag_request = tag_request
        self._context: LLMContext | None = None
        # The arrival time and `speculation` flag of an LLMContextFrame that has started no request yet.
        self._pending_context_frame: tuple[float, bool] | None = None
        self._request: _Request | None = None
        self._has_caller_turn_ended = False
        listen_before_processing(recorder, llm, self._on_process_frame)
        compat.call_before(recorder, llm, compat.get_llm_output_method_name(llm), self.handle_output_frame)
        if isinstance(llm, LLMService):
            compat.call_before(recorder, llm, "run_function_calls", self._on_function_calls)
            self._wrap_run_inference(llm)
        # Services call these whether or not the bot has Pipecat's metrics on.
        compat.call_before(recorder, llm, "stop_ttfat_metrics", lambda *_, **__: self._record_first_token())
        compat.call_before(recorder, llm, "start_llm_usage_metrics", self._on_usage)
        llm.add_event_handler("on_after_process_frame", self._on_frame_processed)

    @property
    def open_request_id(self) -> str | None:
        return self._request.id if self._request and not self._request.is_finished else None

    @property
    def _awaits_first_token(self) -> bool:
        return self._request is not None and not (self._request.is_finished or self._request.has_token)

    def _on_process_frame(self, frame: frames.Frame) -> None:
        if isinstance(frame, frames.LLMContextFrame):
            self._context = frame.context
            self._pending_context_frame = (self._recorder.now_s(), frame.speculation)

    def _on_frame_processed(self, _: object, frame: frames.Frame) -> None:
        # A speech-to-speech model receives its context once, and responds much later.
        if isinstance(frame, frames.LLMContextFrame):
            self._pending_context_frame = None

    def handle_output_frame(
        self, frame: frames.Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM
    ) -> None:
        """Handle a frame that the service is about to push."""
        if direction is not FrameDirection.DOWNSTREAM or isinstance(frame, frames.InputAudioRawFrame):
            return
        match frame:
            case frames.LLMTextFrame() if self._request and not self._request.is_finished:
                self._record_first_token()
                self._request.text_chunks.append(frame.text)
            case frames.TTSAudioRawFrame():
                self._record_first_token()
            # A speech-to-speech service may announce one response twice.
            case frames.LLMFullResponseStartFrame() if (
                self._pending_context_frame or not self._awaits_first_token
            ):
                frame.metadata[REQUEST_ID_KEY] = self._start_request().id
            case frames.LLMFullResponseEndFrame():
                task = asyncio.current_task()
                self._finish_request("cancelled" if task and task.cancelling() else "ok")
            case frames.InterruptionFrame() | frames.CancelFrame():
                self._finish_request("cancelled")
                self._discard_unconfirmed_request()
            case frames.MetricsFrame() if self._request and not isinstance(self._llm, LLMService):
                for data in frame.data:
                    if isinstance(data, LLMUsageMetricsData):
                        self._record_usage(self._request, data.value)
            case frames.UserTurnResponseCancelFrame():
                self._discard_unconfirmed_request()
            case frames.UserStartedSpeakingFrame():
                self._has_caller_turn_ended = False
            case frames.UserStoppedSpeakingFrame():
                self._has_caller_turn_ended = True
                if self._request:
                    self._request.is_unconfirmed = False

    def _start_request(self) -> _Request:
        self._finish_request("ok")
        self._discard_unconfirmed_request()
        at_s, speculative = self._pending_context_frame or (self._recorder.now_s(), False)
        self._pending_context_frame = None
        self._request = _Request(uuid.uuid4().hex, speculative and not self._has_caller_turn_ended)
        ev.current_request.set(self._tag_request(self._request.id))
        parameters = {
            name: value
            for name in _RECORDED_PARAMETERS
            if (value := get_service_setting(self._llm, name)) is not None
        }
        request = ev.LlmRequested(
            at_s=at_s,
            request_id=self._request.id,
            service=replace(describe_service(self._llm), voice=None),
            parameters=parameters or None,
            speculative=speculative,
        )
        context_snapshot = take_snapshot(self._context, get_service_setting(self._llm, "system_instruction"))
        self._recorder.defer(
            lambda: self._recorder.record(self._context_log.attach_context(request, context_snapshot))
        )
        return self._request

    def _get_or_start_request(self) -> _Request:
        """Return the current request, or start one: a speech-to-speech tool call has no start frame."""
        if self._request is None or (self._request.is_finished and self._request.has_usage):
            return self._start_request()
        return self._request

    def _record_first_token(self) -> None:
        if self._request and self._awaits_first_token:
            self._request.has_token = True
            self._recorder.emit(ev.LlmFirstToken, request_id=self._request.id)

    def _on_function_calls(self, function_calls: Sequence[frames.FunctionCallFromLLM]) -> None:
        if function_calls:
            self._get_or_start_request()
            self._record_first_token()
            blocks = (
                create_tool_call_block(call.tool_call_id, call.function_name, call.arguments)
                for call in function_calls
            )
            self._finish_request("ok", tuple(blocks))

    def _finish_request(self, outcome: ev.LlmOutcome, tool_calls: tuple[Block, ...] = ()) -> None:
        if self._request is None or self._request.is_finished:
            return
        self._request.is_finished = True
        self._recorder.emit(
            ev.LlmFinished,
            request_id=self._request.id,
            outcome=outcome,
            text=sanitize_json("".join(self._request.text_chunks)),
            tool_calls=tool_calls,
            response_model=get_response_model(self._llm),
        )

    def _discard_unconfirmed_request(self) -> None:
        if self._request and self._request.is_unconfirmed:
            self._request.is_unconfirmed = False
            self._recorder.emit(ev.LlmDiscarded, request_id=self._request.id)

    def _on_usage(self, tokens: LLMTokenUsage) -> None:
        self._record_usage(self._get_or_start_request(), tokens)

    def _record_usage(self, request: _Request, tokens: LLMTokenUsage) -> None:
        request.has_usage = True
        cache_read_tokens = tokens.cache_read_input_tokens or 0
        cache_write_tokens = tokens.cache_creation_input_tokens or 0
        input_tokens = tokens.prompt_tokens + cache_read_tokens + cache_write_tokens
        # Anthropic and Bedrock exclude cached tokens from `prompt_tokens`. Only `total_tokens` shows that.
        if tokens.total_tokens != input_tokens + tokens.completion_tokens:
            input_tokens = tokens.prompt_tokens
        usage = Usage(
            input_tokens=input_tokens,
            output_tokens=tokens.completion_tokens,
            cached_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
            reasoning_tokens=tokens.reasoning_tokens or 0,
            input_audio_tokens=tokens.input_audio_tokens or 0,
            cached_audio_tokens=tokens.cache_read_input_audio_tokens or 0,
            output_audio_tokens=tokens.output_audio_tokens or 0,
        )
        self._recorder.emit(ev.LlmUsageReported, request_id=request.id, usage=usage)

    def _wrap_run_inference(self, llm: LLMService[Any]) -> None:
        """Record `run_inference`, which pushes no frame and reports no usage. Context summaries use it."""
        run_inference = llm.run_inference

        async def run_recorded_inference(context: LLMContext, *args: Any, **kwargs: Any) -> str | None:
            request_id = uuid.uuid4().hex
            started_s = self._recorder.now_s()
            reset_token = ev.current_request.set(self._tag_request(request_id))
            text = None
            outcome: ev.LlmOutcome = "cancelled"
            try:
                text = await run_inference(context, *args, **kwargs)
                outcome = "ok"
            except Exception:
                outcome = "error"
                raise
            finally:
                ev.current_request.reset(reset_token)
                self._record_inference(
                    request_id, started_s, outcome, context, kwargs.get("system_instruction"), text
                )
            return text

        compat.replace_method(llm, "run_inference", run_recorded_inference)

    def _record_inference(
        self,
        request_id: str,
        started_s: float,
        outcome: ev.LlmOutcome,
        context: LLMContext,
        system_instruction: str | None,
        text: str | None,
    ) -> None:
        """Record the usage but not the text, which quotes the whole call, including paused parts."""
        at_s = self._recorder.now_s()

        def record_event() -> None:
            context_snapshot = take_snapshot(
                context, system_instruction or get_service_setting(self._llm, "system_instruction")
            )
            *nodes, reply = build_chain(
                [*map(Message.from_openai, context_snapshot.messages), Message.of("assistant", text or "")]
            )
            self._recorder.record(
                ev.LlmInferenceFinished(
                    at_s=at_s,
                    request_id=request_id,
                    service=describe_service(self._llm),
                    duration_s=at_s - started_s,
                    outcome=outcome,
                    usage=None if outcome == "error" else estimate_usage(nodes, reply),
                )
            )

        self._recorder.defer(record_event)
