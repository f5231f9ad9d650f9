"""Database engines, transactions, and dialect-independent upserts."""

import json
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import stamina
from sqlalchemy import URL, Connection, Engine, Executable, Table, create_engine, event, exc, func, make_url
from sqlalchemy.dialects import postgresql, sqlite

from turntape.core.errors import TurntapeError, UnavailableError, require_extra
from turntape.core.settings import Settings, find_project_directory
from turntape.store.files import make_private_directory, open_private_file
from turntape.store.legacy_import import has_legacy_rows, import_legacy_rows
from turntape.store.migrate import is_schema_current, run_migrations

DATABASE_FILE_NAME = "conversation_turns.db"
LOCK_WAIT_S = 5

_INSERT_BY_DIALECT: dict[str, Callable[[Table], sqlite.Insert | postgresql.Insert]] = {
    "sqlite": sqlite.insert,
    "postgresql": postgresql.insert,
}


class MergePolicy(Enum):
    """How `upsert` combines a new row with a stored row that has the same key."""

    OVERWRITE = auto()
    PREFER_NEW = auto()  # Stored values only fill the new row's NULLs.
    PREFER_OLD = auto()  # New values only fill the stored row's NULLs.


class Store:
    """A database and its data directory. Thread-safe. The schema is created or migrated on first use."""

    _instances: ClassVar[dict[tuple[URL, Path], Store]] = {}
    _instances_lock = threading.Lock()

    def __init__(self, url: URL, data_dir: Path) -> None:
        self.data_dir = data_dir
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.location = str(url.database) if self.is_sqlite else url.set(query={}).render_as_string()
        self.engine = _create_sqlite_engine(url) if self.is_sqlite else _create_postgresql_engine(url)
        self._is_initialized = False
        self._initialization_lock = threading.Lock()

    @classmethod
    def open(cls, url: str | None = None, data_dir: Path | None = None) -> Store:
        """Return the shared store for `url` and `data_dir`. Without `data_dir`, the settings are loaded."""
        if data_dir is None:
            return cls.from_settings(Settings.load(), url)
        key = (_parse_url(url, data_dir), data_dir)
        with cls._instances_lock:
            if key not in cls._instances:
                cls._instances[key] = cls(*key)
            return cls._instances[key]

    @classmethod
    def from_settings(cls, settings: Settings, url: str | None = None) -> Store:
        """Return the store that `settings` name. `url` overrides their database."""
        configured_url = settings.database_url.get_secret_value() if settings.database_url else None
        return cls.open(url or configured_url, settings.data_dir)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Open a read transaction."""
        self._initialize()
        with self._begin_transaction(write=False) as connection:
            yield connection

    @contextmanager
    def read_snapshot(self) -> Iterator[Connection]:
        """Open a read transaction whose queries all see the same data, as every one does on SQLite."""
        with self.read() as connection:
            if not self.is_sqlite:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Open a write transaction. Raises `UnavailableError` if the database cannot be written."""
        self._initialize()
        with self._begin_transaction(write=True) as connection:
            yield connection

    def checkpoint(self) -> None:
        """Move SQLite's write-ahead log into the main file, for users who copy only that file."""
        if self.is_sqlite:
            with self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        """Close the pooled connections. The next transaction initializes the store again."""
        self.engine.dispose()
        self._is_initialized = False

    @contextmanager
    def _begin_transaction(self, *, write: bool) -> Iterator[Connection]:
        try:
            with self.engine.begin() as connection:
                if self.is_sqlite:
                    # Upgrading a read transaction fails at once if the file is locked. IMMEDIATE waits.
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except (exc.OperationalError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
            raise UnavailableError(f"The database {self.location} is unavailable: {cause}.") from error
        except exc.DatabaseError as error:
            if type(error.orig) is not sqlite3.DatabaseError:
                raise
            raise TurntapeError(
                f"{self.location} is damaged or is not a SQLite database ({error.orig}). "
                "Rename the file, or set TURNTAPE_DATA_DIR to another directory."
            ) from error

    def _initialize(self) -> None:
        """Create the database file, migrate the schema and import legacy rows, as needed."""
        if self._is_initialized:
            return
        with self._initialization_lock:
            if self.is_sqlite and not (path := Path(self.location)).exists():
                make_private_directory(path.parent)
                open_private_file(path, "ab").close()
            with self._begin_transaction(write=False) as connection:
                is_up_to_date = is_schema_current(connection) and not has_legacy_rows(connection)
            if not is_up_to_date:
                with self._begin_transaction(write=True) as connection:
                    run_migrations(connection)
                    import_legacy_rows(connection)
            self._is_initialized = True


def insert_new(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert `rows`, skipping those whose primary key exists."""
    if rows:
        connection.execute(_build_insert_new(connection.dialect.name, table), rows)


def upsert(
    connection: Connection,
    table: Table,
    rows: Sequence[Mapping[str, Any]],
    merge_policy: MergePolicy = MergePolicy.OVERWRITE,
) -> None:
    """Insert `rows`. Where the primary key exists, update the given columns according to `merge_policy`."""
    if rows:
        connection.execute(_build_upsert(connection.dialect.name, table, tuple(rows[0]), merge_policy), rows)


# These statements are cached because building one costs more than executing it.
@cache
def _build_insert_new(dialect: str, table: Table) -> Executable:
    return _INSERT_BY_DIALECT[dialect](table).on_conflict_do_nothing()


@cache
def _build_upsert(
    dialect: str, table: Table, column_names: tuple[str, ...], merge_policy: MergePolicy
) -> Executable:
    statement = _INSERT_BY_DIALECT[dialect](table)
    new = statement.excluded
    old = table.c
    values: dict[str, Any]
    match merge_policy:
        case MergePolicy.OVERWRITE:
            values = {name: new[name] for name in column_names}
        case MergePolicy.PREFER_NEW:
            values = {name: func.coalesce(new[name], old[name]) for name in column_names}
        case MergePolicy.PREFER_OLD:
            values = {name: func.coalesce(old[name], new[name]) for name in column_names}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=values)


def _parse_url(text: str | None, data_dir: Path) -> URL:
    if text is None:
        return URL.create("sqlite", database=str(data_dir / DATABASE_FILE_NAME))
    try:
        url = make_url(text)
        backend = url.drivername.partition("+")[0].lower()
    except exc.ArgumentError, ValueError:
        backend = None
    if backend in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and url.database not in (None, "", ":memory:"):
        return URL.create("sqlite", database=str((find_project_directory() / str(url.database)).resolve()))
    # The message omits the URL, which may contain a password.
    raise TurntapeError("Invalid database URL. Use postgresql://user:password@host/name or sqlite:///path.")


# SQL parameters are hidden from error messages because they contain transcripts.
_create_engine = partial(
    create_engine, hide_parameters=True, json_serializer=partial(json.dumps, ensure_ascii=False)
)


def _create_sqlite_engine(url: URL) -> Engine:
    connect_args = {"timeout": LOCK_WAIT_S, "isolation_level": None}
    engine = _create_engine(url, max_overflow=-1, connect_args=connect_args)

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        # Switching to WAL does not wait for the lock, and two processes may start concurrently.
        for attempt in stamina.retry_context(on=sqlite3.OperationalError, attempts=None, timeout=LOCK_WAIT_S):
            with attempt:
                connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA secure_delete = ON")

    return engine


def _create_postgresql_engine(url: URL) -> Engine:
    require_extra("postgres", "psycopg")
    default_timeouts = {"connect_timeout": LOCK_WAIT_S, "keepalives_idle": 10, "tcp_user_timeout": 20_000}
    connect_args = {name: value for name, value in default_timeouts.items() if name not in url.query}
    return _create_engine(url, pool_pre_ping=True, connect_args=connect_args)
