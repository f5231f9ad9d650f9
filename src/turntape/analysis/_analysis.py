"""The query interface that scripts, commands and the dashboard use."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from sqlalchemy import Connection, select, tuple_

from turntape.analysis import filters, findings, marks, recordings, sessions, stats
from turntape.analysis.anomalies import ANOMALY_RULES, OBSERVATION_RULES, Rule, Thresholds
from turntape.analysis.filters import ALL_SESSIONS, Filter
from turntape.analysis.fingerprint import Fingerprint, load_fingerprint
from turntape.analysis.numeric import Array, sort_known
from turntape.analysis.recordings import AudioClip
from turntape.analysis.results import (
    AnnotatedTurn,
    Cost,
    Finding,
    Findings,
    Mark,
    NotFoundError,
    Page,
    Session,
    SessionDetail,
    Stats,
    TrendPoint,
    TurnDetail,
    Waveform,
)
from turntape.analysis.series import Series, SeriesCache, SessionSelection, load_series
from turntape.analysis.sessions import SessionListRow
from turntape.analysis.summaries import ProgressReporter, SummaryUpdater, ignore_progress
from turntape.analysis.turns import LATENCY, TURN_ORDER, annotate_turns, load_eval_results, load_turns
from turntape.core.errors import TurntapeError
from turntape.core.messages import sanitize_json
from turntape.core.settings import Settings
from turntape.store import Store
from turntape.store.calls import has_call
from turntape.store.rows import TurnRow
from turntape.store.schema import conversation, conversation_turn, session_summary

NO_LIMIT = 2**31 - 1
MAX_TURNS_PER_PAGE = 1000


class Analysis:
    """Queries over a store. Results are always current. Thread-safe; keep one per process for its caches.

    Args:
        settings: The source of the thresholds and the recordings' bucket. Defaults to `Settings.load()`.
        progress: Reports the progress of long operations.
    """

    def __init__(
        self, store: Store, settings: Settings | None = None, progress: ProgressReporter = ignore_progress
    ) -> None:
        self.store = store
        self.settings = settings or Settings.load()
        self.thresholds = self.settings.get_section(Thresholds)
        self.progress = progress
        self._summaries = SummaryUpdater(store, progress)
        self._series_cache = SeriesCache(store)
        self._selection_cache: tuple[tuple[Filter, Fingerprint], SessionSelection] | None = None
        self._selection_lock = threading.Lock()

    def warm(self) -> None:
        """Build the summaries and caches now, so that the first query is fast."""
        self._series_cache.get_series(self._summaries.refresh())

    def version(self) -> str:
        """Return a string that changes whenever any call does."""
        with self.store.read() as connection:
            fingerprint = load_fingerprint(connection)
        return f"{fingerprint.session_count}-{fingerprint.checksum}"

    def choices(self) -> dict[str, list[str]]:
        """Return the tags, models, releases, prompts and environments in use."""
        with self.store.read() as connection:
            return filters.load_filter_choices(connection)

    def resolve(self, text: str) -> str:
        """Return the session id for `text`: a complete id, `last`, or a unique prefix or suffix."""
        with self.store.read() as connection:
            return sessions.resolve_session_id(connection, text)

    def session_ids(self, session_filter: Filter = ALL_SESSIONS) -> list[str]:
        """Return the ids of the matching calls, oldest first."""
        if session_filter.search:
            self._summaries.refresh()
        call = conversation.c
        query = select(call.session_id).where(*session_filter.build_conditions())
        with self.store.read() as connection:
            return list(connection.scalars(query.order_by(call.started_at, call.session_id)))

    def sessions(
        self, session_filter: Filter = ALL_SESSIONS, sort: str = "newest", limit: int = 50, offset: int = 0
    ) -> Page[Session]:
        """Return a page of calls. `sort` is `newest`, `oldest`, `worst`, `cost` or `turns`."""
        _validate_page(limit, offset)
        fingerprint = self._summaries.refresh()
        selection: Filter | set[str] = session_filter
        if session_filter.search:
            selection = self._get_selection(session_filter, fingerprint).session_ids
        with self.store.read_snapshot() as connection:
            return sessions.load_session_page(connection, selection, self.thresholds, sort, limit, offset)

    def listing(self, session_filter: Filter = ALL_SESSIONS) -> list[SessionListRow]:
        """Return every matching call that has turns, oldest first, with its latency percentiles."""
        with self._refresh_and_read() as connection:
            return sessions.list_sessions(connection, session_filter)

    def session(self, session_id: str) -> SessionDetail:
        """Return a call with its turns, findings and call-level eval results."""
        session_id = sanitize_json(session_id)
        with self._refresh_and_read() as connection:
            matches = sessions.load_sessions(connection, [session_id], self.thresholds)
            if not matches:
                raise sessions.create_session_not_found_error(session_id)
            turns = annotate_turns(connection, load_turns(connection, [session_id])[session_id])
            eval_results = load_eval_results(connection, [session_id])
            session_findings = self._load_session_findings(connection, session_id)
        return SessionDetail(
            session=matches[0],
            turns=turns,
            findings=session_findings,
            evals=[result for result in eval_results if result.turn_number is None],
            has_audio=recordings.has_recording(self.store, session_id, self.settings),
        )

    def turn(self, session_id: str, turn_number: int) -> TurnDetail:
        """Return a turn with its LLM calls, tool calls and findings."""
        with self._refresh_and_read() as connection:
            (turn,) = annotate_turns(connection, [_load_turn(connection, session_id, turn_number)])
            tool_calls = sessions.load_tool_calls(connection, [session_id])
            session_findings = self._load_session_findings(connection, session_id)
            return TurnDetail(
                turn=turn,
                llm_calls=sessions.load_llm_calls(connection, session_id, turn_number),
                tool_calls=tool_calls.get((session_id, turn_number), []),
                findings=[finding for finding in session_findings if finding.turn_number == turn_number],
            )

    def turns(
        self, session_filter: Filter = ALL_SESSIONS, sort: str = "newest", limit: int = 50, offset: int = 0
    ) -> Page[AnnotatedTurn]:
        """Return a page of turns across calls. `sort` is `newest`, or `worst` (only turns with a latency)."""
        _validate_page(limit, offset, MAX_TURNS_PER_PAGE)
        series = self.series(session_filter)
        turn_indices, total = _select_turn_page(series, sort, limit, offset)
        session_ids = series.sessions["session_id"][series.get_session_indices(turn_indices)].tolist()
        keys = list(zip(session_ids, map(int, series.turns["turn_number"][turn_indices]), strict=True))
        with self.store.read() as connection:
            turns_by_session = load_turns(connection, list(set(session_ids)), tuple_(*TURN_ORDER).in_(keys))
            turn_by_key = {
                (turn["session_id"], turn["turn_number"]): turn
                for session_turns in turns_by_session.values()
                for turn in session_turns
            }
            turns = annotate_turns(connection, [turn_by_key[key] for key in keys if key in turn_by_key])
        return Page(turns, total, offset, limit)

    def series(self, session_filter: Filter = ALL_SESSIONS) -> Series:
        """Return the matching calls as NumPy columns."""
        series, session_indices = self._load_series_with_baseline(session_filter)
        return series if len(session_indices) == len(series) else series.select_sessions(session_indices)

    def stats(self, session_filter: Filter = ALL_SESSIONS) -> Stats:
        """Return the latency, interruption and cost statistics of the matching calls."""
        return stats.compute_stats(self.series(session_filter))

    def cost(self, session_filter: Filter = ALL_SESSIONS) -> Cost:
        """Return the cost and usage of the matching calls."""
        return stats.compute_cost(self.series(session_filter))

    def trend(self, session_filter: Filter = ALL_SESSIONS, by: str = "time") -> list[TrendPoint]:
        """Return statistics grouped by `time`, `release`, `prompt` or `model`."""
        return stats.compute_trend(self.series(session_filter), by)

    def anomalies(
        self, session_filter: Filter = ALL_SESSIONS, kind: str | None = None, limit: int = 50, offset: int = 0
    ) -> Findings:
        """Return a page of anomalies, newest first."""
        return self._evaluate_rules(ANOMALY_RULES, session_filter, kind, limit, offset)

    def observations(
        self, session_filter: Filter = ALL_SESSIONS, kind: str | None = None, limit: int = 50, offset: int = 0
    ) -> Findings:
        """Return a page of usage observations, newest first."""
        return self._evaluate_rules(OBSERVATION_RULES, session_filter, kind, limit, offset)

    def mark(self, session_id: str, turn_number: int, mark: str | None, note: str | None = "") -> Mark:
        """Mark a turn `good` or `bad`. An empty `mark` and `note` clear the mark."""
        with self.store.write() as connection:
            _load_turn(connection, session_id, turn_number)
            return marks.save_mark(connection, session_id, turn_number, mark, note or "")

    def marks(self, session_filter: Filter = ALL_SESSIONS, limit: int = 50, offset: int = 0) -> Page[Mark]:
        """Return a page of marks, newest first."""
        _validate_page(limit, offset)
        session_ids = None
        if session_filter.search:
            session_ids = self._get_selection(session_filter, self._summaries.refresh()).session_ids
        with self.store.read() as connection:
            return marks.load_marks(connection, session_filter, session_ids, limit, offset)

    def audio(self, session_id: str, start_s: float = 0, end_s: float | None = None) -> AudioClip:
        """Return a range of a call's recording."""
        return recordings.read_clip(self.store, session_id, self.settings, start_s, end_s)

    def read_turn_audio(self, session_id: str, turn_number: int, padding_s: float = 1) -> AudioClip:
        """Return a turn's audio, with `padding_s` before and after it."""
        with self.store.read() as connection:
            turn = _load_turn(connection, session_id, turn_number)
        return self.audio(session_id, turn["audio_start_s"] - padding_s, turn["audio_end_s"] + padding_s)

    def read_waveform(
        self, session_id: str, points: int = 2000, start_s: float = 0, end_s: float | None = None
    ) -> Waveform:
        """Return up to `points` peak levels per channel for a range of a call's recording."""
        return recordings.read_waveform(self.store, session_id, self.settings, points, start_s, end_s)

    @contextmanager
    def _refresh_and_read(self) -> Iterator[Connection]:
        self._summaries.refresh()
        with self.store.read_snapshot() as connection:
            yield connection

    def _load_series_with_baseline(self, session_filter: Filter) -> tuple[Series, Array]:
        """Return a series of the matching calls and their predecessors, and the indices of the matches."""
        fingerprint = self._summaries.refresh()
        if session_filter.session_id:
            with self.store.read_snapshot() as connection:
                series = self._load_session_series(connection, sanitize_json(session_filter.session_id))
        else:
            series = self._series_cache.get_series(fingerprint)
        if replace(session_filter, since=None, until=None).build_conditions():
            return series, self._get_selection(session_filter, fingerprint).get_indices(series)
        return series, series.find_sessions_between(session_filter.since, session_filter.until)

    def _get_selection(self, session_filter: Filter, fingerprint: Fingerprint) -> SessionSelection:
        """Return the matching ids. The last result is cached, because a view reuses one filter."""
        cache_key = (session_filter, fingerprint)
        with self._selection_lock:
            # Marks do not change the fingerprint, so a filter on marks always runs again.
            if session_filter.mark or not self._selection_cache or self._selection_cache[0] != cache_key:
                with self.store.read() as connection:
                    selection = SessionSelection(session_filter.find_session_ids(connection))
                self._selection_cache = (cache_key, selection)
            return self._selection_cache[1]

    def _load_session_series(self, connection: Connection, session_id: str) -> Series:
        """Return a series of one call and the preceding calls that are its baseline."""
        summary = session_summary.c
        started_at = connection.scalar(select(summary.started_at).filter_by(session_id=session_id))
        baseline_ids = connection.scalars(
            select(summary.session_id)
            .where(tuple_(summary.started_at, summary.session_id) < (started_at or 0, session_id))
            .order_by(summary.started_at.desc(), summary.session_id.desc())
            .limit(self.thresholds.baseline_sessions)
        )
        return load_series(connection, summary.session_id.in_([session_id, *baseline_ids]))

    def _evaluate_rules(
        self, rules: Mapping[str, Rule], session_filter: Filter, kind: str | None, limit: int, offset: int
    ) -> Findings:
        _validate_page(limit, offset)
        series, indices = self._load_series_with_baseline(session_filter)
        with self.store.read_snapshot() as connection:
            return findings.evaluate_rules(
                connection, series, indices, rules, self.thresholds, kind=kind, limit=limit, offset=offset
            )

    def _load_session_findings(self, connection: Connection, session_id: str) -> list[Finding]:
        series = self._load_session_series(connection, session_id)
        indices = series.find_sessions([session_id])
        rules = ANOMALY_RULES | OBSERVATION_RULES
        page = findings.evaluate_rules(connection, series, indices, rules, self.thresholds, limit=NO_LIMIT)
        return sorted(page.items, key=lambda finding: finding.turn_number)


def _validate_page(limit: int, offset: int, max_limit: int = NO_LIMIT) -> None:
    if not (1 <= limit <= max_limit and 0 <= offset <= NO_LIMIT):
        raise TurntapeError(
            f"Invalid page: limit={limit}, offset={offset}. "
            f"limit must be from 1 to {max_limit:,}, and offset from 0 to {NO_LIMIT:,}."
        )


def _select_turn_page(series: Series, sort: str, limit: int, offset: int) -> tuple[Array, int]:
    """Return the turn indices of a page, and the total number of turns on all pages."""
    end = offset + limit
    if sort == "newest":
        total = int(series.counts.sum())
        return np.arange(total - offset - 1, max(total - end, 0) - 1, -1), total
    if sort != "worst":
        raise TurntapeError(f"Invalid sort {sort!r}. Use newest or worst.")
    latencies = series.turns[LATENCY]
    sorted_latencies = sort_known(latencies)
    total = len(sorted_latencies)
    min_latency_s = sorted_latencies[-min(end, total)] if total else 0
    candidates = np.flatnonzero(latencies >= min_latency_s)
    return candidates[np.argsort(-latencies[candidates], kind="stable")][offset:end], total


def _load_turn(connection: Connection, session_id: str, turn_number: int) -> TurnRow:
    session_id = sanitize_json(session_id)
    number_column = conversation_turn.c.turn_number
    if abs(turn_number) <= NO_LIMIT:  # A larger number overflows the column's type.
        turns = load_turns(connection, [session_id], number_column == turn_number)[session_id]
        if turns:
            return turns[0]
    if not has_call(connection, session_id):
        raise sessions.create_session_not_found_error(session_id)
    numbers = connection.scalars(select(number_column).filter_by(session_id=session_id)).all()
    hint = f"Its turns are {min(numbers)} to {max(numbers)}" if numbers else "It has no turns"
    raise NotFoundError(f"Session {session_id} has no turn {turn_number}. {hint}.")
