"""`turntape rederive`"""

from typing import Annotated

import typer

from turntape.cli._format import format_count, show_progress_bar
from turntape.core.settings import Settings
from turntape.jobs.recovery import recover_calls, rederive_calls, select_rederivable_calls
from turntape.store import Store
from turntape.turns.prices import PriceTable


def command(
    sessions: Annotated[list[str] | None, typer.Argument(help="Session ids.", show_default=False)] = None,
    select_all: Annotated[bool, typer.Option("--all", help="Every call that has ended.")] = False,
) -> None:
    """Close calls that a crash left open, and derive the given calls' turns again from their events.

    Use it after changing prices, or after an upgrade that fixes how turns are measured.
    """
    settings = Settings.load()
    store = Store.from_settings(settings)
    prices = PriceTable.from_settings(settings)
    for call in recover_calls(store, prices):
        typer.echo(f"Closed {call.session_id}, which a crash had left open.")
    if not (select_all or sessions):
        typer.echo("To derive stored calls again, name them or pass --all.")
        return
    session_ids = select_rederivable_calls(store, sessions or (), select_all=select_all)
    with show_progress_bar("Deriving") as progress:
        calls = rederive_calls(store, session_ids, prices, progress)
    turn_count = sum(call.turn_count for call in calls)
    typer.echo(f"Derived {format_count(turn_count, 'turn')} of {format_count(len(calls), 'call')}.")
