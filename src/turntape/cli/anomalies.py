"""`turntape anomalies`"""

from typing import Annotated

import typer

from turntape.analysis import FINDING_TITLES, NO_LIMIT, STAGE_COLOURS, Analysis, Filter
from turntape.analysis.anomalies import OBSERVATION_RULES
from turntape.analysis.results import Finding, Findings
from turntape.cli._format import (
    UNKNOWN,
    Cell,
    format_count,
    get_terminal_width,
    print_json,
    print_lines,
    print_status,
    print_table,
    style_text,
    wrap_text,
)
from turntape.cli._options import JsonOption, LimitOption, add_filter_options, report_no_sessions
from turntape.core.errors import TurntapeError
from turntape.turns.records import STAGE_LABELS

_MAX_PREVIEW_OBSERVATIONS = 5
_MIN_TABLE_WIDTH = 130


@add_filter_options
def command(
    analysis: Analysis,
    session_filter: Filter,
    kind: Annotated[
        str | None,
        typer.Option(help=f"List only this kind: {', '.join(FINDING_TITLES)}.", show_default=False),
    ] = None,
    limit: LimitOption = 30,
    as_json: JsonOption = False,
) -> None:
    """List anomalous turns, newest first, each with the responsible stage; then usage observations.

    The thresholds are settings, such as TURNTAPE_SLOW_TURN_S. See docs/analysis.md.
    """
    kind = kind and kind.lower().replace("-", "_")
    if kind and kind not in FINDING_TITLES:
        raise TurntapeError(f"Unknown --kind {kind!r}. Choose from {', '.join(FINDING_TITLES)}.")
    sections = {}
    if kind not in OBSERVATION_RULES:
        sections["anomalies"] = analysis.anomalies(session_filter, kind, limit or NO_LIMIT)
    if not kind or kind in OBSERVATION_RULES:
        observation_limit = limit if kind or as_json else min(limit, _MAX_PREVIEW_OBSERVATIONS)
        sections["observations"] = analysis.observations(session_filter, kind, observation_limit or NO_LIMIT)
    if as_json:
        print_json(sections)
        return
    session_count = len(analysis.series(session_filter))
    if not session_count:
        report_no_sessions(analysis, session_filter)
        return
    for index, (name, findings) in enumerate(sections.items()):
        if findings.total:
            if index > 0:
                print_lines("")
            _print_findings(name.title(), findings, show_counts=not kind)
        elif index == 0:
            qualifier = " of that kind" if kind else ""
            print_lines(f"No {name}{qualifier} in {format_count(session_count, 'session')}.")


def _print_findings(title: str, findings: Findings, *, show_counts: bool) -> None:
    print_lines(style_text(f"{title}: {findings.total:,}", "bold"))
    if show_counts:
        counts = ", ".join(f"{kind} {count:,}" for kind, count in findings.counts.items())
        print_lines(wrap_text(counts, 0, "dim"))
    print_lines("")
    if (get_terminal_width() or _MIN_TABLE_WIDTH) >= _MIN_TABLE_WIDTH:
        print_table(["Session", ">Turn", "Kind", "Stage", "Detail"], map(_format_row, findings.items))
    else:
        for finding in findings.items:
            location = style_text(f"{finding.session_id} turn {finding.turn_number}")
            print_lines(
                f"{location}  {style_text(finding.title, 'bold')}  {style_text(*_format_stage(finding))}"
            )
            print_lines(f"  {wrap_text(finding.message, 2)}")
    if len(findings.items) < findings.total:
        print_status(f"The newest {len(findings.items):,} of {findings.total:,}. Add --limit 0 for all.")


def _format_row(finding: Finding) -> list[Cell]:
    return [
        finding.session_id,
        str(finding.turn_number),
        finding.title,
        _format_stage(finding),
        finding.message,
    ]


def _format_stage(finding: Finding) -> tuple[str, str]:
    if not finding.stage:
        return UNKNOWN, "dim"
    return STAGE_LABELS[finding.stage], STAGE_COLOURS[finding.stage]
