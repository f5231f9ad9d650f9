"""Edge cases of turn recording on a real pipeline, checked against the transport's true timing."""

import asyncio
import time
from dataclasses import astuple

import numpy as np
import pytest
from pipecat.frames.frames import TTSSpeakFrame, VADUserStoppedSpeakingFrame
from pipecat.processors.aggregators.llm_response_universal import LLMUserAggregatorParams
from pipecat.services.llm_service import FunctionCallParams
from pytest import approx  # noqa: PT013
from support.pipeline_call import (
    PipelineCall,
    create_anthropic_llm,
    create_aura_tts,
    create_flux_stt,
    create_user_params,
    find_sound_intervals,
)
from support.tables import read_rows
from support.waiting import wait_until

from turntape.caller.speech import RATE
from turntape.store.calls import load_events
from turntape.testing import Reply, Speech, ToolCall, speak
from turntape.turns import derive

pytestmark = pytest.mark.usefixtures("simulated_clock")

NAME = "What is your name?"
COST = "How much does it cost?"
STORY = "Tell me a long story."
LONG_REPLY = "Once upon a time there was a fox. It lived in a deep wood, and it never once told the truth."
TOLERANCE_S = 0.04  # The detected end of a word is up to 40 ms after its last sample above -40 dBFS.


def assert_latency(turn, expected_latency_s):
    assert turn.latency_source == "audio"
    assert turn.voice_to_voice_response_time == approx(expected_latency_s, abs=TOLERANCE_S)
    assert sum(stage or 0 for stage in astuple(turn.stages)) == approx(turn.voice_to_voice_response_time)


def join_event_text(events):
    return " ".join(event.text for event in events if getattr(event, "text", ""))


def measure_wav_gap_s(call, turn):
    audio, rate = call.read_wav()
    reply_s = next(
        start for start, _ in find_sound_intervals(audio[:, 1], rate) if start > turn.audio_start_s
    )
    return reply_s - max(end for _, end in find_sound_intervals(audio[:, 0], rate) if end < reply_s)


async def test_plain_turn_is_complete_and_rederivable(rig, store):
    # With late endpointing, the transcript is the response to Finalize, so all of stt_s follows the VAD.
    rig.set(stt_s=0.15, llm_s=0.3, tts_s=0.1, endpoint_silence_s=0.4)
    async with PipelineCall(rig).call(tags=["beta"], caller_id="c1") as call:
        latency_s = await call.ask(NAME)
        await wait_until(lambda: call.turns)  # The turn is written during the call.
    (turn,) = call.turns
    assert_latency(turn, latency_s)
    assert turn.server_gap_s == approx(
        measure_wav_gap_s(call, turn), abs=0.02
    )  # The detector has 10 ms hops.
    assert (turn.user_speech_text, turn.llm_response_text) == (NAME, "Sure thing.")
    assert min(turn.stages.stt_s - 0.15, turn.stages.llm_s - 0.3, turn.stages.tts_s - 0.1) > -0.01
    assert [node.message.text for node in turn.llm_calls[0].context] == ["Answer in a few words.", NAME]
    assert turn.tts_cost_usd == approx(len("Sure thing.") * 0.05 / 1000)
    assert turn.llm_cost_usd == approx(turn.input_tokens * 2.5e-6 + turn.output_tokens * 1e-5)
    assert turn.stt_cost_usd == approx(turn.stt_audio_s / 60 * 0.0077)
    assert (turn.unheard_cost_usd, turn.cost_estimated, turn.interrupted) == (0, False, False)
    record = call.heard.calls[-1]
    assert (record.end_reason, record.tags, record.caller_id, record.dropped) == (
        "hangup",
        ("beta",),
        "c1",
        {},
    )
    with store.read() as connection:
        assert derive(load_events(connection, record.session_id)) == (record, [turn])


async def test_greeting_and_idle_prompt_have_no_latency(rig):
    async with PipelineCall(rig).call() as call:
        for text in ("Hello there.", "Still there?"):
            await call.worker.queue_frame(TTSSpeakFrame(text))
            await call.wait_for_reply(time.monotonic())
            await call.wait_for_quiet(0.5 if text == "Hello there." else 0)
        latency_s = await call.ask(NAME)
    greeting, prompt, answer = call.turns
    for turn, text in ((greeting, "Hello there."), (prompt, "Still there?")):
        assert (turn.llm_response_text, turn.user_speech_text, turn.interrupted) == (text, None, False)
        assert (turn.voice_to_voice_response_time, turn.latency_missing_reason) == (None, "bot_spoke_first")
    assert all(turn.turn_end_time > turn.turn_start_time for turn in call.turns)
    assert_latency(answer, latency_s)


async def test_stt_with_turn_detection(rig):
    async with PipelineCall(rig, stt=create_flux_stt, user=LLMUserAggregatorParams).call() as call:
        latencies_s = [await call.ask(NAME), await call.ask(COST)]
    assert [turn.user_speech_text for turn in call.turns] == [NAME, COST]
    for turn, latency_s in zip(call.turns, latencies_s, strict=True):
        assert_latency(turn, latency_s)


async def test_speech_below_vad_threshold(rig):
    speech = speak(NAME)
    quiet_speech = Speech(speech.samples // 16, speech.words)
    rig.learn(quiet_speech)

    def create_insensitive_params():
        params = create_user_params()
        params.vad_analyzer.params.min_volume = 1.0
        return params

    async with PipelineCall(rig, user=create_insensitive_params).call() as call:
        speech_end_at = call.say(quiet_speech + Speech.silence(0.001))
        await call.wait_for_reply(speech_end_at)
        await call.wait_for_quiet()
    (turn,) = call.turns
    assert not any(type(event).__name__ == "VoiceStarted" for event in call.heard.events)
    assert (turn.user_speech_text, turn.latency_source) == (NAME, "audio")
    assert turn.server_gap_s == approx(call.speaker.onsets[0] - speech_end_at, abs=0.15)


async def test_missing_vad_stop_does_not_reuse_earlier_speech_end(rig):
    call = PipelineCall(
        rig,
        user=lambda: LLMUserAggregatorParams(**{**vars(create_user_params()), "user_turn_stop_timeout": 0.5}),
    )
    async with call.call():
        await call.ask(NAME)
        broadcast_frame = call.user._queued_broadcast_frame

        async def drop_vad_stop(kind, **fields):
            if kind is not VADUserStoppedSpeakingFrame:
                await broadcast_frame(kind, **fields)

        call.user._queued_broadcast_frame = drop_vad_stop
        speech_end_at = call.say(COST)
        await wait_until(lambda: COST in join_event_text(call.heard.events))
        await call.worker.queue_frame(TTSSpeakFrame("Ten pounds."))
        latency_s = await call.wait_for_reply(speech_end_at)
        await call.wait_for_quiet()
    assert sum(type(event).__name__ == "VoiceStopped" for event in call.heard.events) == 1
    assert_latency(call.turns[1], latency_s)


async def test_mid_sentence_pause_with_late_transcript_is_one_turn(rig):
    text = "I would like to book a table on Friday evening."
    rig.set(stt_s=0.5, llm_s=0.8)
    async with PipelineCall(rig).call() as call:
        latency_s = await call.ask(speak(text).pause_after(7, 1.0))
    (turn,) = call.turns
    assert turn.user_speech_text == text
    assert_latency(turn, latency_s)
    assert turn.timeline.caller_speech.duration_s > speak(text).duration_s


@pytest.mark.parametrize(
    "services",
    [{}, {"llm": create_anthropic_llm, "tts": create_aura_tts}],
    ids=["word times", "no word times"],
)
async def test_interrupted_reply_stays_with_its_turn(rig, services):
    rig.answer("story", LONG_REPLY)
    async with PipelineCall(rig, **services).call() as call:
        await call.wait_for_reply(call.say(STORY))
        await asyncio.sleep(1)
        barge_in_at = time.monotonic()
        speech_end_at = call.say("Wait, stop right there.")
        await call.wait_for_quiet()
        kept_talking_s = call.speaker.last_sound_at - barge_in_at
        played_s = call.speaker.last_sound_at - call.speaker.onsets[0]
        latency_s = await call.wait_for_reply(speech_end_at)
        await call.wait_for_quiet()
    interrupted_turn, next_turn = call.turns
    assert (
        interrupted_turn.interrupted,
        interrupted_turn.llm_generated_text,
        interrupted_turn.spoken_text_estimated,
    ) == (
        True,
        LONG_REPLY,
        bool(services),
    )
    assert LONG_REPLY.startswith(interrupted_turn.llm_response_text)
    assert len(interrupted_turn.llm_response_text) == approx(played_s / 0.055, abs=8)
    assert interrupted_turn.kept_talking_s == approx(kept_talking_s, abs=0.1)
    assert interrupted_turn.timeline.playback.duration_s == approx(played_s, abs=0.06)
    assert 0 < interrupted_turn.unheard_cost_usd < interrupted_turn.cost_usd
    assert (next_turn.interrupted, next_turn.llm_response_text) == (False, "Sure thing.")
    assert_latency(next_turn, latency_s)


async def test_barge_in_before_first_token(rig):
    rig.set(llm_s=5)
    async with PipelineCall(rig).call() as call:
        call.say(NAME)
        await wait_until(lambda: rig.requests("llm"))
        rig.set(llm_s=0.2)
        latency_s = await call.ask(COST)
    (turn,) = call.turns
    abandoned, answered = turn.llm_calls
    assert (abandoned.outcome, abandoned.first_token_s, abandoned.estimated) == ("cancelled", None, True)
    assert turn.unheard_cost_usd == abandoned.cost_usd > 0
    assert turn.cost_estimated
    assert answered.first_token_s >= 0.2
    assert (turn.user_speech_text, turn.interrupted) == (f"{NAME} {COST}", False)
    assert_latency(turn, latency_s)


async def test_hangup_after_complete_reply_is_not_interruption(rig):
    async with PipelineCall(rig).call() as call:
        await call.wait_for_reply(call.say(NAME))
        await call.wait_for_quiet(0)
    assert [(turn.interrupted, turn.llm_response_text) for turn in call.turns] == [(False, "Sure thing.")]


async def test_disconnect_during_reply(rig, store):
    rig.answer("story", LONG_REPLY)
    async with PipelineCall(rig).call() as call:
        await call.wait_for_reply(call.say(STORY))
        await asyncio.sleep(1)
        call.speaker.connected = False
        call.microphone.muted = True
        await asyncio.sleep(0.1)
    (row,) = read_rows(store)
    assert (row.interrupted, row.kept_talking_s) == (True, None)
    assert 0 < len(row.llm_response_text) < len(LONG_REPLY) / 2
    audio, rate = call.read_wav()
    assert find_sound_intervals(audio[:, 1], rate)[-1][1] == approx(row.audio_end_s, abs=0.01)


async def get_weather(params: FunctionCallParams, city: str):
    """Look up the weather."""
    await asyncio.sleep(0.3)
    await params.result_callback({"city": city, "sky": "clear"})


async def raise_error(params: FunctionCallParams):
    """Always fails."""
    raise ValueError("no such table")


async def test_parallel_tools_with_one_error(rig):
    tools = [ToolCall("get_weather", {"city": "Oslo"}), ToolCall("raise_error")]
    rig.answer("name", Reply(tools=tools), "It is clear.")
    async with PipelineCall(rig, tools=[get_weather, raise_error]).call() as call:
        latency_s = await call.ask(NAME)
    (turn,) = call.turns
    assert_latency(turn, latency_s)
    assert [(tool.name, tool.arguments, tool.outcome, tool.result) for tool in turn.tool_calls] == [
        ("get_weather", {"city": "Oslo"}, "ok", {"city": "Oslo", "sky": "clear"}),
        ("raise_error", {}, "error", None),
    ]
    assert "no such table" in turn.tool_calls[1].error
    assert [error.stage for error in turn.errors] == ["pipeline"]  # The LLM did not fail.
    assert [len(request.reply.message.tool_calls) for request in turn.llm_calls] == [2, 0]
    assert turn.stages.tools_s > 0.29
    assert [node.message.role for node in turn.llm_calls[1].context].count("tool") == 2


async def get_weather_slowly(params: FunctionCallParams):
    """Look up the weather, slowly."""
    await asyncio.sleep(2.2)
    await params.result_callback("clear")


async def test_filler_tool_and_answer_are_one_turn(rig):
    rig.answer("name", Reply("One moment.", [ToolCall("get_weather_slowly")]), "It is clear.")
    async with PipelineCall(rig, tools=[get_weather_slowly]).call() as call:
        latency_s = await call.ask(NAME)
        await call.wait_for_reply(time.monotonic())
        await call.wait_for_quiet()
    (turn,) = call.turns
    assert_latency(turn, latency_s)
    assert (turn.llm_response_text, turn.interrupted) == ("One moment. It is clear.", False)
    assert (len(turn.llm_calls), turn.tool_calls[0].result) == (2, "clear")


async def test_reply_with_only_tool_call(rig):
    rig.answer("name", Reply(tools=[ToolCall("get_weather", {"city": "Oslo"})]), "")
    async with PipelineCall(rig, tools=[get_weather]).call() as call:
        call.say(NAME)
        await wait_until(lambda: call.turns)
    (turn,) = call.turns
    assert (turn.tool_calls[0].outcome, len(turn.llm_calls)) == ("ok", 2)
    assert (turn.llm_response_text, turn.latency_missing_reason) == (None, "no_reply")


@pytest.mark.parametrize(("stage", "fault"), [("stt", "refuse"), ("llm", "error"), ("tts", "error")])
async def test_provider_error_is_latency_missing_reason(rig, setenv, stage, fault):
    setenv(rig.env)
    rig.fail(stage, fault)
    async with PipelineCall(rig).call() as call:
        speech_end_at = call.say(NAME)
        await wait_until(lambda: call.turns or time.monotonic() > speech_end_at + 2)
    (turn,) = call.turns
    assert (turn.voice_to_voice_response_time, turn.latency_missing_reason) == (None, f"{stage}_error")
    assert (turn.errors[-1].stage, turn.llm_response_text, turn.interrupted) == (stage, None, False)
    assert turn.user_speech_text == (None if stage == "stt" else NAME)
    assert "0123456789" not in repr(call.heard.events)


async def test_leading_silence_is_latency_stage(rig):
    rig.set(leading_silence_s=0.22)
    async with PipelineCall(rig).call() as call:
        latency_s = await call.ask(NAME)
    assert_latency(call.turns[0], latency_s)
    assert call.turns[0].stages.leading_silence_s == approx(0.22, abs=0.015)


async def test_input_burst_after_stall_stays_aligned(rig):
    async with PipelineCall(rig).call() as call:
        speech_end_at = call.say(COST)
        await asyncio.sleep(0.4)
        call.microphone.stalled_until = speech_end_at + 0.5
        latencies_s = [await call.wait_for_reply(speech_end_at)]
        await call.wait_for_quiet()
        latencies_s.append(await call.ask(NAME))
    for turn, latency_s in zip(call.turns, latencies_s, strict=True):
        assert_latency(turn, latency_s)
        assert measure_wav_gap_s(call, turn) == approx(latency_s, abs=TOLERANCE_S)


async def test_muted_microphone_does_not_shorten_wav(rig):
    async with PipelineCall(rig).call() as call:
        call.microphone.muted = True
        for delay_s in (0, 7):
            await asyncio.sleep(delay_s)
            await call.worker.queue_frame(TTSSpeakFrame("Hello."))
        await wait_until(lambda: len(call.speaker.onsets) == 2)
        await call.wait_for_quiet()
    audio, rate = call.read_wav()
    (first_s, _), (second_s, _) = find_sound_intervals(audio[:, 1], rate)
    assert second_s - first_s == approx(call.speaker.onsets[1] - call.speaker.onsets[0], abs=TOLERANCE_S)
    assert second_s - first_s == approx(7, abs=0.3)


@pytest.mark.parametrize(
    ("rate_in", "channels_in", "rate_out"),
    [(8000, 1, 8000), (16000, 1, 48000), (48000, 2, 24000), (24000, 1, 16000)],
)
async def test_audio_format_preserves_pitch_and_duration(rig, rate_in, channels_in, rate_out):
    audio = {
        "audio_in_sample_rate": rate_in,
        "audio_in_channels": channels_in,
        "audio_out_sample_rate": rate_out,
    }
    tone = Speech((8000 * np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)).astype(np.int16))
    async with PipelineCall(rig, stt=None, user=LLMUserAggregatorParams, **audio).call() as call:
        speech_end_at = call.say(tone)
        await call.worker.queue_frame(TTSSpeakFrame("Hello there, caller."))
        await wait_until(lambda: call.speaker.onsets and time.monotonic() > speech_end_at + 0.1)
        await call.wait_for_quiet()
    recorded, rate = call.read_wav()
    ((start_s, end_s),) = find_sound_intervals(recorded[:, 0], rate)
    assert end_s - start_s == approx(1, abs=0.02)
    assert np.abs(np.fft.rfft(recorded[round(start_s * rate) :][:rate, 0], rate)).argmax() == approx(
        440, abs=2
    )
    ((start_s, end_s),) = find_sound_intervals(recorded[:, 1], rate)
    assert end_s - start_s == approx(call.speaker.last_sound_at - call.speaker.onsets[0], abs=0.06)


async def test_noise_and_cough_are_not_speech(rig):
    generator = np.random.default_rng(1)
    cough = Speech((generator.normal(0, 5000, RATE // 8) * np.linspace(1, 0.2, RATE // 8)).astype(np.int16))
    rig.set(llm_s=0.6, stt_s=0.3)
    call = PipelineCall(rig)
    call.microphone.background = lambda count: generator.normal(
        0, 200, count
    )  # Its peaks are above -40 dBFS.
    async with call.call():
        speech_end_at = call.say(NAME)
        call.say(Speech.silence(0.3) + cough)
        latency_s = await call.wait_for_reply(speech_end_at)
        await call.wait_for_quiet()
    assert call.turns[0].latency_source == "audio"
    assert call.turns[0].server_gap_s == approx(latency_s, abs=0.07)


async def test_wall_clock_step_does_not_affect_timing(rig, monkeypatch):
    async with PipelineCall(rig).call() as call:
        started_at = time.time()
        speech_end_at = call.say(NAME)
        await wait_until(lambda: rig.requests("llm"))
        monkeypatch.setattr(time, "time", lambda real=time.time: real() - 3600)
        latency_s = await call.wait_for_reply(speech_end_at)
        await call.wait_for_quiet()
    (turn,) = call.turns
    assert_latency(turn, latency_s)
    assert started_at - 0.1 < turn.turn_start_time < turn.turn_end_time < started_at + 20


async def test_concurrent_calls_are_isolated(rig, store):
    questions = {NAME: "I am Tape.", COST: "It costs you nothing at all."}
    for question, answer in questions.items():
        rig.answer(question, answer)

    async def run_call(call, question):
        async with call.call():
            await call.ask(question)

    calls = [PipelineCall(rig), PipelineCall(rig)]
    await asyncio.gather(*map(run_call, calls, questions, strict=False))
    rows = {row.session_id: row for row in read_rows(store)}
    for call, (question, answer) in zip(calls, questions.items(), strict=True):
        row = rows.pop(call.recording.session_id)
        audio, rate = call.read_wav()
        assert (row.user_speech_text, row.llm_response_text) == (question, answer)
        played = np.concatenate(call.speaker.played)
        assert np.abs(audio[:, 1].astype(int)).sum() == np.abs(played.astype(int)).sum()
        ((start_s, end_s),) = find_sound_intervals(audio[:, 0], rate)
        ((true_start_s, true_end_s),) = find_sound_intervals(speak(question).samples, RATE)
        assert end_s - start_s == approx(true_end_s - true_start_s, abs=TOLERANCE_S)
    assert not rows
