"""Queries on the message graph: hash lookup, history, branches and the checked-out message."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, exists, func, select

from turntape.analysis.graph_requests import (
    LoggedRequest,
    RequestDetail,
    follow_logged_requests,
    format_message_text,
    list_logged_requests,
    load_llm_requests,
    load_request_detail,
)
from turntape.analysis.results import NotFoundError
from turntape.core.errors import TurntapeError
from turntape.core.messages import Message, Node
from turntape.store import Store
from turntape.store.files import make_private_directory, open_private_file
from turntape.store.llm import load_chain
from turntape.store.schema import llm_call, message

__all__ = [
    "SHORT_HASH_LENGTH",
    "HistoryStep",
    "LoggedRequest",
    "RequestDetail",
    "TreeRow",
    "follow_logged_requests",
    "format_message_text",
    "get_checked_out_hash",
    "list_conversations",
    "list_logged_requests",
    "load_history",
    "load_history_steps",
    "load_request_detail",
    "load_session_tree",
    "load_tree",
    "resolve_hash",
    "set_checked_out_hash",
]

SHORT_HASH_LENGTH = 10  # The number of characters of a hash that are displayed.
MAX_BRANCHES = 12  # Per message. A bot's greeting has one branch for every call.
MAX_TREE_ROWS = 500
_CHECKOUT_FILE_NAME = "set_checked_out_hash"
_GUIDE_WIDTH = 3
_message = message.c
_call = llm_call.c
_MessageRow = Row[*tuple[Any, ...]]


@dataclass(frozen=True, slots=True)
class TreeRow:
    """One message of a rendered tree."""

    hash: str
    parent_hash: str | None
    role: str
    text: str  # Includes tool calls and other content blocks, formatted as text.
    created_at: float
    models: tuple[str, ...]  # The models that generated it. Empty if a client wrote it.
    indent: int  # Increases only at a fork.
    guide: str  # The box-drawing prefix of the row.
    on_path: bool  # It is the requested message or one of its ancestors.
    hidden_branches: int


@dataclass(frozen=True, slots=True)
class HistoryStep:
    """One message of a history, with the latest request that generated it."""

    node: Node
    request: LoggedRequest | None
    tools: Sequence[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class _LayoutItem:
    row: _MessageRow
    guide: str
    child_margin: str


def resolve_hash(store: Store, prefix: str) -> str:
    """Return the hash of the only message that starts with `prefix`."""
    prefix = prefix.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{1,64}", prefix):
        raise NotFoundError(f"{prefix[:80]!r} is not a message's hash. `turntape log` lists them.")
    has_prefix = _message.hash.between(prefix.ljust(64, "0"), prefix.ljust(64, "f"))
    query = select(_message.hash).where(has_prefix).order_by(_message.hash).limit(4)
    with store.read() as connection:
        matches: Sequence[str] = connection.scalars(query).all()
    if not matches:
        raise NotFoundError(f"No message's hash begins with {prefix}. `turntape log` lists them.")
    if len(matches) > 1:
        examples = ", ".join(match[: len(prefix) + SHORT_HASH_LENGTH] for match in matches)
        raise TurntapeError(f"Several hashes begin with {prefix}, such as {examples}. Use a longer prefix.")
    return matches[0]


def load_history(store: Store, prefix: str) -> list[Node]:
    """Return the message whose hash starts with `prefix` and its ancestors, from the root."""
    head_hash = resolve_hash(store, prefix)
    with store.read() as connection:
        return load_chain(connection, head_hash)


def load_history_steps(store: Store, prefix: str) -> list[HistoryStep]:
    """Return a message's history, with the request that generated each reply."""
    nodes = load_history(store, prefix)
    reply_hashes = [node.hash for node in nodes if node.message.role == "assistant"]
    recency = func.row_number().over(partition_by=_call.reply_hash, order_by=_call.started_at.desc())
    ranked = select(_call.id, recency.label("recency")).where(_call.reply_hash.in_(reply_hashes)).subquery()
    is_latest = _call.id.in_(select(ranked.c.id).where(ranked.c.recency == 1))
    with store.read() as connection:
        logged_requests = load_llm_requests(connection, [is_latest], len(reply_hashes))
        tool_rows = connection.execute(select(_call.reply_hash, _call.tools).where(is_latest))
        tools_by_reply = {row.reply_hash: row.tools for row in tool_rows}
    request_by_reply = {logged.reply_hash: logged for logged in logged_requests}
    return [
        HistoryStep(node, request_by_reply.get(node.hash), tools_by_reply.get(node.hash) or ())
        for node in nodes
    ]


def list_conversations(store: Store, limit: int = 20) -> list[LoggedRequest]:
    """Return the newest request of each branch whose reply is a leaf of the graph, newest first."""
    is_leaf = [_call.reply_hash.is_not(None), ~exists().where(_message.parent_hash == _call.reply_hash)]
    request_by_reply: dict[str | None, LoggedRequest] = {}
    with store.read() as connection:
        for logged in load_llm_requests(connection, is_leaf, limit):
            request_by_reply.setdefault(logged.reply_hash, logged)
    return list(request_by_reply.values())


def set_checked_out_hash(store: Store, prefix: str | None) -> str | None:
    """Set the message that chats continue from, and return its hash. A `prefix` of None clears it."""
    path = store.data_dir / _CHECKOUT_FILE_NAME
    if prefix is None:
        path.unlink(missing_ok=True)
        return None
    head_hash = resolve_hash(store, prefix)
    make_private_directory(store.data_dir)
    with open_private_file(path, "wb") as file:
        file.write(head_hash.encode())
    return head_hash


def get_checked_out_hash(store: Store) -> str | None:
    """Return the hash of the checked-out message, or None if there is none or it has been deleted."""
    try:
        return resolve_hash(store, (store.data_dir / _CHECKOUT_FILE_NAME).read_text("utf-8-sig", "replace"))
    except FileNotFoundError, NotFoundError:
        return None


def load_tree(store: Store, prefix: str, limit: int = MAX_TREE_ROWS) -> list[TreeRow]:
    """Return a message's history with up to `limit` messages of its branches.

    Conversations that share only the system prompt are excluded.
    """
    path = [node.hash for node in load_history(store, prefix)]
    with store.read() as connection:
        rows = {row.hash: row for row in connection.execute(select(message).where(_message.hash.in_(path)))}
        is_prompt = [rows[message_hash].role in ("system", "developer") for message_hash in path]
        frontier = path[-1:] if all(is_prompt) else path[is_prompt.index(False) :]
        remaining_count = limit
        child_counts: dict[str, int] = {}
        while frontier:
            children = _load_children(connection, frontier)
            child_counts |= {row.parent_hash: row.sibling_count for row in children}
            new_rows = [row for row in children if row.hash not in rows][:remaining_count]
            rows |= {row.hash: row for row in new_rows}
            frontier = [row.hash for row in new_rows]
            remaining_count -= len(new_rows)
        return _build_tree_rows(connection, rows, set(path), child_counts)


def load_session_tree(store: Store, session_id: str, limit: int = MAX_TREE_ROWS) -> list[TreeRow]:
    """Return the tree of the messages of a session's newest `limit` requests."""
    head_hashes = (
        select(func.coalesce(_call.reply_hash, _call.context_hash))
        .where(_call.session_id == session_id)
        .order_by(_call.started_at.desc())
        .limit(limit)
    )
    edges = select(_message.hash, _message.parent_hash)
    ancestors = edges.where(_message.hash.in_(head_hashes)).cte(recursive=True)
    ancestors = ancestors.union(edges.where(_message.hash == ancestors.c.parent_hash))
    with store.read() as connection:
        rows = connection.execute(select(message).where(_message.hash.in_(select(ancestors.c.hash))))
        return _build_tree_rows(connection, {row.hash: row for row in rows}, path=(), child_counts={})


def _load_children(connection: Connection, parent_hashes: Sequence[str]) -> Sequence[_MessageRow]:
    """Return the newest `MAX_BRANCHES` children of each parent, each with its `sibling_count`."""
    recency = func.row_number().over(partition_by=_message.parent_hash, order_by=_message.created_at.desc())
    sibling_count = func.count().over(partition_by=_message.parent_hash)
    ranked = (
        select(_message.hash, recency.label("recency"), sibling_count.label("sibling_count"))
        .where(_message.parent_hash.in_(parent_hashes))
        .subquery()
    )
    query = select(message, ranked.c.sibling_count).join(ranked, ranked.c.hash == _message.hash)
    return connection.execute(query.where(ranked.c.recency <= MAX_BRANCHES)).all()


def _build_tree_rows(
    connection: Connection, rows: dict[str, _MessageRow], path: Collection[str], child_counts: dict[str, int]
) -> list[TreeRow]:
    models_by_reply = defaultdict(list)
    model_query = (
        select(_call.reply_hash, _call.model)
        .where(_call.reply_hash.in_(rows), _call.model.is_not(None))
        .distinct()
        .order_by(_call.model)
    )
    for reply_hash, model in connection.execute(model_query):
        models_by_reply[reply_hash].append(model)
    children: dict[str | None, list[_MessageRow]] = defaultdict(list)
    for row in sorted(rows.values(), key=lambda row: (row.created_at, row.hash)):
        children[row.parent_hash].append(row)
    return [
        TreeRow(
            hash=row.hash,
            parent_hash=row.parent_hash,
            role=row.role,
            text=format_message_text(Message(row.role, tuple(row.content))),
            created_at=row.created_at,
            models=tuple(models_by_reply[row.hash]),
            indent=len(guide) // _GUIDE_WIDTH,
            guide=guide,
            on_path=row.hash in path,
            hidden_branches=max(0, child_counts.get(row.hash, 0) - len(children[row.hash])),
        )
        for row, guide in _walk_depth_first(children)
    ]


def _walk_depth_first(children: dict[str | None, list[_MessageRow]]) -> Iterator[tuple[_MessageRow, str]]:
    """Yield each row with its guide. Iterative, because a chain can exceed Python's recursion limit."""
    stack = _lay_out_siblings(children[None], "")[::-1]
    while stack:
        item = stack.pop()
        yield item.row, item.guide
        stack += reversed(_lay_out_siblings(children[item.row.hash], item.child_margin))


def _lay_out_siblings(rows: list[_MessageRow], margin: str) -> list[_LayoutItem]:
    if len(rows) < 2:
        return [_LayoutItem(row, margin, margin) for row in rows]
    items = [_LayoutItem(row, f"{margin}├─ ", f"{margin}│  ") for row in rows[:-1]]
    return [*items, _LayoutItem(rows[-1], f"{margin}└─ ", f"{margin}   ")]
