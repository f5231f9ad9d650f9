import numpy as np
import pytest

from turntape.audio.stereo_mixer import AudioChunk, StereoMixer
from turntape.caller.speech import RATE, find_audible_indices, resample
from turntape.core import events as ev
from turntape.testing import speak

SAMPLE_RATE = 16000


def detect_caller_sounds(caller, bot=None):
    mixer = StereoMixer(SAMPLE_RATE, SAMPLE_RATE)
    events = []
    for start in range(0, len(caller) - 319, 320):
        now_s = (start + 320) / SAMPLE_RATE
        for channel, add_audio in ((caller, mixer.hear), (bot, lambda chunk: mixer.play(chunk, 0.0))):
            if channel is not None:
                pcm = np.clip(channel[start : start + 320], -32768, 32767).astype(np.int16).tobytes()
                add_audio(AudioChunk(now_s, pcm, SAMPLE_RATE, 1))
        if start % 3840 == 0:
            events += mixer.advance(now_s)[1]
    events += mixer.advance(len(caller) / SAMPLE_RATE, last=True)[1]
    return [sound for sound in events if isinstance(sound, ev.CallerSound)]


def synthesize_padded(text, before_s=1.0, after_s=1.0):
    samples = resample(speak(text).samples, RATE, SAMPLE_RATE).astype(float)
    return np.pad(samples, (round(before_s * SAMPLE_RATE), round(after_s * SAMPLE_RATE)))


def test_callers_sound_is_on_the_calls_clock():
    samples = synthesize_padded("What is your name?")
    assert detect_caller_sounds(samples)[-1].at_s == pytest.approx(
        find_audible_indices(samples)[-1] / SAMPLE_RATE, abs=0.02
    )


@pytest.mark.parametrize(("delay_s", "gain"), [(0.08, 0.1), (0.3, 0.25)])
def test_echo_does_not_extend_caller_speech(delay_s, gain):
    bot = np.concatenate([synthesize_padded("I would like to book a table on Friday evening.", 0.1, 0)] * 3)
    words = synthesize_padded("What is your name?", before_s=4.5, after_s=0)
    caller = np.pad(words, (0, len(bot) - len(words))) + gain * np.roll(bot, round(delay_s * SAMPLE_RATE))
    last = [sound for sound in detect_caller_sounds(caller, bot) if sound.voiced][-1]
    assert last.at_s == pytest.approx(find_audible_indices(words)[-1] / SAMPLE_RATE, abs=0.2)


def test_frames_after_their_offset_was_written_are_counted():
    mixer = StereoMixer(SAMPLE_RATE, SAMPLE_RATE)
    frame = np.full(320, 2000, np.int16).tobytes()
    for frame_number in range(1, 11):
        mixer.hear(AudioChunk(frame_number * 0.02, frame, SAMPLE_RATE, 1))
    for tick in range(1, 11):
        mixer.advance(tick / 2)
    for _ in range(240):
        mixer.hear(AudioChunk(5.0, frame, SAMPLE_RATE, 1))
    mixer.advance(5.5)
    assert mixer.late_frame_count == pytest.approx(4.55 / 0.02, abs=2)


def test_input_stall_sets_late_s():
    mixer = StereoMixer(SAMPLE_RATE, SAMPLE_RATE)
    samples = synthesize_padded("What is your name?", after_s=4).astype(np.int16)
    events = []
    end_s = find_audible_indices(samples)[-1] / SAMPLE_RATE
    for start in range(0, len(samples) - 319, 320):
        now_s = (start + 320) / SAMPLE_RATE
        is_stalled = end_s - 0.3 < now_s < end_s + 2
        mixer.hear(
            AudioChunk(
                end_s + 2 if is_stalled else now_s, samples[start : start + 320].tobytes(), SAMPLE_RATE, 1
            )
        )
        if start % 8000 == 0 and not is_stalled:
            events += mixer.advance(now_s)[1]
    assert (events[-1].at_s, events[-1].late_s) == pytest.approx((end_s, 2), abs=0.03)


def test_steady_tone_is_not_classified_as_noise():
    tone = 6000 * np.sin(2 * np.pi * 300 * np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE)
    assert detect_caller_sounds(np.pad(tone, SAMPLE_RATE))[-1].at_s == pytest.approx(5, abs=0.01)


def test_two_input_sources_are_summed():
    mixer = StereoMixer(SAMPLE_RATE, SAMPLE_RATE)
    for frame in range(1, 51):
        for name, level in (("ann", 1000), ("bo", 2000)):
            mixer.hear(
                AudioChunk(frame * 0.02, np.full(320, level, np.int16).tobytes(), SAMPLE_RATE, 1), name
            )
    pcm, _ = mixer.advance(1.0, last=True)
    assert np.frombuffer(pcm, np.int16)[::2].tolist() == [3000] * SAMPLE_RATE


def test_background_audio_is_recorded_without_a_sound_event():
    mixer = StereoMixer(SAMPLE_RATE, SAMPLE_RATE)
    music = np.tile(np.int16([900, -900]), 320)
    for chunk in range(25):
        samples = music * (8 if chunk >= 20 else 1)
        mixer.play(
            AudioChunk(chunk * 0.04 + 0.03, samples.tobytes(), SAMPLE_RATE, 1), 0.0, background=chunk < 15
        )
    pcm, (started, stopped) = mixer.advance(1.0, last=True)
    assert (started.at_s, stopped.at_s) == pytest.approx((0.8, 1.0))
    assert np.frombuffer(pcm, np.int16)[1] == 900


def test_first_sound_is_not_rounded_to_before_playback_start():
    mixer = StereoMixer(SAMPLE_RATE, SAMPLE_RATE)
    playback_start_s = 1 + 0.4 / SAMPLE_RATE
    chunk = AudioChunk(playback_start_s, np.full(640, 2000, np.int16).tobytes(), SAMPLE_RATE, 1)
    mixer.play(chunk, playback_start_s)
    _, (started, _) = mixer.advance(2.0, last=True)
    assert started.at_s == playback_start_s
