"""Files in the data directory. They contain transcripts and audio, so only their owner has access."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import orjson
from filelock import FileLock

from turntape.core.errors import TurntapeError, UnavailableError

_SESSION_ID_PATTERN = re.compile(r"\w[\w.@=+-]{0,127}", re.ASCII)


def is_session_id(text: str) -> bool:
    """True if `text` is a valid session id. Ids become file names, so their characters are restricted."""
    return bool(_SESSION_ID_PATTERN.fullmatch(text))


def get_session_file_path(directory: Path, name_template: str, session_id: str) -> Path:
    """Return `name_template`, formatted with the validated `session_id`, under `directory`."""
    if not is_session_id(session_id):
        raise TurntapeError(f"{session_id!r} is not a session id: use up to 128 letters, digits and _.@=+-")
    return directory / name_template.format(session_id)


def get_wav_path(data_dir: Path, session_id: str) -> Path:
    return get_session_file_path(data_dir, "conversation-{}.wav", session_id)


def get_jsonl_path(data_dir: Path, session_id: str) -> Path:
    return get_session_file_path(data_dir, "conversation-{}.jsonl", session_id)


def list_session_files(directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the session id and path of each WAV and JSON Lines file in `directory`."""
    for path in sorted(directory.glob("conversation-*")):
        if path.suffix in (".wav", ".jsonl"):
            yield path.stem.removeprefix("conversation-"), path


def make_private_directory(directory: Path) -> None:
    """Create `directory` with mode 0700 unless it exists."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise create_write_error(directory, error) from error


def open_private_file(path: Path, mode: str) -> IO[Any]:
    """Open a binary file with permissions 0600, unbuffered so that written data survives a crash."""
    try:
        return open(path, mode, buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise create_write_error(path.parent, error) from error


def create_write_error(directory: Path, error: OSError) -> UnavailableError:
    """Return the exception to raise when writing to `directory` fails with `error`."""
    return UnavailableError(
        f"Cannot write to {directory} ({error.strerror}). "
        "Fix that, or set TURNTAPE_DATA_DIR to another directory."
    )


def write_at(file: IO[bytes], offset: int, data: bytes) -> None:
    """Write all of `data` to an unbuffered `file`, starting at `offset`."""
    file.seek(offset)
    while data:  # A write to a nearly full disk can be partial.
        written_size = file.write(data)
        data = data[written_size:]


class FileOwnerLock:
    """An inter-process lock which shows that a running process owns `path`.

    The constructor acquires it, and raises `TimeoutError` if it is still held after `timeout_s`.
    """

    def __init__(self, path: Path, timeout_s: float = 0) -> None:
        make_private_directory(path.parent)
        self._lock = FileLock(path.with_suffix(".lock"), timeout_s, mode=0o600, thread_local=False)
        self._lock.acquire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # Windows cannot unlink a held lock file, and removes it on release.
            Path(self._lock.lock_file).unlink()
        self._lock.release()


class JsonLinesFile:
    """Writes a new JSON Lines file. A failed append can be retried, and leaves no partial line."""

    def __init__(self, path: Path) -> None:
        make_private_directory(path.parent)
        self._file = open_private_file(path, "wb")
        self._size = 0

    def append(self, values: Iterable[object]) -> None:
        lines = b"".join(orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE) for value in values)
        write_at(self._file, self._size, lines)
        self._size += len(lines)

    def close(self) -> None:
        self._file.truncate(self._size)
        self._file.close()
