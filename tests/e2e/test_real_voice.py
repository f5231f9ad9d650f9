"""A real voice over room noise, from Chromium's microphone to the rows, the WAV, the traces and the page."""

import numpy as np
import pytest
from sqlalchemy import select
from support import real_speech
from support.waiting import wait_until

from turntape.store.schema import conversation_turn
from turntape.testing import BotProcess, Browser, OtlpReceiver, Rig, Tape, find_chromium

pytestmark = pytest.mark.realtime

PAUSE_S = 6


async def test_latency_of_real_questions_in_chromium(repo, project, store, shared_data, needs):
    needs(find_chromium(), "Chromium is not installed")
    questions = sorted(real_speech.load_questions(shared_data), key=lambda question: question.duration_s)[:3]
    microphone = real_speech.join_in_room(shared_data, questions, PAUSE_S)

    def get_timed_turns():
        query = select(conversation_turn).where(conversation_turn.c.server_gap_s.is_not(None))
        with store.read() as connection:
            return connection.execute(query.order_by("turn_number")).all()

    with Rig(llm_s=0.4) as rig, OtlpReceiver() as otlp:
        rig.learn(*questions)
        rig.answer("", "Yes, of course.")
        with BotProcess(repo / "003-bot-sqlite.py", env=rig.env | otlp.langfuse_env) as bot:
            async with Browser(microphone, record=True) as browser:
                await browser.page.goto(bot.url)
                await browser.page.click("#call")
                await wait_until(lambda: len(get_timed_turns()) == len(questions), microphone.duration_s + 20)
                displayed = await browser.page.locator(".wait").all_inner_texts()
                tape = await browser.tape()
            assert bot.interrupt() == 0

    turns = get_timed_turns()
    latencies_s = [turn.voice_to_voice_response_time for turn in turns]
    assert displayed == [f"waited {latency_s:.2f} s" for latency_s in latencies_s]
    assert [(turn.latency_source, turn.talked_over) for turn in turns] == [("caller", False)] * len(turns)

    ends_s = real_speech.locate_ends_s(questions, tape.caller.samples, PAUSE_S)
    true_latencies_s = [tape.bot.exchange("", (end_s, end_s)).latency_s for end_s in ends_s]

    wav = Tape.read(next(project.glob("db-and-recordings/*.wav")))
    true_ends_s = real_speech.locate_ends_s(questions, wav.caller.samples, PAUSE_S)
    end_errors_s = np.subtract([turn.caller_end_s for turn in turns], true_ends_s)
    # Three turns give no percentile. tests/audio holds the detector to its median and p90.
    assert np.median(np.abs(end_errors_s)) <= 0.12
    assert np.abs(end_errors_s).max() <= 0.25
    assert latencies_s + end_errors_s == pytest.approx(true_latencies_s, abs=0.06)
    assert sum(span.parent_id is None for span in otlp.spans) == len(turns) + 1
