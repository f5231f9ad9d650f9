"""A disk queue of raw calls. It holds them until they are stored, including during a database outage."""

import time
from collections.abc import Sequence
from pathlib import Path
from secrets import token_hex

import orjson

from turntape.store.files import make_private_directory, open_private_file
from turntape.store.raw import RawCall

SPOOL_DIRECTORY_NAME = "proxy-spool"
_BODY_KEYS = ("request_body", "response_body")


class Spool:
    """One file per batch. Each call is a JSON header line, with the sizes of the bodies, then the bodies."""

    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / SPOOL_DIRECTORY_NAME

    def write(self, calls: Sequence[RawCall]) -> None:
        """Write `calls` atomically as one file."""
        make_private_directory(self.folder.parent)
        make_private_directory(self.folder)
        parts: list[bytes] = []
        for call in calls:
            body_sizes = {"request_body": len(call.request_body), "response_body": len(call.response_body)}
            header = orjson.dumps(call.as_dict() | body_sizes)
            parts += (header, b"\n", call.request_body, call.response_body)
        partial_path = self.folder / f"{time.time_ns()}-{token_hex(4)}-{len(calls)}.partial"
        try:
            open_private_file(partial_path, "wb").close()
            partial_path.write_bytes(b"".join(parts))
            partial_path.rename(partial_path.with_suffix(".calls"))
        finally:
            partial_path.unlink(missing_ok=True)

    def files(self) -> list[Path]:
        """Return the complete files, oldest first."""
        return sorted(self.folder.glob("*.calls"))

    def count(self) -> int:
        """Return the number of spooled calls, from the file names."""
        return sum(int(path.stem.rpartition("-")[2]) for path in self.files())

    def remove_partial_files(self, older_than_s: float = 60) -> None:
        """Delete the files that a killed writer left. Their calls were never acknowledged to the relay."""
        cutoff_ns = time.time_ns() - older_than_s * 1e9
        for path in self.folder.glob("*.partial"):
            if int(path.name.partition("-")[0]) < cutoff_ns:
                path.unlink(missing_ok=True)


def read_spool_file(path: Path) -> list[RawCall]:
    """Return the calls in a spool file. Raises `ValueError` if it is corrupt."""
    calls = []
    with path.open("rb") as file:
        while line := file.readline():
            header = orjson.loads(line)
            try:
                bodies = {key: file.read(header[key]) for key in _BODY_KEYS}
                calls.append(RawCall.from_dict(header | bodies))
            except KeyError as error:
                raise ValueError(f"a header lacks the key {error}") from None
            if any(len(body) != header[key] for key, body in bodies.items()):
                raise ValueError("the file is truncated")
    if not calls:
        raise ValueError("the file is empty")
    return calls
