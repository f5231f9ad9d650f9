"""Records a transport's input audio, its playback, and the messages from the caller's client."""

import asyncio
from contextlib import suppress
from typing import Annotated

from pipecat.frames import frames
from pipecat.transports.base_output import BaseOutputTransport
from pydantic import BaseModel, Field, ValidationError

from turntape.audio.level_matching import MAX_REPORTED_HOPS, MIN_REPORTED_HOPS
from turntape.audio.stereo_mixer import AudioChunk, LevelReport
from turntape.core import events as ev
from turntape.core.messages import sanitize_json
from turntape.observer import compat
from turntape.recording.recorder import Recorder

# In the metadata of a TTSTextFrame whose time the service estimated.
ESTIMATED_TIME_KEY = "turntape_estimated_time"
_MAX_REPORTED_GAP_S = 600
_OUTPUT_CHUNK_S = 0.04
_SPEECH_FRAME_TYPES = (frames.TTSAudioRawFrame, frames.SpeechOutputAudioRawFrame)


class _LevelMessage(BaseModel, strict=True):
    """The microphone levels that the call page sends at the first sound of a response."""

    id: int = Field(ge=0, le=2**31)
    levels_db: list[Annotated[int, Field(ge=0, le=120)]] = Field(
        min_length=MIN_REPORTED_HOPS, max_length=MAX_REPORTED_HOPS
    )
    after_s: float = Field(ge=0, le=0.1)


class TransportListener:
    """Passes audio to the recorder, and emits the playback and client events."""

    def __init__(self, recorder: Recorder, output: BaseOutputTransport | None) -> None:
        self._recorder = recorder
        self._output = output
        self._loop: asyncio.AbstractEventLoop | None = None
        recorder.on_latency = self._send_latency
        self._has_mixer = output is not None and compat.has_mixer(output)
        self._is_playing = False
        self._playing_since_s = 0.0
        self._played_s = 0.0
        self._awaits_report = False
        self._is_interrupted = False
        # The transport drops `context_id` from audio chunks, but pushes TTSStartedFrame in order with them.
        self._latest_context_id: str | None = None
        self._playback_context_id: str | None = None

    def handle_input_audio(self, frame: frames.InputAudioRawFrame) -> None:
        chunk = AudioChunk(self._recorder.now_s(), frame.audio, frame.sample_rate, frame.num_channels)
        self._recorder.add_input_audio(chunk, getattr(frame, "user_id", None))

    def handle_output_frame(self, frame: frames.Frame) -> None:
        """Handle a frame that the output transport pushes, which it does after playing the frame."""
        match frame:
            case frames.Frame(transport_destination=str()):
                pass  # A separate track, which the caller may not receive.
            case frames.OutputAudioRawFrame():
                is_speech = isinstance(frame, _SPEECH_FRAME_TYPES)
                chunk = AudioChunk(self._recorder.now_s(), frame.audio, frame.sample_rate, frame.num_channels)
                self._recorder.add_output_audio(
                    chunk, self._playing_since_s, self._has_mixer and not is_speech
                )
                if is_speech:
                    self._played_s += frame.num_frames / frame.sample_rate
            case frames.TTSTextFrame():
                self._recorder.emit(
                    ev.TextPlayed,
                    text=sanitize_json(frame.text),
                    spaced=frame.includes_inter_frame_spaces,
                    timed=bool(frame.pts),
                    estimated=ESTIMATED_TIME_KEY in frame.metadata,
                    context_id=frame.context_id,
                )
            case frames.TTSStartedFrame():
                self._latest_context_id = frame.context_id
            case frames.TTSStoppedFrame():
                self._latest_context_id = None
            case frames.BotStartedSpeakingFrame() if not self._is_playing:
                self._start_playback()
            case frames.BotStoppedSpeakingFrame():
                self._stop_playback()
            case frames.InterruptionFrame():
                self._latest_context_id = None
                self._interrupt_playback()
            case frames.UserStartedSpeakingFrame() if not self._is_playing:
                self._interrupt_playback()

    def end(self) -> None:
        """Stop any playback at the end of the call."""
        if self._is_playing:
            self._interrupt_playback()
            self._stop_playback()

    def _start_playback(self) -> None:
        self._is_playing = True
        self._awaits_report = True
        self._is_interrupted = False
        self._playing_since_s = self._recorder.now_s()
        self._played_s = 0.0
        # Each id starts one playback. Audio that follows without a TTSStartedFrame may be a clip.
        self._playback_context_id = self._latest_context_id
        self._latest_context_id = None
        self._recorder.emit(ev.PlaybackStarted, self._playing_since_s, context_id=self._playback_context_id)

    def _interrupt_playback(self) -> None:
        self._recorder.cut_playback()
        self._is_interrupted = True
        self._played_s = min(self._played_s, self._recorder.now_s() - self._playing_since_s + _OUTPUT_CHUNK_S)

    def _stop_playback(self) -> None:
        if self._is_playing:
            self._is_playing = False
            self._recorder.emit(
                ev.PlaybackStopped,
                played_s=self._played_s,
                cut=self._is_interrupted,
                context_id=self._playback_context_id,
            )

    def message(self, message: object) -> None:
        """Handle an untrusted client message. One report per response is accepted, which bounds storage."""
        match message:
            case {"label": "turntape", "type": "heard", "gap_s": int() | float() as gap_s}:
                if self._awaits_report and 0 < gap_s < _MAX_REPORTED_GAP_S and gap_s is not True:
                    self._awaits_report = False
                    self._recorder.emit(ev.CallerReported, gap_s=float(gap_s))
            case {"label": "turntape", "type": "heard"} if self._awaits_report:
                self._awaits_report = False
                self._loop = asyncio.get_running_loop()
                with suppress(ValidationError):
                    report = _LevelMessage.model_validate(message)
                    now_s = self._recorder.now_s()
                    self._recorder.add_level_report(
                        LevelReport(now_s, report.id, report.levels_db, report.after_s)
                    )
            case {"label": "rtvi-ai", "type": "send-text", "data": {"content": str() as text}}:
                self.typed(text)

    def _send_latency(self, report_id: int, latency_s: float | None) -> None:
        """Answer the client's report. Called on the recorder's thread."""
        if self._output and self._loop and not self._recorder.has_ended:
            message = {"label": "turntape", "type": "latency", "id": report_id, "latency_s": latency_s}
            frame = frames.OutputTransportMessageUrgentFrame(message=message)
            asyncio.run_coroutine_threadsafe(self._output.send_message(frame), self._loop)

    def typed(self, text: str) -> None:
        """Record text that the caller typed."""
        if text.strip():
            self._recorder.emit(ev.Transcript, text=sanitize_json(text), typed=True)
