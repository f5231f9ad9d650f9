"""Deletes rows, the messages that only they reference, and SQLite's remaining copies of deleted data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched

from sqlalchemy import Connection, Table, Text, cast, exc, exists, select
from sqlalchemy.sql import ColumnElement

from turntape.core.errors import UnavailableError
from turntape.core.retry import call_with_retry
from turntape.jobs.common import MAX_IDS_PER_QUERY
from turntape.store import search
from turntape.store.database import Store
from turntape.store.schema import SESSION_TABLES, llm_call, message, raw_call, search_entry, search_vector

CHECKPOINT_TIMEOUT_S = 30
_CHECKPOINT_RETRY_DELAY_S = 0.5  # Bots can write during the delay.

type RowConditions = Mapping[Table, ColumnElement[bool]]


def build_session_conditions(session_ids: Sequence[str]) -> RowConditions:
    """Return the condition that selects these sessions' rows, for each table that has a `session_id`."""
    return {table: table.c.session_id.in_(session_ids) for table in SESSION_TABLES}


class RowDeleter:
    """Deletes rows and garbage-collects the message graph."""

    def __init__(self, store: Store) -> None:
        # A raw call can reference messages that its `llm_call` row does not, such as a second choice.
        self._raw_ids_by_head: dict[str, set[str]] = defaultdict(set)
        query = (
            select(raw_call.c.id, raw_call.c.heads, llm_call.c.context_hash, llm_call.c.reply_hash)
            .outerjoin_from(raw_call, llm_call, llm_call.c.id == raw_call.c.call_id)
            .where(cast(raw_call.c.heads, Text) != "[]")
            .execution_options(yield_per=2000)
        )
        with store.read() as connection:
            for raw_id, heads, context_hash, reply_hash in connection.execute(query):
                for head in set(heads) - {context_hash, reply_hash}:
                    self._raw_ids_by_head[head].add(raw_id)

    def delete_rows(self, connection: Connection, conditions: RowConditions) -> int:
        """Delete the matching rows. Return the number of messages that were deleted with them."""
        search.lock_search_index(connection)
        heads: set[str | None] = set()
        for table, condition in conditions.items():
            statement = table.delete().where(condition)
            if table is llm_call:
                for hashes in connection.execute(
                    statement.returning(table.c.context_hash, table.c.reply_hash)
                ):
                    heads.update(hashes)
            elif table is raw_call:
                for raw_id, raw_heads in connection.execute(statement.returning(table.c.id, table.c.heads)):
                    for head in raw_heads or ():
                        heads.add(head)
                        self._raw_ids_by_head.get(head, set()).discard(raw_id)
            elif table is search_entry:
                _delete_search_entries(connection, condition)
            else:
                connection.execute(statement)
        return self._delete_unreferenced_messages(connection, heads)

    def _delete_unreferenced_messages(self, connection: Connection, heads: set[str | None]) -> int:
        """Delete each chain from its head towards its root, up to the first message still referenced."""
        if heads and connection.dialect.name == "postgresql":
            # A writer that has found a parent message must still find it when it inserts the child.
            connection.exec_driver_sql("SET LOCAL lock_timeout = '10s'; LOCK TABLE message")
        child = message.alias()
        references = (child.c.parent_hash, llm_call.c.context_hash, llm_call.c.reply_hash)
        delete_unreferenced = message.delete().where(
            *(~exists().where(reference == message.c.hash) for reference in references)
        )
        deleted_count = 0
        while candidates := [head for head in heads if head and not self._raw_ids_by_head.get(head)]:
            heads = set()
            for batch in batched(candidates, MAX_IDS_PER_QUERY, strict=False):
                statement = delete_unreferenced.where(message.c.hash.in_(batch))
                rows = connection.execute(statement.returning(message.c.hash, message.c.parent_hash)).all()
                _delete_search_entries(connection, search_entry.c.hash.in_([row.hash for row in rows]))
                heads.update(row.parent_hash for row in rows)
                deleted_count += len(rows)
        return deleted_count


def _delete_search_entries(connection: Connection, condition: ColumnElement[bool]) -> None:
    entry_ids = connection.scalars(search_entry.delete().where(condition).returning(search_entry.c.id)).all()
    for batch in batched(entry_ids, MAX_IDS_PER_QUERY, strict=False):
        connection.execute(search_vector.delete().where(search_vector.c.entry_id.in_(batch)))


def vacuum_database(store: Store) -> None:
    """Rewrite the SQLite file and truncate its write-ahead log. Bots block meanwhile, and lose no data."""
    with store.write() as connection:
        search.delete_stale_entries(connection)
    with store.engine.connect() as connection:
        try:
            # `secure_delete` misses the copies left by page rebalancing and by other programs' deletes.
            connection.exec_driver_sql("VACUUM")
            truncate = partial(_truncate_write_ahead_log, connection, store.location)
            call_with_retry(truncate, _get_checkpoint_retry_delay, CHECKPOINT_TIMEOUT_S)
        except exc.OperationalError as error:
            raise UnavailableError(
                f"Could not clear the free pages of {store.location} ({error.orig})."
            ) from None


def _truncate_write_ahead_log(connection: Connection, location: str) -> None:
    is_busy = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
    if is_busy:
        raise UnavailableError(
            f"Another program is holding {location} open, so deleted rows are still in its write-ahead log. "
            "Close that program."
        )


def _get_checkpoint_retry_delay(error: BaseException) -> bool | float:
    return _CHECKPOINT_RETRY_DELAY_S if isinstance(error, UnavailableError) else False
