"""Storage of LLM calls and the message graph, as reported by the observer or the proxy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, literal, select

from turntape.core.messages import Message, Node
from turntape.store.database import MergePolicy, insert_new, upsert
from turntape.store.schema import llm_call, message
from turntape.turns.records import LlmCall

_LOOKBACK_NODE_COUNT = 16


@dataclass(frozen=True, slots=True)
class LlmCallReport:
    """An LLM call with its attribution. Only the observer knows `turn_number`."""

    call: LlmCall
    session_id: str | None
    turn_number: int | None = None
    bucket: Mapping[str, Any] | None = None


def build_llm_call_row(call: LlmCall) -> dict[str, Any]:
    """Return the `llm_call` columns that depend on neither the session nor the message graph."""
    usage = call.usage
    return {
        "id": call.id,
        "started_at": call.started_at,
        "provider": call.provider,
        "model": call.model,
        "response_model": call.response_model,
        "outcome": call.outcome,
        "stop_reason": call.stop_reason,
        "error": call.error,
        "first_token_s": call.first_token_s,
        "duration_s": call.duration_s,
        "cost_usd": call.cost_usd,
        "parameters": call.parameters,
        "input_tokens": usage.input_tokens if usage else None,
        "cached_tokens": usage.cached_tokens if usage else None,
        "cache_write_tokens": usage.cache_write_tokens if usage else None,
        "output_tokens": usage.output_tokens if usage else None,
        "reasoning_tokens": usage.reasoning_tokens if usage else None,
        "estimated": call.estimated if usage else None,
    }


def save_llm_call(
    connection: Connection,
    call: LlmCall,
    *,
    session_id: str | None,
    turn_number: int | None = None,
    bucket: Mapping[str, Any] | None = None,
) -> None:
    save_llm_calls(connection, [LlmCallReport(call, session_id, turn_number, bucket)])


def save_llm_calls(connection: Connection, reports: Sequence[LlmCallReport]) -> None:
    """Store each call and its messages.

    A call that both sources report is one row: the observer's values take precedence, and the proxy's
    fill NULLs.
    """
    chains = []
    rows = []
    for report in reports:
        call = report.call
        context_hash = call.context[-1].hash if call.context else None
        reply = call.reply
        if reply is None and call.usage:
            # The `nodes` view joins usage through the reply, so a billed call needs one, even if empty.
            reply = Node.after(context_hash, Message.of("assistant"))
        chains.append(([*call.context, reply] if reply else call.context, call.started_at))
        reference_columns = {
            "session_id": report.session_id,
            "turn_number": report.turn_number,
            "context_hash": context_hash,
            "reply_hash": reply.hash if reply else None,
            "tools": call.tools or None,
            "bucket": report.bucket or None,
        }
        rows.append(build_llm_call_row(call) | reference_columns)
    _save_chains(connection, chains)
    for is_from_observer, group in groupby(rows, lambda row: row["turn_number"] is not None):
        merge_policy = MergePolicy.PREFER_NEW if is_from_observer else MergePolicy.PREFER_OLD
        upsert(connection, llm_call, list(group), merge_policy)


def save_nodes(connection: Connection, nodes: Sequence[Node], created_at: float) -> None:
    """Store a chain of messages, given from the root."""
    _save_chains(connection, [(nodes, created_at)])


def _save_chains(connection: Connection, chains: Sequence[tuple[Sequence[Node], float]]) -> None:
    """Store the new nodes of each `(nodes, created_at)` pair.

    All ancestors of a stored node are stored, so only the end of a long chain is looked up.
    """
    recent_hashes = {node.hash for nodes, _ in chains for node in nodes[-_LOOKBACK_NODE_COUNT:]}
    stored_hashes = set(connection.scalars(select(message.c.hash).where(message.c.hash.in_(recent_hashes))))
    rows = []
    for nodes, created_at in chains:
        stored_indices = (index for index, node in enumerate(nodes) if node.hash in stored_hashes)
        new_nodes = nodes[max(stored_indices, default=-1) + 1 :]
        stored_hashes.update(node.hash for node in new_nodes)
        rows += [
            {
                "hash": node.hash,
                "parent_hash": node.parent_hash,
                "role": node.message.role,
                "content": node.message.content,
                "text": node.message.text,
                "created_at": created_at,
            }
            for node in new_nodes
        ]
    insert_new(connection, message, rows)


def load_chain(connection: Connection, head_hash: str) -> list[Node]:
    """Return the message `head_hash` and its ancestors, from the root."""
    columns = (message.c.hash, message.c.parent_hash, message.c.role, message.c.content)
    path = select(*columns, literal(0).label("depth")).where(message.c.hash == head_hash).cte(recursive=True)
    path = path.union_all(select(*columns, path.c.depth + 1).where(message.c.hash == path.c.parent_hash))
    rows = connection.execute(select(path).order_by(path.c.depth.desc()))
    return [Node(row.hash, row.parent_hash, Message(row.role, tuple(row.content))) for row in rows]


def load_context_and_reply(
    connection: Connection, context_hash: str | None, reply_hash: str | None
) -> tuple[list[Node], Node | None]:
    """Return the messages that an LLM call sent, and its reply if it has one."""
    head_hash = reply_hash or context_hash
    nodes = load_chain(connection, head_hash) if head_hash else []
    reply = nodes.pop() if reply_hash and nodes else None
    return nodes, reply
