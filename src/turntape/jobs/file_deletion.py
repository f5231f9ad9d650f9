"""Lists and deletes the files of calls in this host's data directory."""

from collections.abc import Collection
from contextlib import suppress
from itertools import batched
from pathlib import Path

from turntape.core.errors import UnavailableError, logger
from turntape.jobs.common import MAX_IDS_PER_QUERY
from turntape.store import journal
from turntape.store.database import Store
from turntape.store.files import FileOwnerLock, list_session_files
from turntape.store.recordings import get_upload_spool_directory
from turntape.store.spool import Spool
from turntape.store.tombstones import has_tombstones, load_tombstone_times

type SessionFile = tuple[str, Path]  # The session id and the path.


def list_all_session_files(data_dir: Path) -> list[SessionFile]:
    """Return every WAV file, JSON Lines file and journal under `data_dir`."""
    journals = ((path.stem, path) for path in (data_dir / journal.JOURNAL_DIRECTORY_NAME).glob("*.jsonl"))
    return [
        *list_session_files(data_dir),
        *list_session_files(get_upload_spool_directory(data_dir)),
        *journals,
    ]


def is_locked_journal(path: Path) -> bool:
    """Return whether `path` is a journal that a running process has open."""
    if path.parent.name != journal.JOURNAL_DIRECTORY_NAME:
        return False
    try:
        with FileOwnerLock(path):
            return False
    except TimeoutError:
        return True


def delete_session_file(path: Path, lock_timeout_s: float = 0) -> None:
    """Delete `path` while holding its lock. Raises `UnavailableError` if that fails."""
    try:
        with FileOwnerLock(path, lock_timeout_s):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UnavailableError(f"Could not remove {path} ({error.strerror or 'it is in use'}).") from error


def delete_tombstoned_files(store: Store) -> None:
    """Delete the files of calls that another host, or an interrupted run, has deleted from the database."""
    with store.read() as connection:
        if not has_tombstones(connection):
            return
    for batch in batched(list_all_session_files(store.data_dir), MAX_IDS_PER_QUERY, strict=False):
        with store.read() as connection:
            deleted_at = load_tombstone_times(connection, (session_id for session_id, _ in batch))
        for session_id, path in batch:
            try:
                if session_id in deleted_at and path.stat().st_mtime <= deleted_at[session_id]:
                    delete_session_file(path)
            except FileNotFoundError:
                continue
            except UnavailableError as error:
                logger.warning("%s Its call has been deleted.", error)


def delete_damaged_spool_files(data_dir: Path, session_ids: Collection[str], before: float | None) -> None:
    """Delete the proxy's truncated spool files that mention `session_ids` or are older than `before`.

    They will never be ingested, but they still contain message text.
    """
    directory = Spool(data_dir).folder
    for path in (*directory.glob("*.damaged"), *directory.glob("*.partial")):
        with suppress(FileNotFoundError):  # A running proxy has just finished writing it.
            content = path.read_bytes()
            is_expired = path.stat().st_mtime < (before or 0)
            if is_expired or any(f'"{session_id}"'.encode() in content for session_id in session_ids):
                path.unlink()
