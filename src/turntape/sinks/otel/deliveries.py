"""Tracks the turns that a destination has received, so that a backfill sends only the others."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turntape.core.settings import Settings
from turntape.turns.records import Turn

if TYPE_CHECKING:
    from turntape.store import Store

_CALL_TURN_NUMBER = 0  # The row that holds the back end's id for the call.


class DeliveryLog:
    """The deliveries to one destination. They are in memory until `save`, or always if `store` is None."""

    def __init__(self, destination_name: str, store: Store | None = None) -> None:
        self.store = store
        self._destination_name = destination_name
        self._remote_ids: dict[tuple[str, int], str | None] = {}  # By session id and turn number.
        self._unsaved_rows: list[dict[str, Any]] = []

    def __contains__(self, key: tuple[str, int]) -> bool:
        return key in self._remote_ids

    def filter_undelivered(self, turns: Iterable[Turn]) -> list[Turn]:
        return [turn for turn in turns if (turn.session_id, turn.turn_number) not in self]

    def mark_delivered(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            self._add_row(turn.session_id, turn.turn_number)

    def get_remote_id(self, session_id: str) -> str | None:
        """Return the id that the back end assigned to the call, if any."""
        return self._remote_ids.get((session_id, _CALL_TURN_NUMBER))

    def set_remote_id(self, session_id: str, remote_id: str) -> None:
        self._add_row(session_id, _CALL_TURN_NUMBER, remote_id)

    def load(self, session_ids: Iterable[str]) -> None:
        if self.store:
            from turntape.store.deliveries import load_deliveries

            with self.store.read() as connection:
                self._remote_ids |= load_deliveries(connection, self._destination_name, list(session_ids))

    def save(self) -> None:
        if self.store and self._unsaved_rows:
            from turntape.store.deliveries import save_deliveries

            with self.store.write() as connection:
                save_deliveries(connection, self._unsaved_rows)
            self._unsaved_rows = []

    def _add_row(self, session_id: str, turn_number: int, remote_id: str | None = None) -> None:
        self._remote_ids[session_id, turn_number] = remote_id
        self._unsaved_rows.append(
            {
                "session_id": session_id,
                "destination": self._destination_name,
                "turn_number": turn_number,
                "delivered_at": time.time(),
                "remote_id": remote_id,
            }
        )


def open_existing_store(settings: Settings) -> Store | None:
    """Return the configured store, or None if using it would create a SQLite file."""
    if not (settings.database_url or settings.data_dir.is_dir()):
        return None
    from turntape.store import Store

    store = Store.from_settings(settings)
    if store.is_sqlite and not Path(store.location).exists():
        return None
    return store
