"""Copies tables from SQLite to PostgreSQL in one transaction, which commits only if the checksums match."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any

import psycopg
from sqlalchemy import JSON, Connection, Select, Table, Text, cast, func, inspect, select, text, tuple_

from turntape.core.errors import TurntapeError, UnavailableError
from turntape.jobs.common import MAX_IDS_PER_QUERY, ProgressCallback
from turntape.store.database import Store
from turntape.store.liveness import is_live
from turntape.store.schema import (
    SESSION_TABLES,
    conversation,
    forgotten,
    llm_call,
    memory,
    message,
    metadata,
    owed_deletion,
    raw_call,
    search_entry,
    search_vector,
    session_series,
    session_summary,
    session_words,
)
from turntape.store.tombstones import load_tombstone_times

# Rebuilt in the target on first use.
DERIVED_TABLES = (session_summary, session_series, session_words, search_entry, search_vector)
# Their rows can exist without a call, so the target may already have some of them.
_STANDALONE_TABLES = (message, llm_call, raw_call, memory, forgotten, owed_deletion)
_CALL_DETAIL_TABLES = tuple(
    table for table in SESSION_TABLES if table not in (*_STANDALONE_TABLES, *DERIVED_TABLES, conversation)
)
# `conversation` is last, so that until then it lists only the calls that the target had before.
COPIED_TABLES = (*_STANDALONE_TABLES, *_CALL_DETAIL_TABLES, conversation)

_MAX_BATCH_ROWS = 2000
_MAX_BATCH_BYTES = 8_000_000
_MAX_LARGE_ROWS_PER_FETCH = 20  # A message or a raw call can be megabytes long.
_MAX_DISPLAYED_IDS = 20
_WRITTEN_BY_THIS_TRANSACTION = "xmin = CAST(pg_current_xact_id() AS xid)"

type Row = tuple[Any, ...]


@dataclass
class TableCopyStats:
    copied_count: int = 0
    skipped_count: int = 0
    checksum: int = 0  # The sum of the rows' hashes, which does not depend on their order.


@dataclass(frozen=True)
class CopyResult:
    table_stats: dict[str, TableCopyStats]
    live_session_ids: list[str]  # Skipped.
    unknown_names: list[str]  # Tables and columns that the source has and the schema does not.


def copy_tables(source_store: Store, target_store: Store, progress: ProgressCallback) -> CopyResult:
    """Copy the rows of all calls that the target lacks. It can be repeated, and run from several hosts."""
    with source_store.read() as source, target_store.write() as target:
        _check_tombstones(source, target)
        live_ids = set(source.scalars(select(conversation.c.session_id).where(is_live())))
        total_count = sum(_count_rows(source, table) for table in COPIED_TABLES)
        processed_count = 0
        table_stats = {table.name: TableCopyStats() for table in COPIED_TABLES}
        for table in COPIED_TABLES:
            stats = table_stats[table.name]
            for batch in _read_batches(source, table):
                new_rows = _filter_new_rows(target, table, batch, live_ids)
                _write_rows(target, table, new_rows)
                stats.copied_count += len(new_rows)
                stats.skipped_count += len(batch) - len(new_rows)
                stats.checksum += sum(map(hash, new_rows))
                processed_count += len(batch)
                progress(processed_count, total_count)
            _verify_table(target, table, stats)
        result = CopyResult(table_stats, sorted(live_ids), list(_find_unknown_names(source)))
    with target_store.write() as target:
        target.exec_driver_sql(f"ANALYZE {', '.join(table.name for table in COPIED_TABLES)}")
    return result


def _count_rows(connection: Connection, table: Table) -> int:
    return connection.scalar(select(func.count()).select_from(table)) or 0


def _check_tombstones(source: Connection, target: Connection) -> None:
    """Raise `TurntapeError` if the source has a call that was deleted from the target."""
    calls = source.execute(select(conversation.c.session_id, conversation.c.started_at))
    for batch in calls.partitions(MAX_IDS_PER_QUERY):
        deleted_at = load_tombstone_times(target, [session_id for session_id, _ in batch])
        deleted_ids = [
            session_id for session_id, started_at in batch if started_at <= deleted_at.get(session_id, -1)
        ]
        if deleted_ids:
            options = " ".join(f"--session {session_id}" for session_id in deleted_ids[:_MAX_DISPLAYED_IDS])
            raise TurntapeError(
                "This would restore calls that were deleted from PostgreSQL. With TURNTAPE_DATABASE_URL "
                f"naming the SQLite file, first run: turntape forget {options}"
            )


def _select_raw_values(table: Table) -> Select[Any]:
    """Select all columns, with JSON as text, so that it is copied and compared unchanged."""
    columns = (
        cast(column, Text).label(column.name) if isinstance(column.type, JSON) else column
        for column in table.c
    )
    return select(*columns)


def _read_batches(source: Connection, table: Table) -> Iterator[list[Row]]:
    batch: list[Row] = []
    batch_bytes = 0
    # Bypasses SQLAlchemy's conversions, so that PostgreSQL rejects a value of the wrong type.
    driver_connection: Any = source.connection.driver_connection
    for row in driver_connection.execute(str(_select_raw_values(table).compile(source))):
        batch.append(row)
        batch_bytes += sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(batch) >= _MAX_BATCH_ROWS or batch_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def _filter_new_rows(target: Connection, table: Table, rows: list[Row], live_ids: set[str]) -> list[Row]:
    if "session_id" in table.c:
        index = table.c.keys().index("session_id")
        skipped_ids = live_ids | _find_existing_sessions(target, table, {str(row[index]) for row in rows})
        rows = [row for row in rows if str(row[index]) not in skipped_ids]
    if table in _STANDALONE_TABLES and rows:
        rows = _filter_new_keys(target, table, rows)
    return rows


def _find_existing_sessions(target: Connection, table: Table, session_ids: set[str]) -> set[str]:
    """Return those of `session_ids` that the target had before this transaction."""
    searched_tables = {conversation} if table in _STANDALONE_TABLES else {conversation, table}
    existing_ids: set[str] = set()
    for batch in batched(session_ids, MAX_IDS_PER_QUERY, strict=False):
        for searched_table in searched_tables:
            column = searched_table.c.session_id
            query = select(column).where(column.in_(batch), text(f"NOT {_WRITTEN_BY_THIS_TRANSACTION}"))
            existing_ids.update(target.scalars(query.distinct()))
    return existing_ids


def _filter_new_keys(target: Connection, table: Table, rows: list[Row]) -> list[Row]:
    key_columns = list(table.primary_key)
    key_indexes = [table.c.keys().index(column.name) for column in key_columns]
    keys = [tuple(row[index] for index in key_indexes) for row in rows]
    if len(key_columns) == 1:
        condition = key_columns[0].in_([key[0] for key in keys])
    else:
        condition = tuple_(*key_columns).in_(keys)
    existing_keys = set(map(tuple, target.execute(select(*key_columns).where(condition))))
    return [row for row, key in zip(rows, keys, strict=True) if key not in existing_keys]


def _write_rows(target: Connection, table: Table, rows: list[Row]) -> None:
    driver_connection: Any = target.connection.driver_connection
    column_names = ", ".join(f'"{column.name}"' for column in table.c)
    statement = f"COPY {table.name} ({column_names}) FROM STDIN"
    try:
        with driver_connection.cursor() as cursor, cursor.copy(statement) as stream:
            for row in rows:
                stream.write_row(row)
    except psycopg.OperationalError as error:
        raise UnavailableError(f"Nothing was copied: {str(error).splitlines()[0]}.") from None
    except psycopg.Error as error:
        location = (error.diag.context or table.name).partition(":")[0].rpartition(", ")[2]
        is_conflict = isinstance(error, psycopg.errors.UniqueViolation)
        hint = "Run it again." if is_conflict else "Fix that row in SQLite."
        raise TurntapeError(
            f"Nothing was copied. PostgreSQL rejected a row of {table.name} ({location}: "
            f"{error.diag.message_primary or error}). {hint}"
        ) from None


def _verify_table(target: Connection, table: Table, stats: TableCopyStats) -> None:
    query = _select_raw_values(table).where(text(_WRITTEN_BY_THIS_TRANSACTION))
    rows_per_fetch = _MAX_LARGE_ROWS_PER_FETCH if table in (raw_call, message) else _MAX_BATCH_ROWS
    row_count = 0
    checksum = 0
    for row in target.execute(query.execution_options(yield_per=rows_per_fetch)):
        row_count += 1
        checksum += hash(tuple(row))
    if row_count != stats.copied_count or checksum != stats.checksum:
        raise TurntapeError(
            f"Nothing was copied: {table.name} did not read back from PostgreSQL as it is in SQLite. "
            "Look in that table for a value of the wrong type, such as text in a numeric column."
        )


def _find_unknown_names(source: Connection) -> Iterator[str]:
    inspector = inspect(source)
    for table_name in inspector.get_table_names():
        if table_name in metadata.tables:
            column_names = {column["name"] for column in inspector.get_columns(table_name)}
            for column_name in sorted(column_names - set(metadata.tables[table_name].c.keys())):
                yield f"{table_name}.{column_name}"
        elif not table_name.startswith(("search_words", "turntape_version")):
            yield table_name
