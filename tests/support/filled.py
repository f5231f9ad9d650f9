"""Stores a call that has data in every table and every kind of file, and inspects the result."""

import json
import time
from dataclasses import replace

from sqlalchemy import func, inspect, select, text
from support.calls import Exchange, store_call
from support.proxy import build_request_body

from turntape import memory
from turntape.analysis import Analysis
from turntape.analysis.search_index import FullTextIndex
from turntape.proxy.ingest import ingest_spool
from turntape.sinks.jsonl import JsonlSink
from turntape.store.raw import RawCall
from turntape.store.schema import eval_result, judge_cache, search_entry, search_vector, trace_delivery
from turntape.store.spool import Spool
from turntape.turns.prices import BUILT_IN_PRICES

GREETING = Exchange(None, "Hello, who is there?")


def create_raw_call(name, session_id, user_text, *replies, at=None):
    choices = [{"message": {"content": reply}, "finish_reason": "stop"} for reply in replies]
    return RawCall(
        id=name,
        started_at=at or time.time(),
        provider="openai",
        method="POST",
        path="/v1/chat/completions",
        api="chat",
        session_id=session_id,
        request_body=json.dumps(build_request_body(user_text)).encode(),
        status=200,
        response_body=json.dumps({"choices": choices}).encode(),
    )


def ingest_raw_calls(store, *calls):
    Spool(store.data_dir).write(calls)
    ingest_spool(store, BUILT_IN_PRICES)


def store_call_in_all_tables(store, word, *, days_old=0, caller_id=None, destination="langfuse"):
    """Store the call `call-WORD`, whose data all contain `word`, and return its turns."""
    session_id = f"call-{word}"
    at = time.time() - 60 - days_old * 86_400
    exchanges = [GREETING, Exchange(f"I am {word}.", f"Hello {word}.", tool_s=0.1), Exchange("Bye.", "Bye!")]
    caller_id = caller_id or f"caller-{word}"
    call, turns = store_call(
        store, exchanges, session_id=session_id, started_at=at, caller_id=caller_id, tags=(word,)
    )
    jsonl_sink = JsonlSink(store.data_dir)
    for record in (*turns, call):
        jsonl_sink.write(record)
    jsonl_sink.close()
    proxied_call = create_raw_call(
        f"raw-{word}", session_id, f"Who is {word}?", f"First {word}", f"Second {word}", at=at
    )
    ingest_raw_calls(store, proxied_call, replace(proxied_call, id=f"again-{word}"))
    memory.add(store, caller_id, f"Likes {word}", session_id=session_id, turn_number=2)
    analysis = Analysis(store)
    analysis.mark(session_id, 2, "bad", f"Rude to {word}")
    analysis.warm()
    FullTextIndex(store).sync_entries()
    with store.write() as connection:
        session_key = {"session_id": session_id}
        eval_columns = {"outcome": "fail", "reason": word, "definition": "d", "checked_at": at, "sent": False}
        connection.execute(
            eval_result.insert(), session_key | eval_columns | {"turn_number": -1, "name": "polite"}
        )
        connection.execute(
            judge_cache.insert(), session_key | {"request_hash": "h", "passed": False, "reason": word}
        )
        delivery = {"destination": destination, "turn_number": 2, "delivered_at": at}
        if destination:
            connection.execute(trace_delivery.insert(), session_key | delivery)
        for entry_id in connection.scalars(
            select(search_entry.c.id).where(search_entry.c.text.contains(word))
        ).all():
            connection.execute(search_vector.insert(), {"entry_id": entry_id, "vector": word.encode()})
    return turns


def get_table_names(store):
    with store.read() as connection:
        names = inspect(connection).get_table_names()
    return {name for name in names if not name.startswith(("search_words", "turntape_version"))}


def dump_tables(store):
    """Return the sorted rows of every table."""
    with store.read() as connection:
        rows = {
            name: connection.execute(text(f"SELECT * FROM {name}")).all() for name in get_table_names(store)
        }
    return {name: sorted(map(repr, table_rows)) for name, table_rows in rows.items()}


def count_table_rows(store, table):
    with store.read() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def find_files_containing(directory, word):
    files = (path for path in directory.rglob("*") if path.is_file())
    return [path.name for path in files if word in path.name or word.encode() in path.read_bytes()]
