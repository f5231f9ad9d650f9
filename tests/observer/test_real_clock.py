"""Smoke tests on the real clock, with the recorder's thread and the providers running concurrently."""

import asyncio

import pytest
from support.pipeline_call import PipelineCall
from support.tables import read_rows
from support.waiting import wait_until

pytestmark = pytest.mark.realtime

TOLERANCE_S = 0.25  # Allows for a loaded machine. The tests on the simulated clock check the accuracy.


async def test_turn_is_stored_during_call(rig, store):
    rig.set(llm_s=0.5)
    async with PipelineCall(rig).call() as call:
        latency_s = await call.ask("What is your name?")
        (row,) = await wait_until(lambda: read_rows(store))
    assert (row.user_speech_text, row.llm_response_text) == ("What is your name?", "Sure thing.")
    assert row.voice_to_voice_response_time == pytest.approx(latency_s, abs=TOLERANCE_S)


async def test_barge_in_interrupts_reply(rig):
    rig.answer("story", "Once upon a time there was a fox. " * 10)
    async with PipelineCall(rig).call() as call:
        await call.wait_for_reply(call.say("Tell me a long story."))
        await asyncio.sleep(0.5)
        await call.ask("Wait, stop right there.")
    assert [turn.interrupted for turn in call.turns] == [True, False]
