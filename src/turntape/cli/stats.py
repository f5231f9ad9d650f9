"""`turntape stats`"""

from typing import Annotated, Literal

import typer

from turntape.analysis import MISSING_LATENCY_REASONS, STAGE_COLOURS, Analysis, Filter
from turntape.analysis.results import Cost, Distribution, Stats, TrendPoint
from turntape.cli._format import (
    Cell,
    format_cost,
    format_count,
    format_percent,
    format_seconds,
    print_json,
    print_lines,
    print_table,
    style_text,
)
from turntape.cli._options import JsonOption, add_filter_options, report_no_sessions
from turntape.turns.records import STAGE_LABELS

_BAR_WIDTH = 20


@add_filter_options
def command(
    analysis: Analysis,
    session_filter: Filter,
    group_by: Annotated[
        Literal["time", "release", "prompt", "model"] | None,
        typer.Option("--by", case_sensitive=False, help="Group by this field, with one row per value."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show latency percentiles by stage, turns without a latency, interruptions and cost."""
    result = analysis.trend(session_filter, group_by) if group_by else analysis.stats(session_filter)
    if as_json:
        print_json(result)
    elif isinstance(result, Stats) and result.sessions:
        _print_latency(result)
        _print_cost(result.cost)
    elif isinstance(result, list) and result:
        headers = [
            str(group_by).title(),
            ">Sessions",
            ">Turns",
            ">p50",
            ">p95",
            ">Interrupted",
            ">Cost per turn",
        ]
        print_table(headers, map(_format_trend_row, result))
    else:
        report_no_sessions(analysis, session_filter)


def _format_trend_row(point: TrendPoint) -> list[Cell]:
    return [
        point.label or "(none)",
        f"{point.sessions:,}",
        f"{point.turns:,}",
        format_seconds(point.p50_s),
        format_seconds(point.p95_s),
        format_percent(point.interruption_rate),
        format_cost(point.cost_per_turn_usd),
    ]


def _format_distribution(distribution: Distribution) -> list[Cell]:
    durations_s = (distribution.p50_s, distribution.p95_s, distribution.p99_s, distribution.mean_s)
    return [f"{distribution.count:,}", *map(format_seconds, durations_s)]


def _print_latency(stats: Stats) -> None:
    counts = f"{format_count(stats.sessions, 'session')}, {format_count(stats.turns, 'turn')}"
    title = f"{counts}, {stats.minutes:,.1f} minutes"
    print_lines(style_text(title, "bold"), "")
    rows: list[list[Cell]] = [[("Voice to voice", "bold"), *_format_distribution(stats.latency), ""]]
    max_mean_s = max(distribution.mean_s or 0 for distribution in stats.stages.values()) or 1
    for stage, distribution in stats.stages.items():
        if distribution.count:
            bar_length = round((distribution.mean_s or 0) / max_mean_s * _BAR_WIDTH)
            bar_cell = ("\u2588" * bar_length, STAGE_COLOURS[stage])
            rows.append([f"  {STAGE_LABELS[stage]}", *_format_distribution(distribution), bar_cell])
    print_table(["Latency (s)", ">Turns", ">p50", ">p95", ">p99", ">Mean", ""], rows, truncate=True)
    if stats.sources:
        print_lines(
            "", "Measured from: " + ", ".join(f"{name} {count:,}" for name, count in stats.sources.items())
        )
    if stats.missing:
        print_lines("", f"{format_count(sum(stats.missing.values()), 'turn')} without a latency:")
        count_width = len(f"{max(stats.missing.values()):,}")
        for reason, count in stats.missing.items():
            print_lines(f"  {count:{count_width},}  {MISSING_LATENCY_REASONS[reason]}")
    interruption_rate = format_percent(stats.interruption_rate)
    print_lines("", f"Interrupted: {format_count(stats.interruptions, 'turn')} ({interruption_rate})", "")


def _print_cost(cost: Cost) -> None:
    if cost.total_usd is None:
        print_lines("Cost: unknown for all of these turns.")
        return
    rows: list[list[Cell]] = [
        [item.stage.upper(), item.provider or "unknown", item.model or "", format_cost(item.cost_usd)]
        for item in cost.by_provider
    ]
    total = format_cost(cost.total_usd, estimated=cost.estimated_turns > 0, partial=cost.unpriced_turns > 0)
    print_table(["Cost", "Provider", "Model", ">USD"], [*rows, [("Total", "bold"), "", "", (total, "bold")]])
    rates = {"turn": cost.per_turn_usd, "minute": cost.per_minute_usd, "session": cost.per_session_usd}
    print_lines("", ", ".join(f"{format_cost(usd)} per {unit}" for unit, usd in rates.items()))
    if cost.unheard_usd is not None and cost.total_usd:
        unheard_percent = format_percent(cost.unheard_usd / cost.total_usd)
        print_lines(f"Unheard output: {format_cost(cost.unheard_usd)} ({unheard_percent})")
    if cost.input_tokens is not None:
        cached_tokens = cost.cached_tokens or 0
        output_tokens = cost.output_tokens or 0
        print_lines(f"Tokens: {cost.input_tokens:,} in ({cached_tokens:,} cached), {output_tokens:,} out")
    if cost.estimated_turns:
        print_lines(f"~ The cost of {format_count(cost.estimated_turns, 'turn')} is an estimate.")
    if cost.unpriced_turns:
        print_lines(
            "+ The total excludes the unknown part of the cost of "
            f"{format_count(cost.unpriced_turns, 'turn')}."
        )
