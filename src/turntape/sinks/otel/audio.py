"""Uploads each turn's audio to Langfuse, where it can be played in the turn's trace."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import override

from turntape.audio.wav import encode_wav
from turntape.sinks.otel.deliveries import DeliveryLog
from turntape.sinks.otel.destinations import Destination, SpanDestination
from turntape.tracing.langfuse import LangfuseProject
from turntape.tracing.spans import SpanData, get_span_id
from turntape.turns.records import Audio, Turn

MAX_CLIP_S = 300
_FRAME_BYTES = 4

# Returns a turn's audio as a WAV file, or None if it has none.
type AudioSource = Callable[[Turn], bytes | None]


class AudioDestination(Destination):
    """Sends the audio in a separate span, so that a slow upload does not delay the trace."""

    def __init__(
        self, project: LangfuseProject, spans: SpanDestination, read_audio: AudioSource = lambda _: None
    ) -> None:
        self.name = f"{spans.name}-audio"
        self._project = project
        self._spans = spans
        self._read_audio = read_audio

    def with_audio_source(self, read_audio: AudioSource) -> AudioDestination:
        return AudioDestination(self._project, self._spans, read_audio)

    @override
    def send(self, turns: Sequence[Turn], delivery_log: DeliveryLog) -> None:
        for turn in delivery_log.filter_undelivered(turns):
            wav = self._read_audio(turn)
            if not wav:
                continue
            media_token = self._project.upload_wav(wav, turn.trace_id, get_span_id(turn, "audio").hex())
            span = SpanData(
                key="audio",
                kind="span",
                name="audio",
                input="Caller left, bot right",
                output=media_token,
                start=turn.turn_start_time,
                end=turn.turn_end_time,
            )
            self._spans.exporter.export(self._spans.encoder.encode_spans(turn, [span]))
            delivery_log.mark_delivered([turn])


class AudioBuffer:
    """The audio of a live call that the next turn's clip may include."""

    def __init__(self) -> None:
        self._chunks: deque[Audio] = deque()

    def add(self, audio: Audio) -> None:
        self._chunks.append(audio)
        self._discard_before(audio.first_sample - MAX_CLIP_S * audio.sample_rate)

    def read_turn_audio(self, turn: Turn) -> bytes | None:
        """Return the turn's clip as a WAV file, or None if it is silent, as it is while paused."""
        if not self._chunks:
            return None
        sample_rate = self._chunks[0].sample_rate
        start_sample, end_sample = get_clip_range(turn, sample_rate)
        self._discard_before(start_sample)
        pcm = bytearray((end_sample - start_sample) * _FRAME_BYTES)
        for chunk in self._chunks:
            offset = (chunk.first_sample - start_sample) * _FRAME_BYTES
            overlap = chunk.pcm[max(0, -offset) : max(0, len(pcm) - offset)]
            start = max(0, offset)
            pcm[start : start + len(overlap)] = overlap
        if not pcm.strip(b"\0"):
            return None
        return encode_wav(bytes(pcm), sample_rate, channel_count=2)

    def _discard_before(self, sample: int) -> None:
        while len(self._chunks) > 1 and self._chunks[1].first_sample <= sample:
            self._chunks.popleft()


def get_clip_range(turn: Turn, sample_rate: int) -> tuple[int, int]:
    """Return the start and end sample of a turn's clip, which is at most its last `MAX_CLIP_S`."""
    start_s = max(turn.audio_start_s, turn.audio_end_s - MAX_CLIP_S, 0.0)
    end_s = max(start_s, turn.audio_end_s)
    return round(start_s * sample_rate), round(end_s * sample_rate)
