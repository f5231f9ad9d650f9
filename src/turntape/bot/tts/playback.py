"""A TTS service whose text frames, and so the LLM's history, cover only audio that was played."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pipecat.frames.frames import (
    AggregatedTextProgressFrame,
    ErrorFrame,
    Frame,
    InterruptionFrame,
    TTSAudioRawFrame,
    TTSStoppedFrame,
    TTSTextFrame,
)
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.tts_service import TTSService
from pipecat.utils.context.word_timestamp_tracker import WordTimestamp
from pipecat.utils.time import seconds_to_nanoseconds

from turntape.bot.fast import compat
from turntape.bot.tts.errors import Cause, SynthesisError

_OFFSET_TOLERANCE_S = 0.005  # Providers round their word times.


@dataclass
class _Playback:
    """The schedule of one audio context. Offsets are seconds into its audio."""

    start_time: float | None = None
    audio_s: float = 0.0
    underruns: list[tuple[float, float]] = field(default_factory=list)  # Offset and duration.
    pending_words: list[WordTimestamp] = field(default_factory=list)
    error: SynthesisError | None = None

    def take_words(self, *, is_final: bool) -> list[WordTimestamp]:
        """Return the pending words whose audio has arrived, each delayed by the underruns before it."""
        words = []
        while self.pending_words:
            offset_s = self.pending_words[0].timestamp + _OFFSET_TOLERANCE_S
            if offset_s >= self.audio_s and not is_final:
                break
            word = self.pending_words.pop(0)
            delay_s = sum(duration_s for start_s, duration_s in self.underruns if start_s <= offset_s)
            words.append(_delay_word(word, delay_s))
        return words


def _delay_word(word: WordTimestamp, delay_s: float) -> WordTimestamp:
    times: dict[str, Any] = {"timestamp": word.timestamp + delay_s}
    if (end_s := getattr(word, "end", None)) is not None:  # Pipecat 1.15 has no end times.
        times["end"] = end_s + delay_s
    return replace(word, **times)


class PlaybackSyncedTTSService(compat.TTSServiceHooks, TTSService):
    """Pipecat assumes that a context plays with no gap and that all its text is spoken. This does not."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._playbacks: dict[str, _Playback] = {}
        self._playback_end_time = 0.0
        self._discarded_context_id: str | None = None

    def is_awaiting_audio(self, context_id: str) -> bool:
        """Return True if the provider has text of `context_id` that it is known not to have spoken."""
        return False

    def has_failed(self, context_id: str) -> bool:
        playback = self._playbacks.get(context_id)
        return playback is not None and playback.error is not None

    async def report_error(self, error: SynthesisError, context_ids: list[str]) -> None:
        """Report `error`, and keep the unspoken text of `context_ids` out of the history."""
        for context_id in context_ids:
            if playback := self._playbacks.get(context_id):
                playback.error = error
        if self.is_usable:
            await self.stop_all_metrics()  # type: ignore[no-untyped-call]
            await self.push_error(str(error), error, force_treat_as_permanent=error.cause.is_permanent)

    def get_played_s(self) -> float:
        """Return how much of the active context's audio has been played. It is negative while queued."""
        playback = self._get_active_playback()
        unplayed_s = max(0.0, self._playback_end_time - time.monotonic())
        return playback.audio_s - unplayed_s if playback else 0.0

    def keep_context_alive(self, context_id: str) -> None:
        """Restart the timeout after which Pipecat ends a context that receives nothing."""
        compat.refresh_audio_context(self, context_id)

    async def end_context(self, context_id: str) -> None:
        """End a context for which the provider will send no final message."""
        if self.audio_context_available(context_id):
            await self.append_to_audio_context(context_id, TTSStoppedFrame(context_id=context_id))
            await self.remove_audio_context(context_id)

    async def create_audio_context(self, context_id: str) -> None:
        self._playbacks[context_id] = _Playback()
        await super().create_audio_context(context_id)

    async def append_to_audio_context(
        self, context_id: str | None, frame: Frame | WordTimestamp | None
    ) -> None:
        playback = self._playbacks.get(context_id or "")
        items: list[Frame | WordTimestamp | None] = [frame]
        if playback is None:
            pass
        elif isinstance(frame, WordTimestamp):
            playback.pending_words.append(frame)
            items = [*playback.take_words(is_final=False)]
        elif isinstance(frame, TTSAudioRawFrame):
            self._schedule_audio(playback, frame.num_frames / frame.sample_rate)
            items += playback.take_words(is_final=False)
        elif (frame is None or isinstance(frame, TTSStoppedFrame)) and not playback.error:
            items = [*playback.take_words(is_final=True), frame]
        for item in items:
            await super().append_to_audio_context(context_id, item)

    def _schedule_audio(self, playback: _Playback, duration_s: float) -> None:
        start_time = max(time.monotonic(), self._playback_end_time)
        if playback.start_time is None:
            playback.start_time = start_time
        elif start_time > self._playback_end_time:
            playback.underruns.append((playback.audio_s, start_time - self._playback_end_time))
        playback.audio_s += duration_s
        self._playback_end_time = start_time + duration_s

    async def start_word_timestamps(self) -> None:
        # Pipecat 1.15 starts a queued context's words at the start of the previous word, not at its end.
        playback = self._get_active_playback()
        if playback and playback.start_time and (wait_s := playback.start_time - time.monotonic()) > 0:
            start_pts = self.get_clock().get_time() + seconds_to_nanoseconds(wait_s)
            compat.delay_word_timestamps(self, start_pts)
        await super().start_word_timestamps()  # type: ignore[no-untyped-call]

    @contextmanager
    def wrap_untimed_text(self, context_id: str) -> Iterator[None]:
        """Discard the untimed text of a context whose audio is missing."""
        playback = self._playbacks.get(context_id)
        if playback and (playback.error or not playback.audio_s or self.is_awaiting_audio(context_id)):
            self._discarded_context_id = context_id
        try:
            yield
        finally:
            self._discarded_context_id = None

    async def push_frame(self, frame: Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM) -> None:
        if (
            self._discarded_context_id
            and isinstance(frame, TTSTextFrame | AggregatedTextProgressFrame)
            and frame.context_id == self._discarded_context_id
        ):
            return
        await super().push_frame(frame, direction)

    async def push_error_frame(self, error: ErrorFrame, force_treat_as_permanent: bool = False) -> None:
        """Give Pipecat's error for a context with no audio its cause, and report that cause only once."""
        playback = self._get_active_playback()
        if playback and error.exception is None and error.error.endswith("with no audio"):
            if playback.error and not force_treat_as_permanent:
                return
            if playback.error:
                error.error = f"{error.error}: {playback.error}"
            error.exception = playback.error or SynthesisError(Cause.NO_AUDIO, error.error)
        await super().push_error_frame(error, force_treat_as_permanent)

    def _get_active_playback(self) -> _Playback | None:
        return self._playbacks.get(self.get_active_audio_context_id() or "")

    def release_context(self, context_id: str) -> None:
        """Drop the state of a context that has completed, timed out or been interrupted."""
        self._playbacks.pop(context_id, None)

    async def on_audio_context_interrupted(self, context_id: str) -> None:
        self.release_context(context_id)
        await super().on_audio_context_interrupted(context_id)

    async def on_audio_context_completed(self, context_id: str) -> None:
        self.release_context(context_id)
        await super().on_audio_context_completed(context_id)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, InterruptionFrame) and not self._playbacks:
            self._playback_end_time = 0.0  # The transport drops its queued audio.
