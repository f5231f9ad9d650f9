import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from support.real_speech import load_questions

from turntape.caller import espeak
from turntape.caller.speech import find_sound_span, find_speech_span, generate_speech_like_audio, resample
from turntape.caller.tape import Track
from turntape.core.errors import TurntapeError
from turntape.testing import LINES, RATE, Speech, Tape, speak
from turntape.testing.recognizer import Recognizer, Vocabulary

BOOKING = "I would like to book a table on Friday evening."


def create_vocabulary(*speeches):
    vocabulary = Vocabulary.create_empty()
    for speech in (*map(speak, LINES), *speeches):
        vocabulary = vocabulary.with_speech(speech)
    return vocabulary


def transcribe(vocabulary, speech, rate=16000, loss=0.0, take_at_s=()):
    recognizer = Recognizer(vocabulary, rate)
    generator = np.random.default_rng(0)
    parts = []
    samples = resample((Speech.silence(0.2) + speech + Speech.silence(0.3)).samples, RATE, rate)
    for number, start in enumerate(range(0, len(samples), rate // 50)):
        if generator.random() >= loss:
            recognizer.process_audio(samples[start : start + rate // 50])
        if number - 9 in [round(at_s * 50) for at_s in take_at_s]:
            parts.append(recognizer.take_words())
    return [" ".join(word.text for word in words) for words in (*parts, recognizer.take_words())]


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda speech: speech, {}),
        (lambda speech: speech, {"rate": 8000}),
        (lambda speech: speech, {"loss": 0.05}),
        (lambda speech: speech.with_noise(-45), {}),
        (lambda speech: speech.pause_after(2, 0.6), {}),
        (lambda speech: Speech(speech.samples // 4), {}),
    ],
    ids=["clean", "telephone", "loss", "noise", "pause", "quiet"],
)
def test_recorded_lines_are_recognized(transform, options):
    vocabulary = create_vocabulary()
    assert [transcribe(vocabulary, transform(speak(text)), **options)[0] for text in LINES] == list(LINES)


def test_take_words_in_pause_loses_nothing():
    speech = speak(BOOKING).pause_after(5, 0.4)
    assert transcribe(create_vocabulary(), speech, take_at_s=[speech.words[4].end_s + 0.1]) == [
        "I would like to book",
        "a table on Friday evening.",
    ]


def test_take_words_inside_word_splits_it():
    friday = speak(BOOKING).words[8]
    before, after = transcribe(
        create_vocabulary(), speak(BOOKING), take_at_s=[(friday.start_s + friday.end_s) / 2]
    )
    assert before in ("I would like to book a table on Fr", "I would like to book a table on Fri")
    assert before + after == BOOKING


def test_noise_has_no_words():
    assert transcribe(create_vocabulary(), Speech.silence(2).with_noise(-25)) == [""]


def test_similar_espeak_lines_are_distinguished(needs):
    needs(espeak.synthesize("a"), "espeak-ng is not installed")
    speeches = [speak(f"What is the capital of {country}?") for country in ("Spain", "France", "Peru")]
    assert [transcribe(create_vocabulary(*speeches), speech)[0] for speech in speeches] == [
        s.text for s in speeches
    ]
    with pytest.raises(TurntapeError, match="nothing to say"):
        speak("...")


def test_labelled_real_speech_is_recognized(shared_data):
    name = "ami-es2002a-take-0677.wav"
    label = json.loads((shared_data / "speech/labels.json").read_text())[name]["left"]
    speech = Speech.read(shared_data / "speech" / name).labelled(label["text"], label["speech_s"])
    assert transcribe(create_vocabulary(speech), speech) == [label["text"]]


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_read_preserves_duration_at_any_rate(rate):
    soundfile.write("both.wav", np.tile([0.0, 0.5], (2 * rate, 1)), rate)
    right = Speech.read("both.wav", channel=1, start_s=0.5, end_s=1.75)
    assert right.duration_s == pytest.approx(1.25, abs=0.001)
    assert np.median(right.samples) == pytest.approx(16384, abs=2)
    assert find_sound_span(Speech.read("both.wav").samples) is None


def test_read_error_names_file(project):
    (project / "notes.wav").write_text("hello")
    with pytest.raises(TurntapeError, match=r"notes\.wav is not sound"):
        Speech.read("notes.wav")
    with pytest.raises(TurntapeError, match=r"Cannot read gone\.wav"):
        Speech.read("gone.wav")


@pytest.mark.parametrize("text", ["Sure, I can.", "You rolled a four", "I am here"])
def test_babble_has_no_silence(text):
    samples, words = generate_speech_like_audio(text, RATE, 0.05)
    (sound,) = Track(samples).sounds
    assert sound == pytest.approx((0, words[-1].end_s), abs=0.005)


def test_tape_reports_latency_talk_over_and_no_reply():
    def create_track(*spans):
        samples = np.zeros(12 * RATE, np.int16)
        for start_s, end_s in spans:
            samples[round(start_s * RATE) : round(end_s * RATE)] = -5000
        return Track(samples)

    Tape(create_track((1, 2), (2.6, 3), (6, 8), (10, 11)), create_track((0, 0.5), (3.75, 5), (7, 7.5))).write(
        "call.wav"
    )
    turns = Tape.read("call.wav").exchanges()
    assert [(turn.latency_s, turn.talked_over) for turn in turns] == [
        (0.75, False),
        (None, True),
        (None, False),
    ]


def test_import_loads_no_browser_or_webrtc():
    script = (
        "import sys, turntape.testing; sys.exit(bool({'playwright', 'aiortc', 'pipecat'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("noise_dbfs", [-50, -40])
def test_tape_measures_latency_in_noise(noise_dbfs):
    question = Speech.silence(1) + speak("What is your name?")
    reply_s = question.words[-1].end_s + 0.8
    caller = (question + Speech.silence(4)).with_noise(noise_dbfs)
    bot = Speech.silence(reply_s) + speak("Tell me a long story.")
    (exchange,) = Tape(Track(caller.samples), Track(bot.samples)).exchanges()
    assert exchange.latency_s == pytest.approx(0.8, abs=0.06)
    assert not exchange.talked_over


def test_speech_span_of_real_questions_ends_at_the_last_word(shared_data):
    for question in load_questions(shared_data):
        assert find_speech_span(question.samples)[1] == pytest.approx(question.words[-1].end_s, abs=0.12)
