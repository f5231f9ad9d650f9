"""List the recorded sessions, or show the turns of one."""

from typing import Annotated

import typer

from turntape.analysis import Analysis, Filter
from turntape.cli import run_app, show
from turntape.cli._format import format_local_time, format_seconds, print_json, print_lines, sanitize_line
from turntape.cli._options import JsonOption, add_filter_options, report_no_sessions

HEADERS = ("Session ID", "First Turn Start", "Num Turns", "P50 V2V (s)", "P95 V2V (s)")
app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("show-session")(show.command)


@app.command("list-sessions")
@add_filter_options
def list_sessions(
    analysis: Analysis,
    session_filter: Filter,
    show_percentiles: Annotated[
        bool, typer.Option("--show-percentiles", help="Add the p50 and p95 of voice-to-voice latency.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List sessions, one per line, oldest first."""
    sessions = analysis.listing(session_filter)
    if as_json:
        print_json([session._asdict() for session in sessions])
        return
    if not sessions:
        report_no_sessions(analysis, session_filter)
        return
    rows = [
        (
            sanitize_line(session_id),
            format_local_time(started_at),
            turn_count,
            format_seconds(p50_s),
            format_seconds(p95_s),
        )
        for session_id, started_at, turn_count, p50_s, p95_s in sessions
    ]
    column_widths = [max(len(row[0]) for row in [HEADERS, *rows]), 19, 9]
    if show_percentiles:
        column_widths += [11, 11]
    row_template = "  ".join(f"{{:<{width}}}" for width in column_widths)
    print_lines(*(row_template.format(*row).rstrip() for row in [HEADERS, *rows]))


if __name__ == "__main__":
    run_app(app)
