"""The persistent queue of deletions that cannot be part of a database transaction."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from sqlalchemy import Connection, select

from turntape.store.database import Store, insert_new
from turntape.store.schema import owed_deletion


class DeletionKind(StrEnum):
    """The values of `owed_deletion.kind`."""

    RECORDING = "recording"
    TRACE = "trace"
    SCORE = "score"
    FREE_PAGES = "free pages"


type PendingDeletion = tuple[DeletionKind, str]  # The kind and the object's id.


def add_pending_deletions(connection: Connection, deletions: Iterable[PendingDeletion]) -> None:
    rows = [{"kind": kind.value, "name": name} for kind, name in deletions]
    insert_new(connection, owed_deletion, rows)


def schedule_vacuum(connection: Connection) -> None:
    """On SQLite, record that free pages contain deleted data."""
    if connection.dialect.name == "sqlite":
        add_pending_deletions(connection, [(DeletionKind.FREE_PAGES, "")])


def load_pending_deletions(store: Store, kind: DeletionKind) -> list[str]:
    """Return the ids of the objects of `kind` that are still to be deleted."""
    query = select(owed_deletion.c.name).filter_by(kind=kind.value).order_by("name")
    with store.read() as connection:
        return list(connection.scalars(query))


def has_pending_deletions(store: Store) -> bool:
    return any(load_pending_deletions(store, kind) for kind in DeletionKind)


def complete_pending_deletions(store: Store, kind: DeletionKind, names: Sequence[str]) -> None:
    """Remove these objects from the queue, after they have been deleted."""
    statement = owed_deletion.delete().filter_by(kind=kind.value).where(owed_deletion.c.name.in_(names))
    with store.write() as connection:
        connection.execute(statement)
        if kind is DeletionKind.RECORDING:  # The deleted rows contained session ids.
            schedule_vacuum(connection)
