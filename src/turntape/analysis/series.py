"""Summaries as in-memory NumPy columns, updated incrementally as calls change."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import ColumnElement, Connection, select

from turntape.analysis.fingerprint import Fingerprint, load_fingerprint
from turntape.analysis.numeric import Array
from turntape.analysis.summaries import PER_TURN_DTYPE, PER_TURN_FIELDS, TOTAL_FIELDS, TOTALS_DTYPE
from turntape.store import Store
from turntape.store.schema import conversation, session_series, session_summary

_SESSION_FIELDS = ("session_id", "started_at", "stamp", "turn_count", "config_index", *TOTAL_FIELDS)
_TRANSPOSE_BLOCK_ROWS = 4096  # A block that fits the CPU cache transposes several times as fast.
_MAX_COMMIT_DELAY_US = 60_000_000


class SessionConfig(NamedTuple):
    """The configuration of a call. There are few distinct ones, so a call holds only an index."""

    release: str | None
    prompt_hash: str | None
    stt_provider: str | None
    stt_model: str | None
    llm_provider: str | None
    llm_model: str | None
    tts_provider: str | None
    tts_model: str | None


class _LazyColumns(dict[str, Array]):
    """Computes each column on first access, because most queries need only a few."""

    def __init__(self, compute_column: Callable[[str], Array]) -> None:
        self._compute_column = compute_column

    def __missing__(self, name: str) -> Array:
        column = self._compute_column(name)
        self[name] = column
        return column


@dataclass(frozen=True)
class Series:
    """Calls, oldest first, and their concatenated turns, as columns. NaN means unknown.

    A session index addresses the arrays in `sessions`, and a turn index those in `turns`.
    """

    sessions: dict[str, Array]
    turns: dict[str, Array]
    configs: list[SessionConfig]

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def counts(self) -> Array:
        """The number of turns of each call."""
        return self.sessions["turn_count"]

    @cached_property
    def turn_offsets(self) -> Array:
        """The index of each call's first turn, followed by the total number of turns."""
        return np.concatenate([[0], self.counts.cumsum()])

    @cached_property
    def _index_by_session_id(self) -> dict[str, int]:
        return dict(zip(self.sessions["session_id"].tolist(), range(len(self)), strict=True))

    def find_sessions(self, session_ids: Iterable[str]) -> Array:
        """Return the sorted session indices of those of `session_ids` that are in the series."""
        indices = np.array([self._index_by_session_id.get(session_id, -1) for session_id in session_ids], int)
        return np.sort(indices[indices >= 0])

    def find_sessions_between(self, since: float | None, until: float | None) -> Array:
        """Return the session indices of the calls with `since <= started_at < until`."""
        start = -np.inf if since is None else since
        end = np.inf if until is None else until
        return np.arange(*np.searchsorted(self.sessions["started_at"], (start, end)))

    def get_session_indices(self, turn_indices: Array) -> Array:
        """Return the session index of each turn."""
        return np.searchsorted(self.turn_offsets, turn_indices, "right") - 1

    def sum_by_session(self, turn_values: Array) -> Array:
        sums = np.zeros(len(self))
        has_turns = self.counts > 0
        sums[has_turns] = np.add.reduceat(turn_values, self.turn_offsets[:-1][has_turns], dtype=float)
        return sums

    def select_sessions(self, session_indices: Array) -> Series:
        """Return a series of the calls at `session_indices`, in that order."""
        offsets = self.turn_offsets
        turn_indices: slice | Array
        if len(session_indices) and (np.diff(session_indices) == 1).all():
            turn_indices = slice(offsets[session_indices[0]], offsets[session_indices[-1] + 1])
        else:
            counts = self.counts[session_indices]
            shifts = np.repeat(offsets[session_indices] - (counts.cumsum() - counts), counts)
            shifts += np.arange(len(shifts))
            turn_indices = shifts
        sessions = _LazyColumns(lambda name: self.sessions[name][session_indices])
        turns = _LazyColumns(lambda name: self.turns[name][turn_indices])
        return Series(sessions, turns, self.configs)

    def concatenate(self, tail: Series) -> Series:
        """Return this series followed by `tail`, which must have been loaded with these `configs`."""
        return Series(
            {name: np.concatenate([self.sessions[name], tail.sessions[name]]) for name in _SESSION_FIELDS},
            {name: np.concatenate([self.turns[name], tail.turns[name]]) for name in PER_TURN_FIELDS},
            tail.configs,
        )


class SessionSelection:
    """A set of session ids that caches their indices in the most recently used series."""

    def __init__(self, session_ids: set[str]) -> None:
        self.session_ids = session_ids
        self._cache: tuple[Series, Array] | None = None
        self._lock = threading.Lock()

    def get_indices(self, series: Series) -> Array:
        with self._lock:
            if not self._cache or self._cache[0] is not series:
                self._cache = series, series.find_sessions(self.session_ids)
            return self._cache[1]


def load_series(
    connection: Connection, *conditions: ColumnElement[bool], configs: Sequence[SessionConfig] = ()
) -> Series:
    """Load the summaries that meet `conditions`. Each of `configs` keeps its index."""
    summary = session_summary.c
    packed = session_series.c
    columns = (
        summary.started_at,
        summary.session_id,
        summary.stamp,
        summary.turn_count,
        packed.totals,
        packed.turns,
    )
    query = (
        select(*columns, *(conversation.c[name] for name in SessionConfig._fields))
        .join(session_series, packed.session_id == summary.session_id)
        .join(conversation, conversation.c.session_id == summary.session_id)
    )
    rows = sorted(map(tuple, connection.execute(query.where(*conditions)).all()))
    column_count = len(columns)
    values = {column.name: [row[index] for row in rows] for index, column in enumerate(columns)}
    index_by_config: dict[Any, int] = {config: index for index, config in enumerate(configs)}
    config_indices = [index_by_config.setdefault(row[column_count:], len(index_by_config)) for row in rows]
    sessions = {
        "session_id": np.array(values["session_id"], object),
        "started_at": np.array(values["started_at"], float),
        "stamp": np.array(values["stamp"], np.int64),
        "turn_count": np.array(values["turn_count"], np.int64),
        "config_index": np.array(config_indices, np.int64),
    }
    sessions |= _unpack_columns(values["totals"], TOTAL_FIELDS, TOTALS_DTYPE)
    turns = _unpack_columns(values["turns"], PER_TURN_FIELDS, PER_TURN_DTYPE)
    return Series(sessions, turns, [SessionConfig(*config) for config in index_by_config])


def _unpack_columns(blobs: list[bytes], names: Sequence[str], dtype: np.dtype[Any]) -> dict[str, Array]:
    rows = np.frombuffer(b"".join(blobs), dtype).reshape(-1, len(names))
    columns = np.empty(rows.shape[::-1], dtype)
    for start in range(0, len(rows), _TRANSPOSE_BLOCK_ROWS):
        end = start + _TRANSPOSE_BLOCK_ROWS
        columns[:, start:end] = rows[start:end].T
    return dict(zip(names, columns, strict=True))


class SeriesCache:
    """The series of all calls. Changed calls are usually the newest, so only the tail is reloaded."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._series: Series | None = None
        self._lock = threading.Lock()

    def get_series(self, expected: Fingerprint) -> Series:
        """Return the series, reloaded if its fingerprint is not `expected`."""
        with self._lock:
            if self._series is None or Fingerprint.from_stamps(self._series.sessions["stamp"]) != expected:
                with self._store.read_snapshot() as connection:
                    self._series = self._reload_tail(connection) or load_series(connection)
            return self._series

    def _reload_tail(self, connection: Connection) -> Series | None:
        """Return the updated series, or None if a full reload is needed."""
        cached = self._series
        if not cached:
            return None
        summary = session_summary.c
        expected = load_fingerprint(connection, summary.stamp)
        for margin_us in (0, _MAX_COMMIT_DELAY_US):  # Writers do not always commit in stamp order.
            is_changed = summary.stamp > int(cached.sessions["stamp"].max()) - margin_us
            tail_start = min(connection.scalars(select(summary.started_at).where(is_changed)), default=np.inf)
            head = cached.select_sessions(cached.find_sessions_between(None, tail_start))
            tail = load_series(connection, summary.started_at >= tail_start, configs=cached.configs)
            series = head.concatenate(tail)
            if Fingerprint.from_stamps(series.sessions["stamp"]) == expected:
                return series
        return None
