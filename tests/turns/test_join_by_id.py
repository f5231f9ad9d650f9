"""Events that arrive after the next turn has started stay with the turn that owns their id."""

import pytest
from support.calls import Exchange, get_context_id, remove_join_ids, start_call_script

from turntape.core import events as ev
from turntape.turns import derive
from turntape.turns.assembler import Assembler

FIRST = Exchange("Tell me a story.", "Once upon a time there was a fox.", cut_after_words=4, network_s=None)
SECOND = Exchange("Stop.", "All right.", stt_s=0.01, llm_s=0.05, tts_s=0.05, network_s=None)
LATE_TEXT = "It lived in a forest."


def derive_turns(events):
    """Return the turns of `events`, after checking that a live assembler builds the same ones."""
    call, turns = derive(events)
    assembler = Assembler(events[0])
    live_turns = []
    for event in sorted(events, key=lambda event: event.at_s):
        assembler.add([event])
        live_turns += assembler.advance(event.at_s - 0.4)
    live_turns += assembler.finish()
    assert (assembler.call, live_turns) == (call, turns)
    return turns


def start_barge_in():
    """Return a script in which `SECOND` has just interrupted `FIRST`, and `FIRST`'s request id."""
    script = start_call_script()
    speech_end_s = script.add_utterance(FIRST)
    request_id = script.add_llm_response(FIRST, FIRST.reply)
    script.add_tts_request(FIRST.reply, request_id)
    script.add_playback(FIRST, request_id, speech_end_s)
    script.add_utterance(SECOND)
    return script, request_id


def add_second_response(script):
    request_id = script.add_llm_response(SECOND, SECOND.reply)
    script.add_tts_request(SECOND.reply, request_id)
    script.add_playback(SECOND, request_id)


def test_late_tts_request_is_billed_to_its_own_turn():
    script, request_id = start_barge_in()
    script.add_tts_request(LATE_TEXT, request_id)
    add_second_response(script)
    first, second = derive_turns(script.events)
    assert first.tts_characters == len(FIRST.reply) + len(LATE_TEXT)
    assert (second.tts_text, second.tts_characters) == (SECOND.reply, len(SECOND.reply))
    _, second_by_time = derive_turns(remove_join_ids(script.events))
    assert LATE_TEXT in second_by_time.tts_text


def test_late_tts_audio_does_not_change_the_next_turns_stages():
    script, request_id = start_barge_in()
    script.emit_after(0.02, ev.SpeechStarted, request_id=request_id, context_id=get_context_id(request_id))
    add_second_response(script)
    _, second = derive_turns(script.events)
    assert (second.stages.llm_s, second.stages.tts_s) == pytest.approx((SECOND.llm_s, SECOND.tts_s))


def test_late_tts_error_stays_with_the_request_being_synthesized():
    script, request_id = start_barge_in()
    script.add_tts_request(LATE_TEXT, request_id)
    script.emit_after(0.02, ev.ErrorReported, stage="tts", message="The socket closed")
    add_second_response(script)
    first, second = derive_turns(script.events)
    assert [error.stage for error in first.errors] == ["tts"]
    assert first.llm_calls[0].outcome == "ok"
    assert second.errors == ()


def test_tts_error_belongs_to_the_newest_pending_request():
    script, request_id = start_barge_in()
    script.add_tts_request(LATE_TEXT, request_id)
    script.add_tts_request(SECOND.reply, script.add_llm_response(SECOND, SECOND.reply))
    script.emit_after(0.02, ev.ErrorReported, stage="tts", message="The socket closed")
    first, second = derive_turns(script.events)
    assert first.errors == ()
    assert second.latency_missing_reason == "tts_error"


def test_late_played_text_stays_with_its_context():
    script, request_id = start_barge_in()
    # After the second turn's first token, when a match by time would select that turn.
    script.emit_at(script.now_s + 0.1, ev.TextPlayed, text="there", context_id=get_context_id(request_id))
    add_second_response(script)
    first, second = derive_turns(script.events)
    assert (first.llm_response_text, second.llm_response_text) == ("Once upon a time there", SECOND.reply)


def test_response_that_survives_an_interruption_keeps_its_llm_request():
    script = start_call_script()
    script.add_utterance(SECOND)
    request_id = script.add_llm_response(SECOND, SECOND.reply)
    script.emit_after(0.01, ev.Interrupted)
    script.now_s += 0.01
    script.add_tts_request(SECOND.reply, request_id)
    script.add_playback(SECOND, request_id)
    (turn,) = derive_turns(script.events)
    assert turn.llm_generated_text == turn.llm_response_text == SECOND.reply
    assert turn.stages.llm_s == pytest.approx(SECOND.llm_s)
    assert turn.unheard_cost_usd == 0
