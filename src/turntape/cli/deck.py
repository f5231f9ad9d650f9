"""`turntape deck`"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.live import Live
from rich.rule import Rule
from rich.table import Column, Table
from rich.text import Text

from turntape.analysis import LATENCY, MISSING_LATENCY_REASONS, STAGE_COLOURS, Analysis, Filter
from turntape.analysis.results import AnnotatedTurn, Session, Stats
from turntape.cli._format import (
    format_cost,
    format_count,
    format_duration,
    format_local_time,
    format_percent,
    sanitize_line,
)
from turntape.cli._options import add_filter_options, report_no_sessions
from turntape.cli.sessions import SortOrder, format_latency_cell, format_session_cost
from turntape.core.errors import UnavailableError
from turntape.turns.records import STAGE_LABELS, STAGES

_POLL_INTERVAL_S = 0.5
_MIN_TABLE_ROWS = 3
_FIXED_LINE_COUNT = 13  # The summary, the headings and the table headers.
_MIN_WIDTH_FOR_START_TIME = 100


@add_filter_options
def command(
    analysis: Analysis,
    session_filter: Filter,
    sort: Annotated[
        SortOrder,
        typer.Option(
            case_sensitive=False, help="The order of sessions. The first one's turns are displayed."
        ),
    ] = SortOrder.NEWEST,
    once: Annotated[
        bool, typer.Option("--once", help="Print once and exit. This is the default when output is piped.")
    ] = False,
) -> None:
    """Monitor sessions, latency and cost in the terminal, as calls happen. Ctrl-C exits."""
    console = Console()
    analysis.warm()
    if console.is_terminal and not (once or console.is_dumb_terminal):
        with suppress(KeyboardInterrupt):
            _run_live_view(analysis, session_filter, sort, console)
    elif view := _render_view(analysis, session_filter, sort, console):
        console.print(view)
    else:
        report_no_sessions(analysis, session_filter)


def _run_live_view(analysis: Analysis, session_filter: Filter, sort: SortOrder, console: Console) -> None:
    placeholder = Text("Waiting for a call. `turntape up` starts a bot; Ctrl-C exits.")
    rendered_state = None
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                state = (analysis.version(), console.size)
                if state != rendered_state:
                    view = _render_view(analysis, session_filter, sort, console)
                    live.update(view or placeholder, refresh=True)
                    rendered_state = state
            except UnavailableError as error:
                live.update(Text(f"{sanitize_line(error)} Retrying.", "red"), refresh=True)
                rendered_state = None
            time.sleep(_POLL_INTERVAL_S)


def _render_view(
    analysis: Analysis, session_filter: Filter, sort: SortOrder, console: Console
) -> Group | None:
    """Render the summary and both tables. Returns None if no session matches."""
    row_count = max(console.height - _FIXED_LINE_COUNT, 2 * _MIN_TABLE_ROWS)
    sessions = analysis.sessions(session_filter, sort, row_count // 2).items
    if not sessions:
        return None
    slow_turn_s = analysis.thresholds.slow_turn_s
    session_id = sessions[0].session_id
    turns = analysis.turns(Filter(session_id=session_id), limit=row_count - len(sessions)).items[::-1]
    return Group(
        *_render_summary(analysis.stats(session_filter), slow_turn_s, console),
        _render_heading("Sessions"),
        _render_sessions(sessions, slow_turn_s, show_start_time=console.width >= _MIN_WIDTH_FOR_START_TIME),
        _render_heading(f"Turns of {sanitize_line(session_id)}"),
        _render_turns(turns, slow_turn_s),
    )


class _StackedBar:
    """A bar with one segment per latency stage. The full width represents `scale_s`."""

    def __init__(self, stage_durations: Mapping[str, Any], scale_s: float) -> None:
        self._stage_durations = stage_durations
        self._scale_s = scale_s

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        text = Text(no_wrap=True)
        elapsed_s = 0.0
        for stage in STAGES:
            elapsed_s += self._stage_durations.get(stage) or 0
            cell_count = round(elapsed_s / (self._scale_s or 1) * options.max_width) - len(text)
            text.append(_get_bar_character(options) * cell_count, STAGE_COLOURS[stage])
        yield text


def _get_bar_character(options: ConsoleOptions) -> str:
    return "#" if options.ascii_only else "\u2586"


def _render_heading(title: str) -> Rule:
    return Rule(Text(title, "bold"), align="left", style="dim")


def _render_latency(latency_s: float | None, slow_turn_s: float) -> Text:
    return Text(*format_latency_cell(latency_s, slow_turn_s))


def _render_summary(stats: Stats, slow_turn_s: float, console: Console) -> Iterator[RenderableType]:
    cost = stats.cost
    cost_flags = {"estimated": cost.estimated_turns > 0, "partial": cost.unpriced_turns > 0}
    metrics: dict[str, Text | str] = {
        "Latency p50": _render_latency(stats.latency.p50_s, slow_turn_s),
        "p95": _render_latency(stats.latency.p95_s, slow_turn_s),
        "p99": _render_latency(stats.latency.p99_s, slow_turn_s),
        "Interrupted": format_percent(stats.interruption_rate),
        "Cost": format_cost(cost.total_usd, **cost_flags),
        "Per minute": format_cost(cost.per_minute_usd, **cost_flags),
        "Unheard": format_cost(cost.unheard_usd, **cost_flags),
    }
    yield _render_heading(
        f"turntape: {format_count(stats.sessions, 'call')}, {format_count(stats.turns, 'turn')}"
    )
    metrics_table = Table(*metrics, box=None, expand=True, pad_edge=False, header_style="dim")
    metrics_table.add_row(*metrics.values(), style="bold")
    yield metrics_table
    means = {
        stage: distribution.mean_s for stage, distribution in stats.stages.items() if distribution.mean_s
    }
    yield _StackedBar(means, sum(means.values()))
    legend_lines = [Text()]
    for stage, mean_s in means.items():
        swatch = (_get_bar_character(console.options), STAGE_COLOURS[stage])
        entry = Text.assemble(swatch, f" {STAGE_LABELS[stage]} {1000 * mean_s:.0f} ms ")
        if len(legend_lines[-1]) + len(entry) > console.width:
            legend_lines.append(Text())
        legend_lines[-1] += entry
    yield from legend_lines


def _create_table(*headers: str) -> Table:
    """Create a table. The header prefix `>` aligns a column right, and `*` expands it to fill the width."""
    columns = (
        Column(
            header.lstrip(">*"),
            justify="right" if header.startswith(">") else "left",
            ratio=1 if header.startswith("*") else None,
            no_wrap=True,
        )
        for header in headers
    )
    return Table(*columns, box=None, expand=True, pad_edge=False, header_style="dim")


def _render_sessions(sessions: Sequence[Session], slow_turn_s: float, *, show_start_time: bool) -> Table:
    headers = ["Session", ">Length", ">Turns", ">p50", ">Max", ">Cost", "*Opening"]
    if show_start_time:
        headers.insert(1, "Started")
    sessions_table = _create_table(*headers)
    for session in sessions:
        cells: list[Text | str] = [
            Text(sanitize_line(session.session_id)),
            Text("live", "bold green") if session.live else format_duration(session.duration_s),
            str(session.turn_count),
            _render_latency(session.p50_s, slow_turn_s),
            _render_latency(session.worst_s, slow_turn_s),
            format_session_cost(session),
            Text(sanitize_line(session.opening), "dim"),
        ]
        if show_start_time:
            cells.insert(1, format_local_time(session.started_at)[5:16])  # Without the year and the seconds.
        sessions_table.add_row(*cells)
    return sessions_table


def _render_turns(turns: Sequence[AnnotatedTurn], slow_turn_s: float) -> Table:
    turns_table = _create_table(">Turn", ">Latency", "*Stages", ">Cost", "*Text")
    max_latency_s = max((turn[LATENCY] or 0 for turn in turns), default=0)
    for turn in turns:
        reason = turn["latency_missing_reason"]
        turns_table.add_row(
            str(turn["turn_number"]),
            _render_latency(turn[LATENCY], slow_turn_s),
            Text(sanitize_line(MISSING_LATENCY_REASONS.get(reason, reason)), "dim")
            if reason
            else _StackedBar(turn, max_latency_s),
            format_cost(turn["cost_usd"], estimated=bool(turn["cost_estimated"])),
            Text(sanitize_line(turn["user_speech_text"] or turn["llm_response_text"])),
        )
    return turns_table
