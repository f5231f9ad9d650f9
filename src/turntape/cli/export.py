"""`turntape export`"""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from turntape.analysis import Analysis, Filter
from turntape.analysis.export import export_calls
from turntape.cli._format import (
    format_count,
    print_json,
    print_lines,
    print_status,
    sanitize_line,
    show_progress_bar,
)
from turntape.cli._options import add_filter_options, open_output_file, report_no_sessions
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TRACE_PANEL = "Trace back ends"


@add_filter_options
def command(
    settings: Settings,
    analysis: Analysis,
    session_filter: Filter,
    output_format: Annotated[
        Literal["csv", "jsonl", "chat"] | None,
        typer.Option(
            "--format",
            "-f",
            case_sensitive=False,
            help="The file format. Defaults to the suffix of --out, or csv.",
        ),
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", "-o", help="The output file. Defaults to standard output.")
    ] = None,
    backend_name: Annotated[
        str | None,
        typer.Option(
            "--to",
            metavar="NAME",
            help="Send calls as traces to this back end, such as langfuse.",
            rich_help_panel=_TRACE_PANEL,
        ),
    ] = None,
    resend: Annotated[
        bool,
        typer.Option(
            "--again", help="Also send turns that were already delivered.", rich_help_panel=_TRACE_PANEL
        ),
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Write JSON Lines. With --to, print the report as JSON.")
    ] = False,
) -> None:
    """Write turns as CSV, JSON Lines or a chat-format data set, or send calls to a trace back end.

    With --mark, only turns with that mark are written. In the chat format, only they are training targets.
    """
    if (backend_name and (output_format or output_path)) or (resend and not backend_name):
        raise TurntapeError("--to and --again send traces; --format and --out write a file. Use one pair.")
    if backend_name:
        _send_traces(settings, analysis, session_filter, backend_name, resend, as_json)
        return
    if output_format is None:
        has_json_suffix = output_path and output_path.suffix.lower() in _JSON_SUFFIXES
        output_format = "jsonl" if as_json or has_json_suffix else "csv"
    if output_path and str(output_path) != "-":
        with open_output_file(output_path, analysis.store) as file:
            record_count = export_calls(analysis, session_filter, output_format, file)
        record_type = "conversation" if output_format == "chat" else "turn"
        print_status(f"Wrote {format_count(record_count, record_type)} to {output_path}")
    else:
        record_count = export_calls(analysis, session_filter, output_format, sys.stdout.buffer)
    if not record_count and not analysis.session_ids(session_filter):
        report_no_sessions(analysis, session_filter)


def _send_traces(
    settings: Settings,
    analysis: Analysis,
    session_filter: Filter,
    backend_name: str,
    resend: bool,
    as_json: bool,
) -> None:
    from turntape.jobs.trace_backfill import backfill_traces

    with show_progress_bar("Sending calls") as update_progress:
        result = backfill_traces(
            analysis.store,
            settings,
            backend_name,
            None if session_filter == Filter() else analysis.session_ids(session_filter),
            again=resend,
            progress=update_progress,
            read_wav=lambda session_id, start_s, end_s: analysis.audio(session_id, start_s, end_s).wav(),
        )
    if as_json:
        print_json(result)
    else:
        print_lines(*map(sanitize_line, result.summary().splitlines()))
    raise typer.Exit(1 if result.problems else 0)
