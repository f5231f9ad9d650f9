"""The on-disk event log of a live call, from which the call is recovered after a crash."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import orjson

from turntape.core import events as ev
from turntape.store.files import FileOwnerLock, JsonLinesFile, get_session_file_path, make_private_directory

JOURNAL_DIRECTORY_NAME = "live"


def get_journal_path(data_dir: Path, session_id: str) -> Path:
    return get_session_file_path(data_dir / JOURNAL_DIRECTORY_NAME, "{}.jsonl", session_id)


def list_journal_session_ids(data_dir: Path) -> list[str]:
    """Return the sorted ids of the sessions that have a journal."""
    return sorted(path.stem for path in (data_dir / JOURNAL_DIRECTORY_NAME).glob("*.jsonl"))


class Journal:
    """One call's journal. The constructor locks it, or raises `TimeoutError` if a process owns it."""

    def __init__(self, data_dir: Path, session_id: str) -> None:
        self._path = get_journal_path(data_dir, session_id)
        make_private_directory(data_dir)
        self._lock = FileOwnerLock(self._path)
        self._file: JsonLinesFile | None = None

    def append(self, events: Iterable[ev.Event]) -> None:
        if self._file is None:
            self._file = JsonLinesFile(self._path)
        self._file.append(map(ev.serialize_event, events))

    def read(self) -> list[ev.Event]:
        if not self._path.exists():
            return []
        events = []
        for line in self._path.read_bytes().splitlines():
            with suppress(orjson.JSONDecodeError):  # A crash can truncate the last line.
                events.append(ev.parse_event(orjson.loads(line)))
        return events

    def close(self, *, keep: bool) -> None:
        """Release the lock. Unless `keep` is true, delete the file first."""
        with self._lock:
            if self._file:
                self._file.close()
            if not keep:
                self._path.unlink(missing_ok=True)
