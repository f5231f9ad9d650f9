"""Locates a call's WAV file: in the data directory, in the upload spool, or in the bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.store.bucket import get_configured_bucket
from turntape.store.files import get_wav_path

SPOOL_DIRECTORY_NAME = "upload"


def get_upload_spool_directory(data_dir: Path) -> Path:
    """Return the directory of the recordings that have not been uploaded yet."""
    return data_dir / SPOOL_DIRECTORY_NAME


@contextmanager
def open_wav(data_dir: Path, session_id: str, settings: Settings) -> Iterator[IO[bytes] | None]:
    """Open a call's recording as a seekable file, or yield None if it has none.

    A file leaves the spool only after its upload, so this search order cannot miss it.
    """
    if local_file := _open_local_wav(data_dir, session_id) or _open_local_wav(
        get_upload_spool_directory(data_dir), session_id
    ):
        with local_file:
            yield local_file
    elif (bucket := get_configured_bucket(settings)) and (size := bucket.get_size(session_id)):
        with bucket.open(session_id, size) as remote_file:
            yield remote_file
    else:
        yield None


def _open_local_wav(directory: Path, session_id: str) -> IO[bytes] | None:
    path = get_wav_path(directory, session_id)
    try:
        return path.open("rb")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise TurntapeError(f"Cannot read {path} ({error.strerror}).") from None
