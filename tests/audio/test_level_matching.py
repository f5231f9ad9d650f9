import numpy as np
import pytest

from turntape.audio.speech_detection import SpeechDetector
from turntape.caller.speech import resample
from turntape.testing import LINES, RATE, Speech, speak

CALL = sum((speak(text) + Speech.silence(2) for text in LINES[:5]), Speech.silence(1))


def measure_levels_db(speech, end_s, gain=1.0):
    """Return what the call page reports: whole dB for each 10 ms of the 10 s before `end_s`."""
    samples = gain * speech.samples[: round(end_s * RATE)][-10 * RATE :]
    hops = samples[len(samples) % 480 :].reshape(-1, 480)
    return np.rint(10 * np.log10((hops**2).mean(axis=1) + 1)).tolist()


def record_levels(speech, sample_rate=16000):
    detector = SpeechDetector(sample_rate)
    list(detector.process(resample(speech.samples, RATE, sample_rate)))
    return detector.levels


@pytest.mark.parametrize("sample_rate", [8000, 16000])
@pytest.mark.parametrize("lag_s", [0.153, 0.6, 2.507])
@pytest.mark.parametrize("gain", [0.2, 1.0])
def test_reported_levels_are_located_to_a_few_milliseconds(sample_rate, lag_s, gain):
    end_s = CALL.duration_s - lag_s
    levels = record_levels(CALL.with_noise(-50), sample_rate)
    assert levels.find_end_s(measure_levels_db(CALL, end_s, gain)) == pytest.approx(end_s, abs=0.004)


def test_levels_early_in_a_call_are_located():
    speech = Speech.silence(0.3) + speak(LINES[0]) + Speech.silence(1)
    assert record_levels(speech).find_end_s(measure_levels_db(speech, 2.0)) == pytest.approx(2.0, abs=0.004)


def test_unrelated_levels_match_nothing():
    assert record_levels(CALL).find_end_s(np.random.default_rng(0).integers(0, 90, 1000).tolist()) is None


def test_silence_on_either_side_matches_nothing():
    assert record_levels(CALL).find_end_s([0] * 1000) is None
    assert record_levels(Speech.silence(15)).find_end_s(measure_levels_db(CALL, 12)) is None
