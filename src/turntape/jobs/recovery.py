"""Derives turns again from events: for calls that a crash left open, and for any call on request."""

from collections.abc import Sequence

from sqlalchemy import select

from turntape.core import events as ev
from turntape.core.errors import TurntapeError
from turntape.jobs.common import ProgressCallback
from turntape.jobs.file_deletion import delete_tombstoned_files
from turntape.store.calls import load_events, replace_turns, save_events
from turntape.store.database import Store
from turntape.store.files import is_session_id
from turntape.store.journal import Journal, list_journal_session_ids
from turntape.store.liveness import is_abandoned
from turntape.store.schema import conversation, event
from turntape.turns.assembler import derive
from turntape.turns.prices import PriceTable
from turntape.turns.records import Call


def recover_calls(store: Store, prices: PriceTable) -> list[Call]:
    """Close every open call that no running process owns, and return those calls."""
    delete_tombstoned_files(store)
    with store.read() as connection:
        abandoned_ids = connection.scalars(select(conversation.c.session_id).where(is_abandoned())).all()
    session_ids = filter(is_session_id, {*abandoned_ids, *list_journal_session_ids(store.data_dir)})
    calls = (_rederive_call(store, session_id, prices) for session_id in sorted(session_ids))
    return [call for call in calls if call]


def rederive_calls(
    store: Store, session_ids: Sequence[str], prices: PriceTable, progress: ProgressCallback
) -> list[Call]:
    """Replace the turns of these calls with newly derived ones, and return the calls that were updated."""
    calls = []
    for index, session_id in enumerate(session_ids):
        progress(index, len(session_ids))
        if call := _rederive_call(store, session_id, prices):
            calls.append(call)
    return calls


def select_rederivable_calls(store: Store, session_ids: Sequence[str], *, select_all: bool) -> list[str]:
    """Return `session_ids`, or with `select_all` the ids of all finished calls that have events.

    Raises:
        TurntapeError: One of `session_ids` is not a finished call with events.
    """
    has_events = select(event.c.seq).where(event.c.session_id == conversation.c.session_id).exists()
    query = select(conversation.c.session_id).where(conversation.c.ended_at.is_not(None), has_events)
    with store.read() as connection:
        rederivable_ids = set(connection.scalars(query))
    for session_id in session_ids:
        if session_id not in rederivable_ids:
            raise TurntapeError(
                f"{session_id!r} is not a finished call with stored events. "
                "`turntape sessions` lists the calls."
            )
    return sorted(rederivable_ids) if select_all else list(session_ids)


def _rederive_call(store: Store, session_id: str, prices: PriceTable) -> Call | None:
    """Return None if a running process holds the call's journal, or if the call has no events."""
    try:
        journal = Journal(store.data_dir, session_id)
    except TimeoutError:
        return None
    is_saved = False
    try:
        call = _derive_and_save(store, session_id, journal.read(), prices)
        is_saved = True
        return call
    finally:
        journal.close(keep=not is_saved)


def _derive_and_save(
    store: Store, session_id: str, journal_events: Sequence[ev.Event], prices: PriceTable
) -> Call | None:
    with store.read() as connection:
        events = [*load_events(connection, session_id), *journal_events]
    if not any(isinstance(call_event, ev.CallStarted) for call_event in events):
        return None
    call, turns = derive(events, prices)
    with store.write() as connection:
        save_events(connection, session_id, journal_events)
        replace_turns(connection, call, turns)
    return call
