"""Session lists, session id lookup, and the LLM and tool calls of a turn."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import islice
from typing import Any, NamedTuple, cast

from sqlalchemy import Connection, func, select

from turntape.analysis.anomalies import Thresholds, count_anomalous_turns
from turntape.analysis.filters import Filter
from turntape.analysis.numeric import to_optional_int
from turntape.analysis.results import NotFoundError, Page, Session
from turntape.analysis.series import load_series
from turntape.analysis.summaries import split_batches
from turntape.analysis.turns import row_to_dict
from turntape.core.errors import TurntapeError
from turntape.core.messages import Node, sanitize_json
from turntape.store.liveness import is_live
from turntape.store.llm import load_context_and_reply
from turntape.store.rows import ToolCallRow
from turntape.store.schema import conversation, conversation_tag, llm_call, session_summary, tool_call

_MAX_IN_CLAUSE_IDS = 2000
_MAX_ID_LENGTH = 130
_summary = session_summary.c
_summary_with_call = session_summary.join(conversation, conversation.c.session_id == _summary.session_id)
_SORT_ORDERS: dict[str, Any] = {
    "newest": _summary.started_at.desc(),
    "oldest": _summary.started_at,
    "worst": _summary.worst_s.desc().nulls_last(),
    "cost": _summary.cost_usd.desc().nulls_last(),
    "turns": _summary.turn_count.desc(),
}
# The fields of `Session` that are columns. Where both tables have one, the summary's is used.
_SESSION_COLUMNS = [
    column
    for field in fields(Session)
    if (column := _summary.get(field.name, conversation.c.get(field.name))) is not None
]


class SessionListRow(NamedTuple):
    """A call with the columns that Pipecat's evals course lists."""

    session_id: str
    first_turn_at: float
    turn_count: int
    p50_s: float | None
    p95_s: float | None


def list_sessions(connection: Connection, session_filter: Filter) -> list[SessionListRow]:
    """Return every matching call that has turns, oldest first."""
    conditions = session_filter.build_conditions()
    query = (
        select(*(_summary[name] for name in SessionListRow._fields))
        .select_from(_summary_with_call if conditions else session_summary)
        .where(_summary.turn_count > 0, *conditions)
        .order_by("first_turn_at", "session_id")
    )
    return list(map(SessionListRow._make, connection.execute(query).all()))


def load_session_page(
    connection: Connection,
    selection: Filter | set[str],
    thresholds: Thresholds,
    sort: str,
    limit: int,
    offset: int,
) -> Page[Session]:
    """Return a page of the calls in `selection`, which is a filter or a set of session ids."""
    if sort not in _SORT_ORDERS:
        raise TurntapeError(f"Invalid sort {sort!r}. Use one of: {', '.join(_SORT_ORDERS)}.")
    query = select(_summary.session_id).order_by(_SORT_ORDERS[sort], _summary.session_id)
    if isinstance(selection, set):
        if len(selection) <= _MAX_IN_CLAUSE_IDS:
            query = query.where(_summary.session_id.in_(selection))
        with connection.scalars(query) as sorted_ids:
            session_ids = list(islice(filter(selection.__contains__, sorted_ids), offset, offset + limit))
        total = len(selection)
    else:
        conditions = selection.build_conditions()
        query = query.select_from(_summary_with_call if conditions else session_summary).where(*conditions)
        session_ids = list(connection.scalars(query.limit(limit).offset(offset)))
        total = connection.scalar(select(func.count()).select_from(conversation).where(*conditions)) or 0
    sessions = []
    for batch in split_batches(session_ids):
        sessions += load_sessions(connection, batch, thresholds)
    return Page(sessions, total, offset, limit)


def load_sessions(
    connection: Connection, session_ids: Sequence[str], thresholds: Thresholds
) -> list[Session]:
    """Return the sessions that exist, in the order of `session_ids`."""
    is_selected = _summary.session_id.in_(session_ids)
    series = load_series(connection, is_selected)
    anomalous_turn_counts = count_anomalous_turns(series, thresholds)
    tags = load_tags(connection, session_ids)
    live_column = is_live(include_abandoned=True).label("live")
    query = select(*_SESSION_COLUMNS, live_column).select_from(_summary_with_call).where(is_selected)
    sessions = {}
    for row in connection.execute(query):
        (index,) = series.find_sessions([row.session_id])
        totals = {name: column[index] for name, column in series.sessions.items()}
        sessions[row.session_id] = Session(
            **row._asdict(),
            input_tokens=to_optional_int(totals["input_tokens"]),
            cached_tokens=to_optional_int(totals["cached_tokens"]),
            output_tokens=to_optional_int(totals["output_tokens"]),
            duration_s=float(totals["duration_s"]),
            interruptions=to_optional_int(totals["interrupted"]) or 0,
            anomalous_turns=int(anomalous_turn_counts[index]),
            cost_estimated=bool(totals["cost_estimated"] > 0),
            unpriced_turns=to_optional_int(totals["unpriced"]) or 0,
            tags=tags[row.session_id],
        )
    return [sessions[session_id] for session_id in session_ids if session_id in sessions]


def load_tags(connection: Connection, session_ids: Sequence[str]) -> dict[str, list[str]]:
    """Return the sorted tags of each of `session_ids`."""
    tags: dict[str, list[str]] = {session_id: [] for session_id in session_ids}
    rows = connection.execute(select(conversation_tag).where(conversation_tag.c.session_id.in_(session_ids)))
    for row in sorted(rows, key=lambda row: row.tag):
        tags[row.session_id].append(row.tag)
    return tags


def create_session_not_found_error(session_id: str) -> NotFoundError:
    return NotFoundError(
        f"There is no session {session_id[:_MAX_ID_LENGTH]!r}. `turntape sessions` lists them."
    )


def resolve_session_id(connection: Connection, text: str) -> str:
    """Return the session id for `text`: a complete id, `last`, or a unique prefix or suffix."""
    text = str(sanitize_json(text.strip()))
    id_column = conversation.c.session_id
    if connection.scalar(select(id_column).where(id_column == text)):
        return text
    newest_first = select(id_column).order_by(conversation.c.started_at.desc())
    matches: Sequence[str] = []
    if text.lower() in ("last", "latest"):
        matches = connection.scalars(newest_first.limit(1)).all()
    elif 0 < len(text) < _MAX_ID_LENGTH:
        is_match = id_column.startswith(text, autoescape=True) | id_column.endswith(text, autoescape=True)
        matches = connection.scalars(newest_first.where(is_match).limit(3)).all()
    if len(matches) > 1:
        examples = ", ".join(matches)
        raise NotFoundError(f"{text!r} matches several sessions, such as {examples}. Give more of the id.")
    if not matches:
        raise create_session_not_found_error(text)
    return str(matches[0])


def load_llm_calls(connection: Connection, session_id: str, turn_number: int) -> list[dict[str, Any]]:
    """Return a turn's `llm_call` rows, each with its `reply` and its `context` messages."""
    query = select(llm_call).filter_by(session_id=session_id, turn_number=turn_number).order_by("started_at")
    calls = [row_to_dict(row) for row in connection.execute(query)]
    for call in calls:
        context, reply = load_context_and_reply(connection, call["context_hash"], call["reply_hash"])
        call["reply"] = _node_to_dict(reply) if reply else None
        call["context"] = [_node_to_dict(node) for node in context]
    return calls


def _node_to_dict(node: Node) -> dict[str, Any]:
    message = node.message
    return {"hash": node.hash, "role": message.role, "text": message.text, "content": list(message.content)}


def load_tool_calls(
    connection: Connection, session_ids: Sequence[str]
) -> dict[tuple[str, int], list[ToolCallRow]]:
    """Return the tool calls of `session_ids`, keyed by session id and turn number."""
    tool_calls: dict[tuple[str, int], list[ToolCallRow]] = {}
    query = select(tool_call).where(tool_call.c.session_id.in_(session_ids)).order_by(*tool_call.primary_key)
    for row in connection.execute(query):
        key = (row.session_id, row.turn_number)
        tool_calls.setdefault(key, []).append(cast(ToolCallRow, row_to_dict(row)))
    return tool_calls
