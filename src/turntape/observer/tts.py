"""Records the events of a speech source: a TTS service, a speech-to-speech model, or a custom processor."""

import uuid
from dataclasses import dataclass

import numpy as np
from pipecat.frames import frames
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.services.tts_service import TTSService

from turntape.audio.alignment import MIN_AUDIBLE_AMPLITUDE
from turntape.core import events as ev
from turntape.core.messages import sanitize_json
from turntape.observer import compat
from turntape.observer.hooks import describe_service, listen_before_processing
from turntape.observer.llm import REQUEST_ID_KEY
from turntape.recording.recorder import Recorder

_CONTEXT_IDLE_TIMEOUT_S = 1.0
_MAX_REMEMBERED_CONTEXTS = 16


@dataclass
class _AudioContext:
    """The audio that an unfinished TTS context has produced."""

    request_id: str | None
    audio_s: float = 0.0
    audible_end_s: float = 0.0  # The offset of its last audible sample.
    last_frame_s: float | None = None  # On the call's clock.


class TtsListener:
    """Emits the TTS events of `service`, each with the id of the request that its text came from."""

    def __init__(self, service: FrameProcessor, recorder: Recorder) -> None:
        self._service = service
        self._recorder = recorder
        self._is_custom_processor = not isinstance(service, TTSService | LLMService)
        self._open_contexts: dict[str | None, _AudioContext] = {}
        self._response_request_id: str | None = None  # Of the LLM response that is arriving.
        self._frame_request_id: str | None = None  # Of the frame that the service is processing.
        # Includes finished contexts, since a provider may send audio after a cancellation.
        self._request_id_by_context: dict[str | None, str | None] = {}
        if isinstance(service, TTSService):
            compat.call_before(recorder, service, "run_tts", self._on_tts_request)
            listen_before_processing(recorder, service, self._on_process_frame)

    def pushed(self, frame: frames.Frame) -> None:
        """Handle a frame that the service pushes."""
        match frame:
            case frames.TTSAudioRawFrame():
                self._add_audio(frame)
            case frames.TTSStartedFrame() if self._is_custom_processor:
                self._on_tts_request("", frame.context_id)
            case frames.TTSStoppedFrame():
                self._finish_context(self._resolve_context_id(frame.context_id), complete=True)
            case frames.InterruptionFrame():
                self.finish_open_contexts()
            case frames.BotStoppedSpeakingFrame():
                self._finish_idle_contexts()

    def finish_open_contexts(self) -> None:
        """Finish every open context as incomplete."""
        for context_id in list(self._open_contexts):
            self._finish_context(context_id, complete=False)

    def _on_process_frame(self, frame: frames.Frame) -> None:
        """Track the request that `frame` belongs to. Pipecat calls `run_tts` while it processes the frame."""
        match frame:
            case frames.SystemFrame():  # Processed by another task, possibly during `run_tts`.
                if isinstance(frame, frames.InterruptionFrame):
                    self._response_request_id = None
            case frames.TextFrame():
                self._frame_request_id = self._response_request_id
            case frames.LLMFullResponseStartFrame():
                self._response_request_id = frame.metadata.get(REQUEST_ID_KEY)
            case frames.LLMFullResponseEndFrame() | frames.EndFrame():  # These flush buffered text.
                self._frame_request_id = self._response_request_id
                self._response_request_id = None
            case frames.TTSSpeakFrame():
                self._frame_request_id = uuid.uuid4().hex
                text = sanitize_json(frame.text)
                self._recorder.emit(ev.TtsSpeakRequested, text=text, request_id=self._frame_request_id)

    def _on_tts_request(self, text: str, context_id: str | None = None, *_: object, **__: object) -> None:
        is_token = isinstance(self._service, TTSService) and compat.is_streaming_tokens(self._service)
        is_first_token = is_token and context_id not in self._open_contexts
        self._recorder.emit(
            ev.SpeechRequested,
            service=describe_service(self._service),
            text=sanitize_json(f" {text}" if is_first_token else text),
            characters=len(text),
            context_id=context_id,
            spaced=is_token,
            request_id=self._frame_request_id,
        )
        context = self._open_contexts.setdefault(context_id, _AudioContext(self._frame_request_id))
        context.request_id = self._frame_request_id  # A service may reuse an open context for a new request.
        if context_id is not None:
            self._request_id_by_context[context_id] = context.request_id
            if len(self._request_id_by_context) > _MAX_REMEMBERED_CONTEXTS:
                del self._request_id_by_context[next(iter(self._request_id_by_context))]

    def _resolve_context_id(self, context_id: str | None) -> str | None:
        """Return `context_id`, or the oldest open context's for a frame that has none."""
        return context_id or next(iter(self._open_contexts), None)

    def _add_audio(self, frame: frames.TTSAudioRawFrame) -> None:
        context_id = self._resolve_context_id(frame.context_id)
        if context_id not in self._open_contexts:
            self._open_contexts[context_id] = _AudioContext(self._request_id_by_context.get(context_id))
        context = self._open_contexts[context_id]
        if context.last_frame_s is None:
            self._recorder.emit(ev.SpeechStarted, context_id=context_id, request_id=context.request_id)
        context.last_frame_s = self._recorder.now_s()
        samples = np.frombuffer(frame.audio, np.int16, len(frame.audio) // 2)
        audible_indices = np.flatnonzero(samples > MIN_AUDIBLE_AMPLITUDE)
        if len(audible_indices):
            offset_s = int(audible_indices[-1]) / frame.num_channels / frame.sample_rate
            context.audible_end_s = context.audio_s + offset_s
        context.audio_s += frame.num_frames / frame.sample_rate

    def _finish_idle_contexts(self) -> None:
        """Finish the contexts whose audio has stopped, since not every service pushes `TTSStoppedFrame`."""
        cutoff_s = self._recorder.now_s() - _CONTEXT_IDLE_TIMEOUT_S
        for context_id, context in list(self._open_contexts.items()):
            if context.last_frame_s is not None and context.last_frame_s < cutoff_s:
                self._finish_context(context_id, complete=True)

    def _finish_context(self, context_id: str | None, *, complete: bool) -> None:
        if context := self._open_contexts.pop(context_id, None):
            self._recorder.emit(
                ev.SpeechFinished,
                context_id=context_id,
                audio_s=context.audio_s,
                trailing_silence_s=context.audio_s - context.audible_end_s,
                complete=complete,
                request_id=context.request_id,
            )
