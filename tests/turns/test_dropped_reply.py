"""The caller continues, so a first reply is dropped before any of it is played."""

from dataclasses import astuple

import pytest
from support.calls import TTS, Exchange, create_scripted_call, remove_join_ids, start_call_script

from turntape.core import events as ev
from turntape.turns import derive

DROPPED = "We open at ten."
PLAYED = Exchange("And on Friday?", "We open at nine.", network_s=None)


def derive_turn(speech_delays_s, context_id, has_ids):
    """`speech_delays_s` holds the times of the dropped reply's TTS requests, relative to the interruption."""
    script = start_call_script()
    script.add_utterance(Exchange("When do you open?"))
    request_id = script.add_llm_request()
    script.emit_after(0.4, ev.LlmFirstToken, request_id=request_id)
    interrupted_s = script.now_s + 0.202
    ids = {"request_id": request_id, "context_id": context_id}
    for delay_s in speech_delays_s:
        fields = {"text": DROPPED, "characters": len(DROPPED), **ids}
        script.emit_at(interrupted_s + delay_s, ev.SpeechRequested, service=TTS, **fields)
    script.emit_at(
        interrupted_s + 0.003, ev.LlmFinished, request_id=request_id, text=DROPPED, outcome="cancelled"
    )
    script.emit_at(interrupted_s + 0.006, ev.SpeechFinished, complete=False, **ids)
    script.add_exchange(PLAYED)
    _, (turn,) = derive(script.events if has_ids else remove_join_ids(script.events))
    return turn


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("context_id", ["dropped", None])
@pytest.mark.parametrize("speech_delays_s", [[-0.08], [-0.08, 0.004], [0.002]])
def test_stages_and_text_are_those_of_the_played_reply(speech_delays_s, context_id, has_ids):
    _, (expected,) = derive(create_scripted_call([PLAYED]))
    turn = derive_turn(speech_delays_s, context_id, has_ids)
    assert astuple(turn.stages) == pytest.approx(astuple(expected.stages))
    assert turn.llm_response_text == turn.llm_generated_text == turn.tts_text == PLAYED.reply
    assert turn.timeline.tts.duration_s == pytest.approx(expected.timeline.tts.duration_s)
    assert turn.user_speech_text == "When do you open? And on Friday?"
    assert not turn.interrupted


def test_tts_request_after_context_cancellation_is_excluded_by_id():
    _, (expected,) = derive(create_scripted_call([PLAYED]))
    turn = derive_turn([-0.08, 0.05], "dropped", has_ids=True)
    assert turn.tts_text == PLAYED.reply
    assert astuple(turn.stages) == pytest.approx(astuple(expected.stages))
    assert not turn.interrupted


@pytest.mark.parametrize("has_ids", [True, False])
def test_dropped_reply_is_billed_as_unheard(has_ids):
    turn = derive_turn([-0.08, 0.004], "dropped", has_ids)
    dropped_fraction = 1 - len(PLAYED.reply) / len(f"{DROPPED} {DROPPED} {PLAYED.reply}")
    assert turn.tts_characters == 2 * len(DROPPED) + len(PLAYED.reply)
    expected_usd = turn.llm_calls[0].cost_usd + turn.tts_cost_usd * dropped_fraction
    assert turn.unheard_cost_usd == pytest.approx(expected_usd)
