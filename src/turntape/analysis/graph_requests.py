"""The request log: every LLM call, and the proxy's requests to paths that are not LLM APIs."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, select

from turntape.analysis.results import NotFoundError
from turntape.core.messages import Block, Message, Node
from turntape.store import Store
from turntape.store.llm import load_context_and_reply
from turntape.store.raw import RawCall
from turntape.store.schema import llm_call, message, raw_call

MAX_PREVIEW_LENGTH = 400
_MAX_STORAGE_DELAY_S = 1800  # A request is stored when it ends, up to this long after its start.
_call = llm_call.c
_raw = raw_call.c


@dataclass(frozen=True, slots=True, kw_only=True)
class LoggedRequest:
    """One entry of the request log."""

    id: str
    started_at: float
    provider: str
    outcome: str
    session_id: str | None = None
    turn_number: int | None = None
    app: str | None = None
    environment: str | None = None
    model: str | None = None
    error: str | None = None
    stop_reason: str | None = None
    first_token_s: float | None = None
    duration_s: float | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    estimated: bool | None = None
    context_hash: str | None = None
    reply_hash: str | None = None
    asked: str | None = None  # A preview of the last message sent.
    replied: str | None = None  # A preview of the reply.
    # From the last HTTP attempt. None if the request did not pass through the proxy.
    method: str | None = None
    path: str | None = None
    status: int | None = None


@dataclass(frozen=True, slots=True)
class RequestDetail:
    summary: LoggedRequest
    context: list[Node]
    reply: Node | None
    attempts: list[RawCall]


_CALL_COLUMNS = [_call[field.name] for field in fields(LoggedRequest) if field.name in _call]
_HTTP_COLUMNS = (_raw.id, _raw.call_id, _raw.method, _raw.path, _raw.status)


def format_message_text(chat_message: Message) -> str:
    """Format all content blocks as text. Thinking blocks appear only if there are no others."""
    blocks = [block for block in chat_message.content if block["type"] != "thinking"] or chat_message.content
    return "\n".join(map(_format_block, blocks))


def _format_block(block: Block) -> str:
    match block["type"]:
        case "text" | "tool_result":
            return str(block["text"])
        case "tool_call":
            return f"{block['name']}({json.dumps(block['arguments'], ensure_ascii=False)})"
    return f"[{block['type']}] {block.get('thinking', '')}".strip()


def list_logged_requests(
    store: Store,
    *,
    limit: int = 50,
    before: float | None = None,
    since: float | None = None,
    session_id: str | None = None,
    turn_number: int | None = None,
    app: str | None = None,
    model: str | None = None,
    outcome: str | None = None,
) -> list[LoggedRequest]:
    """Return matching requests, newest first. For the next page, pass the last `started_at` as `before`."""

    def build_common_conditions(columns: Any, tags_column: Any) -> list[ColumnElement[bool]]:
        conditions = []
        if before is not None:
            conditions.append(columns.started_at < before)
        if since is not None:
            conditions.append(columns.started_at >= since)
        if session_id:
            conditions.append(columns.session_id == session_id)
        if app:
            conditions.append(tags_column["app"].as_string() == app)
        return conditions

    llm_only_filters = {"turn_number": turn_number, "model": model, "outcome": outcome}
    llm_conditions = build_common_conditions(_call, _call.bucket)
    llm_conditions += [_call[name] == value for name, value in llm_only_filters.items() if value is not None]
    with store.read() as connection:
        results = load_llm_requests(connection, llm_conditions, limit)
        if not any(llm_only_filters.values()):
            raw_conditions = build_common_conditions(_raw, _raw.tags)
            if results and len(results) == limit:
                # A full page bounds the time range, which avoids a scan of every raw call.
                raw_conditions.append(_raw.started_at >= results[-1].started_at)
            results += _load_non_llm_requests(connection, raw_conditions, limit)
    return sorted(results, key=lambda logged: logged.started_at, reverse=True)[:limit]


def follow_logged_requests(
    store: Store, limit: int, pause_s: float = 0.5, **filters: Any
) -> Iterator[list[LoggedRequest]]:
    """Yield the last `limit` requests, then the new ones every `pause_s`. Each batch is oldest first."""
    seen_ids: set[str] | None = None
    while True:
        start_times = _load_recent_start_times(store)
        if seen_ids is None:
            batch = list_logged_requests(store, limit=limit, **filters)
        elif new_ids := start_times.keys() - seen_ids:
            since = min(start_times[request_id] for request_id in new_ids)
            candidates = list_logged_requests(store, limit=len(start_times), since=since, **filters)
            batch = [logged for logged in candidates if logged.id in new_ids]
        else:
            batch = []
        seen_ids = start_times.keys() | {logged.id for logged in batch}
        yield batch[::-1]
        time.sleep(pause_s)


def _load_recent_start_times(store: Store) -> dict[str, float]:
    """Return `started_at` by id for the requests that may have been stored recently."""
    since = time.time() - _MAX_STORAGE_DELAY_S
    llm_query = select(_call.id, _call.started_at).where(_call.started_at >= since)
    non_llm_query = select(_raw.id, _raw.started_at).where(_raw.started_at >= since, _raw.api.is_(None))
    with store.read() as connection:
        return {row.id: row.started_at for row in connection.execute(llm_query.union_all(non_llm_query))}


def load_request_detail(store: Store, request_id: str) -> RequestDetail:
    """Return a request with its messages and HTTP attempts. Raises `NotFoundError` if it does not exist."""
    with store.read() as connection:
        matches = load_llm_requests(connection, [_call.id == request_id], 1)
        if not matches:
            matches = _load_non_llm_requests(connection, [_raw.id == request_id], 1)
        if not matches:
            raise NotFoundError(
                f"There is no request {request_id[:80]!r}. `turntape log --json` lists their ids."
            )
        summary = matches[0]
        context, reply = load_context_and_reply(connection, summary.context_hash, summary.reply_hash)
        attempt_query = select(raw_call).where((_raw.call_id == request_id) | (_raw.id == request_id))
        rows = connection.execute(attempt_query.order_by(_raw.started_at))
        return RequestDetail(summary, context, reply, [RawCall.from_row(row) for row in rows])


def load_llm_requests(
    connection: Connection, conditions: Sequence[ColumnElement[bool]], limit: int
) -> list[LoggedRequest]:
    """Return the newest `limit` rows of `llm_call` that meet `conditions`."""
    query = select(*_CALL_COLUMNS, _call.bucket).where(*conditions).order_by(_call.started_at.desc())
    query = query.limit(limit)
    rows = connection.execute(query).all()
    page = query.subquery()
    hashes = select(page.c.context_hash).union(select(page.c.reply_hash))
    previews = {
        row.hash: format_message_text(Message(row.role, tuple(row.content)))[:MAX_PREVIEW_LENGTH]
        for row in connection.execute(select(message).where(message.c.hash.in_(hashes)))
    }
    attempt_query = (
        select(*_HTTP_COLUMNS).where(_raw.call_id.in_(select(page.c.id))).order_by(_raw.started_at)
    )
    last_attempts = {row.call_id: _get_http_fields(row) for row in connection.execute(attempt_query)}
    return [
        LoggedRequest(
            **{column.name: value for column, value in zip(_CALL_COLUMNS, row, strict=False)},
            **_get_tag_fields(row.bucket),
            **last_attempts.get(row.id, {}),
            asked=previews.get(row.context_hash),
            replied=previews.get(row.reply_hash),
        )
        for row in rows
    ]


def _load_non_llm_requests(
    connection: Connection, conditions: Sequence[ColumnElement[bool]], limit: int
) -> list[LoggedRequest]:
    columns = _raw["started_at", "provider", "session_id", "tags", "duration_s", "ending", "problem"]
    query = select(*_HTTP_COLUMNS, *columns).where(_raw.api.is_(None), *conditions)
    return [
        LoggedRequest(
            id=row.id,
            started_at=row.started_at,
            provider=row.provider,
            outcome=_get_outcome(row),
            session_id=row.session_id,
            error=row.problem,
            duration_s=row.duration_s,
            **_get_tag_fields(row.tags),
            **_get_http_fields(row),
        )
        for row in connection.execute(query.order_by(_raw.started_at.desc()).limit(limit))
    ]


def _get_outcome(row: Row[*tuple[Any, ...]]) -> str:
    if row.ending == "disconnected":
        return "cancelled"
    return "ok" if row.ending == "complete" and row.status < 400 else "error"


def _get_http_fields(row: Row[*tuple[Any, ...]]) -> dict[str, Any]:
    return {"method": row.method, "path": row.path, "status": row.status}


def _get_tag_fields(tags: dict[str, Any] | None) -> dict[str, Any]:
    tags = tags or {}
    return {"app": tags.get("app"), "environment": tags.get("environment")}
