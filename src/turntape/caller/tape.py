"""Both channels of a call on one clock, and the latencies measured in them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import soundfile

from turntape.caller.speech import RATE, Samples, Speech, find_audible_indices, find_speech_in_noise

Span = tuple[float, float]


@dataclass(frozen=True)
class Exchange:
    """An utterance and its reply, each from first sound to last, in seconds on the caller's clock."""

    text: str
    start_s: float
    end_s: float
    reply_start_s: float | None
    reply_end_s: float | None
    talked_over: bool = False  # The bot began to speak before the caller had finished.

    @property
    def latency_s(self) -> float | None:
        """The time from the utterance's end to the reply's start, or None if no reply followed."""
        return None if self.reply_start_s is None else self.reply_start_s - self.end_s


class Track:
    """One channel's audio, and its intervals of sound."""

    MIN_PAUSE_S = 0.25  # A shorter silence does not end an interval.

    def __init__(self, samples: Samples | None = None) -> None:
        self.sounds: list[Span] = []
        self._audio = bytearray()
        if samples is not None:
            self.write_samples(0, samples)

    @property
    def samples(self) -> Samples:
        return np.frombuffer(bytes(self._audio), np.int16)

    def write_samples(self, position: int, samples: Samples) -> None:
        """Write `samples` at sample `position`, replacing everything from there on."""
        self._audio += bytes(max(0, 2 * position - len(self._audio)))
        self._audio[2 * position :] = samples.tobytes()
        if not len(audible_indices := find_audible_indices(samples)):
            return
        for run in np.split(
            audible_indices, np.flatnonzero(np.diff(audible_indices) > self.MIN_PAUSE_S * RATE) + 1
        ):
            start_s = (position + int(run[0])) / RATE
            end_s = (position + int(run[-1]) + 1) / RATE
            if self.sounds and start_s - self.sounds[-1][1] < self.MIN_PAUSE_S:
                start_s = self.sounds.pop()[0]
            self.sounds.append((start_s, end_s))

    def exchange(self, text: str, utterance: Span, until_s: float = float("inf")) -> Exchange:
        """Return the exchange that consists of `utterance` and this channel's sound before `until_s`."""
        start_s, end_s = utterance
        reply = [sound for sound in self.sounds if end_s <= sound[0] < until_s]
        talked_over = any(start_s < sound_start_s < end_s for sound_start_s, _ in self.sounds)
        if not reply:
            return Exchange(text, start_s, end_s, None, None, talked_over)
        return Exchange(text, start_s, end_s, reply[0][0], reply[-1][1], talked_over)


@dataclass(frozen=True)
class Tape:
    """A stereo recording of a call."""

    caller: Track
    bot: Track

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read a stereo file that has the caller on the left channel."""
        return cls(*(Track(Speech.read(path, channel=channel).samples) for channel in (0, 1)))

    def write(self, path: str | Path) -> None:
        channels = self.caller.samples, self.bot.samples
        length = max(map(len, channels))
        padded = [np.pad(channel, (0, length - len(channel))) for channel in channels]
        soundfile.write(path, np.stack(padded, 1), RATE)

    def exchanges(self, pause_s: float = 1.0) -> list[Exchange]:
        """Return an exchange per utterance. A pause under `pause_s` with no bot audio does not end one."""
        utterances: list[Span] = []
        for start_s, end_s in find_speech_in_noise(self.caller.samples) or self.caller.sounds:
            is_short_pause = utterances and start_s - utterances[-1][1] < pause_s
            if is_short_pause and not any(
                utterances[-1][1] <= sound[0] < start_s for sound in self.bot.sounds
            ):
                start_s = utterances.pop()[0]
            utterances.append((start_s, end_s))
        next_starts_s = [start_s for start_s, _ in utterances[1:]] + [float("inf")]
        return [
            self.bot.exchange("", span, until_s)
            for span, until_s in zip(utterances, next_starts_s, strict=False)
        ]
