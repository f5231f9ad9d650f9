"""A compact cached summary of each call, so that no query has to read every turn.

Readers build the summaries, never the process that carries audio. Changing TOTALS or PER_TURN_FIELDS
changes the packed layout, and so needs a migration that empties `session_summary`.
"""

import itertools
import math
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from sqlalchemy import Connection, Row, func, select
from sqlalchemy.exc import DBAPIError

from turntape.analysis.filters import split_search_words
from turntape.analysis.fingerprint import CHECKSUM_MODULUS, STAMP, Fingerprint, load_fingerprint
from turntape.analysis.numeric import Array, compute_percentile, sum_known, to_optional_float
from turntape.analysis.turns import LATENCY, TURN_COLUMNS, TURN_ORDER
from turntape.core.errors import TurntapeError
from turntape.store import Store
from turntape.store.database import upsert
from turntape.store.schema import (
    conversation,
    conversation_turn,
    session_series,
    session_summary,
    session_words,
)
from turntape.turns.records import STAGES

# Takes the batches of a long operation and a label, and yields the batches while it reports progress.
ProgressReporter = Callable[[Sequence[Any], str], Iterable[Any]]
_DatabaseRow = Row[*tuple[Any, ...]]

LATENCY_SOURCES = ("caller", "audio", "events")
STAGE_COST_COLUMNS = ("stt_cost_usd", "llm_cost_usd", "tts_cost_usd")
_USAGE_COLUMNS = (
    *("cost_usd", *STAGE_COST_COLUMNS, "unheard_cost_usd", "cost_estimated", "interrupted"),
    *("input_tokens", "cached_tokens", "output_tokens", "stt_audio_s", "tts_characters"),
)
_TIMING_COLUMNS = ("turn_number", LATENCY, *STAGES, "context_tokens", "loop_stall_s", "talked_over")
# The last three count the turns without a cost, with a latency, and with stage durations.
_SUMMED_FIELDS = (*_USAGE_COLUMNS, *STAGES, *LATENCY_SOURCES, "unpriced", "timed", "staged")

# The layouts of `session_series.totals` and `session_series.turns`.
TOTAL_FIELDS = (*_SUMMED_FIELDS, "max_context_tokens", "duration_s", "p50_s")
TOTALS_DTYPE = np.dtype("<f8")
PER_TURN_FIELDS = (*_TIMING_COLUMNS, "failed", "reason")
PER_TURN_DTYPE = np.dtype("<f4")

_NUMERIC_COLUMNS = {
    **{
        name: TURN_COLUMNS[name]
        for name in (*_USAGE_COLUMNS, *_TIMING_COLUMNS, "turn_start_time", "turn_end_time")
    },
    "failed": conversation_turn.c.errors.is_not(None),
}
_TEXT_COLUMNS = (
    "session_id",
    "latency_missing_reason",
    "latency_source",
    "user_speech_text",
    "llm_response_text",
)
_SUMMARY_TABLES = (session_summary, session_series, session_words)
_RECENT_WINDOW_S = 60
_BATCH_SIZE = 200
_READ_ONLY_SQLSTATES = ("42501", "25006")  # PostgreSQL: insufficient privilege; read-only transaction.
_MAX_OPENING_LENGTH = 160


def ignore_progress(batches: Sequence[Any], _label: str) -> Iterable[Any]:
    """The `ProgressReporter` that reports nothing."""
    return batches


def split_batches[T](items: Iterable[T], size: int = _BATCH_SIZE) -> list[Sequence[T]]:
    """Split `items` into batches. The result is a list, because a `ProgressReporter` needs its length."""
    return [list(batch) for batch in itertools.batched(items, size, strict=False)]


def get_reason_code(reason: str | None) -> int:
    """Return a code for `reason` that is exact as a 32-bit float and stable when reasons are added."""
    return zlib.crc32(reason.encode()) % 2**24 if reason else 0


def lock_existing_sessions(connection: Connection, session_ids: Iterable[str]) -> set[str]:
    """Return those of `session_ids` that exist, and lock their rows against deletion.

    Call it before writing data derived from an earlier read, so that a deleted call is not restored.
    """
    id_column = conversation.c.session_id
    query = select(id_column).where(id_column.in_(list(session_ids))).with_for_update(read=True)
    return set(connection.scalars(query))


class SummaryUpdater:
    """Keeps the summary tables consistent with the stored calls. Thread-safe."""

    def __init__(self, store: Store, progress: ProgressReporter) -> None:
        self._store = store
        self._progress = progress
        self._lock = threading.Lock()

    def refresh(self) -> Fingerprint:
        """Summarize changed calls, delete the summaries of deleted calls, and return the fingerprint."""
        with self._lock:
            with self._store.read_snapshot() as connection:
                fingerprint = load_fingerprint(connection)
                stale_ids = _find_stale_sessions(connection, fingerprint)
            for batch in self._progress(split_batches(stale_ids), f"Summarizing {len(stale_ids):,} sessions"):
                try:
                    self._rebuild_summaries(batch)
                except DBAPIError as error:
                    if getattr(error.orig, "sqlstate", None) not in _READ_ONLY_SQLSTATES:
                        raise
                    raise TurntapeError(
                        f"Cannot store summaries in {self._store.location}. Use a role that may write."
                    ) from error
            return fingerprint

    def _rebuild_summaries(self, session_ids: Sequence[str]) -> None:
        with self._store.read_snapshot() as connection:
            summaries = _build_summaries(connection, session_ids)
        with self._store.write() as connection:
            existing_ids = lock_existing_sessions(connection, session_ids)
            deleted_ids = set(session_ids) - existing_ids
            summaries = [summary for summary in summaries if summary["session_id"] in existing_ids]
            for table in _SUMMARY_TABLES:
                if deleted_ids:
                    connection.execute(table.delete().where(table.c.session_id.in_(deleted_ids)))
                column_names = table.c.keys()
                rows = [{name: summary[name] for name in column_names} for summary in summaries]
                upsert(connection, table, rows)


def _find_stale_sessions(connection: Connection, expected: Fingerprint) -> list[str]:
    """Return the ids of the sessions whose summary is missing, outdated or orphaned."""
    summary = session_summary.c
    actual = load_fingerprint(connection, summary.stamp)
    if actual == expected:
        return []
    changed_query = (
        select(conversation.c.session_id, STAMP, summary.stamp)
        .outerjoin(session_summary, summary.session_id == conversation.c.session_id)
        .where(STAMP.is_distinct_from(summary.stamp))
    )
    # Recently updated calls nearly always account for the difference, which avoids a full scan.
    last_updated_at = (connection.scalar(select(func.max(summary.stamp))) or 0) / 1e6
    is_recent = conversation.c.updated_at > last_updated_at - _RECENT_WINDOW_S
    recent_rows = connection.execute(changed_query.where(is_recent)).all()
    added_count = sum(old_stamp is None for _, _, old_stamp in recent_rows)
    checksum_delta = sum(
        new_stamp % CHECKSUM_MODULUS - (old_stamp or 0) % CHECKSUM_MODULUS
        for _, new_stamp, old_stamp in recent_rows
    )
    if Fingerprint(actual.session_count + added_count, actual.checksum + checksum_delta) == expected:
        return sorted(row.session_id for row in recent_rows)
    orphan_query = select(summary.session_id).except_(select(conversation.c.session_id))
    return sorted([*connection.scalars(changed_query), *connection.scalars(orphan_query)])


def _build_summaries(connection: Connection, session_ids: Sequence[str]) -> list[dict[str, Any]]:
    """Return, for each session that exists, the values of the columns of all summary tables."""
    call_columns = conversation.c["session_id", "started_at", "ended_at", "cost_usd"]
    call_query = select(*call_columns, STAMP.label("stamp")).where(conversation.c.session_id.in_(session_ids))
    calls = connection.execute(call_query).all()
    turn_query = (
        select(*(TURN_COLUMNS[name] for name in _TEXT_COLUMNS), *_NUMERIC_COLUMNS.values())
        .where(conversation_turn.c.session_id.in_(session_ids))
        .order_by(*TURN_ORDER)
    )
    turns = _TurnBatch(connection.execute(turn_query).all())
    return [turns.summarize_call(call) for call in sorted(calls, key=lambda call: call.session_id)]


class _TurnBatch:
    """The turns of several calls as columns, converted at once because that is faster than per call."""

    def __init__(self, rows: Sequence[_DatabaseRow]) -> None:
        text_count = len(_TEXT_COLUMNS)
        self._texts = {name: [row[index] for row in rows] for index, name in enumerate(_TEXT_COLUMNS)}
        numbers = np.array([row[text_count:] for row in rows], float).reshape(-1, len(_NUMERIC_COLUMNS))
        columns: dict[str, Array] = dict(zip(_NUMERIC_COLUMNS, numbers.T, strict=True))
        columns["reason"] = np.array(list(map(get_reason_code, self._texts["latency_missing_reason"])), float)
        latency_sources = np.array(self._texts["latency_source"], object)
        columns |= {source: latency_sources == source for source in LATENCY_SOURCES}
        columns["timed"] = ~np.isnan(columns[LATENCY])
        columns["staged"] = ~np.isnan(columns["llm_s"])
        columns["unpriced"] = np.isnan(columns["cost_usd"])
        partial_costs = sum_known(np.column_stack([columns[name] for name in STAGE_COST_COLUMNS]), axis=1)
        columns["cost_usd"] = np.where(columns["unpriced"], partial_costs, columns["cost_usd"])
        self._columns = columns
        self._summands = np.column_stack([columns[name] for name in _SUMMED_FIELDS])
        self._packed = np.column_stack([columns[name] for name in PER_TURN_FIELDS]).astype(PER_TURN_DTYPE)

        self._slice_by_session: dict[str, slice] = {}
        start = 0
        for session_id, group in itertools.groupby(self._texts["session_id"]):
            end = start + len(list(group))
            self._slice_by_session[session_id] = slice(start, end)
            start = end

    def summarize_call(self, call: _DatabaseRow) -> dict[str, Any]:
        turn_slice = self._slice_by_session.get(call.session_id, slice(0, 0))
        latencies = self._columns[LATENCY][turn_slice].tolist()
        sorted_latencies = sorted(latency for latency in latencies if not math.isnan(latency))
        worst_s = None
        worst_turn = None
        if sorted_latencies:
            worst_s = sorted_latencies[-1]
            worst_turn = int(self._columns["turn_number"][turn_slice][latencies.index(worst_s)])
        totals = self._compute_totals(call, turn_slice)
        totals["p50_s"] = compute_percentile(sorted_latencies, 0.5)
        user_texts = self._texts["user_speech_text"][turn_slice]
        bot_texts = self._texts["llm_response_text"][turn_slice]
        transcript = [text for pair in zip(user_texts, bot_texts, strict=True) for text in pair if text]
        return {
            "session_id": call.session_id,
            "started_at": call.started_at,
            "stamp": call.stamp,
            "turn_count": len(latencies),
            "first_turn_at": min(self._columns["turn_start_time"][turn_slice].tolist(), default=None),
            "p50_s": totals["p50_s"],
            "p95_s": compute_percentile(sorted_latencies, 0.95),
            "worst_s": worst_s,
            "worst_turn": worst_turn,
            "cost_usd": to_optional_float(totals["cost_usd"]),
            "opening": next((text[:_MAX_OPENING_LENGTH] for text in user_texts if text), None),
            "totals": np.array([totals[name] for name in TOTAL_FIELDS], TOTALS_DTYPE).tobytes(),
            "turns": self._packed[turn_slice].tobytes(),
            "words": " ".join(split_search_words(" ".join([str(call.session_id), *transcript]))),
        }

    def _compute_totals(self, call: _DatabaseRow, turn_slice: slice) -> dict[str, Any]:
        totals = dict(zip(_SUMMED_FIELDS, sum_known(self._summands[turn_slice]).tolist(), strict=True))
        # The comparison is negated so that an unknown (NaN) sum also takes the call's cost.
        if call.cost_usd is not None and not call.cost_usd <= totals["cost_usd"] + 1e-12:
            # The remainder is the STT audio that followed the last turn.
            remainder_usd = call.cost_usd - np.nan_to_num(totals["cost_usd"])
            totals["cost_usd"] = call.cost_usd
            totals["stt_cost_usd"] = np.nan_to_num(totals["stt_cost_usd"]) + remainder_usd
        turn_end_times = self._columns["turn_end_time"][turn_slice].tolist()
        ended_at = call.ended_at or max(turn_end_times, default=call.started_at)
        totals["duration_s"] = ended_at - call.started_at
        context_tokens = self._columns["context_tokens"][turn_slice]
        totals["max_context_tokens"] = np.fmax.reduce(context_tokens, initial=np.nan)
        return totals
