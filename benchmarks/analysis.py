"""Time the analysis layer, its commands and its scripts: python benchmarks/analysis.py DIRECTORY [PART...]

DIRECTORY keeps the simulated stores between runs. The parts are first, views, commands, listing, exports,
audio and compare; by default all run.
"""

import argparse
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import soundfile
from analysis_compare import simulate_comparisons
from analysis_data import fill_course, fill_store
from sqlalchemy import update

from turntape.analysis import Analysis, Filter
from turntape.store import Store
from turntape.store.database import DATABASE_FILE_NAME
from turntape.store.files import get_wav_path
from turntape.store.schema import conversation, session_series, session_summary, session_words

TURNTAPE = [sys.executable, "-m", "turntape"]
LIST_SESSIONS = [Path(__file__).parent.parent / "scripts/analyze_conversations.py", "list-sessions"]
LIST_SESSIONS = [sys.executable, *LIST_SESSIONS, "--show-percentiles"]
SAMPLED_QUERIES = 60


def measure_duration_s(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def report_duration(label, work, repeats=5, before=lambda: None):
    times_s = [(before(), measure_duration_s(work))[1] for _ in range(repeats)]
    print(
        f"  {label:46} {median(times_s) * 1000:8,.0f} ms   (worst of {repeats}: {max(times_s) * 1000:,.0f})"
    )
    return median(times_s)


class AnalysisBenchmark:
    def __init__(self, directory, sessions, database_url):
        self.directory, self.sessions, self.database_url = directory, sessions, database_url
        self.store = Store.open(database_url, directory / "store")
        if not Analysis(self.store).session_ids():
            fill_store(self.store, sessions)

    def start(self, command, directory=None):
        env = os.environ | {"TURNTAPE_DATA_DIR": str(directory or self.store.data_dir)}
        env["TURNTAPE_DATABASE_URL"] = "" if directory else self.database_url or ""
        return psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def run(self, command, directory=None):
        if self.start(command, directory).wait() not in (0, int("compare" in command)):
            raise SystemExit(f"{command} failed")

    def first(self):
        """What the first question costs on a store that nothing has summarised."""
        with self.store.write() as connection:
            for table in (session_summary, session_series, session_words):
                connection.execute(table.delete())
        report_duration("turntape stats, summarising every call", lambda: self.run([*TURNTAPE, "stats"]), 1)
        report_duration("a new process reading the summaries", lambda: Analysis(self.store).warm(), 3)

    def views(self):
        """In one process, as the dashboard asks. A call is changed before each question, as a live one is."""
        analysis = Analysis(self.store)
        analysis.warm()
        ids = analysis.session_ids()
        middle, longest = ids[len(ids) // 2], analysis.sessions(sort="turns").items[0]

        def change():
            with self.store.write() as connection:
                connection.execute(
                    update(conversation).filter_by(session_id=ids[-1]).values(updated_at=time.time())
                )

        def view(label, work):
            report_duration(label, work, before=change)

        view("one session", lambda: analysis.session(middle))
        view(
            f"the longest session ({longest.turn_count} turns)", lambda: analysis.session(longest.session_id)
        )
        view("one turn", lambda: analysis.turn(middle, 1))
        view("stats of one session", lambda: analysis.stats(Filter(session_id=middle)))
        view("the values to filter by", analysis.choices)
        view("the last page of sessions", lambda: analysis.sessions(offset=max(len(ids) - 50, 0)))
        for name, session_filter in {
            "all": Filter(),
            "last 30 days": Filter(since=time.time() - 30 * 86_400),
            "a release": Filter(release="1.3.0"),
            "a tag and a model": Filter(tags=("web",), model="gpt-4o"),
            "a common word": Filter(search="refund"),
            "an absent word": Filter(search="zeppelin"),
        }.items():
            for label, work in {
                "newest sessions": analysis.sessions,
                "worst sessions": lambda session_filter: analysis.sessions(session_filter, "worst"),
                "worst turns": lambda session_filter: analysis.turns(session_filter, "worst"),
                "stats": analysis.stats,
                "cost": analysis.cost,
                "trend": analysis.trend,
                "trend by release": lambda session_filter: analysis.trend(session_filter, "release"),
                "anomalies": analysis.anomalies,
                "observations": analysis.observations,
            }.items():
                view(
                    f"{name}: {label}", lambda work=work, session_filter=session_filter: work(session_filter)
                )

    def commands(self):
        """Whole processes, start-up included."""
        self.run([*TURNTAPE, "sessions"])
        for words in ("--help", "sessions", "show last", "stats", "anomalies", "compare"):
            report_duration(f"turntape {words}", lambda words=words: self.run([*TURNTAPE, *words.split()]))

    def listing(self):
        """Against a query for each session on the course's plain table, which has no index."""
        plain = self.directory / "course" / DATABASE_FILE_NAME
        if not plain.exists():
            fill_course(plain, self.sessions)
        with tempfile.TemporaryDirectory(dir=self.directory) as scratch:
            turntape_side, indexed = Path(scratch) / DATABASE_FILE_NAME, Path(scratch) / "indexed.db"
            for copy in (turntape_side, indexed):
                shutil.copy(plain, copy)
            with closing(sqlite3.connect(indexed)) as database:
                database.execute("CREATE INDEX by_session ON conversation_turn (session_id)")
            plain_s, indexed_s = (
                time_query_per_session(plain, SAMPLED_QUERIES),
                time_query_per_session(indexed, None),
            )
            print(f"  a query for each session (scaled from {SAMPLED_QUERIES}): {plain_s:,.1f} s")
            print(f"  the same, with an index added beforehand: {indexed_s:,.1f} s")
            for label, repeats in (
                ("the script, first run (adopts, summarises)", 1),
                ("the script, after that", 5),
            ):
                turntape_s = report_duration(label, lambda: self.run(LIST_SESSIONS, Path(scratch)), repeats)
                print(
                    f"    {plain_s / turntape_s:,.0f} times as fast; "
                    f"{indexed_s / turntape_s:.2f} times the indexed"
                )

    def exports(self):
        """Peak memory, for about a twelfth of the calls and for all."""
        for form in ("csv", "jsonl", "chat"):
            for label, only in (("one release", ["--release", "1.3.0"]), ("everything", [])):
                start, peak = time.perf_counter(), 0
                process = self.start([*TURNTAPE, "export", "--format", form, *only])
                while process.poll() is None:
                    peak = max(peak, get_resident_bytes(process))
                    time.sleep(0.05)
                if process.returncode:
                    raise SystemExit(f"export to {form} failed")
                print(f"  {form}, {label}: {time.perf_counter() - start:.1f} s, {peak / 1e6:.0f} MB")

    def audio(self):
        """An hour of 24 kHz stereo."""
        path, analysis = get_wav_path(self.store.data_dir, "hour"), Analysis(self.store)
        path.parent.mkdir(exist_ok=True)
        minute = np.random.default_rng(0).integers(-9000, 9000, (60 * 24_000, 2), np.int16)
        with soundfile.SoundFile(path, "w", 24_000, 2) as file:
            for _ in range(60):
                file.write(minute)
        report_duration(
            "ten seconds from its end, as a WAV", lambda: analysis.audio("hour", 3580, 3590).wav()
        )
        report_duration("its whole waveform", lambda: analysis.read_waveform("hour"))
        path.unlink()

    def compare(self):
        """How often compare says "worse", in 1,000 simulated comparisons a line."""
        for calls in (5, 10, 30, 100):
            for shift_s in (0, 0.1):
                rates = simulate_comparisons(calls, shift_s, 1000)
                print(
                    f"  {calls:3} calls a side, +{shift_s * 1000:3.0f} ms:",
                    *(f"{k} {v:.1%};" for k, v in rates.items()),
                )


def get_resident_bytes(process):
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def time_query_per_session(path, sample):
    """Seconds to list the sessions, then fetch each one's latencies and take their percentiles."""
    with closing(sqlite3.connect(path)) as database:
        start = time.perf_counter()
        sessions = database.execute(
            "SELECT session_id, min(turn_start_time), count(*) FROM conversation_turn GROUP BY 1 ORDER BY 2"
        ).fetchall()
        listed, asked = time.perf_counter(), sessions[:: max(len(sessions) // sample, 1) if sample else 1]
        for session_id, _, _ in asked:
            latencies = database.execute(
                "SELECT voice_to_voice_response_time FROM conversation_turn "
                "WHERE session_id = ? AND voice_to_voice_response_time IS NOT NULL",
                (session_id,),
            ).fetchall()
            if latencies:
                np.percentile(latencies, (50, 95))
        return listed - start + (time.perf_counter() - listed) * len(sessions) / len(asked)


if __name__ == "__main__":
    parts = ("first", "views", "commands", "listing", "exports", "audio", "compare")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--sessions", type=int, default=50_000, help="for a new directory; 20 turns each")
    parser.add_argument("--database-url", help="a PostgreSQL database of its own, to use in place of SQLite")
    options = parser.parse_intermixed_args()
    if not set(options.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    bench = AnalysisBenchmark(options.directory.resolve(), options.sessions, options.database_url)
    for part in options.parts:
        print(f"{part}: {getattr(bench, part).__doc__}", flush=True)
        getattr(bench, part)()
