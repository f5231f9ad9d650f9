"""Moves raw calls from the spool to `raw_call`, and parses them into `llm_call` and the message graph."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, bindparam, exists, select, update

from turntape.core.errors import TurntapeError
from turntape.core.messages import Message, Node, build_chain, sanitize_json
from turntape.llm.responses import ITEM_REFERENCE
from turntape.proxy.parse import ParsedCall, build_llm_call, parse_call
from turntape.store import Store, spool
from turntape.store.llm import LlmCallReport, load_chain, save_llm_calls, save_nodes
from turntape.store.raw import RawCall, save_raw_calls
from turntape.store.schema import conversation, llm_call, raw_call
from turntape.store.tombstones import load_tombstone_times
from turntape.turns.prices import PriceTable
from turntape.turns.records import LlmCall

# Small batches keep the SQLite write lock short, for bots that share the file.
_MAX_BATCH_CALLS = 200
_MAX_BATCH_BYTES = 8_000_000
_MAX_UNPARSED_BATCH_CALLS = 50
_MAX_REPLY_CANDIDATES = 50

logger = logging.getLogger(__name__)
_raw_columns = raw_call.c


def ingest_spool(store: Store, prices: PriceTable) -> None:
    """Ingest everything in the spool, whether or not a proxy is running."""
    while ingest_batch(store, prices):
        pass


def ingest_batch(store: Store, prices: PriceTable, settled_at: float = math.inf) -> bool:
    """Ingest one batch. Return False if there was nothing to ingest.

    A bot's first request can arrive before its `conversation` row. If the request ended after the Unix time
    `settled_at`, parsing waits for that row.
    """
    calls = _store_spooled_calls(store)
    _save_parsed_calls(store, prices, [parse_call(call) for call in calls if call.api and not call.call_id])
    unparsed = _load_unparsed_calls(store, settled_at)
    _save_parsed_calls(store, prices, list(map(parse_call, unparsed)))
    return bool(calls or unparsed)


def _store_spooled_calls(store: Store) -> list[RawCall]:
    calls: list[RawCall] = []
    consumed_files: list[Path] = []
    total_bytes = 0
    for file in spool.Spool(store.data_dir).files():
        try:
            total_bytes += file.stat().st_size
            calls += spool.read_spool_file(file)
            consumed_files.append(file)
        except FileNotFoundError:
            continue  # Another proxy with the same data directory has stored it.
        except (ValueError, KeyError, TypeError) as error:
            damaged_file = file.replace(file.with_suffix(".damaged"))
            logger.error("Could not read %s (%s), so its calls are not in the store.", damaged_file, error)
        if len(calls) >= _MAX_BATCH_CALLS or total_bytes >= _MAX_BATCH_BYTES:
            break
    if calls:
        with store.write() as connection:
            # Another host may have deleted their session while they were in the spool.
            deletion_times = load_tombstone_times(
                connection, {call.session_id for call in calls if call.session_id}
            )
            retained_calls = [
                call for call in calls if call.started_at > deletion_times.get(call.session_id or "", -1)
            ]
            save_raw_calls(connection, retained_calls)
    for file in consumed_files:
        file.unlink(missing_ok=True)
    return calls


def _load_unparsed_calls(store: Store, settled_at: float) -> list[RawCall]:
    """Load bots' requests, and those left unparsed when a proxy or its database stopped."""
    has_call = exists().where(conversation.c.session_id == _raw_columns.session_id)
    is_ready = (
        _raw_columns.call_id.is_(None)
        | has_call
        | (_raw_columns.started_at + _raw_columns.duration_s < settled_at)
    )
    with store.read() as connection:
        query = (
            select(raw_call)
            .where(~_raw_columns.parsed, is_ready)
            .order_by(_raw_columns.started_at)
            .limit(_MAX_UNPARSED_BATCH_CALLS)
        )
        return [RawCall.from_row(row) for row in connection.execute(query)]


def _save_parsed_calls(store: Store, prices: PriceTable, parsed_calls: Sequence[ParsedCall]) -> None:
    if not parsed_calls:
        return
    try:
        _save_batch(store, prices, parsed_calls)
    except TurntapeError, OSError:
        raise
    except Exception as error:  # Such as a token count overflow. It must not block the other calls.
        if len(parsed_calls) > 1:
            for parsed_call in parsed_calls:
                _save_parsed_calls(store, prices, [parsed_call])
        else:
            _save_batch(
                store,
                prices,
                [ParsedCall(parsed_calls[0].raw, error=f"Could not read it ({type(error).__name__}).")],
            )


def _save_batch(store: Store, prices: PriceTable, parsed_calls: Sequence[ParsedCall]) -> None:
    # Hash and price before the transaction, except where a request references a stored response.
    llm_calls_by_id = {
        parsed_call.raw.id: build_llm_call(parsed_call, build_chain(parsed_call.prompt.messages), prices)
        for parsed_call in parsed_calls
        if not _references_earlier_response(parsed_call)
    }
    raw_ids = [parsed_call.raw.id for parsed_call in parsed_calls]
    with store.write() as connection:
        claim = update(raw_call).where(_raw_columns.id.in_(raw_ids), ~_raw_columns.parsed)
        claimed_ids = set(connection.scalars(claim.values(parsed=True).returning(_raw_columns.id)))
        writer = _BatchWriter(connection, parsed_calls)
        for parsed_call in parsed_calls:
            raw_id = parsed_call.raw.id
            if raw_id not in claimed_ids:
                continue
            if raw_id not in llm_calls_by_id:
                writer.flush()  # The referenced response may be in this batch.
                context = _resolve_context(connection, parsed_call)
                llm_calls_by_id[raw_id] = build_llm_call(parsed_call, context, prices)
            writer.add_call(parsed_call, *llm_calls_by_id[raw_id])
        writer.flush()


class _BatchWriter:
    def __init__(self, connection: Connection, parsed_calls: Sequence[ParsedCall]) -> None:
        self._connection = connection
        self._reports: list[LlmCallReport] = []
        self._raw_call_updates: list[dict[str, Any]] = []
        self._other_replies: list[tuple[Node, float]] = []
        session_ids = {parsed_call.raw.session_id for parsed_call in parsed_calls if parsed_call.raw.call_id}
        stored_sessions = select(conversation.c.session_id).where(conversation.c.session_id.in_(session_ids))
        self._voice_session_ids = set(connection.scalars(stored_sessions)) if session_ids else set()

    def add_call(self, parsed_call: ParsedCall, call: LlmCall, other_replies: list[Node]) -> None:
        raw = parsed_call.raw
        heads = [node.hash for node in (call.reply, *other_replies, *call.context[-1:]) if node]
        if raw.call_id and raw.session_id in self._voice_session_ids:
            # The turn stores the messages and usage. A copy in wire format would fork the graph.
            call = replace(call, id=raw.call_id, context=(), reply=None, usage=None, cost_usd=None)
            heads = []
            if call.outcome == "ok":
                self._reports.append(LlmCallReport(call, raw.session_id, None, raw.tags))
        else:
            self._reports.append(LlmCallReport(call, raw.session_id, None, raw.tags))
            self._other_replies += ((node, raw.started_at) for node in other_replies)
        response_id = parsed_call.completion.id if raw.api == "responses" and call.reply else None
        self._raw_call_updates.append(
            {
                "raw_id": raw.id,
                "call_id": call.id,
                "response_id": response_id and sanitize_json(str(response_id)),
                "heads": heads,
                "problem": parsed_call.error,
            }
        )

    def flush(self) -> None:
        save_llm_calls(self._connection, self._reports)
        for node, created_at in self._other_replies:
            save_nodes(self._connection, [node], created_at)
        if self._raw_call_updates:
            self._connection.execute(
                update(raw_call).where(_raw_columns.id == bindparam("raw_id")), self._raw_call_updates
            )
        self._reports = []
        self._raw_call_updates = []
        self._other_replies = []


def _references_earlier_response(parsed_call: ParsedCall) -> bool:
    """The Responses API lets a client reference earlier responses instead of resending them."""
    prompt = parsed_call.prompt
    return parsed_call.raw.api == "responses" and bool(
        prompt.previous_response_id or any(map(_get_referenced_item_id, prompt.messages))
    )


def _get_referenced_item_id(message: Message) -> str | None:
    return next((str(block.get("id")) for block in message.content if block["type"] == ITEM_REFERENCE), None)


def _resolve_context(connection: Connection, parsed_call: ParsedCall) -> list[Node]:
    context: list[Node] = []
    messages = parsed_call.prompt.messages
    if previous_id := parsed_call.prompt.previous_response_id:
        heads = connection.scalar(
            select(_raw_columns.heads).where(_raw_columns.response_id == sanitize_json(str(previous_id)))
        )
        history = [node.message for node in load_chain(connection, heads[0])] if heads else []
        if messages and messages[0].role == "system":  # New instructions replace the previous ones.
            rest = history[1:] if history and history[0].role == "system" else history
            history = [messages[0], *rest]
            messages = messages[1:]
        context = build_chain(history)
    for message in messages:
        parent_hash = context[-1].hash if context else None
        item_id = _get_referenced_item_id(message)
        reply = _find_reply_with_item(connection, item_id, parent_hash) if item_id else None
        context.append(Node.after(parent_hash, reply or message))
    return context


def _find_reply_with_item(connection: Connection, item_id: str, parent_hash: str | None) -> Message | None:
    llm_call_ids = select(llm_call.c.id).where(llm_call.c.context_hash == parent_hash)
    candidates = select(_raw_columns.heads, _raw_columns.response_body).where(
        _raw_columns.call_id.in_(llm_call_ids), _raw_columns.response_id != ""
    )
    for heads, body in connection.execute(
        candidates.order_by(_raw_columns.started_at.desc()).limit(_MAX_REPLY_CANDIDATES)
    ).all():
        if f'"{item_id}"'.encode() in body:
            return next((node.message for node in load_chain(connection, heads[0])[-1:]), None)
    return None
