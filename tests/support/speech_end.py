"""Compares a stored turn's timing with the call's WAV."""

import pytest

# The recorder ends speech at the end of the last word, in 10 ms hops. On the recorded LINES, that is this far
# from the last sample above -40 dBFS, where `Tape` ends it.
MIN_SPEECH_END_OFFSET_S = -0.025
MAX_SPEECH_END_OFFSET_S = 0.04


def assert_server_gap_matches_wav(turn, exchange):
    """Check both ends of `server_gap_s` in the row `turn` against `exchange`, which is from the WAV."""
    assert MIN_SPEECH_END_OFFSET_S <= turn["caller_end_s"] - exchange.end_s <= MAX_SPEECH_END_OFFSET_S
    assert exchange.reply_start_s - turn["caller_end_s"] == pytest.approx(turn["server_gap_s"], abs=0.02)
