"""The job behind `turntape copy`: a SQLite store's rows to PostgreSQL, and its recordings to the bucket."""

from pathlib import Path
from typing import TYPE_CHECKING

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.jobs.common import ProgressCallback, SpoolIngester
from turntape.store.bucket import Bucket, get_configured_bucket
from turntape.store.calls import has_call
from turntape.store.database import DATABASE_FILE_NAME, Store
from turntape.store.files import is_session_id, list_session_files
from turntape.turns.prices import PriceTable

if TYPE_CHECKING:
    from turntape.jobs.table_copy import CopyResult


class CopyJob:
    """Copies the SQLite store at `source_path`, or by default the project's, into `target`."""

    def __init__(
        self, settings: Settings, source_path: Path | None, target: Store, ingest_spool: SpoolIngester
    ) -> None:
        self.bucket = get_configured_bucket(settings)
        self._settings = settings
        self._source = _open_source(source_path or _get_default_source_path(settings))
        self._target = target
        self._ingest_spool = ingest_spool

    def copy_rows(self, progress: ProgressCallback) -> CopyResult:
        """Copy and verify all rows, in one transaction."""
        from turntape.jobs.table_copy import copy_tables  # Requires the optional psycopg.

        if not self._settings.database_url:  # Otherwise the proxy's spool belongs to that database.
            self._ingest_spool(self._source, PriceTable.from_settings(self._settings))
        return copy_tables(self._source, self._target, progress)

    def copy_recordings(self, bucket: Bucket, progress: ProgressCallback) -> int:
        """Upload the WAV files of copied calls that `bucket` lacks. Return the number uploaded."""
        recordings = [
            (session_id, path)
            for session_id, path in list_session_files(self._source.data_dir)
            if path.suffix == ".wav" and is_session_id(session_id)
        ]
        uploaded_count = 0
        for index, (session_id, path) in enumerate(recordings):
            progress(index, len(recordings))
            with self._target.read() as connection:
                is_copied = has_call(connection, session_id)
            if is_copied and bucket.get_size(session_id) is None:
                bucket.upload(session_id, path)
                if bucket.get_size(session_id) != path.stat().st_size:
                    raise TurntapeError(
                        f"The upload of {path} to {bucket.location} is incomplete. Keep the file."
                    )
                uploaded_count += 1
        return uploaded_count


def _get_default_source_path(settings: Settings) -> Path:
    store = Store.from_settings(settings)
    return Path(store.location) if store.is_sqlite else store.data_dir / DATABASE_FILE_NAME


def _open_source(path: Path) -> Store:
    path = path.resolve()
    if path.is_dir():
        path /= DATABASE_FILE_NAME
    if not path.is_file():
        raise TurntapeError(f"There is no {path}. Name the SQLite file with --from.")
    return Store.open(f"sqlite:///{path}", path.parent)
