"""`turntape memory`"""

import re
from typing import Annotated

import typer

from turntape import memory
from turntape.cli._format import (
    format_count,
    format_local_time,
    print_json,
    print_lines,
    print_status,
    print_table,
    sanitize_line,
)
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.store import Store
from turntape.store.lookups import find_caller_ids

command = typer.Typer(help="List, add and delete the facts stored about callers.")

_CALLER_HELP = "A caller id, a prefix of at least six characters, or the session id of one of their calls."
_SHORT_HASH_LENGTH = 12


@command.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_facts()


@command.command("list")
def list_facts(
    caller: Annotated[str | None, typer.Argument(help=f"{_CALLER_HELP} Defaults to all callers.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="Maximum number of facts; 0 for all.")] = 200,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List facts, newest first, each with its source turn."""
    store = Store.from_settings(Settings.load())
    caller_id = None if caller is None else _resolve_caller(store, caller)
    facts = memory.facts(store, caller_id, limit=limit + 1 if limit else None)
    page = facts[: limit or None]
    if as_json:
        print_json(page)
    elif page:
        print_table(["Id", "Caller", "Updated", "Source", "Memory"], map(_format_row, page))
    else:
        print_status("Nothing is remembered yet. Call `turntape up 004` and say your name.")
    if len(facts) > len(page):
        print_status(f"These are the newest {limit}. --limit 0 lists all.")


@command.command("add")
def add_fact(
    caller: Annotated[str, typer.Argument(help=_CALLER_HELP)],
    text: Annotated[list[str], typer.Argument(help='A fact with no subject, such as "Lives in Berlin".')],
    is_new_caller: Annotated[
        bool, typer.Option("--new", help="Accept a caller id with no stored call.")
    ] = False,
) -> None:
    """Add a fact, replacing any that it contradicts."""
    store = Store.from_settings(Settings.load())
    caller_id = caller if is_new_caller else _resolve_caller(store, caller, " For a new caller, add --new.")
    previous_facts = memory.facts(store, caller_id)
    added = memory.add(store, caller_id, " ".join(text))
    status = "Already known as" if added.id in {fact.id for fact in previous_facts} else "Added"
    print_lines(f"{status} {added.id}: {sanitize_line(added.text)}")
    remaining_ids = {fact.id for fact in memory.facts(store, caller_id)}
    for fact in previous_facts:
        if fact.id not in remaining_ids:
            print_lines(f"It replaces: {sanitize_line(fact.text)}")


@command.command("delete")
def delete_facts(
    ids: Annotated[list[str] | None, typer.Argument(help="Fact ids, from `turntape memory list`.")] = None,
    caller: Annotated[
        str | None, typer.Option(help=f"Delete all facts of this caller. {_CALLER_HELP}")
    ] = None,
) -> None:
    """Delete facts. Their source calls remain: see `turntape forget`."""
    store = Store.from_settings(Settings.load())
    if ids and caller is None:
        memory.delete(store, *ids)
        deleted_count = len(set(ids))
    elif caller is not None and not ids:
        deleted_count = memory.delete_all(store, _resolve_caller(store, caller))
    else:
        raise TurntapeError("Pass either IDS or --caller.")
    print_lines(f"Deleted {format_count(deleted_count, 'fact')}.")


def _format_row(fact: memory.Fact) -> list[str]:
    is_hash = re.fullmatch(r"[0-9a-f]{32}", fact.caller_id)
    location = f"{fact.session_id} turn {fact.turn_number}, " if fact.session_id else ""
    caller = fact.caller_id[:_SHORT_HASH_LENGTH] if is_hash else fact.caller_id
    return [fact.id, caller, format_local_time(fact.updated_at), location + fact.source, fact.text]


def _resolve_caller(store: Store, identifier: str, hint: str = "") -> str:
    """Return the stored caller id for `identifier`. `hint` is appended to the error if none matches."""
    caller_ids = find_caller_ids(store, identifier)
    if not caller_ids:
        raise TurntapeError(
            f"No caller is known as {identifier!r}. `turntape memory list` shows their ids.{hint}"
        )
    if caller_ids[0] is None:
        raise TurntapeError(f"The caller of {identifier} gave no id, so no facts can be stored for them.")
    return identifier if identifier in caller_ids else caller_ids[0]
