"""Fill a store with simulated calls: python benchmarks/analysis_data.py DIRECTORY [--sessions N] [--course]

The calls last 20 turns on average and span 90 days and 12 releases. They have turns, but no events,
messages or audio.
"""

import argparse
import hashlib
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from turntape.store import Store
from turntape.store.database import DATABASE_FILE_NAME
from turntape.store.schema import conversation, conversation_tag, conversation_turn
from turntape.turns.records import STAGES

COURSE_TABLE = """CREATE TABLE conversation_turn (
    session_id TEXT NOT NULL, turn_number INTEGER NOT NULL, turn_start_time REAL NOT NULL,
    turn_end_time REAL NOT NULL, user_speech_text TEXT, llm_response_text TEXT,
    voice_to_voice_response_time REAL, interrupted BOOLEAN NOT NULL)"""
TURNS_PER_SESSION = 20
STAGE_MEDIANS_S = (0.11, 0.2, 0.12, 0.015, 0.38, 0.0, 0.05, 0.13, 0.03, 0.01)
MODELS = (("openai", "gpt-4o"), ("openai", "gpt-4o-mini"), ("anthropic", "claude-haiku-4-5"))
TAGS = ("web", "phone", "support", "sales")
COMMON = (
    "the you I to a is can it that for what your of and we my on have with please order thanks table refund"
)
BATCH = 500


class Simulation:
    def __init__(self, sessions, seed):
        self.random = random = np.random.default_rng(seed)
        syllables = [first + second for first in "bcdfghklmnprstvw" for second in "aeiou"]
        rare = ("".join(random.choice(syllables, random.integers(2, 4))) for _ in range(8000))
        vocabulary = np.array([*COMMON.split(), *rare], object)
        weights = 1 / np.arange(1, len(vocabulary) + 1)  # Zipf's law.
        self.words = random.choice(vocabulary, 500_000, p=weights / weights.sum()).tolist()
        shares = random.gamma(2, size=sessions)
        self.lengths = 1 + random.multinomial(sessions * (TURNS_PER_SESSION - 1), shares / shares.sum())
        self.starts = np.sort(time.time() - 3600 - random.uniform(0, 90 * 86_400, sessions))

    def sentences(self, count, mean_words):
        starts = self.random.integers(0, len(self.words) - 100, count).tolist()
        lengths = (1 + self.random.poisson(mean_words - 1, count)).tolist()
        return [" ".join(self.words[at : at + n]) + "." for at, n in zip(starts, lengths, strict=True)]

    def call(self, index):
        """The call's row, and its turns as columns."""
        random, count, started_at = self.random, int(self.lengths[index]), float(self.starts[index])
        session_id, release = (
            f"{started_at:.0f}-{random.integers(16**10):010x}",
            index * 12 // len(self.starts),
        )
        stages = STAGE_MEDIANS_S * random.lognormal(random.normal(0, 0.1), 0.25, (count, len(STAGES)))
        stages[:, STAGES.index("llm_s")] += (random.random(count) < 0.015) * random.exponential(1.2, count)
        stages[:, STAGES.index("tools_s")] = (random.random(count) < 0.08) * random.exponential(0.15, count)
        failed = random.random(count) < 0.004
        failed[0] = False
        stages[failed] = stages[0] = np.nan
        latency, lengths_s = stages.sum(1), random.uniform(4, 12, count)
        ends_s, context = lengths_s.cumsum(), 400 + random.integers(30, 80, count).cumsum()
        replies, interrupted = self.sentences(count, 18), random.random(count) < 0.07
        characters = np.array([len(reply) for reply in replies])
        costs = {"stt": lengths_s * 0.0077 / 60, "llm": context * 2.5e-6 + 3e-4, "tts": characters * 3e-5}
        reasons = np.where(failed, "llm_error", None)
        reasons[0] = "bot_spoke_first"
        error = [{"at_s": 1.0, "stage": "llm", "message": "Error code: 500"}]
        turns = {
            "session_id": [session_id] * count,
            "turn_number": range(1, count + 1),
            "turn_start_time": started_at + ends_s - lengths_s,
            "turn_end_time": started_at + ends_s,
            "user_speech_text": [None, *self.sentences(count - 1, 8)],
            "llm_response_text": replies,
            "voice_to_voice_response_time": latency,
            "interrupted": interrupted,
            "llm_generated_text": replies,
            "server_gap_s": latency - stages[:, 0],
            "latency_source": np.where(np.isnan(latency), None, "caller"),
            "latency_missing_reason": reasons,
            "audio_start_s": ends_s - lengths_s,
            "audio_end_s": ends_s,
            **dict(zip(STAGES, stages.T, strict=True)),
            "talked_over": random.random(count) < 0.003,
            "input_tokens": context,
            "cached_tokens": np.where(context > 1024, context // 128 * 128, 0),
            "output_tokens": characters // 4,
            "context_tokens": context,
            "stt_audio_s": lengths_s,
            "tts_characters": characters,
            **{f"{stage}_cost_usd": cost for stage, cost in costs.items()},
            "cost_usd": sum(costs.values()),
            "unheard_cost_usd": interrupted * costs["tts"] / 2,
            "cost_estimated": interrupted,
            "errors": [error if fails else None for fails in failed],
            "trace_id": [random.bytes(16).hex()] * count,
        }
        provider, model = MODELS[random.integers(len(MODELS))]
        call = {
            "session_id": session_id,
            "started_at": started_at,
            "ended_at": started_at + float(ends_s[-1]),
            "end_reason": "hangup",
            "updated_at": started_at + float(ends_s[-1]),
            "release": f"1.{release}.0",
            "environment": "production",
            "prompt_hash": hashlib.sha256(bytes([release // 3])).hexdigest()[:12],
            **{
                "stt_provider": "deepgram",
                "stt_model": "nova-3",
                "llm_provider": provider,
                "llm_model": model,
            },
            **{"tts_provider": "cartesia", "tts_model": "sonic-3"},
            "turn_count": count,
            "cost_usd": float(turns["cost_usd"].sum()),
        }
        return call, turns


def to_rows(columns):
    lists = [_to_list(values) if isinstance(values, np.ndarray) else values for values in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _to_list(values):
    return np.where(values != values, None, values).tolist()


def fill_store(store, sessions, seed=0):
    simulation = Simulation(sessions, seed)
    for start in range(0, sessions, BATCH):
        calls = [simulation.call(index) for index in range(start, min(start + BATCH, sessions))]
        tags = [
            {"session_id": call["session_id"], "tag": str(simulation.random.choice(TAGS))}
            for call, _ in calls
        ]
        with store.write() as connection:
            connection.execute(conversation.insert(), [call for call, _ in calls])
            connection.execute(conversation_tag.insert(), tags)
            connection.execute(
                conversation_turn.insert(), [row for _, turns in calls for row in to_rows(turns)]
            )


def fill_course(path, sessions, seed=0):
    """The same calls, in the evals course's table and nothing else."""
    simulation = Simulation(sessions, seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(COURSE_TABLE)
        for index in range(sessions):
            eight = dict(list(simulation.call(index)[1].items())[:8])
            values = [tuple(row.values()) for row in to_rows(eight)]
            database.executemany("INSERT INTO conversation_turn VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sessions", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--course", action="store_true", help="write only the course's eight-column table")
    parser.add_argument("--database-url", help="an empty PostgreSQL database to fill instead")
    options = parser.parse_args()
    if (options.directory / DATABASE_FILE_NAME).exists():
        parser.error(f"{options.directory} already has a database; name a new directory")
    if options.course:
        fill_course(options.directory / DATABASE_FILE_NAME, options.sessions, options.seed)
    else:
        fill_store(
            Store.open(options.database_url, options.directory.resolve()), options.sessions, options.seed
        )
