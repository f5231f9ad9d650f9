"""The numbered bots as users run them, through the real Deepgram, OpenAI, Anthropic and Cartesia services."""

import asyncio
import base64
import json

import pytest
from support.speech_end import assert_server_gap_matches_wav
from support.stored import read_stored_rows
from support.waiting import wait_until

from turntape.testing import (
    BotProcess,
    Browser,
    Caller,
    OtlpReceiver,
    Reply,
    Speech,
    Tape,
    ToolCall,
    find_chromium,
    speak,
)
from turntape.turns.records import STAGES

pytestmark = pytest.mark.realtime

GREETING = "I am here and ready to help!"
SCRIPT = {
    "What time do you open tomorrow?": "At nine, as always.",
    "Please roll two dice.": "There you go.",
    "My name is Alex and I live in Lisbon.": "Hello, Alex.",
}
TRANSCRIPT = [(None, GREETING), *SCRIPT.items()]


@pytest.fixture
def rig(rig):
    rig.set(llm_s=0.2)
    for question, answer in SCRIPT.items():
        replies = [answer]
        if "roll" in question:
            replies.insert(0, Reply(tools=[ToolCall("roll_dice", {"sides": 20})], cached_tokens=64))
        rig.answer(question.split()[1], *replies)
    return rig


@pytest.fixture
def otlp():
    with OtlpReceiver() as otlp:
        yield otlp


async def run_call(url, questions=SCRIPT):
    async with Caller(url) as caller:
        await caller.listen(quiet_s=1)
        for question in questions:
            await caller.ask(question)
    return caller


def check_rows(provider, model):
    turns = read_stored_rows("conversation_turn", "turn_number")
    assert [(turn["user_speech_text"], turn["llm_response_text"]) for turn in turns] == TRANSCRIPT
    assert [(turn["turn_number"], turn["interrupted"]) for turn in turns] == [(1, 0), (2, 0), (3, 0), (4, 0)]
    assert (turns[0]["voice_to_voice_response_time"], turns[0]["latency_missing_reason"]) == (
        None,
        "bot_spoke_first",
    )
    for turn in turns[1:]:
        assert sum(turn[stage] for stage in STAGES) == pytest.approx(turn["voice_to_voice_response_time"])
        assert turn["cost_usd"] > turn["llm_cost_usd"] > 0

    (call,) = read_stored_rows("conversation")
    assert (call["end_reason"], call["turn_count"], call["llm_provider"]) == ("hangup", 4, provider)
    (tool,) = read_stored_rows("tool_call")
    assert (tool["turn_number"], tool["name"], json.loads(tool["arguments"])) == (
        3,
        "roll_dice",
        {"sides": 20},
    )
    assert 1 <= json.loads(tool["result"])["rolled"] <= 20
    # A cancelled speculative request also has a row.
    requests = [
        request for request in read_stored_rows("llm_call", "started_at") if request["outcome"] == "ok"
    ]
    assert [(request["turn_number"], request["cached_tokens"]) for request in requests] == [
        (1, 0),
        (2, 0),
        (3, 64),
        (3, 0),
        (4, 0),
    ]
    assert all(request["model"].startswith(model) and request["first_token_s"] >= 0.2 for request in requests)
    return turns


def check_wav(project, turns):
    tape = Tape.read(project / "db-and-recordings" / f"conversation-{turns[0]['session_id']}.wav")
    assert tape.bot.sounds[0][0] == pytest.approx(turns[0]["bot_start_s"], abs=0.02)
    assert tape.bot.sounds[0][1] < tape.caller.sounds[0][0]
    for exchange, turn in zip(tape.exchanges(), turns[1:], strict=True):
        words = speak(turn["user_speech_text"]).words
        assert exchange.end_s - exchange.start_s == pytest.approx(
            words[-1].end_s - words[0].start_s, abs=0.25
        )
        assert exchange.reply_end_s - exchange.reply_start_s > 0.05 * len(turn["llm_response_text"])
        assert_server_gap_matches_wav(turn, exchange)
        assert (turn["audio_start_s"], turn["audio_end_s"]) == pytest.approx(
            (exchange.start_s, exchange.reply_end_s), abs=0.3
        )


def check_langfuse(otlp, turns):
    exports = [request for request in otlp.requests if request.spans]
    assert {request.path for request in exports} == {"/api/public/otel/v1/traces"}
    assert {request.headers["authorization"] for request in exports} == {
        "Basic " + base64.b64encode(b"pk-lf-loopback:sk-lf-loopback").decode()
    }
    roots = sorted((span for span in otlp.spans if span.parent_id is None), key=lambda span: span.start_ns)
    assert [root.trace_id for root in roots] == [turn["trace_id"] for turn in turns]
    assert len({(span.trace_id, span.span_id) for span in otlp.spans}) == len(otlp.spans)
    for root, turn in zip(roots[1:], turns[1:], strict=True):
        attributes = root.attributes
        assert attributes["session.id"] == turn["session_id"]
        assert turn["user_speech_text"] in attributes["langfuse.observation.input"]
        assert turn["llm_response_text"] in attributes["langfuse.observation.output"]
        latency_s = float(attributes["langfuse.observation.metadata.voice_to_voice_response_time"])
        assert latency_s == pytest.approx(turn["voice_to_voice_response_time"], abs=0.001)
        assert root.start_ns / 1e9 == pytest.approx(turn["turn_start_time"], abs=0.05)
        children = {span.name for span in otlp.spans if span.parent_id == root.span_id}
        assert children >= {"stt", "llm", "tts"}
        assert ("roll_dice" in children) == (turn["turn_number"] == 3)


async def test_bot_003_with_chromium(repo, project, rig, otlp, needs):
    needs(find_chromium(), "Chromium is not installed")
    microphone = Speech.silence(6)
    for question in SCRIPT:
        microphone += speak(question) + Speech.silence(5)
    with BotProcess(repo / "003-bot-sqlite.py", env=rig.env | otlp.langfuse_env) as bot:
        async with Browser(microphone, record=True) as browser:
            await browser.page.goto(bot.url)
            await browser.page.click("#call")
            await wait_until(lambda: len(read_stored_rows("conversation_turn")) == 4, timeout_s=90)
            await asyncio.sleep(1)
            displayed_text = await browser.page.inner_text("#transcript")
            await browser.page.click("#call")
            await wait_until(lambda: read_stored_rows("conversation")[0]["ended_at"])
            true_exchanges = (await browser.tape()).exchanges()
        assert bot.interrupt() == 0

    assert all(text in displayed_text for text in (GREETING, *SCRIPT, *SCRIPT.values()))
    assert (browser.foreign_requests, browser.errors) == ([], [])
    assert {request.path for request in rig.requests()} == {
        "/v1/listen",
        "/v1/chat/completions",
        "/tts/websocket",
    }
    turns = check_rows("openai", "gpt-6-luna")
    for true_exchange, turn in zip(true_exchanges, turns[1:], strict=True):
        assert turn["latency_source"] == "caller"
        assert turn["voice_to_voice_response_time"] == pytest.approx(true_exchange.latency_s, abs=0.1)
    check_wav(project, turns)
    check_langfuse(otlp, turns)


async def test_bot_003_with_anthropic_and_aura(repo, project, rig, otlp):
    env = rig.env | otlp.langfuse_env | {"TURNTAPE_LLM": "anthropic", "TURNTAPE_TTS": "deepgram"}
    with BotProcess(repo / "bots/003-bot-sqlite.py", env=env) as bot:
        caller = await run_call(bot.url)
        await wait_until(lambda: read_stored_rows("conversation")[0]["ended_at"])

    assert {request.path for request in rig.requests()} == {"/v1/listen", "/v1/messages", "/v1/speak"}
    turns = check_rows("anthropic", "claude-haiku-5-5")
    for true_exchange, turn in zip(caller.exchanges, turns[1:], strict=True):
        # The server cannot know this caller's playout buffer, so its latency is a lower bound.
        assert turn["latency_source"] == "audio"
        assert turn["server_gap_s"] <= turn["voice_to_voice_response_time"] <= true_exchange.latency_s
    check_wav(project, turns)
    check_langfuse(otlp, turns)
    for secret in (rig.env["ANTHROPIC_API_KEY"], rig.env["DEEPGRAM_API_KEY"]):
        assert secret not in bot.output
        assert not any(secret.encode() in request.body for request in otlp.requests)


@pytest.mark.parametrize(("file", "traced"), [("001-bot-simple.py", False), ("002-bot-otel.py", True)])
async def test_bots_001_and_002_log_turns_without_storing(repo, project, rig, otlp, file, traced):
    with BotProcess(repo / "bots" / file, env=rig.env | otlp.env) as bot:
        caller = await run_call(bot.url)

    assert all(exchange.latency_s for exchange in caller.exchanges)
    assert all(text in bot.output for text in (GREETING, *SCRIPT, *SCRIPT.values(), "roll_dice"))
    assert bot.output.count("ms voice to voice") == 3
    assert not [path for path in project.rglob("*") if path.suffix in (".db", ".wav")]
    roots = sorted((span for span in otlp.spans if span.parent_id is None), key=lambda span: span.start_ns)
    assert [root.attributes["turntape.turn_number"] for root in roots] == ([1, 2, 3, 4] if traced else [])
    assert ("roll_dice" in {span.name for span in otlp.spans}) == traced
