"""Builders of stored calls and of legacy databases, and an in-process command runner."""

import runpy
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from turntape.cli import build_app, run_app
from turntape.store.schema import conversation, conversation_tag, conversation_turn
from turntape.turns.records import STAGES

START_TIME = 1_749_422_100.0
ROOT = Path(__file__).parent.parent.parent


def create_timed_turn(latency_s, stage="llm_s", **columns):
    """Return turn columns with 0.1 s each for STT, LLM and TTS, and the rest of `latency_s` on `stage`."""
    stages = dict.fromkeys(STAGES, 0.0) | {"stt_s": 0.1, "llm_s": 0.1, "tts_s": 0.1}
    stages[stage] += latency_s - 0.3
    return {"voice_to_voice_response_time": latency_s, "latency_source": "caller", **stages, **columns}


def create_priced_turn(llm_usd, tts_usd=0.001):
    return {
        "stt_cost_usd": 0.0,
        "llm_cost_usd": llm_usd,
        "tts_cost_usd": tts_usd,
        "cost_usd": llm_usd + tts_usd,
    }


def add_call(store, session_id, turns, *, at=START_TIME, tags=(), **call):
    """Store a call of ten-second turns. Each of `turns` is a dict of columns, or a latency."""
    rows = [
        dict.fromkeys(conversation_turn.c.keys())
        | {"session_id": session_id, "turn_number": index + 1, "interrupted": False}
        | {"turn_start_time": at + 10 * index, "turn_end_time": at + 10 * index + 10}
        | {"audio_start_s": 10 * index, "audio_end_s": 10 * index + 10}
        | {"user_speech_text": "Hello?", "llm_response_text": "Hello."}
        | (turn if isinstance(turn, dict) else create_timed_turn(float(turn)))
        for index, turn in enumerate(turns)
    ]
    ended_at = at + 10 * len(rows)
    times = {"started_at": at, "ended_at": ended_at, "updated_at": ended_at}
    with store.write() as connection:
        connection.execute(
            conversation.insert(), {"session_id": session_id, "turn_count": len(rows)} | times | call
        )
        for tag in tags:
            connection.execute(conversation_tag.insert(), {"session_id": session_id, "tag": tag})
        if rows:
            connection.execute(conversation_turn.insert(), rows)


def write_legacy_database(project, rows):
    """Insert `rows`, each with the eight columns of the evals course, and return the data directory."""
    data_directory = project / "db-and-recordings"
    data_directory.mkdir(exist_ok=True)
    with closing(sqlite3.connect(data_directory / "conversation_turns.db")) as database, database:
        definitions = (
            "session_id TEXT NOT NULL, turn_number INTEGER NOT NULL, turn_start_time REAL NOT NULL, "
            "turn_end_time REAL NOT NULL, user_speech_text TEXT, llm_response_text TEXT, "
            "voice_to_voice_response_time REAL, interrupted BOOLEAN NOT NULL"
        )
        database.execute(f"CREATE TABLE IF NOT EXISTS conversation_turn ({definitions})")
        columns = ", ".join(definition.split()[0] for definition in definitions.split(", "))
        database.executemany(f"INSERT INTO conversation_turn ({columns}) VALUES (?,?,?,?,?,?,?,?)", rows)
    return data_directory


def write_ramp_wav(path, seconds):
    """Write a mono 1 kHz WAV in which each sample's value is its time in milliseconds."""
    soundfile.write(path, np.arange(seconds * 1000, dtype=np.int16), 1000)


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


class CommandRunner:
    """Runs commands and scripts in this process, through their real entry points."""

    def __init__(self, capsys, monkeypatch):
        self._capsys = capsys
        self._monkeypatch = monkeypatch

    def __call__(self, *arguments):
        arguments = list(map(str, arguments))
        self._capsys.readouterr()
        try:
            if arguments[0].endswith(".py"):
                self._monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(str(ROOT / "scripts" / arguments[0]), run_name="__main__")
            else:
                run_app(build_app(arguments), arguments, "turntape")
        except SystemExit as system_exit:
            return CommandResult(system_exit.code, *self._capsys.readouterr())
        raise AssertionError("the command did not exit")
