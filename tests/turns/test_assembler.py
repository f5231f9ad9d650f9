from dataclasses import astuple, replace

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.calls import Exchange, create_scripted_call, remove_join_ids

from turntape.core import events as ev
from turntape.core.messages import Usage
from turntape.store.calls import build_turn_row
from turntape.turns import derive
from turntape.turns.assembler import Assembler
from turntape.turns.records import MISSING_REASONS

durations_s = st.floats(0.01, 0.9)
exchanges = st.builds(
    Exchange,
    stt_s=durations_s,
    llm_s=durations_s,
    tts_s=durations_s,
    leading_silence_s=st.floats(0, 0.25),
    network_s=st.none() | durations_s,
    tool_s=st.none() | durations_s,
    cut_after_words=st.sampled_from([None, None, 2, 4]),
    fails=st.sampled_from([None, None, None, "llm", "tts"]),
)
scripts = st.lists(exchanges, min_size=1, max_size=5)


def derive_turn(*extra_events, excluded_types=(), **exchange):
    events = [
        event
        for event in create_scripted_call([Exchange(**exchange)])
        if not isinstance(event, excluded_types)
    ]
    (turn,) = derive(events + [replace(event, seq=1000 + index) for index, event in enumerate(extra_events)])[
        1
    ]
    return turn


@given(scripts)
def test_stages_match_scripted_delays(script):
    _, turns = derive(create_scripted_call(script))
    assert len(turns) == len(script)
    for exchange, turn in zip(script, turns, strict=True):
        if exchange.fails:
            assert turn.latency_missing_reason == f"{exchange.fails}_error"
            continue
        llm_s = exchange.llm_s if exchange.tool_s is None else 2 * exchange.llm_s + 0.1
        expected = (
            exchange.stt_s,
            0.01,
            llm_s,
            exchange.tool_s or 0,
            0.1,
            exchange.tts_s,
            exchange.leading_silence_s,
        )
        assert astuple(turn.stages)[1:] == pytest.approx((0.3, *expected, 0.01))
        assert turn.interrupted == bool(exchange.cut_after_words)


@given(scripts)
def test_ordered_events_derive_the_same_without_ids(script):
    events = create_scripted_call(script)
    assert derive(remove_join_ids(events)) == derive(events)


@given(scripts, st.randoms())
def test_derive_ignores_event_order_and_duplicates(script, random):
    events = create_scripted_call(script)
    shuffled = events + random.sample(events, len(events) // 3)
    random.shuffle(shuffled)
    assert derive(shuffled) == derive(events)


@given(scripts, st.floats(0.05, 3))
def test_live_turns_equal_rederived_turns(script, tick_s):
    start, *events = create_scripted_call(script)
    assembler = Assembler(start)
    turns = []
    now_s = 0.0
    while events:
        now_s += tick_s
        assembler.add(event for event in events if event.at_s <= now_s)
        events = [event for event in events if event.at_s > now_s]
        turns += assembler.advance(now_s - 0.4) if events else assembler.finish()
    stored = [
        ev.parse_event(orjson.loads(orjson.dumps(ev.serialize_event(event))))
        for event in create_scripted_call(script)
    ]
    assert (assembler.call, turns) == derive(stored)


@given(scripts, st.randoms(), st.floats(0, 0.6), st.booleans())
def test_turn_invariants_hold_with_missing_events(script, random, loss_rate, has_ids):
    start, *events = create_scripted_call(script)
    if not has_ids:
        events = remove_join_ids(events)
    retained = [event for event in events if random.random() > loss_rate]
    call, turns = derive([start, *retained])
    assert [turn.turn_number for turn in turns] == list(range(1, call.turn_count + 1))
    transcripts = [event for event in retained if isinstance(event, ev.Transcript)]
    stored_count = sum((turn.user_speech_text or "").count(Exchange().said) for turn in turns)
    # If the end of playback is lost, a transcript without CallerTurnStarted looks like a backchannel.
    ends_lost = sum(
        isinstance(event, ev.PlaybackStopped | ev.BotSoundStopped)
        for event in events
        if event not in retained
    )
    starts_lost = sum(isinstance(event, ev.CallerTurnStarted) for event in events if event not in retained)
    assert len(transcripts) - (starts_lost if ends_lost else 0) <= stored_count <= len(transcripts)
    anchors = [turn.timeline.caller_speech.end_s for turn in turns if turn.server_gap_s]
    assert len(set(anchors)) == len(anchors)
    for turn in turns:
        orjson.dumps(build_turn_row(turn))
        assert 0 <= turn.audio_start_s <= turn.audio_end_s
        if turn.voice_to_voice_response_time is None:
            assert (turn.latency_source, turn.latency_missing_reason in MISSING_REASONS) == (None, True)
        else:
            stages = [stage or 0 for stage in astuple(turn.stages)]
            assert min(stages) >= 0
            assert sum(stages) == pytest.approx(turn.voice_to_voice_response_time)


def test_client_report_sets_latency_and_network_stage():
    turn = derive_turn(network_s=0.2)
    assert (turn.latency_source, turn.stages.network_s) == ("caller", pytest.approx(0.2))
    assert turn.voice_to_voice_response_time == pytest.approx(turn.server_gap_s + 0.2)


@pytest.mark.parametrize("network_s", [-0.3, 1.5, 500])
def test_implausible_report_is_ignored(network_s):
    turn = derive_turn(ev.LinkMeasured(at_s=0.1, round_trip_s=0.05, buffer_s=0.08), network_s=network_s)
    assert (turn.latency_source, turn.stages.network_s) == ("audio", pytest.approx(0.13))


def test_high_network_time_is_accepted_from_a_late_report():
    *events, end = create_scripted_call([Exchange(), Exchange(reply="Yes.", network_s=2.5)])
    report = [event for event in events if isinstance(event, ev.CallerReported)][-1]
    events[events.index(report)] = replace(report, at_s=report.at_s + 2)
    _, (_, turn) = derive([*events, replace(end, at_s=end.at_s + 2)])
    assert (turn.latency_source, turn.stages.network_s) == ("caller", pytest.approx(2.5))


def replace_report(events, network_s):
    """Return `events` with the report in the form that the call page's levels produce."""
    reply_s = next(event.at_s for event in events if isinstance(event, ev.BotSoundStarted))
    heard_s = None if network_s is None else reply_s + network_s
    return [
        replace(event, gap_s=None, heard_s=heard_s, report_id=7)
        if isinstance(event, ev.CallerReported)
        else event
        for event in events
    ]


@pytest.mark.parametrize(
    ("network_s", "source"), [(0.2, "caller"), (None, "audio"), (-0.3, "audio"), (2.5, "audio")]
)
def test_level_report_is_answered_with_the_rows_latency(network_s, source):
    events = replace_report(create_scripted_call([Exchange()]), network_s)
    answers = []
    assembler = Assembler(events[0], on_latency=lambda *answer: answers.append(answer))
    assembler.add(events)
    report_s = next(event.at_s for event in events if isinstance(event, ev.CallerReported))
    assert assembler.advance(report_s) == []
    assert len(answers) == 1
    (turn,) = assembler.finish()
    assert answers == [(7, turn.voice_to_voice_response_time)] * 2
    assert turn.latency_source == source
    assert turn.stages.network_s == (pytest.approx(network_s) if source == "caller" else None)


@pytest.mark.parametrize(("peak_db", "talked_over"), [(45, False), (68, True)])
def test_background_voice_is_not_a_talk_over(peak_db, talked_over):
    events = [
        replace(event, peak_db=70) if isinstance(event, ev.CallerSound) else event
        for event in create_scripted_call([Exchange()])
    ]
    reply_s = next(event.at_s for event in events if isinstance(event, ev.BotSoundStarted))
    overlap = ev.CallerSound(at_s=reply_s + 0.2, start_s=reply_s - 0.2, peak_db=peak_db, seq=999)
    _, (turn,) = derive([*events, overlap])
    assert turn.talked_over == talked_over


def test_turn_without_report_uses_median_network_time():
    _, (_, turn) = derive(create_scripted_call([Exchange(network_s=0.2), Exchange(network_s=None)]))
    assert (turn.latency_source, turn.stages.network_s) == ("audio", pytest.approx(0.2))


def test_vad_events_are_the_fallback_without_audio():
    turn = derive_turn(excluded_types=(ev.CallerSound, ev.CallerSoundStarted), network_s=None)
    assert (turn.latency_source, turn.stages.network_s) == ("events", None)
    assert turn.server_gap_s == pytest.approx(derive_turn().server_gap_s - 0.1)
    turn = derive_turn(excluded_types=(ev.CallerSound, ev.CallerSoundStarted, ev.VoiceStopped))
    assert turn.latency_missing_reason == "no_end_of_speech"


def test_background_voice_does_not_move_end_of_speech():
    assert derive_turn(ev.CallerSound(start_s=2.3, at_s=2.9)).server_gap_s == derive_turn().server_gap_s


def test_next_turn_does_not_reuse_previous_sounds():
    short_exchange = Exchange("Hi", "Yes.", stt_s=0.01, llm_s=0.01, tts_s=0.01)
    events = create_scripted_call([short_exchange, short_exchange])
    _, (first, second) = derive(events)
    assert second.audio_start_s > first.audio_end_s
    caller_audio_types = (ev.CallerSound, ev.CallerSoundStarted, ev.VoiceStarted, ev.VoiceStopped)
    _, (_, second) = derive(
        event
        for event in events
        if event.at_s < first.audio_end_s or not isinstance(event, caller_audio_types)
    )
    assert second.latency_missing_reason == "no_end_of_speech"


def test_utterance_after_response_timeout_starts_a_turn():
    first = [event for event in create_scripted_call([Exchange(llm_s=60)]) if event.at_s < 10]
    second = [
        replace(event, at_s=event.at_s + 9, seq=event.seq + 100)
        for event in create_scripted_call([Exchange()], session_id="b")[1:]
    ]
    _, (unanswered, answered) = derive(first + second)
    assert (unanswered.latency_missing_reason, unanswered.llm_calls[0].outcome) == ("no_reply", "cancelled")
    assert answered.server_gap_s == pytest.approx(derive_turn().server_gap_s)


def test_discarded_speculation_adds_cost_but_no_latency():
    baseline = derive_turn()
    request = next(
        event for event in create_scripted_call([Exchange()]) if isinstance(event, ev.LlmRequested)
    )
    speculation = replace(request, at_s=2.2, request_id="speculation", speculative=True)
    turn = derive_turn(speculation, ev.LlmDiscarded(at_s=2.3, request_id="speculation"))
    assert [call.outcome for call in turn.llm_calls] == ["discarded", "ok"]
    assert turn.stages == baseline.stages
    assert turn.unheard_cost_usd == pytest.approx(turn.cost_usd - baseline.cost_usd)
    assert turn.unheard_cost_usd > 0


def test_zero_usage_is_replaced_by_an_estimate():
    events = [
        replace(event, usage=Usage(0, 0)) if isinstance(event, ev.LlmUsageReported) else event
        for event in create_scripted_call([Exchange()])
    ]
    (turn,) = derive(events)[1]
    assert (turn.cost_estimated, turn.llm_cost_usd > 0) == (True, True)


def test_cough_that_triggers_vad_does_not_move_end_of_speech():
    cough = (
        ev.CallerSound(start_s=2.42, at_s=2.75),
        ev.VoiceStarted(at_s=2.62, delay_s=0.2),
        ev.VoiceStopped(at_s=3.0, delay_s=0.2),
    )
    assert derive_turn(*cough).server_gap_s == derive_turn().server_gap_s


def test_latency_includes_input_stall():
    events = [
        replace(event, late_s=2.0)
        if isinstance(event, ev.CallerSound)
        else replace(event, at_s=event.at_s + 2 * (event.at_s > 2.2))
        for event in create_scripted_call([Exchange(network_s=None)])
    ]
    (turn,) = derive(events)[1]
    assert (turn.latency_source, turn.server_gap_s) == (
        "audio",
        pytest.approx(derive_turn().server_gap_s + 2),
    )


def test_latency_includes_slow_processor_before_llm():
    events = create_scripted_call([Exchange(network_s=None)])
    request_seq = next(event.seq for event in events if isinstance(event, ev.LlmRequested))
    (turn,) = derive(replace(event, at_s=event.at_s + 6 * (event.seq >= request_seq)) for event in events)[1]
    assert turn.stages.turn_decision_s == pytest.approx(6.01)


def test_response_without_transcript_has_no_latency():
    turn = derive_turn(excluded_types=ev.Transcript)
    assert (turn.voice_to_voice_response_time, turn.latency_missing_reason) == (None, "no_words")


@pytest.mark.parametrize("following", [[], [Exchange()], [Exchange(None, "Still there?")]])
def test_backchannel_changes_no_turn(following):
    events = create_scripted_call([Exchange(), *following])
    backchannel = [
        ev.VoiceStarted(at_s=3.7, seq=1000, delay_s=0.2),
        ev.CallerSound(start_s=3.5, at_s=3.9, seq=1001),
        ev.VoiceStopped(at_s=4.1, seq=1002, delay_s=0.2),
        ev.Transcript(at_s=4.3, seq=1003, text="Mm-hm."),
    ]
    assert derive(events + backchannel) == derive(events)


def test_typed_input_accepts_a_text_response():
    retained = (ev.CallStarted, ev.LlmRequested, ev.LlmFinished, ev.CallEnded)
    events = [event for event in create_scripted_call([Exchange()]) if isinstance(event, retained)]
    (turn,) = derive([*events, ev.Transcript(at_s=2.5, seq=1000, text="Hi", typed=True)])[1]
    assert (turn.llm_response_text, turn.latency_missing_reason) == (Exchange().reply, "typed")


def test_unknown_price_sets_cost_missing_reason():
    call, (turn,) = derive(create_scripted_call([Exchange()], model="my-own-model"))
    assert (turn.cost_usd, call.cost_usd, turn.cost_missing_reason) == (
        None,
        None,
        "no price for openai/my-own-model",
    )
    assert turn.tts_cost_usd > 0
