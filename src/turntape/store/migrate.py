"""Migration of a database to the latest schema."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from turntape.core.errors import TurntapeError

_MIGRATIONS_DIRECTORY = Path(__file__).parent / "migrations"
_ADVISORY_LOCK = 0x7475726E  # "turn" in ASCII.
_alembic_lock = threading.Lock()  # Alembic keeps its context in module globals.


def is_schema_current(connection: Connection) -> bool:
    """True if every migration has been applied. Raises `TurntapeError` for an unknown schema version.

    Versions are read from the migrations' file names, because importing Alembic would slow every command.
    """
    if not inspect(connection).has_table("turntape_version"):
        return False
    known_versions = sorted(path.name[:4] for path in (_MIGRATIONS_DIRECTORY / "versions").glob("[0-9]*.py"))
    version = connection.scalar(text("SELECT version_num FROM turntape_version"))
    if version is not None and version not in known_versions:
        raise TurntapeError(f"A newer turntape wrote this database (schema {version}). Upgrade turntape.")
    return bool(version == known_versions[-1])


def run_migrations(connection: Connection) -> None:
    """Apply pending migrations. Call it in a write transaction, which on SQLite excludes other processes."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _ADVISORY_LOCK})
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
    with _alembic_lock:
        command.upgrade(config, "head")
