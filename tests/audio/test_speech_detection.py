import numpy as np
import pytest
from support import real_speech

from turntape.audio.speech_detection import (
    DECISION_DELAY_S,
    SpeechDetector,
    SpeechSegment,
    detect_speech,
    select_foreground,
)
from turntape.caller.speech import find_sound_span, resample
from turntape.testing import LINES, RATE, Speech, speak

TARGET_MEDIAN_S = 0.035
TARGET_P90_S = 0.12
QUESTION = Speech.silence(2) + speak("What is your name?") + Speech.silence(2)
END_S = QUESTION.words[-1].end_s


def detect_words(samples, sample_rate=16000):
    return select_foreground(detect_speech(resample(samples, RATE, sample_rate), sample_rate))


def label_last_word(speech):
    return real_speech.Recording(speech, [(speech.words[-1].start_s, speech.words[-1].end_s)])


def assert_within_target(recordings, sample_rate):
    errors_s = np.concatenate(
        [real_speech.measure_end_errors_s(recording, sample_rate) for recording in recordings]
    )
    median_s, p90_s = np.percentile(np.abs(errors_s), [50, 90])
    assert median_s <= TARGET_MEDIAN_S
    assert p90_s <= TARGET_P90_S


@pytest.mark.parametrize("sample_rate", [8000, 16000, 44100, 48000])
def test_real_questions_at_each_sample_rate(shared_data, sample_rate):
    assert_within_target(real_speech.load_question_recordings(shared_data), sample_rate)


@pytest.mark.parametrize("gain", [0.125, 4])
def test_real_questions_at_other_levels(shared_data, gain):
    recordings = real_speech.load_question_recordings(shared_data)
    scaled = [
        real_speech.Recording(real_speech.mix_noise(recording.speech, gain=gain), recording.spans)
        for recording in recordings
    ]
    assert_within_target(scaled, 16000)


@pytest.mark.parametrize(("kind", "snr_db"), [("room", 10), ("white", 25)])
def test_real_questions_in_added_noise(shared_data, kind, snr_db):
    random = np.random.default_rng(0)
    recordings = real_speech.load_question_recordings(shared_data)
    noisy = [real_speech.add_noise(shared_data, recording, kind, snr_db, random) for recording in recordings]
    assert_within_target(noisy, 16000)


def test_real_questions_between_digital_silence(shared_data):
    padded = [
        Speech.silence(4) + question + Speech.silence(1)
        for question in real_speech.load_questions(shared_data)
    ]
    assert_within_target([label_last_word(speech) for speech in padded], 16000)


def test_real_phone_calls(shared_data):
    assert_within_target(real_speech.load_phone_recordings(shared_data, slice(1, None, 2)), 8000)


@pytest.mark.parametrize("sample_rate", [8000, 16000, 22050, 48000])
@pytest.mark.parametrize("text", LINES)
def test_final_consonants_are_kept_at_each_sample_rate(text, sample_rate):
    speech = Speech.silence(1) + speak(text) + Speech.silence(1)
    segments = detect_words(speech.samples, sample_rate)
    assert segments[0].start_s == pytest.approx(find_sound_span(speech.samples)[0], abs=0.04)
    assert segments[-1].end_s == pytest.approx(speech.words[-1].end_s, abs=0.04)


def make_noise(kind, rms, seed=0):
    time_s = np.arange(len(QUESTION.samples)) / RATE
    white = np.random.default_rng(seed).normal(size=len(time_s))
    noise = {
        "hiss": white,
        "rumble": np.convolve(white, np.hanning(RATE // 100), "same"),
        "hum": sum(np.sin(2 * np.pi * 50 * harmonic * time_s) / harmonic for harmonic in (1, 2, 3, 5, 7)),
    }[kind]
    return rms * noise / noise.std()


@pytest.mark.parametrize(("kind", "rms"), [("hiss", 30), ("hiss", 300), ("rumble", 600), ("hum", 600)])
def test_steady_noise_does_not_move_the_end(kind, rms):
    noises = [make_noise(kind, rms, seed) + 900 for seed in range(10)]  # With a DC offset.
    ends_s = [detect_words(real_speech.mix_noise(QUESTION, noise).samples)[-1].end_s for noise in noises]
    # The clip fades for 30 ms after its labelled end.
    assert END_S - TARGET_MEDIAN_S <= np.median(ends_s) <= END_S + 0.03 + TARGET_MEDIAN_S
    assert ends_s == pytest.approx([END_S] * len(noises), abs=TARGET_P90_S)


@pytest.mark.parametrize(("kind", "rms"), [("hiss", 100), ("hiss", 700), ("hum", 600)])
def test_steady_noise_alone_is_not_speech(kind, rms):
    samples = resample(make_noise(kind, rms).astype(np.int16), RATE, 16000)
    assert [segment for segment in detect_speech(samples, 16000) if segment.voiced] == []


def test_noise_that_starts_mid_call_is_learned():
    start = QUESTION.with_noise(-70)
    calls = [start + (Speech.silence(3) + QUESTION).with_noise(-45, seed) for seed in range(10)]
    assert_within_target([label_last_word(call) for call in calls], 16000)


def test_click_after_speech_is_ignored():
    samples = QUESTION.with_noise(-60).samples.copy()
    samples[round((END_S + 0.4) * RATE) :][:48] = 20000
    assert detect_speech(samples, RATE)[-1].end_s == pytest.approx(END_S, abs=0.04)


def test_cough_is_not_voiced():
    burst = np.convolve(np.random.default_rng(0).normal(0, 3000, RATE // 4), np.ones(18) / 4, "same")
    speech = speak("What is your name?") + Speech.silence(0.3) + Speech(burst.astype(np.int16))
    assert [segment.voiced for segment in detect_speech(speech.samples, RATE)] == [True, False]


def test_distant_voice_is_not_foreground():
    distant = real_speech.mix_noise(speak("Tell me a long story."), gain=0.05)
    samples = (QUESTION + Speech.silence(1) + distant).samples
    assert len(detect_speech(samples, RATE)) > 1
    assert detect_words(samples)[-1].end_s == pytest.approx(END_S, abs=0.04)


@pytest.mark.parametrize("block_size", [7, 160, 3001, 40000])
def test_streaming_reports_each_end_within_the_decision_delay(block_size):
    samples = resample(QUESTION.with_noise(-55).samples, RATE, 16000)
    detector = SpeechDetector(16000)
    reported = [
        (result, offset / 16000)
        for offset in range(0, len(samples), block_size)
        for result in detector.process(samples[offset : offset + block_size])
        if isinstance(result, SpeechSegment)
    ]
    ((segment, consumed_before_s),) = reported
    assert segment.end_s == pytest.approx(END_S, abs=0.04)
    assert consumed_before_s <= segment.end_s + DECISION_DELAY_S


@pytest.mark.parametrize("sample_count", [0, 1, 16000])
def test_empty_or_silent_input_has_no_segments(sample_count):
    assert detect_speech(np.zeros(sample_count, np.int16), 16000) == []
