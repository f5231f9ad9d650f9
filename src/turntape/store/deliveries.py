"""Queries on `trace_delivery`, the log of the turns that each trace back end has received."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, exists, func, select

from turntape.store.database import upsert
from turntape.store.schema import conversation, event, trace_delivery


def load_destinations(connection: Connection, session_id: str) -> set[str]:
    """Return the names of the back ends that have received any part of a session."""
    query = select(trace_delivery.c.destination).filter_by(session_id=session_id).distinct()
    return {destination.partition("-")[0] for destination in connection.scalars(query)}


def save_deliveries(connection: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
    upsert(connection, trace_delivery, rows)


def load_deliveries(
    connection: Connection, destination: str, session_ids: Sequence[str]
) -> dict[tuple[str, int], str | None]:
    """Return the remote id, or None, of each delivered turn, keyed by session id and turn number."""
    query = select(trace_delivery).filter_by(destination=destination)
    rows = connection.execute(query.where(trace_delivery.c.session_id.in_(session_ids)))
    return {(row.session_id, row.turn_number): row.remote_id for row in rows}


def list_stored_calls(connection: Connection, session_ids: Iterable[str] | None) -> list[Any]:
    """Return the id, start, end and turn count of each call, oldest first. None selects all calls."""
    requested_ids = None if session_ids is None else set(session_ids)
    columns = conversation.c["session_id", "started_at", "ended_at", "turn_count"]
    rows = connection.execute(select(*columns).order_by(conversation.c.started_at))
    return [row for row in rows if requested_ids is None or row.session_id in requested_ids]


def count_undelivered(connection: Connection, destination: str, since: float = 0.0) -> int:
    """Return the number of turns that a backfill to `destination` would send."""
    call = conversation.c
    delivery = trace_delivery.c
    delivered_count = select(func.count()).where(
        delivery.session_id == call.session_id, delivery.destination == destination, delivery.turn_number > 0
    )
    has_events = exists().where(event.c.session_id == call.session_id)
    query = select(func.sum(call.turn_count - delivered_count.scalar_subquery())).where(
        call.ended_at.is_not(None), call.started_at >= since, has_events
    )
    return max(0, int(connection.scalar(query) or 0))
