"""Finds the rows and files that a deletion request covers, without changing anything."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import orjson
from sqlalchemy import Connection, Table, exists, func, or_, select
from sqlalchemy.sql import ColumnElement

from turntape.jobs.common import MAX_IDS_PER_QUERY
from turntape.jobs.file_deletion import SessionFile, is_locked_journal, list_all_session_files
from turntape.jobs.row_deletion import RowConditions
from turntape.store.database import Store
from turntape.store.liveness import is_live
from turntape.store.schema import SESSION_TABLES, conversation, llm_call, memory, raw_call

# A call that has files but no row counts as live for this long after its last write.
FILE_IDLE_TIMEOUT_S = 60


@dataclass(frozen=True)
class DeletionFilter:
    """Selects calls by session id, by stored caller id, or by a start time earlier than `before`."""

    session_ids: Sequence[str] = ()
    caller_ids: Sequence[str] = ()
    before: float | None = None


@dataclass
class DeletionPlan:
    """What a deletion will remove."""

    filter: DeletionFilter
    session_ids: list[str]  # Selected, and not live.
    live_session_ids: list[str]  # Selected, but skipped.
    stored_session_ids: set[str] = field(default_factory=set)  # Those of `session_ids` that have any data.
    files: list[Path] = field(default_factory=list)
    row_counts: Counter[Table] = field(default_factory=Counter)

    @property
    def is_empty(self) -> bool:
        return not (self.stored_session_ids or self.row_counts.total())


def create_deletion_plan(store: Store, deletion_filter: DeletionFilter) -> DeletionPlan:
    """Find the data in `store` and its data directory that `deletion_filter` selects."""
    files = list_all_session_files(store.data_dir)
    with store.read() as connection:
        selected_ids = _select_session_ids(connection, deletion_filter)
        live_ids = set(connection.scalars(select(conversation.c.session_id).where(is_live())))
        live_ids.update(session_id for session_id, path in files if is_locked_journal(path))
        for session_id, path in _find_files_without_rows(connection, files):
            with suppress(FileNotFoundError):
                modified_at = path.stat().st_mtime
                is_expired = modified_at < (deletion_filter.before or 0)
                if is_expired or _read_caller_id(path) in deletion_filter.caller_ids:
                    selected_ids.add(session_id)
                if time.time() - modified_at < FILE_IDLE_TIMEOUT_S:
                    live_ids.add(session_id)

        deletable_ids = selected_ids - live_ids
        plan = DeletionPlan(deletion_filter, sorted(deletable_ids), sorted(selected_ids & live_ids))
        for session_id, path in files:
            if session_id in deletable_ids:
                plan.files.append(path)
                plan.stored_session_ids.add(session_id)
        _count_rows(connection, plan)
    return plan


def build_standalone_conditions(deletion_filter: DeletionFilter) -> RowConditions:
    """Select the rows that belong to no deleted call: callers' memories, and the proxy's other traffic."""
    if deletion_filter.before is not None:
        timestamps = {
            llm_call: llm_call.c.started_at,
            raw_call: raw_call.c.started_at,
            memory: memory.c.updated_at,
        }
        return {
            table: (timestamp < deletion_filter.before) & ~_has_call(table)
            for table, timestamp in timestamps.items()
        }
    return {memory: memory.c.caller_id.in_(deletion_filter.caller_ids) & ~_has_call(memory, is_live())}


def _has_call(table: Table, *conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(conversation.c.session_id == table.c.session_id, *conditions)


def _select_session_ids(connection: Connection, deletion_filter: DeletionFilter) -> set[str]:
    conditions: list[ColumnElement[bool]] = [conversation.c.caller_id.in_(deletion_filter.caller_ids)]
    if deletion_filter.before is not None:
        conditions.append(conversation.c.started_at < deletion_filter.before)
    matching_ids = connection.scalars(select(conversation.c.session_id).where(or_(*conditions)))
    return {*deletion_filter.session_ids, *matching_ids}


def _count_rows(connection: Connection, plan: DeletionPlan) -> None:
    for batch in batched(plan.session_ids, MAX_IDS_PER_QUERY, strict=False):
        for table in SESSION_TABLES:
            for session_id, count in _count_by_session(connection, table, table.c.session_id.in_(batch)):
                plan.row_counts[table] += count
                plan.stored_session_ids.add(session_id)
    for table, condition in build_standalone_conditions(plan.filter).items():
        for session_id, count in _count_by_session(connection, table, condition):
            if session_id not in plan.stored_session_ids:
                plan.row_counts[table] += count


def _count_by_session(
    connection: Connection, table: Table, condition: ColumnElement[bool]
) -> list[tuple[str, int]]:
    query = select(table.c.session_id, func.count()).where(condition).group_by(table.c.session_id)
    return [(session_id, count) for session_id, count in connection.execute(query)]


def _find_files_without_rows(connection: Connection, files: list[SessionFile]) -> list[SessionFile]:
    column = conversation.c.session_id
    stored_ids: set[str] = set()
    for batch in batched({session_id for session_id, _ in files}, MAX_IDS_PER_QUERY, strict=False):
        stored_ids.update(connection.scalars(select(column).where(column.in_(batch))))
    return [(session_id, path) for session_id, path in files if session_id not in stored_ids]


def _read_caller_id(path: Path) -> object:
    """Read the caller id from the last line of a JSON Lines file, which describes the call."""
    if path.suffix == ".jsonl":
        with suppress(ValueError, AttributeError, IndexError):
            return orjson.loads(path.read_bytes().splitlines()[-1]).get("caller_id")
    return None
