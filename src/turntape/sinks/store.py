"""Writes a call to the database, and to a journal that is deleted once the database has all of it."""

from typing import override

from turntape.core import events as ev
from turntape.core.settings import Settings
from turntape.sinks.base import Sink, SinkContext, SinkFactory, check_writable
from turntape.store import Store
from turntape.store.calls import has_call, save_call, save_events, save_turn
from turntape.store.journal import Journal, get_journal_path
from turntape.turns.records import Call, Events, Turn


class StoreSink:
    name = "store"
    accepts = (Call, Turn, Events)

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved_events: list[ev.Event] = []
        self.is_call_complete = False

    def write(self, record: Call | Turn | Events) -> None:
        if isinstance(record, Events):  # The journal has them, so the next transaction can save them.
            self._unsaved_events += record.events
            return
        with self._store.write() as connection:
            save_events(connection, record.session_id, self._unsaved_events)
            if isinstance(record, Turn):
                save_turn(connection, record)
            else:
                save_call(connection, record)
        self._unsaved_events = []
        if isinstance(record, Call):
            self.is_call_complete = record.ended_at is not None and self.name not in record.dropped

    def close(self) -> None:
        if self.is_call_complete:
            self._store.checkpoint()


class JournalSink:
    """Appends events to the journal. It is a separate sink, so a blocked database does not delay it."""

    name = "journal"
    accepts = (Events,)

    def __init__(self, store: Store, store_sink: StoreSink) -> None:
        self._store = store
        self._store_sink = store_sink
        self._journal: Journal | None = None

    def write(self, record: Events) -> None:
        if self._journal is None:
            self._journal = Journal(self._store.data_dir, record.session_id)
        self._journal.append(record.events)

    def close(self) -> None:
        if self._journal:
            self._journal.close(keep=not self._store_sink.is_call_complete)


class StoreSinkFactory(SinkFactory):
    @override
    def prepare(self, settings: Settings) -> list[str]:
        check_writable(settings.data_dir)
        return [f"Turns: {Store.from_settings(settings).location}"]

    @override
    def create_sinks(self, context: SinkContext) -> list[Sink]:
        store = Store.from_settings(context.settings)
        store_sink = StoreSink(store)
        return [JournalSink(store, store_sink), store_sink]

    @override
    def has_session(self, context: SinkContext, session_id: str) -> bool:
        if get_journal_path(context.settings.data_dir, session_id).exists():
            return True
        with Store.from_settings(context.settings).read() as connection:
            return has_call(connection, session_id)
