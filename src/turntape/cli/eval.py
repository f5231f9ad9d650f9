"""`turntape eval`"""

from pathlib import Path
from typing import Annotated

import typer

from turntape.analysis import Analysis, Filter
from turntape.cli._format import (
    OUTCOME_STYLES,
    Cell,
    format_count,
    format_percent,
    print_json,
    print_lines,
    print_status,
    print_table,
    style_text,
    wrap_text,
)
from turntape.cli._options import JsonOption, add_filter_options, report_no_sessions
from turntape.core.settings import Settings
from turntape.evals.files import load_checks
from turntape.evals.judge import Judge
from turntape.evals.run import CheckSummary, Report, run_checks
from turntape.evals.scores import send_scores

_MAX_PRINTED_EXAMPLES = 5


@add_filter_options
def command(
    settings: Settings,
    analysis: Analysis,
    session_filter: Filter,
    file: Annotated[
        Path, typer.Argument(help="A YAML file of checks. See docs/evals.md.", show_default=False)
    ],
    use_cache: Annotated[
        bool, typer.Option("--cache/--no-cache", help="Reuse the judge's cached verdicts.")
    ] = True,
    export_scores: Annotated[
        bool, typer.Option("--scores/--no-scores", help="Send results to Langfuse, if it is configured.")
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Run checks over stored turns or calls, and store the results.

    Exit status: 0 if all checks pass, 1 if one fails, 2 if one could not be evaluated or none applied.
    """
    checks = load_checks(file)
    needs_judge = any(check.judge for check in checks)
    judge = Judge(analysis, settings, use_cache=use_cache) if needs_judge else None
    report = run_checks(analysis, checks, session_filter, judge)
    if export_scores:
        send_scores(settings, analysis, report, session_filter)
    if as_json:
        print_json(report)
    elif report.sessions:
        _print_report(report)
    if not report.sessions:
        report_no_sessions(analysis, session_filter)
    if report.scores_problem:
        print_status(f"{report.scores_problem} The results are stored, and the next run will send them.")
    raise typer.Exit(report.exit_status)


def _print_report(report: Report) -> None:
    headers = ["Check", ">Pass", ">Fail", ">Error", ">Rate", ">Required", "Result"]
    print_table(headers, map(_format_row, report.checks))
    for summary in report.checks:
        _print_examples(summary)
    sentences = [f"Checked {format_count(report.sessions, 'session')}."]
    if report.judge:
        sentences.append(
            f"The judge ({report.judge}) evaluated {format_count(report.judge_requests, 'new case')}."
        )
    if report.scores_sent:
        sentences.append(f"Sent {format_count(report.scores_sent, 'score')} to Langfuse.")
    print_lines("", wrap_text(" ".join(sentences), 0))


def _format_row(summary: CheckSummary) -> list[Cell]:
    return [
        summary.name,
        f"{summary.passed:,}",
        f"{summary.failed:,}",
        f"{summary.errors:,}",
        format_percent(summary.pass_rate),
        format_percent(summary.min_pass_rate),
        (summary.outcome, OUTCOME_STYLES.get(summary.outcome, "dim")),
    ]


def _print_examples(summary: CheckSummary) -> None:
    if summary.examples:
        print_lines("", style_text(summary.name, "bold"))
    for result in summary.examples[:_MAX_PRINTED_EXAMPLES]:
        location = result.session_id
        if result.turn_number is not None:
            location += f" turn {result.turn_number}"
        print_lines(f"  {style_text(result.outcome, OUTCOME_STYLES[result.outcome])}  {style_text(location)}")
        if result.reason:
            print_lines(f"    {wrap_text(result.reason, 4, 'dim')}")
    omitted_count = summary.failed + summary.errors - _MAX_PRINTED_EXAMPLES
    if omitted_count > 0:
        print_lines(f"  and {omitted_count:,} more")
