"""`turntape compare`"""

from typing import Annotated, Literal

import typer

from turntape.analysis import Analysis, Filter, parse_time
from turntape.analysis.compare import Change, Comparison, compare_calls, resolve_sides, split_sides_at
from turntape.cli._format import (
    UNKNOWN,
    Cell,
    format_cost,
    format_count,
    format_percent,
    print_json,
    print_lines,
    print_table,
    style_text,
    wrap_text,
)
from turntape.cli._options import JsonOption, add_filter_options
from turntape.core.errors import TurntapeError

_VERDICT_STYLES = {"worse": "bold red", "better": "green"}


@add_filter_options
def command(
    analysis: Analysis,
    session_filter: Filter,
    before: Annotated[
        str | None, typer.Argument(help="The baseline release, prompt, model or tag.", show_default=False)
    ] = None,
    after: Annotated[
        str | None, typer.Argument(help="The candidate. Defaults to the newest.", show_default=False)
    ] = None,
    dimension: Annotated[
        Literal["release", "prompt", "model", "environment", "tag"] | None,
        typer.Option(
            "--by", case_sensitive=False, help="The field that BEFORE and AFTER name, if ambiguous."
        ),
    ] = None,
    split_time: Annotated[
        str | None,
        typer.Option(
            "--split", metavar="TIME", help="Compare the calls before this time with those after it."
        ),
    ] = None,
    tolerance_percent: Annotated[
        float,
        typer.Option(
            "--tolerance", min=0, metavar="PERCENT", help="Ignore a change that may be smaller than this."
        ),
    ] = 0,
    as_json: JsonOption = False,
) -> None:
    """Test a new prompt, model or release for regressions. With no arguments, compare the two newest.

    Exit status: 0 if no metric is worse, 1 if one is, 2 if the calls cannot be compared.
    """
    values = [value for value in (before, after) if value is not None]
    if split_time and (values or dimension):
        raise TurntapeError("Pass either --split, or BEFORE, AFTER and --by, not both.")
    if not all(values):
        raise TurntapeError("BEFORE and AFTER cannot be empty.")
    if not tolerance_percent >= 0:  # Also true for NaN, which passes Typer's range check.
        raise TurntapeError(f"Invalid --tolerance {tolerance_percent}. It must be a number >= 0.")
    if split_time:
        sides = split_sides_at(parse_time(split_time), split_time, session_filter)
    else:
        sides = resolve_sides(analysis, values, dimension, session_filter)
    comparison = compare_calls(analysis, sides, tolerance_percent / 100)
    if as_json:
        print_json(comparison)
    else:
        _print_comparison(comparison)
    raise typer.Exit(1 if comparison.worse else 0)


def _print_comparison(comparison: Comparison) -> None:
    for title, side in (("Before", comparison.before), ("After ", comparison.after)):
        sample_size = f"{format_count(side.sessions, 'call')}, {format_count(side.turns, 'turn')}"
        print_lines(f"{title}  {style_text(side.label, 'bold')} ({sample_size})")
    print_lines("")
    print_table(
        ["", ">Before", ">After", ">Change", ">Interval", ">Level", ""],
        map(_format_row, comparison.changes),
        optional_columns=(">Level", ">Before"),
    )
    regressions = [
        change.label for change in comparison.changes if change.decides and change.verdict == "worse"
    ]
    if regressions:
        print_lines("", wrap_text(f"Worse: {'; '.join(regressions)}.", 0, "bold red"))
    else:
        print_lines(
            "", wrap_text("Nothing is clearly worse. The intervals show how much could have been missed.", 0)
        )


def _format_row(change: Change) -> list[Cell]:
    interval = UNKNOWN
    if change.low is not None and change.high is not None:
        lower_bound = _format_value(change.low, change.unit, "+").removesuffix(" ms")
        interval = f"{lower_bound} to {_format_value(change.high, change.unit, '+')}"
    confidence = "" if change.low is None else format_percent(change.confidence)
    verdict = "" if change.verdict == "no change" else change.verdict
    return [
        change.label if change.decides else (f"  {change.label}", "dim"),
        _format_value(change.before, change.unit),
        _format_value(change.after, change.unit),
        _format_value(change.change, change.unit, "+"),
        interval,
        (confidence, "dim"),
        (verdict, _VERDICT_STYLES.get(change.verdict, "dim")),
    ]


def _format_value(value: float, unit: str, positive_sign: str = "") -> str:
    if unit == "usd":
        sign = positive_sign if value >= 0 else ""
        return sign + format_cost(value)
    if unit == "s":
        return f"{value * 1000:{positive_sign}z,.0f} ms"
    return f"{value:{positive_sign}z.1%}"
