"""Maintenance of the search index tables, which are derived from messages and turns and can be rebuilt."""

from collections.abc import Sequence

from sqlalchemy import Connection, delete, exists, func, insert, literal, or_, select, text
from sqlalchemy.sql import ColumnElement

from turntape.store.schema import conversation, conversation_turn, message, search_entry, search_vector

MAX_INDEXED_CHARACTERS = 100_000  # PostgreSQL rejects a tsvector of a megabyte.
_ADVISORY_LOCK = 0x66696E64  # "find" in ASCII.

_entry = search_entry.c
_turn = conversation_turn.c
_TEXT_COLUMN_BY_ROLE = {"caller": _turn.user_speech_text, "bot": _turn.llm_response_text}


def lock_search_index(connection: Connection) -> None:
    """Exclude other indexers until the transaction ends. On SQLite, the write transaction already does."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))


def get_source_fingerprint(connection: Connection) -> tuple[object, ...]:
    """Return cheap aggregates that change whenever a message or turn does."""
    queries = (
        select(func.count()).select_from(message),
        select(func.max(message.c.created_at)),
        select(func.count()).select_from(conversation_turn),
        select(func.max(conversation.c.updated_at)),
    )
    return tuple(connection.execute(select(*(query.scalar_subquery() for query in queries))).one())


def are_all_messages_indexed(connection: Connection) -> bool:
    """True if the index has exactly as many message entries as there are messages."""
    indexed_count = connection.scalar(select(func.count()).where(_entry.hash.is_not(None)))
    return indexed_count == connection.scalar(select(func.count()).select_from(message))


def find_unindexed_messages(connection: Connection, since: float) -> Sequence[str]:
    """Return the hashes of unindexed messages, oldest first. `since` limits `created_at` unless it is 0."""
    query = select(message.c.hash, message.c.created_at).where(_is_message_unindexed())
    if since:
        query = query.where(message.c.created_at >= since)
    return [row.hash for row in sorted(connection.execute(query), key=lambda row: row.created_at)]


def index_messages(connection: Connection, hashes: Sequence[str]) -> None:
    query = (
        select(
            message.c.hash,
            message.c.role,
            message.c.created_at,
            literal(False),
            _truncate_text(message.c.text),
        )
        .where(message.c.hash.in_(hashes), _is_message_unindexed())
        .order_by(message.c.created_at)
    )
    connection.execute(insert(search_entry).from_select(["hash", "role", "at", "embedded", "text"], query))


def find_unindexed_sessions(connection: Connection, since: float) -> Sequence[str]:
    """Return the ids of sessions with unindexed turns. `since` limits `updated_at` unless it is 0."""
    is_unindexed = or_(*map(_is_turn_unindexed, _TEXT_COLUMN_BY_ROLE))
    query = select(_turn.session_id).where(is_unindexed).distinct().order_by(_turn.session_id)
    if since:
        updated_ids = select(conversation.c.session_id).where(conversation.c.updated_at >= since)
        query = query.where(_turn.session_id.in_(updated_ids))
    return connection.scalars(query).all()


def index_turns(connection: Connection, session_ids: Sequence[str]) -> None:
    column_names = ["session_id", "turn_number", "at", "role", "embedded", "text"]
    for role, text_column in _TEXT_COLUMN_BY_ROLE.items():
        query = select(
            _turn.session_id,
            _turn.turn_number,
            _turn.turn_start_time,
            literal(role),
            literal(False),
            _truncate_text(text_column),
        ).where(_turn.session_id.in_(session_ids), _is_turn_unindexed(role))
        connection.execute(insert(search_entry).from_select(column_names, query))


def is_entry_stale() -> ColumnElement[bool]:
    """True for an entry whose message or turn has been deleted or edited."""
    has_turn = or_(*(exists().where(_is_entry_of_turn(role)) for role in _TEXT_COLUMN_BY_ROLE))
    return ~(exists().where(message.c.hash == _entry.hash) | has_turn)


def delete_stale_entries(connection: Connection) -> int:
    """Delete stale entries with their words and vectors, and return their number.

    Call it in the transaction that deleted the turns or messages.
    """
    lock_search_index(connection)
    deleted_count = connection.execute(delete(search_entry).where(is_entry_stale())).rowcount
    connection.execute(delete(search_vector).where(~exists().where(_entry.id == search_vector.c.entry_id)))
    if connection.dialect.name == "sqlite":
        # FTS5 only marks words as deleted, until its segments are merged.
        connection.execute(text("INSERT INTO search_words (search_words) VALUES ('optimize')"))
    return deleted_count


def _truncate_text(column: ColumnElement[str]) -> ColumnElement[str]:
    return func.substr(column, 1, MAX_INDEXED_CHARACTERS)


def _is_entry_of_turn(role: str) -> ColumnElement[bool]:
    is_same_turn = (_entry.session_id == _turn.session_id) & (_entry.turn_number == _turn.turn_number)
    return is_same_turn & (_entry.role == role) & (_entry.text == _truncate_text(_TEXT_COLUMN_BY_ROLE[role]))


def _is_turn_unindexed(role: str) -> ColumnElement[bool]:
    return (_TEXT_COLUMN_BY_ROLE[role] != "") & ~exists().where(_is_entry_of_turn(role))


def _is_message_unindexed() -> ColumnElement[bool]:
    return ~exists().where(_entry.hash == message.c.hash)
