import pytest
import soundfile
from sqlalchemy import select

from turntape.bot import local
from turntape.store.files import get_wav_path
from turntape.store.schema import conversation_turn
from turntape.testing import BotProcess, Caller

# The models are cached by now, so the bot must work offline.
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.mark.realtime
async def test_keyless_bot_answers_and_stores_the_turn(local_models, repo, store):
    with BotProcess(repo / "003-bot-sqlite.py", env=OFFLINE) as bot:
        async with Caller(bot.url) as caller:
            assert await caller.listen(quiet_s=1.5)
            exchange = await caller.ask("Which city is France's capital?", quiet_s=2.5, timeout_s=90)
            caller.tape.write("heard.wav")
    assert exchange.latency_s > 0
    for text in ("whisper-tiny", "SmolLM2", "demonstration", "GPL"):
        assert text in bot.output

    audio, rate = soundfile.read("heard.wav", dtype="int16")
    transcript = (
        local.stt.models.get(local.prepare_stt()).transcribe(audio[:, 1].tobytes(), rate, "en").lower()
    )
    assert "ready to help" in transcript
    assert "paris" in transcript

    with store.read() as connection:
        greeting, *_, answer = connection.execute(select(conversation_turn).order_by("turn_number"))
    assert greeting.llm_response_text == "I am here and ready to help!"
    assert "capital" in answer.user_speech_text.lower()
    assert "Paris" in answer.llm_response_text
    assert answer.voice_to_voice_response_time > 0
    assert min(answer.input_tokens, answer.output_tokens, answer.stt_audio_s, answer.tts_characters) > 0
    assert answer.cost_usd == 0
    assert get_wav_path(store.data_dir, answer.session_id).exists()
