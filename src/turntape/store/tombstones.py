"""Tombstones of deleted calls, which prevent another host from storing the same call again."""

import hashlib
import time
from collections.abc import Iterable

from sqlalchemy import Connection, select

from turntape.store.database import upsert
from turntape.store.schema import forgotten

TOMBSTONE_TTL_S = 365 * 86_400


def save_tombstones(connection: Connection, session_ids: Iterable[str]) -> None:
    """Record that these calls were deleted now."""
    rows = [{"digest": _hash_session_id(session_id), "at": time.time()} for session_id in session_ids]
    upsert(connection, forgotten, rows)


def load_tombstone_times(connection: Connection, session_ids: Iterable[str]) -> dict[str, float]:
    """Return the deletion time of each session that has a tombstone.

    Data written after that time belongs to a new call with the same id.
    """
    ids_by_digest = {_hash_session_id(session_id): session_id for session_id in session_ids}
    rows = connection.execute(select(forgotten).where(forgotten.c.digest.in_(ids_by_digest)))
    return {ids_by_digest[row.digest]: row.at for row in rows}


def has_tombstones(connection: Connection) -> bool:
    return connection.execute(select(forgotten).limit(1)).first() is not None


def delete_expired_tombstones(connection: Connection) -> None:
    connection.execute(forgotten.delete().where(forgotten.c.at < time.time() - TOMBSTONE_TTL_S))


def _hash_session_id(session_id: str) -> str:
    """Only a hash is stored, because a session id can itself be personal data."""
    return hashlib.sha256(session_id.encode(errors="replace")).hexdigest()[:32]
