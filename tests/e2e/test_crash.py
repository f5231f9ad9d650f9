import asyncio
import time
from contextlib import closing

import pytest
from support.speech_end import assert_server_gap_matches_wav
from support.stored import read_stored_rows
from support.waiting import wait_until

from turntape.testing import BotProcess, Caller, Rig, Tape

pytestmark = pytest.mark.realtime


async def test_killed_call_is_recovered_and_live_call_continues(repo, project):
    with Rig() as rig:
        rig.answer("story", "Once upon a time there was a bot. " * 20)

        def start_bot():
            return BotProcess(repo / "bots/003-bot-sqlite.py", env=rig.env)

        killed_bot = start_bot()
        live_bot = start_bot()
        with closing(live_bot), killed_bot, live_bot:
            async with Caller(live_bot.url) as live_caller, Caller(killed_bot.url) as caller:
                await caller.listen(quiet_s=1)
                await caller.ask("What time do you open tomorrow?")
                await caller.say("Tell me a long story.")
                await caller.wait_for_reply()
                await asyncio.sleep(2)
                killed_at = time.time()
                killed_bot.kill()

                session_id = read_stored_rows("conversation_turn", turn_number=2)[0]["session_id"]
                (call,) = read_stored_rows("conversation", session_id=session_id)
                finished_turns = read_stored_rows("conversation_turn", "turn_number", session_id=session_id)
                assert (call["ended_at"], len(finished_turns)) == (None, 2)
                assert finished_turns[1]["user_speech_text"] == "What time do you open tomorrow?"
                assert finished_turns[1]["voice_to_voice_response_time"] > 0
                tape = Tape.read(project / "db-and-recordings" / f"conversation-{session_id}.wav")
                assert len(tape.exchanges()) == 2
                assert call["started_at"] + tape.bot.sounds[-1][1] > killed_at - 1

                restarted_bot = start_bot()
                try:
                    await asyncio.to_thread(restarted_bot.wait_until_ready)
                finally:
                    await asyncio.to_thread(restarted_bot.close)
                *earlier_turns, recovered_turn = read_stored_rows(
                    "conversation_turn", "turn_number", session_id=session_id
                )
                assert earlier_turns == finished_turns
                assert recovered_turn["user_speech_text"] == "Tell me a long story."
                assert recovered_turn["llm_response_text"].startswith("Once upon a time")
                assert_server_gap_matches_wav(recovered_turn, tape.exchanges()[1])
                (call,) = read_stored_rows("conversation", session_id=session_id)
                assert (call["end_reason"], call["turn_count"]) == ("crashed", 3)
                assert call["ended_at"] == pytest.approx(killed_at, abs=2)

                (live_call,) = read_stored_rows("conversation", ended_at=None)
                assert (await live_caller.ask("How much does it cost?")).latency_s
            await wait_until(lambda: not read_stored_rows("conversation", ended_at=None))

    (call,) = read_stored_rows("conversation", session_id=live_call["session_id"])
    assert (call["end_reason"], call["turn_count"]) == ("hangup", 2)
