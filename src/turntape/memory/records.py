"""Reads and writes callers' facts in the store. Every function blocks."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

import sqlalchemy as sa

from turntape.core.errors import TurntapeError
from turntape.core.text import collapse_whitespace, remove_control_characters
from turntape.memory.parsed_facts import parse_fact
from turntape.store.database import Store
from turntape.store.schema import memory

MAX_FACT_LENGTH = 300
MAX_FACTS_PER_CALLER = 1000
_NAME_PREFIX = "Name is "
Source = Literal["pattern", "model", "manual"]


class FactNotFoundError(TurntapeError):
    def __init__(self, fact_id: str) -> None:
        super().__init__(f"No memory has the id {fact_id!r}. `turntape memory list` shows the ids.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Fact:
    id: str
    caller_id: str
    text: str
    source: Source
    session_id: str | None
    turn_number: int | None
    created_at: float
    updated_at: float


@dataclass(frozen=True, slots=True)
class Caller:
    caller_id: str
    name: str | None
    fact_count: int
    updated_at: float


def facts(
    store: Store,
    caller_id: str | None = None,
    *,
    session_id: str | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[Fact]:
    """Return facts, newest first. `caller_id=None` selects all callers, so never use it in a call."""
    query = _NEWEST_FIRST.limit(limit).offset(offset)
    if caller_id is not None:
        query = query.where(memory.c.caller_id == caller_id)
    if session_id is not None:
        query = query.where(memory.c.session_id == session_id)
    with store.read() as connection:
        return _load_facts(connection, query)


def callers(store: Store, limit: int | None = None, offset: int = 0) -> list[Caller]:
    """Return the callers that have facts, most recently updated first."""
    last_updated_at = sa.func.max(memory.c.updated_at)
    page_query = (
        sa.select(memory.c.caller_id, sa.func.count(), last_updated_at)
        .group_by(memory.c.caller_id)
        .order_by(last_updated_at.desc(), memory.c.caller_id)
        .limit(limit)
        .offset(offset)
    )
    name_query = sa.select(memory.c.caller_id, memory.c.text).where(memory.c.text.istartswith(_NAME_PREFIX))
    with store.read() as connection:
        rows = connection.execute(page_query).all()
        if limit is not None:
            name_query = name_query.where(memory.c.caller_id.in_([row.caller_id for row in rows]))
        names = {
            caller_id: text[len(_NAME_PREFIX) :]
            for caller_id, text in connection.execute(name_query)
            if not parse_fact(text).is_negated
        }
    return [
        Caller(caller_id, names.get(caller_id), fact_count, updated_at)
        for caller_id, fact_count, updated_at in rows
    ]


def add(
    store: Store,
    caller_id: str,
    text: str,
    *,
    source: Source = "manual",
    session_id: str | None = None,
    turn_number: int | None = None,
    replacing: Sequence[str] = (),
) -> Fact:
    """Store a fact, and delete those that it contradicts or that `replacing` lists.

    A fact that is stored already keeps its id and its original turn.
    """
    if not caller_id.strip():
        raise TurntapeError("caller_id is empty. A memory belongs to one caller: give the caller's id.")
    now = time.time()
    fact = Fact(
        id=secrets.token_hex(6),
        caller_id=caller_id,
        text=_validate_text(text),
        source=source,
        session_id=session_id,
        turn_number=turn_number,
        created_at=now,
        updated_at=now,
    )
    with store.write() as connection:
        other_facts = _load_other_facts(connection, fact)
        duplicate = next(
            (other for other in other_facts if parse_fact(other.text) == parse_fact(fact.text)), None
        )
        stored_fact = replace(duplicate, updated_at=now) if duplicate else fact
        _save_fact(
            connection, stored_fact, [other for other in other_facts if other is not duplicate], replacing
        )
    return stored_fact


def edit(store: Store, fact_id: str, text: str) -> Fact:
    """Replace a fact's text, and delete the facts that the new text contradicts."""
    text = _validate_text(text)
    with store.write() as connection:
        matches = _load_facts(connection, sa.select(memory).where(memory.c.id == fact_id))
        if not matches:
            raise FactNotFoundError(fact_id)
        fact = replace(matches[0], text=text, source="manual", updated_at=time.time())
        _save_fact(connection, fact, _load_other_facts(connection, fact))
    return fact


def delete(store: Store, *fact_ids: str) -> None:
    """Delete the facts atomically: if any id is unknown, raise and delete none."""
    with store.write() as connection:
        for fact_id in dict.fromkeys(fact_ids):
            if not connection.execute(memory.delete().where(memory.c.id == fact_id)).rowcount:
                raise FactNotFoundError(fact_id)


def delete_all(store: Store, caller_id: str) -> int:
    """Delete every fact of `caller_id`, and return their number."""
    with store.write() as connection:
        return connection.execute(memory.delete().where(memory.c.caller_id == caller_id)).rowcount


def normalize_fact_text(text: str) -> str:
    """Return `text` on one line, without control characters or lone surrogates."""
    return collapse_whitespace(remove_control_characters(text, " "))


_NEWEST_FIRST = sa.select(memory).order_by(memory.c.updated_at.desc(), memory.c.id)


def _load_facts(connection: sa.Connection, query: sa.Executable) -> list[Fact]:
    return [Fact(**row) for row in connection.execute(query).mappings()]


def _validate_text(text: str) -> str:
    if len(text) > MAX_FACT_LENGTH:
        raise TurntapeError(
            f"The text has {len(text)} characters, and the limit is {MAX_FACT_LENGTH}. Split it."
        )
    if not (text := normalize_fact_text(text)):
        raise TurntapeError("A memory cannot be empty: write a fact, such as 'Lives in Berlin'.")
    return text


def _load_other_facts(connection: sa.Connection, fact: Fact) -> list[Fact]:
    return _load_facts(
        connection, _NEWEST_FIRST.where(memory.c.caller_id == fact.caller_id, memory.c.id != fact.id)
    )


def _save_fact(
    connection: sa.Connection, fact: Fact, other_facts: list[Fact], replacing: Sequence[str] = ()
) -> None:
    parsed_fact = parse_fact(fact.text)
    explicitly_replaced = {parse_fact(text) for text in replacing}
    replaced_ids = []
    for other in other_facts:
        parsed_other = parse_fact(other.text)
        if parsed_fact.replaces(parsed_other) or parsed_other in explicitly_replaced:
            replaced_ids.append(other.id)
    if len(other_facts) - len(replaced_ids) >= MAX_FACTS_PER_CALLER:
        raise TurntapeError(
            f"Caller {fact.caller_id} has {MAX_FACTS_PER_CALLER} memories, which is the limit. "
            "Remove some with `turntape memory delete`."
        )
    connection.execute(memory.delete().where(memory.c.id.in_([fact.id, *replaced_ids])))
    connection.execute(memory.insert(), asdict(fact))
