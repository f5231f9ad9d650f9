"""Bot 004 in real calls, on the real Deepgram and Anthropic services and the rig's servers."""

import asyncio
import json

import pytest
from sqlalchemy import select, text
from support.waiting import wait_until

from turntape import memory
from turntape.bot.call import get_hashed_caller_id
from turntape.store.schema import conversation_turn, llm_call
from turntape.testing import BotProcess, Caller, Rig, speak

pytestmark = pytest.mark.realtime

ALEX = {"caller_id": "alex-0123456789abcdef"}
BLAKE = {"caller_id": "blake-0123456789abcdef"}
INTRODUCTION = "My name is Alex and I live in Lisbon."
BOOKING = "I would like to book a table on Friday evening."


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def get_facts_by_text(store, caller):
    return {fact.text: fact for fact in memory.facts(store, get_hashed_caller_id(caller))}


def get_system_prompts(rig):
    return [json.dumps(request.body["system"]) for request in rig.requests("llm")]


async def run_call(bot, caller, *lines):
    async with Caller(bot.url, request_data=caller) as client:
        assert await client.listen()
        for line in lines:
            assert (await client.ask(line)).latency_s is not None


async def test_facts_persist_per_caller_across_restart(rig, repo, store):
    rig.answer("Lisbon", "Hello Alex. [MEMORY: Enjoys meeting people]")
    rig.answer("table", "Booked. [MEMORY: Dines on Fridays] Anything else? [MEMORY: Left open")
    with BotProcess(repo / "bots/004-bot-memory.py", env=rig.env) as bot:
        await asyncio.gather(
            run_call(bot, ALEX, INTRODUCTION),
            run_call(bot, BLAKE, BOOKING),
            run_call(bot, None, INTRODUCTION),
        )

    alex = get_facts_by_text(store, ALEX)
    assert {fact_text: (fact.source, fact.turn_number) for fact_text, fact in alex.items()} == {
        "Name is Alex": ("pattern", 2),
        "Lives in Lisbon": ("pattern", 2),
        "Enjoys meeting people": ("model", 2),
    }
    assert list(get_facts_by_text(store, BLAKE)) == ["Dines on Fridays"]
    assert len(memory.facts(store)) == 4
    tts_text = " ".join(request.text for request in rig.requests("tts"))
    assert "Anything else?" in tts_text
    assert not any(word in tts_text for word in ("[", "MEMORY", "Enjoys", "Dines", "Left open"))
    with store.read() as connection:
        turns = {
            (row.session_id, row.turn_number): row for row in connection.execute(select(conversation_turn))
        }
        models = set(connection.scalars(select(llm_call.c.model)))
        relayed_session_ids = set(connection.scalars(text("SELECT session_id FROM raw_call")))
    source = turns[alex["Name is Alex"].session_id, 2]
    assert (source.user_speech_text, source.llm_response_text) == (INTRODUCTION, "Hello Alex.")
    assert "Booked. Anything else?" in {row.llm_response_text for row in turns.values()}
    assert len(turns) == 6
    assert relayed_session_ids == {session_id for session_id, _ in turns}
    assert not any(row.interrupted for row in turns.values())
    assert all("haiku" in model for model in models)
    assert {request.path for request in rig.requests("tts")} == {"/v1/speak"}

    with BotProcess(repo / "bots/004-bot-memory.py", env=rig.env) as bot:
        for caller, expected in ((ALEX, (True, False)), (BLAKE, (False, True)), (None, (False, False))):
            before = len(get_system_prompts(rig))
            async with Caller(bot.url, request_data=caller) as client:
                await client.wait_for_reply()
            assert {
                ("Lisbon" in prompt, "Fridays" in prompt) for prompt in get_system_prompts(rig)[before:]
            } == {expected}
    for file in store.data_dir.iterdir():
        assert file.is_dir() or ALEX["caller_id"].encode() not in file.read_bytes()


async def test_discarded_speculation_adds_no_fact_and_prompt_updates_live(rig, repo, store):
    caller_id = get_hashed_caller_id(ALEX)
    memory.add(store, caller_id, "Lives in Oslo")
    hobby = memory.add(store, caller_id, "Likes curling")
    rig.answer("", "Yes. [MEMORY: Came from a guess]")
    rig.answer("Lisbon", "Noted.")
    rig.answer("cost", "Ten euros.")
    rig.set(stt_s=0, llm_s=0, tokens_per_s=2000)
    with BotProcess(repo / "bots/004-bot-memory.py", env=rig.env) as bot:
        async with Caller(bot.url, request_data=ALEX) as client:
            await client.listen()
            memory.delete(store, hobby.id)
            for _ in range(5):  # Under load, the caller can resume before speculation starts.
                await client.ask(speak(INTRODUCTION).pause_after(4, 0.1))  # Too short to stop the VAD.
                if any("guess" in request.text for request in rig.requests("llm")):
                    break
            await wait_until(lambda: "Lives in Lisbon" in get_facts_by_text(store, ALEX))
            await client.ask("How much does it cost?")
    with store.read() as connection:
        assert "discarded" in set(connection.scalars(select(llm_call.c.outcome)))
    assert set(get_facts_by_text(store, ALEX)) - {"Name is Alex"} == {
        "Lives in Lisbon"
    }  # The pause can garble the name.
    first, *_, last = get_system_prompts(rig)
    assert [word in first for word in ("Oslo", "curling", "Lisbon")] == [True, True, False]
    assert [word in last for word in ("Oslo", "curling", "Lisbon")] == [False, False, True]
