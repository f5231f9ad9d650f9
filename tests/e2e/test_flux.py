"""Bot 003 with TURNTAPE_STT_MODEL set to Flux, which ends turns itself."""

import pytest
from support.stored import read_stored_rows

from turntape.testing import BotProcess, Caller, Rig, speak
from turntape.turns.records import STAGES

pytestmark = pytest.mark.realtime

ANSWERS = {"What time do you open tomorrow?": "At nine.", "Please roll two dice.": "There you go."}


@pytest.mark.parametrize("fast", ["true", "false"])
async def test_flux_call_stores_correct_rows(repo, fast):
    with Rig(seconds_per_character=0.03, end_of_turn_silence_s=0.6) as rig:
        for question, answer in ANSWERS.items():
            rig.answer(question, answer)
        env = rig.env | {"TURNTAPE_STT_MODEL": "flux-general-en", "TURNTAPE_FAST": fast}
        with BotProcess(repo / "bots/003-bot-sqlite.py", env=env) as bot:
            async with Caller(bot.url) as caller:
                await caller.listen()
                exchanges = [await caller.ask(speak(text).pause_after(2, 0.4)) for text in ANSWERS]
            bot.wait_for_output("ended (hangup)")
        assert [request.path for request in rig.requests("stt", "connect")] == ["/v2/listen"]
        assert len(rig.requests("llm")) == 1 + len(ANSWERS)

    _, *turns = read_stored_rows("conversation_turn", "turn_number")
    assert [(turn["user_speech_text"], turn["llm_response_text"]) for turn in turns] == list(ANSWERS.items())
    assert read_stored_rows("conversation")[0]["stt_model"] == "flux-general-en"
    for turn, exchange in zip(turns, exchanges, strict=True):
        latency_s = turn["voice_to_voice_response_time"]
        assert 0.6 < turn["server_gap_s"] < exchange.latency_s
        assert sum(turn[stage] for stage in STAGES) == pytest.approx(latency_s)
        assert turn["stt_cost_usd"] > 0
        assert not turn["interrupted"]
