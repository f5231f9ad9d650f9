"""The history and stored text of a Piper reply that is interrupted or fails."""

import time

import pytest
from support.spoken_call import SpokenCall

from turntape.bot import local
from turntape.testing import Rig

pytestmark = pytest.mark.usefixtures("simulated_clock")
SENTENCE = (
    "The museum opens at nine in the morning and stays open until five in the evening on every weekday."
)


@pytest.mark.parametrize("fast_setting", ["1", "0"])
async def test_interrupted_sentence_is_truncated_to_played_audio(synthesize, monkeypatch, fast_setting):
    monkeypatch.setenv("TURNTAPE_FAST", fast_setting)
    with Rig() as rig:
        rig.answer("", f"{SENTENCE} Tickets are free.")
        async with SpokenCall(rig, monkeypatch, "local").call(()) as call:
            await call.request_reply()
            await call.interrupt_at(2.5)
    [text] = call.history
    whisper = local.stt.models.get(local.prepare_stt())
    audio = b"".join(samples.tobytes() for samples in call.speaker.played)
    transcript = whisper.transcribe(audio + bytes(9600), call.speaker.sample_rate, "en")
    assert SENTENCE.startswith(text)
    assert len(text.split()) == pytest.approx(len(transcript.split()), abs=2)
    assert (call.turns[-1].llm_response_text, call.turns[-1].spoken_text_estimated) == (text, True)


async def test_sentence_that_fails_stays_out_of_history(local_models, monkeypatch):
    voice = local.tts.models.get(local.prepare_tts())
    speak = voice.speak

    def speak_or_fail(text, rate):
        if "Tickets" in text:
            raise RuntimeError("Out of memory.")
        return speak(text, rate)

    with Rig() as rig:
        rig.answer("", "We are open. Tickets are free. Goodbye.")
        call = SpokenCall(rig, monkeypatch, "local")
        monkeypatch.setattr(voice, "speak", speak_or_fail)
        async with call.call(()):
            await call.play_reply()
    [error] = call.errors
    assert "Out of memory." in error.error
    assert call.history == ["We are open."]


async def test_sentence_slower_than_context_timeout_reaches_history(local_models, monkeypatch):
    voice = local.tts.models.get(local.prepare_tts())
    speak = voice.speak

    def speak_slowly(text, rate):
        time.sleep(3.3)
        return speak(text, rate)

    with Rig() as rig:
        rig.answer("", "We are open.")
        call = SpokenCall(rig, monkeypatch, "local")
        monkeypatch.setattr(voice, "speak", speak_slowly)
        async with call.call(()):
            await call.play_reply()
    assert (call.errors, call.history) == ([], ["We are open."])
