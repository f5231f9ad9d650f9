"""Converts the caller's voice activity, turns and transcripts to events."""

from functools import partial
from typing import Any

from pipecat.frames import frames
from pipecat.metrics.metrics import STTUsage
from pipecat.processors.aggregators.llm_response_universal import LLMUserAggregator
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.services.stt_service import STTService

from turntape.core import events as ev
from turntape.core.messages import sanitize_json
from turntape.observer import compat
from turntape.observer.hooks import describe_service, listen_before_processing
from turntape.recording.recorder import Recorder

# An empty tuple on Pipecat 1.15, which has no such frame.
_FINALIZATION_FRAME_TYPE: Any = getattr(frames, "TranscriptionFinalizedFrame", ())

USER_FRAME_TYPES: tuple[Any, ...] = (
    frames.VADUserStartedSpeakingFrame,
    frames.VADUserStoppedSpeakingFrame,
    frames.UserStartedSpeakingFrame,
    frames.UserStoppedSpeakingFrame,
    frames.InterruptionFrame,
    frames.UserMuteStartedFrame,
    frames.UserMuteStoppedFrame,
    frames.TranscriptionFrame,
    _FINALIZATION_FRAME_TYPE,
)


class UserListener:
    """Handles `USER_FRAME_TYPES`, and listens to the STT services."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._is_voice_active = False
        self._is_muted = False
        self._uses_aggregator_transcripts = False

    def add_stt_listeners(self, services: list[STTService], aggregator: LLMUserAggregator | None) -> None:
        """Listen to `services`. If there are several, only transcripts that reach `aggregator` count."""
        if aggregator and len(services) > 1:
            self._uses_aggregator_transcripts = True
            listen_before_processing(self._recorder, aggregator, self._on_aggregator_frame)
        on_finalize_request = partial(self._recorder.emit, ev.TranscriptRequested)
        for stt in services:
            compat.call_before(self._recorder, stt, "request_finalize", on_finalize_request)
            compat.call_before(self._recorder, stt, "start_stt_usage_metrics", partial(self._on_usage, stt))

    def handle_frame(self, source: FrameProcessor, frame: frames.Frame) -> None:
        emit = self._recorder.emit
        match frame:
            # VAD frames are pushed in both directions without a `broadcast_sibling_id`.
            case frames.VADUserStartedSpeakingFrame() if not self._is_voice_active:
                self._is_voice_active = True
                emit(ev.VoiceStarted, delay_s=frame.start_secs)
            case frames.VADUserStoppedSpeakingFrame() if self._is_voice_active:
                self._is_voice_active = False
                emit(ev.VoiceStopped, delay_s=frame.stop_secs)
            case frames.UserStartedSpeakingFrame():
                emit(ev.CallerTurnStarted)
            case frames.UserStoppedSpeakingFrame():
                emit(ev.CallerTurnEnded)
            case frames.InterruptionFrame():
                emit(ev.Interrupted)
            case frames.UserMuteStartedFrame():
                self._is_muted = True
            case frames.UserMuteStoppedFrame():
                self._is_muted = False
            case frames.TranscriptionFrame() if not self._uses_aggregator_transcripts:
                self._emit_transcript(frame, is_trailing=isinstance(source, LLMService))
            case _ if isinstance(frame, _FINALIZATION_FRAME_TYPE):
                emit(ev.TranscriptFinalized)

    def _on_aggregator_frame(self, frame: frames.Frame) -> None:
        if isinstance(frame, frames.TranscriptionFrame):
            self._emit_transcript(frame, is_trailing=False)

    def _emit_transcript(self, frame: frames.TranscriptionFrame, *, is_trailing: bool) -> None:
        if frame.text.strip():
            is_ignored = self._is_muted and not is_trailing  # The user aggregator will drop it.
            text = sanitize_json(frame.text)
            self._recorder.emit(ev.Transcript, text=text, trailing=is_trailing, ignored=is_ignored)

    def _on_usage(self, stt: STTService, usage: STTUsage) -> None:
        self._recorder.emit(ev.SttUsageReported, service=describe_service(stt), audio_s=usage.audio_seconds)
