"""Batched reading of complete calls, for operations that visit every turn with bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select

from turntape.analysis import Analysis
from turntape.analysis.filters import Filter
from turntape.analysis.results import TurnWithToolCalls
from turntape.analysis.sessions import load_tags, load_tool_calls
from turntape.analysis.summaries import split_batches
from turntape.analysis.turns import load_turns, row_to_dict
from turntape.store.schema import conversation

_BATCH_SIZE = 50


@dataclass(frozen=True)
class StoredCall:
    session_id: str
    row: dict[str, Any]  # The columns of `conversation`, and `tags`.
    turns: list[TurnWithToolCalls]


def read_calls(analysis: Analysis, session_filter: Filter, progress_label: str) -> Iterator[list[StoredCall]]:
    """Yield the calls that match `session_filter` in batches, oldest first."""
    batches = split_batches(analysis.session_ids(session_filter), _BATCH_SIZE)
    for session_ids in analysis.progress(batches, progress_label):
        with analysis.store.read_snapshot() as connection:
            calls = _load_calls(connection, session_ids)
        yield calls


def _load_calls(connection: Connection, session_ids: Sequence[str]) -> list[StoredCall]:
    query = select(conversation).where(conversation.c.session_id.in_(session_ids))
    call_rows = {row.session_id: row_to_dict(row) for row in connection.execute(query)}
    tags = load_tags(connection, session_ids)
    turn_rows = load_turns(connection, session_ids)
    tool_calls = load_tool_calls(connection, session_ids)
    calls = []
    for session_id in session_ids:
        if session_id not in call_rows:  # Deleted since it was listed.
            continue
        turns: list[TurnWithToolCalls] = [
            {**turn, "tool_calls": tool_calls.get((session_id, turn["turn_number"]), [])}
            for turn in turn_rows[session_id]
        ]
        calls.append(StoredCall(session_id, call_rows[session_id] | {"tags": tags[session_id]}, turns))
    return calls
