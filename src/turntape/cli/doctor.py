"""`turntape doctor`"""

import json
from dataclasses import asdict
from itertools import chain
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.doctor.project import check_settings, iter_project_checks
from turntape.doctor.providers import iter_provider_checks
from turntape.doctor.results import CheckResult, create_failing_check, run_check

_STATE_STYLES = {"ok": "green", "note": "yellow", "fail": "bold red"}


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Check API keys, voices, models, the store and trace endpoints.

    Each provider receives one minimal request, which costs a fraction of a cent. No trace is sent.

    Exit status: 1 if any check fails.
    """
    results = _run_checks()
    failure_count = sum(result.state == "fail" for result in results)
    if as_json:
        typer.echo(json.dumps([asdict(result) for result in results], indent=2))
    else:
        console = Console()
        _print_results(console, results)
        summary = (
            f"{failure_count} of {len(results)} checks failed." if failure_count else "No problems found."
        )
        console.print(Text(f"\n{summary}", "bold"))
    raise typer.Exit(1 if failure_count else 0)


def _run_checks() -> list[CheckResult]:
    try:
        settings = Settings.load()
    except TurntapeError as error:
        return [run_check("Settings", create_failing_check(error))]
    results = [run_check("Settings", lambda: check_settings(settings))]
    if results[0].state == "fail":  # Every other check depends on valid settings.
        return results
    with Console(stderr=True).status("Checking") as status:
        for subject, check in chain(iter_provider_checks(settings), iter_project_checks(settings)):
            status.update(f"Checking: {subject}")
            results.append(run_check(subject, check))
    return results


def _print_results(console: Console, results: list[CheckResult]) -> None:
    if not console.is_terminal:
        subject_width = max(len(result.subject) for result in results)
        for result in results:
            typer.echo(f"{result.state:4}  {result.subject:{subject_width}}  {result.text}")
        return
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(no_wrap=True, style="bold")
    grid.add_column(overflow="fold")
    for result in results:
        grid.add_row(Text(result.state, _STATE_STYLES[result.state]), result.subject, Text(result.text))
    console.print(grid)
