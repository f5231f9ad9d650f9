import asyncio
import io
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import soundfile
from support.backends import run_backfill

from turntape.store.files import get_wav_path
from turntape.testing import BotProcess, Caller, Rig, speak


@pytest.mark.realtime
async def test_backfill_reproduces_spans_of_live_call(repo, store, langfuse_server, configure):
    configure(TURNTAPE_TRACE_AUDIO="true")
    with Rig() as rig, BotProcess(repo / "bots" / "003-bot-sqlite.py", env=rig.env) as bot:
        async with Caller(bot.url) as caller:
            await caller.listen()
            await caller.ask(speak("What is your name?"))
            await asyncio.to_thread(langfuse_server.wait_for, lambda spans: spans)
        await asyncio.to_thread(
            langfuse_server.wait_for, lambda spans: sum(span.name == "audio" for span in spans) == 2
        )

    with closing(sqlite3.connect(store.location)) as database:
        query = "SELECT session_id, trace_id, user_speech_text, audio_start_s FROM conversation_turn"
        session_id, trace_id, transcript, start_s = database.execute(
            f"{query} WHERE turn_number = 2"
        ).fetchone()
    (root,) = (span for span in langfuse_server.spans if (span.trace_id, span.name) == (trace_id, "turn"))
    assert root.attributes["langfuse.observation.input"] == transcript == "What is your name?"
    (media,) = (media for media in langfuse_server.media.values() if media["traceId"] == trace_id)
    clip, rate = soundfile.read(io.BytesIO(media["wav"]))
    recorded, _ = soundfile.read(
        get_wav_path(store.data_dir, session_id), len(clip), round(start_s * rate), fill_value=0
    )
    assert np.array_equal(clip, recorded)
    assert np.abs(clip).max(axis=0).min() > 0.01

    live_spans = [span for span in langfuse_server.spans if span.name != "audio"]
    langfuse_server.requests.clear()
    assert (run_backfill(store, "langfuse").already_there, langfuse_server.requests) == (2, [])
    run_backfill(store, "langfuse", again=True)
    assert langfuse_server.spans == live_spans
