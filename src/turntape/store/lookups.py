"""Small read-only queries for the CLI and the dashboard, which contain no SQL."""

from collections.abc import Sequence

from sqlalchemy import select

from turntape.store.callers import find_callers
from turntape.store.database import Store
from turntape.store.liveness import is_live
from turntape.store.schema import conversation


def find_caller_ids(store: Store, identifier: str) -> Sequence[str | None]:
    """Return the caller ids that match `identifier`, or else the caller id of that session.

    The result is `[None]` for a session with an anonymous caller.
    """
    session_caller = select(conversation.c.caller_id).where(conversation.c.session_id == identifier.strip())
    with store.read() as connection:
        return find_callers(connection, identifier) or connection.scalars(session_caller).all()


def list_live_session_ids(store: Store) -> list[str]:
    """Return the ids of the calls that have not ended, oldest first."""
    query = select(conversation.c.started_at, conversation.c.session_id).where(
        is_live(include_abandoned=True)
    )
    with store.read() as connection:
        rows = connection.execute(query).all()
    # Sorted here: ORDER BY could make the database scan the whole index on started_at.
    return [row.session_id for row in sorted(rows)]
