import asyncio

import numpy as np
import pytest
from pipecat.frames.frames import (
    InputAudioRawFrame,
    LLMContextFrame,
    TTSSpeakFrame,
    TTSTextFrame,
    UserStoppedSpeakingFrame,
)
from pipecat.processors.frame_processor import FrameProcessor
from support.stepped_call import start_stepped_call
from support.waiting import wait_until

from turntape.testing import Reply, Speech, ToolCall, speak

pytestmark = pytest.mark.usefixtures("simulated_clock")
NAME = "What is your name?"
DICE = "Please roll two dice."
STORY = "Tell me a long story."


@pytest.fixture
def rig(rig):
    rig.set(stt_s=0.01, llm_s=0.01, tts_s=0.01, seconds_per_character=0.005)
    rig.answer("name", "I am Sam.")
    rig.answer("story", "Once upon a time.")
    return rig


@pytest.fixture
def dice_tool(rig):
    rig.answer("dice.", Reply(tools=[ToolCall("roll")]), "You got four.")
    rig.answer("story", "Once upon a time.")
    contexts = []

    async def roll(params):
        """Roll the dice."""
        contexts.append(params.context)
        await params.result_callback(4)

    return [roll], contexts


async def wait_for_side_effects():
    """Wait long enough for an unexpected request, tool call or audio to occur."""
    await asyncio.sleep(0.3)


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
async def test_speculation_starts_at_pause_and_plays_after_turn_end(rig, vendor):
    async with start_stepped_call(rig, vendor=vendor) as call:
        await call.feed_until_pause(speak(NAME))
        await wait_until(lambda: call.llm_inputs)
        await wait_for_side_effects()
        assert (call.audio, call.context.messages, rig.requests("tts")) == (b"", [], [])

        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert (call.llm_inputs, call.get_texts("user"), call.get_texts("assistant")) == (
            [NAME],
            [NAME],
            ["I am Sam."],
        )


@pytest.mark.parametrize(("vendor", "vad_stopped"), [("openai", False), ("anthropic", True)])
async def test_cancelled_speculation_has_no_side_effects(rig, dice_tool, vendor, vad_stopped):
    tools, tool_contexts = dice_tool
    async with start_stepped_call(rig, vendor=vendor, tools=tools) as call:
        await call.feed_until_pause(speak(DICE))
        await wait_until(lambda: call.llm_inputs)
        if vad_stopped:
            call.predicts_complete = False
            await call.feed_until_vad_stop()
        await wait_for_side_effects()
        call.predicts_complete = True
        await call.feed(speak(STORY))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))

        assert call.context.messages == [
            {"role": "user", "content": f"{DICE} {STORY}"},
            {"role": "assistant", "content": "Once upon a time."},
        ]
        assert call.llm_inputs == [DICE, f"{DICE} {STORY}"]
        assert not tool_contexts


async def test_confirmed_speculation_runs_tool_once_on_real_context(rig, dice_tool):
    tools, tool_contexts = dice_tool
    async with start_stepped_call(rig, tools=tools) as call:
        await call.feed_until_pause(speak(DICE))
        await wait_until(lambda: call.llm_inputs)
        await wait_for_side_effects()
        assert not tool_contexts
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert (tool_contexts, call.get_texts("assistant")) == ([call.context], ["You got four."])
        assert len(call.llm_inputs) == 2


async def test_end_of_call_drops_deferred_tool_call(rig, dice_tool):
    tools, tool_contexts = dice_tool
    async with start_stepped_call(rig, tools=tools) as call:
        await call.feed_until_pause(speak(DICE))
        await wait_until(lambda: call.llm_inputs)
        await wait_for_side_effects()
        await call.worker.stop_when_done()
        await wait_until(call.running.done)
    assert not tool_contexts


async def test_context_change_invalidates_speculation(rig):
    async with start_stepped_call(rig) as call:
        call.context.add_message(note := {"role": "developer", "content": "pending"})
        await call.feed_until_pause(speak(NAME))
        await wait_until(lambda: call.llm_inputs)
        note["content"] = "done"
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert [request.body["messages"][0]["content"] for request in rig.requests("llm")] == [
            "pending",
            "done",
        ]
        assert call.get_texts("assistant") == ["I am Sam."]


async def test_queued_speech_survives_cancelled_speculation(rig):
    async with start_stepped_call(rig) as call:
        await call.feed_until_pause(speak(NAME))
        await wait_until(lambda: call.llm_inputs)
        await call.worker.queue_frame(TTSSpeakFrame("One moment."))
        await wait_until(lambda: call.audio)
        await call.feed_silence_until(lambda: "I am Sam." in call.get_texts("assistant"))
        assert [request.text for request in rig.requests("tts")] == ["One moment.", "I am Sam."]


async def test_speculation_cancelled_before_reaching_llm_is_dropped(rig):
    release = asyncio.Event()
    delayed_frames = []

    class ContextDelayer(FrameProcessor):
        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)
            if isinstance(frame, LLMContextFrame):
                delayed_frames.append(frame)
                await release.wait()
            await self.push_frame(frame, direction)

    async with start_stepped_call(rig, before_llm=[ContextDelayer()]) as call:
        await call.feed_until_pause(speak(NAME))
        await wait_until(lambda: delayed_frames)
        await call.feed(speak(STORY))
        await call.feed_silence_until(lambda: call.get_texts("user"))
        release.set()
        await wait_until(lambda: call.get_texts("assistant"))
        assert (call.llm_inputs, call.get_texts("assistant")) == ([f"{NAME} {STORY}"], ["Once upon a time."])


async def test_early_transcript_does_not_end_turn_with_pending_words(rig):
    async with start_stepped_call(rig) as call:
        await call.feed_until_pause(speak(NAME))
        await wait_until(lambda: call.llm_inputs)
        rig.set(stt_s=0.8)  # Pipecat's own STT timeout is 0.35 s.
        await call.feed(speak(STORY))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.get_texts("user") == [f"{NAME} {STORY}"]


async def test_turn_ends_without_finalize_response(rig):
    async with start_stepped_call(rig) as call:
        await call.feed_until_pause(speak(NAME))
        await wait_until(lambda: call.llm_inputs)
        rig.fail("stt", "hang")
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.llm_inputs == [NAME]


async def test_turn_ends_with_partial_transcript_on_stt_timeout(rig):
    async with start_stepped_call(rig) as call:
        await call.feed_until_pause(speak(NAME))
        await wait_until(lambda: call.llm_inputs)
        rig.fail("stt", "hang")
        await call.feed(speak(STORY))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.get_texts("user") == [NAME]


async def test_speculation_works_after_stt_reconnect(rig):
    async with start_stepped_call(rig) as call:
        await call.feed(Speech.silence(2))
        await call.stt._reconnect()
        await call.feed_until_pause(speak(NAME))
        await wait_until(lambda: call.llm_inputs)
        assert call.llm_inputs == [NAME]


async def test_speculation_in_noise_does_not_wait_for_smart_turn(rig):
    async with start_stepped_call(rig) as call:
        call.prediction_allowed.clear()
        await call.feed((speak(NAME) + Speech.silence(0.8)).with_noise(-45))
        await wait_until(lambda: call.llm_inputs, timeout_s=4)
        assert (call.finalize_count, call.get_texts("user")) == (1, [])
        call.prediction_allowed.set()
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.llm_inputs == [NAME]


async def test_speculation_stops_after_two_cancelled_requests(rig):
    async with start_stepped_call(rig) as call:
        for _ in range(4):
            await call.feed_until_pause(speak(NAME))
            await wait_for_side_effects()
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.llm_inputs == [" ".join([NAME] * count) for count in (1, 2, 4)]


async def test_late_speculation_precedes_smart_turn_timeout(rig):
    async with start_stepped_call(rig) as call:
        call.predicts_complete = False
        rig.set(stt_s=0.5)
        await call.feed(speak(NAME))
        await call.feed_silence_until(lambda: call.llm_inputs)
        assert not call.get_texts("user")
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.llm_inputs == [NAME]


async def test_trailing_conjunction_prevents_speculation_and_extends_turn(rig, monkeypatch):
    monkeypatch.setattr("turntape.bot.fast.speculation._UNFINISHED_TIMEOUT_S", 60)
    monkeypatch.setattr("turntape.bot.fast.speculation._LATE_SPECULATION_DELAY_S", 60)
    speech = speak("My name is Alex and I live in Lisbon.").pause_after(5, 0.5)
    split_index = round((speech.words[5].start_s - 0.05) * 48000)
    async with start_stepped_call(rig) as call:
        await call.feed(Speech(speech.samples[:split_index]))
        await wait_for_side_effects()
        await call.feed(Speech.silence(0.02))
        assert not call.llm_inputs
        await call.feed(Speech(speech.samples[split_index:]))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.get_texts("user") == [speech.text]


@pytest.mark.parametrize(
    "expected",
    [
        ["I am here and ready to help! "],
        ["They call me Sam around here. ", "And you? "],
        ["Most people call me Sam, ", "or Sammy, at times. "],
    ],
)
async def test_cartesia_receives_complete_phrases(rig, expected):
    rig.answer("name", reply := "".join(expected).strip())
    async with start_stepped_call(rig) as call:
        await call.feed(speak(NAME))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        sent = [request.body["transcript"] for request in rig.requests("tts")]
        assert sent == expected
        assert {request.body["max_buffer_delay_ms"] for request in rig.requests("tts")} == {0}
        assert call.get_texts("assistant") == [reply]


async def test_trimming_leading_silence_shifts_word_times(rig):
    rig.set(leading_silence_s=0.75)
    async with start_stepped_call(rig) as call:
        audio_times_ns = []
        clock = call.tts.get_clock()
        call.tts.add_event_handler(
            "on_before_push_frame", lambda *_: call.audio and audio_times_ns.append(clock.get_time())
        )
        await call.worker.queue_frame(TTSSpeakFrame("Hello there."))
        await wait_until(lambda: call.get_texts("assistant"))
        assert np.flatnonzero(np.frombuffer(call.audio, np.int16))[0] <= 0.005 * 24000
        first_word = next(frame for frame in call.tts_frames if isinstance(frame, TTSTextFrame))
        assert first_word.pts - audio_times_ns[0] < 0.01e9


@pytest.mark.parametrize("resumes", [True, False])
async def test_response_is_delayed_while_caller_resumes(rig, monkeypatch, resumes):
    monkeypatch.setattr("turntape.bot.fast.tts_start._MAX_HOLD_S", 60)
    rig.set(llm_s=1.0)
    story = speak(STORY).samples
    async with start_stepped_call(rig) as call:
        await call.feed(speak(NAME) + Speech.silence(0.4))
        await call.feed_silence_until(
            lambda: any(isinstance(frame, UserStoppedSpeakingFrame) for frame in call.tts_frames)
        )
        await call.feed(Speech(story[:7680]))  # Too little for the VAD.
        await wait_until(lambda: rig.requests("tts"))
        await wait_for_side_effects()
        assert not call.audio
        rig.set(llm_s=0.01)
        if resumes:
            await call.feed(Speech(story[7680:]))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert call.get_texts("assistant") == ["Once upon a time." if resumes else "I am Sam."]


async def test_llm_preconnects_during_user_speech(rig):
    async with start_stepped_call(rig) as call:
        await call.feed(speak(NAME))
        await wait_until(lambda: rig.requests("llm", "warm"))
        assert "authorization" not in rig.requests("llm", "warm")[0].headers


async def test_input_audio_stops_after_last_consumer(rig):
    received_frames = []

    class CustomProcessor(FrameProcessor):
        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)
            received_frames.append(frame)
            await self.push_frame(frame, direction)

    async with start_stepped_call(rig, before_llm=[CustomProcessor()]) as call:
        await wait_for_side_effects()
        assert sum(isinstance(frame, InputAudioRawFrame) for frame in received_frames) == 25
        assert not any(isinstance(frame, InputAudioRawFrame) for frame in call.tts_frames)


async def test_fast_setting_disables_optimizations(rig, monkeypatch):
    monkeypatch.setenv("TURNTAPE_FAST", "false")
    rig.answer("name", reply := "They call me Sam, around here.")
    async with start_stepped_call(rig) as call:
        await call.feed(speak(NAME))
        await call.feed_silence_until(lambda: call.get_texts("assistant"))
        assert (call.finalize_count, [request.text for request in rig.requests("tts")]) == (1, [reply])
        assert any(isinstance(frame, InputAudioRawFrame) for frame in call.tts_frames)
