"""Checks of the settings, the store and the trace back ends."""

import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from sqlalchemy import func, select

from turntape.bot.settings import ServerSettings
from turntape.core.errors import TurntapeError, UnavailableError
from turntape.core.settings import Settings, find_project_directory
from turntape.doctor.results import NamedChecks, Note, create_failing_check
from turntape.sinks.otel.backends import Backend, BackendFactory
from turntape.sinks.otel.deliveries import open_existing_store
from turntape.sinks.otel.factory import get_disabled_reason
from turntape.store.bucket import Bucket, get_configured_bucket
from turntape.store.deliveries import count_undelivered
from turntape.store.files import create_write_error, list_session_files
from turntape.store.recordings import get_upload_spool_directory
from turntape.store.schema import conversation
from turntape.tracing.endpoint import RequestRejectedError
from turntape.turns.prices import PriceTable

_MIN_FREE_BYTES = 1e9


def check_settings(settings: Settings) -> str:
    """Validate the server settings and the price table, and describe the source of the settings."""
    settings.get_section(ServerSettings)
    PriceTable.from_settings(settings).raise_for_error()
    env_path = find_project_directory() / ".env"
    if env_path.is_file():
        return f"From the environment and {env_path}"
    return f"From the environment; there is no {env_path}"


def iter_project_checks(settings: Settings) -> NamedChecks:
    yield "Data directory", partial(_check_data_directory, settings.data_dir)
    yield "Database", partial(_check_database, settings)
    try:
        if bucket := get_configured_bucket(settings):
            yield "Recordings", partial(_check_bucket, bucket, settings.data_dir)
    except TurntapeError as error:
        yield "Recordings", create_failing_check(error)
    try:
        backends = BackendFactory(settings).create_configured()
    except TurntapeError as error:
        yield "Traces", create_failing_check(error)
        return
    if not backends:
        yield "Traces", lambda: Note(f"Off: {get_disabled_reason(settings)}.")
    for backend in backends:
        yield "Traces", partial(_check_backend, backend, settings)


def _check_data_directory(data_directory: Path) -> str:
    try:
        existing_directory = next(path for path in (data_directory, *data_directory.parents) if path.exists())
        tempfile.TemporaryFile(dir=existing_directory).close()
    except OSError as error:
        raise create_write_error(data_directory, error) from None
    free_bytes = shutil.disk_usage(existing_directory).free
    description = f"{data_directory}, with {free_bytes / 1e9:,.1f} GB free"
    if free_bytes < _MIN_FREE_BYTES:
        return Note(f"{description}. Free disk space for recordings.")
    return description


def _check_database(settings: Settings) -> str:
    store = open_existing_store(settings)
    if store is None:
        return "None yet. The first recorded call creates it."
    try:
        with store.write() as connection:
            # Matches no row, but requires write permission.
            connection.execute(conversation.delete().filter_by(session_id=None))
            call_count = connection.scalar(select(func.count()).select_from(conversation))
    except UnavailableError as error:
        if store.is_sqlite:
            hint = "Check its permissions, and that no process holds its lock."
        else:
            hint = "Check TURNTAPE_DATABASE_URL."
        raise TurntapeError(f"{error} {hint}") from None
    noun = "call" if call_count == 1 else "calls"
    return f"{store.location}, with {call_count:,} {noun}"


def _check_bucket(bucket: Bucket, data_directory: Path) -> str:
    bucket.check()
    if pending_count := len(list(list_session_files(get_upload_spool_directory(data_directory)))):
        return Note(
            f"{bucket.location}. Still on this disk, until a running bot uploads them: {pending_count:,}."
        )
    return bucket.location


def _check_backend(backend: Backend, settings: Settings) -> str:
    try:
        project = backend.check()
    except UnavailableError as error:
        raise TurntapeError(f"{error} Check the URL, the network, and that the service is running.") from None
    except RequestRejectedError as error:
        return Note(f"{error} It may only reject requests with no spans: make a call to confirm.")
    description = backend.exporter.endpoint.where
    if isinstance(project, str):
        description += f", project {project}"
    if undelivered_count := _count_undelivered_turns(backend, settings):
        return Note(
            f"{description}. Stored turns not there: {undelivered_count:,}. "
            f"Send them with `turntape export --to {backend.name}`."
        )
    return description


def _count_undelivered_turns(backend: Backend, settings: Settings) -> int:
    with suppress(TurntapeError):  # The database check reports it.
        if store := open_existing_store(settings):
            with store.read() as connection:
                return count_undelivered(connection, backend.name, backend.min_call_started_at)
    return 0
