"""`turntape sessions`"""

from enum import StrEnum
from typing import Annotated

import typer

from turntape.analysis import NO_LIMIT, Analysis, Filter
from turntape.analysis.results import Session
from turntape.cli._format import (
    Cell,
    format_cost,
    format_duration,
    format_local_time,
    format_seconds,
    print_json,
    print_status,
    print_table,
)
from turntape.cli._options import JsonOption, LimitOption, add_filter_options, report_no_sessions

_HEADERS = (
    "Session",
    "Started",
    ">Length",
    ">Turns",
    ">p50",
    ">p95",
    ">Max",
    ">Cost",
    ">Anomalies",
    "Opening",
)
_OPTIONAL_COLUMNS = ("Opening", ">Length", ">p95", "Started")


class SortOrder(StrEnum):
    NEWEST = "newest"
    OLDEST = "oldest"
    WORST = "worst"
    COST = "cost"
    TURNS = "turns"


@add_filter_options
def command(
    analysis: Analysis,
    session_filter: Filter,
    sort: Annotated[
        SortOrder,
        typer.Option(case_sensitive=False, help="The sort order. 'worst' sorts by maximum latency."),
    ] = SortOrder.NEWEST,
    limit: LimitOption = 30,
    offset: Annotated[int, typer.Option(min=0, help="Number of rows to skip.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """List calls, with their latency in seconds, cost and number of anomalous turns."""
    page = analysis.sessions(session_filter, sort, limit or NO_LIMIT, offset)
    if as_json:
        print_json(page)
    elif not page.total:
        report_no_sessions(analysis, session_filter)
    else:
        rows = (_format_row(session, analysis.thresholds.slow_turn_s) for session in page.items)
        print_table(_HEADERS, rows, truncate=True, optional_columns=_OPTIONAL_COLUMNS)
        if len(page.items) < page.total:
            print_status(f"{len(page.items):,} of {page.total:,} sessions. Add --limit 0 for all.")


def format_latency_cell(latency_s: float | None, slow_turn_s: float) -> tuple[str, str]:
    """Return the text and the style of a latency, which is red above `slow_turn_s`."""
    return format_seconds(latency_s), "red" if (latency_s or 0) > slow_turn_s else ""


def format_session_cost(session: Session) -> str:
    return format_cost(session.cost_usd, estimated=session.cost_estimated, partial=session.unpriced_turns > 0)


def _format_row(session: Session, slow_turn_s: float) -> list[Cell]:
    return [
        session.session_id,
        format_local_time(session.started_at)[:16],  # Without the seconds.
        ("live", "green") if session.live else format_duration(session.duration_s),
        str(session.turn_count),
        format_latency_cell(session.p50_s, slow_turn_s),
        format_latency_cell(session.p95_s, slow_turn_s),
        format_latency_cell(session.worst_s, slow_turn_s),
        format_session_cost(session),
        (str(session.anomalous_turns), "yellow" if session.anomalous_turns else "dim"),
        (session.opening or "", "dim"),
    ]
