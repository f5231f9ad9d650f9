"""Parses server-sent events from bytes, so that a chunk boundary cannot split a character."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from turntape.llm.types import Json, parse_json

DONE_DATA = b"[DONE]"
DONE: Json = {"type": "done"}  # The parsed form of `data: [DONE]`.
Events = Iterable[tuple[int, Json]]


@dataclass(slots=True)
class RawEvent:
    """An event whose data is not yet parsed."""

    end_offset: int  # The number of bytes in the stream up to the end of this event.
    type_lines: list[bytes]  # Its `event:` lines, with their line endings.
    data: bytes
    is_terminated: bool  # False if the stream ended before the event's blank line.


def split_events(chunks: Iterable[bytes]) -> Iterator[RawEvent]:
    """Yield each event that has data."""
    offset = 0
    type_lines: list[bytes] = []
    data_lines: list[bytes] = []
    for line in _split_lines(chunks):
        offset += len(line)
        if line.startswith(b"data:"):
            data_lines.append(line[5:])
        elif line.isspace():
            if data := b"".join(data_lines).strip():
                yield RawEvent(offset, type_lines, data, True)
            type_lines = []
            data_lines = []
        elif line.startswith(b"event:"):
            type_lines.append(line)
    if data := b"".join(data_lines).strip():  # Some servers omit the final blank line.
        yield RawEvent(offset, type_lines, data, False)


def parse_events(chunks: Iterable[bytes]) -> Iterator[tuple[int, Json]]:
    """Yield `(end_offset, JSON)` for each event.

    A truncated final event is skipped. Invalid JSON in any other event raises `ValueError`.
    """
    for event in split_events(chunks):
        try:
            value = DONE if event.data == DONE_DATA else parse_json(event.data)
        except ValueError:
            if event.is_terminated:
                raise
            return
        yield event.end_offset, value


def _split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    partial_line = b""
    for chunk in chunks:
        lines = (partial_line + chunk).splitlines(keepends=True)
        partial_line = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        yield from lines
    if partial_line:
        yield partial_line
