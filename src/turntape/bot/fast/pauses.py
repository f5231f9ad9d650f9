"""Detects a pause from the audio level, before the VAD reports the end of speech."""

import math
from collections import deque

import numpy as np

_BLOCK_S = 0.01
# Each threshold is (dB below the caller's voice, minimum duration). A word can contain a silence, such as the
# stop before a final "t", but a deeper silence is distinguishable sooner. In loud noise, only the VAD
# applies.
_PAUSE_THRESHOLDS = ((48, 0.06), (42, 0.16), (36, 0.20))
# There is no pause while a consonant may still follow the last vowel.
_AFTER_VOWEL_THRESHOLD = (10, 0.16)
_VOICELESS_THRESHOLD = (18, 0.12)
_VOICE_DECAY_DB_PER_BLOCK = 0.03  # So that one shout does not set the level for the rest of the call.
_BLOCKS_BEFORE_VAD = 30


class PauseDetector:
    def __init__(self) -> None:
        self._voice_db: float | None = None
        self._recent_levels_db: deque[float] = deque(maxlen=_BLOCKS_BEFORE_VAD)
        self._quiet_s = {
            depth_db: 0.0
            for depth_db, _ in (*_PAUSE_THRESHOLDS, _AFTER_VOWEL_THRESHOLD, _VOICELESS_THRESHOLD)
        }
        self._was_silent = False

    @property
    def is_paused(self) -> bool:
        return self._is_quiet(*_AFTER_VOWEL_THRESHOLD) and any(
            self._is_quiet(*threshold) for threshold in _PAUSE_THRESHOLDS
        )

    @property
    def slack_s(self) -> float:
        """The duration of further audio that cannot complete a pause, regardless of its content."""
        depth_db, duration_s = _AFTER_VOWEL_THRESHOLD
        return duration_s - self._quiet_s[depth_db]

    @property
    def has_resumed(self) -> bool:
        """True if a silence has been followed by a sound about as loud as the caller's voice."""
        return self._was_silent and not self._is_quiet(*_VOICELESS_THRESHOLD)

    def process_audio(self, pcm: bytes, samples_per_s: int, is_speaking: bool) -> None:
        """Process 16-bit `pcm`. `is_speaking` is the VAD's state."""
        samples = np.frombuffer(pcm, np.int16).astype(np.float32)
        block_size = round(samples_per_s * _BLOCK_S)
        for start in range(0, len(samples), block_size):
            block = samples[start : start + block_size]
            level_db = 10 * math.log10(float(block @ block) / len(block) + 1e-3)
            self._process_block(level_db, len(block) / samples_per_s, is_speaking)

    def _process_block(self, level_db: float, duration_s: float, is_speaking: bool) -> None:
        self._recent_levels_db.append(level_db)
        if is_speaking:
            self._voice_db = max(*self._recent_levels_db, (self._voice_db or 0) - _VOICE_DECAY_DB_PER_BLOCK)
        if self._voice_db is None:
            return
        for depth_db, quiet_s in self._quiet_s.items():
            self._quiet_s[depth_db] = quiet_s + duration_s if level_db < self._voice_db - depth_db else 0.0
        self._was_silent = self._is_quiet(*_VOICELESS_THRESHOLD) or (self._was_silent and not is_speaking)

    def _is_quiet(self, depth_db: int, duration_s: float) -> bool:
        return self._quiet_s[depth_db] > duration_s - _BLOCK_S / 2
