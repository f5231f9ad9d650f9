"""The audio, word times, history and stored text of a reply that stalls or is interrupted."""

import asyncio
from itertools import accumulate

import pytest
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.tts_service import TextAggregationMode
from support.serving import TurnCollector, serve_numbered_bot
from support.spoken_call import LlmStall, SpokenCall
from support.waiting import wait_until
from websockets.asyncio.client import ClientConnection

from turntape.bot.tts import cartesia_connection
from turntape.testing import Caller, Reply, ToolCall

pytestmark = pytest.mark.usefixtures("simulated_clock")
SECONDS_PER_CHARACTER = 0.03
FIRST_SENTENCE = "Let me look."
REPLY = f"{FIRST_SENTENCE} We open at nine tomorrow. We close at five."
LONG_REPLY = (
    "The museum opens at nine in the morning and closes at five in the evening. "
    "Tickets cost twelve dollars for adults. Children under six enter free of charge. "
    "Guided tours leave the lobby every hour."
)


@pytest.fixture
def rig(rig):
    rig.set(seconds_per_character=SECONDS_PER_CHARACTER)
    return rig


@pytest.fixture(params=["1", "0"], ids=["fast", "stock"])
def fast_setting(request, monkeypatch):
    monkeypatch.setenv("TURNTAPE_FAST", request.param)


def assert_played_in_sync(call, text, tolerance_s=0.15):
    words = text.split()
    *starts_s, end_s = accumulate(((len(word) + 1) * SECONDS_PER_CHARACTER for word in words), initial=0)
    assert call.errors == []
    assert call.played_s == pytest.approx(end_s, abs=0.1)
    assert [word for word, _ in call.word_offsets] == words
    assert [offset_s for _, offset_s in call.word_offsets] == pytest.approx(starts_s, abs=tolerance_s)
    assert " ".join(call.history) == text
    assert call.turns[-1].llm_response_text == text
    assert not call.turns[-1].spoken_text_estimated


# Below Cartesia's expiry of 1 s, above it, and above Pipecat's audio context timeout of 3 s.
@pytest.mark.parametrize("stall_s", [0.85, 1.8, 3.6])
@pytest.mark.usefixtures("fast_setting")
async def test_cartesia_plays_complete_reply_after_llm_stall(rig, monkeypatch, stall_s):
    rig.answer("", REPLY)
    async with SpokenCall(rig, monkeypatch, "cartesia", stall=LlmStall("look. We", stall_s)).call(()) as call:
        await call.play_reply()
    assert_played_in_sync(call, REPLY)
    assert rig.requests("tts", "expired") == []


@pytest.mark.parametrize("done_delay_s", [1.0, None], ids=["late done", "no done"])
async def test_text_sent_to_expired_context_is_resent(rig, monkeypatch, done_delay_s):
    receive_message = ClientConnection.recv
    done_messages = []

    async def receive_with_first_done_delayed(socket):
        message = await receive_message(socket)
        if '"type": "done"' in message and not done_messages:
            done_messages.append(message)
            if done_delay_s is None:
                return await receive_message(socket)
            await asyncio.sleep(done_delay_s)
        return message

    monkeypatch.setattr(ClientConnection, "recv", receive_with_first_done_delayed)
    # With no idle timer, the context is still open when it expires.
    monkeypatch.setattr(cartesia_connection.CartesiaConnection, "_start_timer", lambda *_: None)
    rig.answer("", REPLY)
    async with SpokenCall(rig, monkeypatch, "cartesia", stall=LlmStall("look. We", 1.8)).call(()) as call:
        await call.play_reply()
    assert rig.requests("tts", "expired")
    assert_played_in_sync(call, REPLY)


async def test_cartesia_reply_ends_after_stall_with_no_further_text(rig, monkeypatch):
    rig.answer("", "Of course!")
    async with SpokenCall(rig, monkeypatch, "cartesia", stall=LlmStall("course!", 1.8)).call(()) as call:
        await call.play_reply()
    assert_played_in_sync(call, "Of course!")


@pytest.mark.parametrize("tool_s", [0, 1.8])
@pytest.mark.usefixtures("fast_setting")
async def test_cartesia_plays_complete_reply_around_tool_call(rig, monkeypatch, tool_s):
    async def get_hours(params: FunctionCallParams):
        """Return the opening hours."""
        await asyncio.sleep(tool_s)
        await params.result_callback({"opens": 9})

    preamble = "I will check that straightforwardly."
    rig.answer("", Reply(preamble, [ToolCall("get_hours")]), "We open at nine.")
    async with SpokenCall(rig, monkeypatch, "cartesia", tools=[get_hours]).call(()) as call:
        await call.play_reply(response_count=2)
    assert_played_in_sync(call, f"{preamble} We open at nine.")


@pytest.mark.usefixtures("fast_setting")
async def test_interruption_after_stall_keeps_only_played_words(rig, monkeypatch):
    rig.answer("", f"{FIRST_SENTENCE} {LONG_REPLY}")
    async with SpokenCall(rig, monkeypatch, "cartesia", stall=LlmStall("look. The", 1.8)).call(()) as call:
        await call.request_reply()
        await call.interrupt_at(1.0)
    [text] = call.history
    assert len(text) == pytest.approx(call.played_s / SECONDS_PER_CHARACTER, abs=9)
    assert (call.turns[-1].llm_response_text, call.turns[-1].spoken_text_estimated) == (text, False)
    [cancel] = rig.requests("tts", "cancel")
    assert cancel.body["context_id"] == rig.requests("tts")[-1].body["context_id"]


@pytest.mark.parametrize("seconds_per_character", [0.055, 0.085])
@pytest.mark.usefixtures("fast_setting")
async def test_interrupted_aura_reply_is_truncated_to_played_audio(rig, monkeypatch, seconds_per_character):
    rig.set(seconds_per_character=seconds_per_character)
    rig.answer("", LONG_REPLY)
    rig.answer("hello", "Hello, how can I help?")
    async with SpokenCall(rig, monkeypatch, "deepgram").call(()) as call:
        await call.play_reply("Hello.")  # The greeting gives the voice's speed.
        call.clear_playback()
        await call.request_reply()
        await call.interrupt_at(3.0)
    _, text = call.history
    assert LONG_REPLY.startswith(text)
    assert len(text) == pytest.approx(call.played_s / seconds_per_character, abs=9)
    assert " ".join(word for word, _ in call.word_offsets) == text
    assert (call.turns[-1].llm_response_text, call.turns[-1].spoken_text_estimated) == (text, True)


async def test_caller_is_sent_only_the_played_words_of_an_aura_reply(rig, monkeypatch):
    monkeypatch.setenv("TURNTAPE_TTS", "deepgram")
    monkeypatch.setenv("TURNTAPE_GREETING", LONG_REPLY)
    rig.set(seconds_per_character=0.055)
    rig.answer("name", "Tape.")
    sink = TurnCollector()
    async with serve_numbered_bot(rig, monkeypatch, sink) as server:
        async with Caller(server.url) as caller:
            await wait_until(
                lambda: any(message["type"] == "bot-started-speaking" for message in caller.messages)
            )
            await asyncio.sleep(2.5)
            await caller.ask("What is your name?")
        await wait_until(lambda: len(sink.turns) == 2)
    *words, last_word = [
        message["data"]["text"] for message in caller.messages if message["type"] == "bot-tts-text"
    ]
    text = " ".join(words)
    assert last_word == "Tape."
    assert 35 < len(text) < 90
    assert (sink.turns[0].llm_response_text, sink.turns[0].spoken_text_estimated) == (text, True)
    assert {"role": "assistant", "content": text} in rig.requests("llm")[-1].body["messages"]


@pytest.mark.parametrize("stall_s", [1.8, 3.6])
async def test_aura_word_times_follow_audio_across_llm_stall(rig, monkeypatch, stall_s):
    rig.answer("", REPLY)
    async with SpokenCall(rig, monkeypatch, "deepgram", stall=LlmStall("look. We", stall_s)).call(()) as call:
        await call.play_reply()
    assert_played_in_sync(call, REPLY, tolerance_s=0.3)


@pytest.mark.parametrize("mode", list(TextAggregationMode))
@pytest.mark.parametrize(
    "text",
    [
        'Well — it is $1,250.50 (about 20%), "straightforwardly" ... Dr. Müller\'s e-mail is a@b.co!',
        "- One 🙂 - Two & **three** : 3 < 4",
        "明日は九時に開きます。どうぞお越しください。",
    ],
    ids=["punctuation", "symbols", "japanese"],
)
async def test_complete_aura_reply_reaches_history_unchanged(rig, monkeypatch, text, mode):
    rig.set(seconds_per_character=0.01)
    rig.answer("", text)
    async with SpokenCall(rig, monkeypatch, "deepgram", text_aggregation_mode=mode).call(()) as call:
        await call.play_reply()
    assert call.history == [text]
    assert call.turns[-1].llm_response_text == text
