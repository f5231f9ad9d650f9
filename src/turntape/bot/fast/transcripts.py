"""Tracks whether Deepgram Nova's final transcripts cover all of the caller's speech.

Nova sends a final at nearly every pause, and may then ignore the Finalize that follows. Pipecat treats
only the response to Finalize as complete, and otherwise ends the turn after a fixed timeout. That is too
late if the last final has arrived, and too early if only an earlier one has.
"""

import time
from collections import deque

import numpy as np
from numpy.typing import NDArray
from pipecat.frames.frames import (
    Frame,
    InterimTranscriptionFrame,
    TranscriptionFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.services.stt_service import STTService

from turntape.bot.fast import compat

_BLOCK_S = 0.01
_HISTORY_S = 4
_VOICE_BAND_HZ = (200, 3400)
_VOICE_RANGE_DB = 30  # Below the loudest block.
_NOISE_MARGIN_DB = 10
_MIN_VOICE_RANGE_DB = 20  # With less above the noise, a soft word cannot be detected by its level.
_MIN_WORD_S = 0.08
_MAX_VAD_LAG_S = 0.2  # From the end of a word to the end of speech that the VAD reports.
# Deepgram answers a Finalize that finds "a noticeable amount of audio", and gives no figure.
_ANSWERED_AUDIO_S = 0.5
_MIN_TIMEOUT_S = 0.15
_MAX_TIMEOUT_S = 1.5
_LATENCY_MARGIN = 1.25
_LATENCY_SAMPLE_COUNT = 8


class TranscriptTracker:
    """Runs in the STT service's tasks. Offsets are seconds of audio sent to the service."""

    def __init__(self, stt: STTService) -> None:
        self._stt = stt
        self._history = bytearray()
        self._send_times: deque[tuple[float, float]] = deque(maxlen=round(_HISTORY_S / _BLOCK_S))
        self._latencies_s = deque([0.0], maxlen=_LATENCY_SAMPLE_COUNT)
        self._is_speech_open = False
        self._has_interim = False
        self._pushed_frame_id = 0
        self._received_frame_id = 0
        self._transcribed_s = 0.0
        self._speech_end_s = 0.0
        self._voice_offsets_s: NDArray[np.float64] = np.zeros(0)
        self._finalize_offset_s = 0.0
        self._finalize_time = 0.0
        self._stream = compat.DeepgramStream(stt, self._on_audio, self._on_final)
        stt.add_event_handler("on_after_process_frame", self._on_processed_frame)
        stt.add_event_handler("on_before_push_frame", self._on_pushed_frame)

    def open_speech(self) -> None:
        """Record that the caller is speaking."""
        self._is_speech_open = True

    def close_speech(self, silence_s: float) -> None:
        """Record that Finalize is sent now, `silence_s` after the end of speech."""
        self._is_speech_open = False
        self._finalize_offset_s = self._stream.sent_s
        self._finalize_time = time.monotonic()
        self._speech_end_s = self._stream.sent_s - silence_s
        samples = np.frombuffer(bytes(self._history), np.int16)[:: self._stream.channel_count]
        ages_s = _find_voice_blocks(samples, self._stt.sample_rate, silence_s)
        self._voice_offsets_s = self._stream.sent_s - ages_s

    def acknowledge_transcript(self, frame: TranscriptionFrame) -> None:
        """Record that `frame` has reached the user aggregator."""
        self._received_frame_id = max(self._received_frame_id, frame.id)

    def is_complete(self) -> bool:
        """True if the aggregator has every final, and the audio after them cannot contain a word."""
        if self._is_speech_open or self._has_interim or self._received_frame_id < self._pushed_frame_id:
            return False
        voice_s = _BLOCK_S * np.count_nonzero(self._voice_offsets_s > self._transcribed_s)
        return bool(voice_s < _MIN_WORD_S) and self._speech_end_s - self._transcribed_s < _MAX_VAD_LAG_S

    def has_timed_out(self) -> bool:
        """True once a final for the remaining audio is no longer expected."""
        if self._is_speech_open:
            return False
        timeout_s = _MAX_TIMEOUT_S
        if not self._has_interim and self._finalize_offset_s - self._transcribed_s < _ANSWERED_AUDIO_S:
            # Finalize may be ignored. A word in this audio gets a final within the service's usual latency.
            timeout_s = min(timeout_s, max(_MIN_TIMEOUT_S, _LATENCY_MARGIN * max(self._latencies_s)))
        return time.monotonic() - self._finalize_time > timeout_s

    def _on_audio(self, audio: bytes) -> None:
        self._send_times.append((self._stream.sent_s, time.monotonic()))
        self._history += audio
        del self._history[: -_HISTORY_S * 2 * self._stream.channel_count * self._stt.sample_rate]

    def _on_final(self, end_s: float) -> None:
        self._transcribed_s = end_s
        self._has_interim = False
        now = time.monotonic()
        send_time = next((sent for offset_s, sent in self._send_times if offset_s > end_s - _BLOCK_S), now)
        self._latencies_s.append(now - send_time)

    def _on_processed_frame(self, _: STTService, frame: Frame) -> None:
        if isinstance(frame, VADUserStartedSpeakingFrame):
            self.open_speech()
        elif isinstance(frame, VADUserStoppedSpeakingFrame):
            self.close_speech(frame.stop_secs)

    def _on_pushed_frame(self, _: STTService, frame: Frame) -> None:
        if isinstance(frame, TranscriptionFrame):
            self._pushed_frame_id = frame.id
        elif isinstance(frame, InterimTranscriptionFrame):
            self._has_interim = True


def _find_voice_blocks(samples: NDArray[np.int16], sample_rate: int, silence_s: float) -> NDArray[np.float64]:
    """Return the time from the middle of each block that may contain voice to the end of `samples`."""
    block_size = round(_BLOCK_S * sample_rate)
    if not 0 < block_size <= len(samples):
        return np.zeros(0)
    blocks = samples[len(samples) % block_size :].reshape(-1, block_size)
    ages_s: NDArray[np.float64] = (np.arange(len(blocks))[::-1] + 0.5) * _BLOCK_S
    low_bin, high_bin = (round(frequency_hz * _BLOCK_S) for frequency_hz in _VOICE_BAND_HZ)
    spectra = np.fft.rfft(blocks * np.hanning(block_size))[:, low_bin : high_bin + 1]
    levels_db = 10 * np.log10((np.abs(spectra) ** 2).sum(axis=1) + 1)
    threshold_db = max(levels_db.max() - _VOICE_RANGE_DB, np.percentile(levels_db, 3) + _NOISE_MARGIN_DB)
    if levels_db.max() - threshold_db < _MIN_VOICE_RANGE_DB:
        return ages_s[ages_s > silence_s]
    return np.extract(levels_db > threshold_db, ages_s)
