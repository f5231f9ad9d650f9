"""Turn ends against Nova's unrequested finals and unanswered Finalize, with `fast` on and off."""

import pytest
from pipecat.services.deepgram.flux.stt import DeepgramFluxSTTService
from pipecat.services.deepgram.stt import DeepgramSTTService
from support.real_speech import load_questions, load_room_noise
from support.stepped_call import start_stepped_call
from support.waiting import wait_until

from turntape.testing import RATE, Speech, speak

pytestmark = pytest.mark.usefixtures("simulated_clock")
NAME = "What is your name?"
DICE = "Please roll two dice."
LONG_TIMEOUT_S = 600


@pytest.fixture(params=["true", "false"], ids=["fast", "not-fast"])
def rig(rig, request, setenv):
    setenv(TURNTAPE_FAST=request.param)
    rig.set(stt_s=0.01, llm_s=0.01, tts_s=0.01, seconds_per_character=0.002)
    return rig


@pytest.fixture
def no_timeouts(rig, monkeypatch):
    """Options for a call whose turns can end only because the transcript is known to be complete."""
    for name in ("_MIN_TIMEOUT_S", "_MAX_TIMEOUT_S"):
        monkeypatch.setattr(f"turntape.bot.fast.transcripts.{name}", LONG_TIMEOUT_S)
    return {
        "stt": DeepgramSTTService(
            api_key="key", base_url=rig.env["DEEPGRAM_BASE_URL"], ttfs_p99_latency=LONG_TIMEOUT_S
        ),
        "user_options": {"user_turn_stop_timeout": LONG_TIMEOUT_S},
    }


async def feed_with_late_last_word(call, line, stt_s):
    """Feed `line` with a pause too short for the VAD before its last word, whose final takes `stt_s`."""
    speech = speak(line).pause_after(-1, 0.1)
    split_index = round(speech.words[-1].start_s * RATE)
    call.rig.set(stt_s=0.01)
    await call.feed(Speech(speech.samples[:split_index]))
    await wait_until(lambda: call.transcript.endswith(speech.words[-2].text))
    call.rig.set(stt_s=stt_s)
    await call.feed(Speech(speech.samples[split_index:]))


@pytest.mark.parametrize("min_finalize_audio_s", [0, 60], ids=["empty-response", "no-response"])
async def test_turn_ends_on_an_unrequested_final_without_a_timeout(rig, no_timeouts, min_finalize_audio_s):
    rig.set(min_finalize_audio_s=min_finalize_audio_s)
    async with start_stepped_call(rig, **no_timeouts) as call:
        await call.feed(speak(NAME))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.llm_inputs == call.get_texts("user") == [NAME]
    assert bool(rig.requests("stt", "unanswered Finalize")) == bool(min_finalize_audio_s)


async def test_real_questions_in_room_noise_end_without_a_timeout(rig, no_timeouts, shared_data):
    questions = load_questions(shared_data)
    noise = load_room_noise(shared_data, 10)
    rig.learn(*questions)
    async with start_stepped_call(rig, **no_timeouts) as call:
        for count, question in enumerate(questions, 1):
            expected = " ".join(each.text for each in questions[:count])
            await call.feed(question)
            await call.feed_silence_until(
                lambda text=expected: " ".join(call.get_texts("user")) == text, noise
            )
    assert len(rig.requests("stt", "unanswered Finalize")) >= len(questions)


async def test_turn_waits_for_a_late_final_of_its_last_word(rig):
    async with start_stepped_call(rig) as call:
        await feed_with_late_last_word(call, DICE, stt_s=0.8)  # Pipecat's own timeout is 0.35 s.
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.llm_inputs == call.get_texts("user") == [DICE]


async def test_timeout_for_little_audio_follows_the_latency_of_earlier_finals(rig, monkeypatch):
    monkeypatch.setattr("turntape.bot.fast.transcripts._ANSWERED_AUDIO_S", 60)
    rig.set(stt_s=1.0, min_finalize_audio_s=60)
    async with start_stepped_call(rig) as call:
        await call.feed(speak(NAME))
        await call.feed_silence_until(
            lambda: NAME in " ".join(call.get_texts("user")) and call.get_texts("assistant")
        )
        await feed_with_late_last_word(call, DICE, stt_s=0.7)
        await call.feed_silence_until(lambda: call.get_texts("user")[-1].endswith("dice."))
        assert call.get_texts("user")[-1] == DICE


async def test_turn_ends_with_its_earlier_words_if_the_last_final_never_arrives(rig):
    async with start_stepped_call(rig, user_options={"user_turn_stop_timeout": LONG_TIMEOUT_S}) as call:
        await feed_with_late_last_word(call, DICE, stt_s=LONG_TIMEOUT_S)
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.get_texts("user") == ["Please roll two"]


async def test_flux_ends_the_turn_though_smart_turn_would_not(rig, monkeypatch):
    # Disables Smart Turn's silence timeout.
    monkeypatch.setattr(
        "pipecat.audio.turn.smart_turn.base_smart_turn.BaseSmartTurn.append_audio", lambda *_: None
    )
    stt = DeepgramFluxSTTService(api_key="key", url=f"{rig.env['DEEPGRAM_BASE_URL']}/v2/listen")
    async with start_stepped_call(
        rig, stt=stt, user_options={"user_turn_stop_timeout": LONG_TIMEOUT_S}
    ) as call:
        call.predicts_complete = False
        await call.feed(speak(NAME))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.llm_inputs == call.get_texts("user") == [NAME]
