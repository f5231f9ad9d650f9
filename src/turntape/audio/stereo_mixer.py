"""Mixes both channels of a call into a stereo recording, and detects where their sounds start and stop."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import soxr

from turntape.audio.alignment import InputTrack, OutputTrack, convert_to_mono
from turntape.audio.echo import EchoEstimator
from turntape.audio.output_detection import BotSoundDetector
from turntape.audio.spectrum import HOPS_PER_SECOND, Samples, get_hop_peaks
from turntape.audio.speech_detection import DECISION_DELAY_S, SpeechDetector, SpeechSegment, SpeechStart
from turntape.core import events as ev

_JITTER_BUFFER_S = 0.25  # Audio is buffered this long, since later frames determine its offset.
_REPORT_DELAY_S = 0.2  # A report can arrive before the audio that it describes. At most DECISION_DELAY_S.


class AudioChunk(NamedTuple):
    at_s: float
    pcm: bytes
    sample_rate: int
    channel_count: int


class LevelReport(NamedTuple):
    """A client's microphone levels, which end `after_s` before it heard the first sound of a reply."""

    at_s: float
    report_id: int
    levels_db: Sequence[float]
    after_s: float


class _OutputChunk(NamedTuple):
    start_s: float
    samples: Samples
    is_background: bool


class StereoMixer:
    """Writes the caller on the left channel and the bot on the right, at the higher of their sample rates."""

    def __init__(self, input_rate: int, output_rate: int) -> None:
        self.rate = max(input_rate, output_rate)
        self._sample_rates = (input_rate, output_rate)
        self._next_hop = 0
        # A room can have several callers, each with a separate stream.
        self._input_tracks: dict[str | None, InputTrack] = {}
        self._output_track = OutputTrack(output_rate)
        self._speech_detector = SpeechDetector(input_rate)
        self._echo_estimator = EchoEstimator()
        self._reports: deque[LevelReport] = deque()
        self._bot_sound_detector = BotSoundDetector(output_rate)
        self._pending_output: deque[_OutputChunk] = deque()
        self._events: list[ev.Event] = []
        self._resamplers = [
            soxr.ResampleStream(rate, self.rate, 1, "float32", "MQ") if rate != self.rate else None
            for rate in self._sample_rates
        ]
        self._channel_buffers = [np.zeros(0, np.int16), np.zeros(0, np.int16)]

    @property
    def settled_s(self) -> float:
        """The time before which every sound event has been returned."""
        return self._next_hop / HOPS_PER_SECOND - DECISION_DELAY_S

    @property
    def late_frame_count(self) -> int:
        return sum(track.late_frame_count for track in self._input_tracks.values())

    def hear(self, chunk: AudioChunk, source: str | None = None) -> None:
        """Add input audio from the participant `source`."""
        rate = self._sample_rates[0]
        if source not in self._input_tracks:
            self._input_tracks[source] = InputTrack(rate, self._next_hop * rate // HOPS_PER_SECOND)
        self._input_tracks[source].add_chunk(
            chunk.at_s, convert_to_mono(chunk.pcm, chunk.channel_count, chunk.sample_rate, rate)
        )

    def play(self, chunk: AudioChunk, not_before_s: float, background: bool = False) -> None:
        """Add output audio of a playback that started at `not_before_s`."""
        samples = convert_to_mono(
            chunk.pcm, chunk.channel_count, chunk.sample_rate, self._output_track.sample_rate
        )
        start_s = self._output_track.add_chunk(chunk.at_s, not_before_s, samples)
        self._pending_output.append(_OutputChunk(start_s, samples, background))

    def add_level_report(self, report: LevelReport) -> None:
        self._reports.append(report)

    def cut(self, at_s: float) -> None:
        """Discard the output after an interruption at `at_s`: it was sent early but never played."""
        self._output_track.truncate(at_s)
        self._pending_output = deque(
            _OutputChunk(
                start_s, samples[: round((at_s - start_s) * self._output_track.sample_rate)], background
            )
            for start_s, samples, background in self._pending_output
            if start_s < at_s
        )

    def advance(self, now_s: float, *, last: bool = False) -> tuple[bytes, list[ev.Event]]:
        """Return the next stereo PCM and the new sound events. `last` flushes all buffered audio."""
        stall_flags = [track.is_stalled(now_s) for track in self._input_tracks.values()]
        pcm = b""
        if last:
            now_s = max(
                [now_s, self._output_track.end_s, *(track.end_s for track in self._input_tracks.values())]
            )
        self._detect_bot_sounds(math.inf if last else now_s)
        if last or not (stall_flags and all(stall_flags)):
            until_hop = math.floor((now_s if last else now_s - _JITTER_BUFFER_S) * HOPS_PER_SECOND)
            # After a long pause of the process, catch up in steps that the noise estimate can hold.
            steps = range(self._next_hop + HOPS_PER_SECOND, until_hop, HOPS_PER_SECOND)
            hops = [*steps, until_hop] if until_hop > self._next_hop else []
            pcm = b"".join(self._mix_until(hop, last and hop == until_hop) for hop in hops)
        self._events += self._bot_sound_detector.detect_stop(
            math.inf if last else self._next_hop / HOPS_PER_SECOND
        )
        if last:
            self._match_reports(math.inf)
            self._add_caller_events(self._speech_detector.flush())
        events = self._events
        self._events = []
        return pcm, events

    def _detect_bot_sounds(self, until_s: float) -> None:
        """Detect sounds in the output up to `until_s`. Later output may still be discarded."""
        while self._pending_output and self._pending_output[0][0] < until_s:
            start_s, samples, background = self._pending_output.popleft()
            played_count = math.ceil(
                min(len(samples), (until_s - start_s) * self._output_track.sample_rate + 1)
            )
            if played_count < len(samples):
                remainder_s = start_s + played_count / self._output_track.sample_rate
                self._pending_output.appendleft(_OutputChunk(remainder_s, samples[played_count:], background))
            if background:
                self._bot_sound_detector.add_background(samples[:played_count])
            else:
                self._events += self._bot_sound_detector.process_audio(start_s, samples[:played_count])

    def _add_caller_events(self, results: Iterable[SpeechStart | SpeechSegment]) -> None:
        real_time_tracks = [track for track in self._input_tracks.values() if track.is_real_time]
        for result in results:
            if real_time_tracks and isinstance(result, SpeechSegment):
                sound = ev.CallerSound(
                    at_s=result.end_s,
                    start_s=result.start_s,
                    voiced=result.voiced,
                    peak_db=result.peak_db,
                    late_s=max(track.get_arrival_delay_s(result.end_s) for track in real_time_tracks),
                )
                self._events.append(sound)
            elif real_time_tracks:
                self._events.append(ev.CallerSoundStarted(at_s=result.start_s))

    def _match_reports(self, until_s: float) -> None:
        while self._reports and self._reports[0].at_s + _REPORT_DELAY_S <= until_s:
            report = self._reports.popleft()
            end_s = self._speech_detector.levels.find_end_s(report.levels_db)
            heard_s = None if end_s is None else end_s + report.after_s
            self._events.append(
                ev.CallerReported(at_s=report.at_s, report_id=report.report_id, heard_s=heard_s)
            )

    def _mix_until(self, until_hop: int, last: bool) -> bytes:
        input_rate, output_rate = self._sample_rates
        start_offset = self._next_hop * input_rate // HOPS_PER_SECOND
        end_offset = until_hop * input_rate // HOPS_PER_SECOND
        input_blocks = [track.read(end_offset) for track in self._input_tracks.values()]
        caller = (
            input_blocks[0]
            if len(input_blocks) == 1
            else _clip_to_int16(sum(input_blocks, np.zeros(end_offset - start_offset, np.int32)))
        )
        bot = self._output_track.read(until_hop * output_rate // HOPS_PER_SECOND)
        hop_count = until_hop - self._next_hop
        is_echo = self._echo_estimator.find_echo(
            get_hop_peaks(caller, hop_count), get_hop_peaks(bot, hop_count)
        )
        self._add_caller_events(self._speech_detector.process(caller, is_echo))
        self._next_hop = until_hop
        self._match_reports(until_hop / HOPS_PER_SECOND)

        for channel, (block, resampler) in enumerate(zip((caller, bot), self._resamplers, strict=True)):
            resampled = (
                _clip_to_int16(resampler.resample_chunk(block.astype(np.float32), last))
                if resampler
                else block
            )
            self._channel_buffers[channel] = np.concatenate((self._channel_buffers[channel], resampled))
        frame_count = min(map(len, self._channel_buffers))
        stereo = np.stack([channel[:frame_count] for channel in self._channel_buffers], axis=1)
        self._channel_buffers = [channel[frame_count:] for channel in self._channel_buffers]
        return stereo.tobytes()


def _clip_to_int16(samples: np.ndarray) -> Samples:
    clipped: Samples = samples.clip(-32768, 32767).astype(np.int16)
    return clipped
