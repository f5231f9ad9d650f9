"""Requests a transcript from the STT service at each pause, before the VAD reports the end of speech."""

import math
from collections.abc import Awaitable, Callable

from pipecat.frames.frames import (
    BotStartedSpeakingFrame,
    Frame,
    InputAudioRawFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.services.stt_service import STTService

from turntape.bot.fast import compat
from turntape.bot.fast.optimizations import Optimization, try_enable
from turntape.bot.fast.pauses import PauseDetector
from turntape.bot.fast.transcripts import TranscriptTracker

_MIN_PAUSE_S = 0.06


class EarlyTranscriber:
    """Runs in the STT service's task, so no audio is sent between a pause and its request."""

    def __init__(self, stt: STTService, tracker: TranscriptTracker | None = None) -> None:
        self.pause_detector = PauseDetector()
        self.has_paused_in_turn = False
        """Whether this turn has had a pause that the VAD did not report."""
        self.has_sound_since_request = False
        self._is_speaking = False
        self._awaits_response = False
        self._tracker = tracker
        self._transcribe: Callable[[], Awaitable[None]] | None = getattr(stt, "transcribe_early", None)
        # Without a tracker, the response to an early Finalize could be taken for the complete turn.
        if tracker:
            with try_enable(Optimization.EARLY_FINALIZE):
                self._transcribe = compat.create_finalize_sender(stt)
        stt.add_event_handler("on_after_process_frame", self._on_frame)

    @property
    def slack_s(self) -> float:
        """How much input audio can be delayed without delaying a transcript or a response."""
        if self._is_speaking:
            # The service must have received the audio before the request.
            return self.pause_detector.slack_s - _MIN_PAUSE_S
        return 0.0 if self._awaits_response else math.inf

    async def _on_frame(self, _: STTService, frame: Frame) -> None:
        if isinstance(frame, InputAudioRawFrame):
            self.pause_detector.process_audio(
                frame.audio, frame.sample_rate * frame.num_channels, self._is_speaking
            )
            if self._is_speaking and not self.pause_detector.is_paused:
                self.has_sound_since_request = True
                if self._tracker:
                    self._tracker.open_speech()
            elif self._is_speaking and self.has_sound_since_request:
                await self._request_transcript()
        elif isinstance(frame, VADUserStartedSpeakingFrame):
            self._is_speaking = True
            self.has_sound_since_request = True
        elif isinstance(frame, VADUserStoppedSpeakingFrame):
            self._is_speaking = False
            self._awaits_response = True
            self.has_sound_since_request = False  # Pipecat has just made its own request.
        elif isinstance(frame, BotStartedSpeakingFrame):
            self._awaits_response = False

    async def _request_transcript(self) -> None:
        self.has_sound_since_request = False
        self.has_paused_in_turn = True
        if self._tracker:
            self._tracker.close_speech(_MIN_PAUSE_S)
        if self._transcribe:
            await self._transcribe()
