"""`turntape forget`"""

import re
from typing import Annotated

import typer

from turntape.analysis.filters import parse_time
from turntape.cli._format import (
    format_count,
    format_local_time,
    print_lines,
    print_status,
    sanitize_line,
    show_progress_bar,
)
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.jobs.deletion import DeletionJob
from turntape.jobs.deletion_plan import DeletionPlan
from turntape.proxy.ingest import ingest_spool

_ROW_LABELS = {
    "conversation": "call",
    "conversation_turn": "turn",
    "event": "event",
    "llm_call": "LLM call",
    "raw_call": "raw request",
    "memory": "remembered fact",
    "turn_mark": "mark",
    "eval_result": "eval result",
}
_MAX_DISPLAYED_IDS = 10


def command(
    session: Annotated[list[str] | None, typer.Option(help="A full session id. May be repeated.")] = None,
    caller: Annotated[
        str | None,
        typer.Option(help="The caller_id passed to attach, a browser's id, or its displayed hash."),
    ] = None,
    older_than: Annotated[str | None, typer.Option(help="An age such as 30d, or a date.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
) -> None:
    """Remove calls or a caller everywhere: rows, messages, indexes, memories, audio and Langfuse traces.

    It lists the data and asks for confirmation. If any data remains, it reports that and exits with 1.
    """
    if sum(option is not None for option in (session or None, caller, older_than)) != 1:
        raise TurntapeError("Give one of --session ID, --caller ID or --older-than 30d.")
    before = None if older_than is None else _parse_cutoff(older_than)
    job = DeletionJob(Settings.load(), ingest_spool)
    plan = job.create_plan(session_ids=session or (), caller_id=caller, before=before)

    if plan.is_empty:
        if before is None:
            print_lines("There is nothing new to remove.")
        else:
            print_lines(f"Nothing is from before {format_local_time(before)}.")
        result = job.execute(plan)
    else:
        print_lines("This will remove:", *(f"  {sanitize_line(line)}" for line in _format_plan(plan, job)))
        if not (yes or typer.confirm("Remove all this? It cannot be undone")):
            print_status("Nothing was removed.")
            raise typer.Exit(1)
        with show_progress_bar("Forgetting") as progress:
            result = job.execute(plan, progress)
        print_lines(
            f"Removed, with {format_count(result.message_count, 'message')} that nothing else shared."
        )

    for warning in result.warnings:
        print_status(f"Left: {warning}")
    raise typer.Exit(1 if result.warnings else 0)


def _parse_cutoff(text: str) -> float:
    if re.fullmatch(r"[\d. ]+m( ago)?", text.strip(), re.I):
        raise TurntapeError(f"{text!r} could be minutes or months. Write an age such as 90min or 180d.")
    return parse_time(text)


def _format_plan(plan: DeletionPlan, job: DeletionJob) -> list[str]:
    row_counts = {table.name: count for table, count in plan.row_counts.items()}
    rows = [
        format_count(row_counts[name], label) for name, label in _ROW_LABELS.items() if row_counts.get(name)
    ]
    session_ids = sorted(plan.stored_session_ids)
    lines = []
    if session_ids:
        lines.append(_format_session_ids(session_ids))
    if rows:
        lines.append(f"{', '.join(rows)}, and all that is derived from them, in {job.store.location}")
    if plan.files:
        lines.append(f"{format_count(len(plan.files), 'file')} in {job.store.data_dir}")
    if session_ids and job.remote.bucket:
        lines.append(f"their recordings in {job.remote.bucket.location}")
    if session_ids and not job.store.is_sqlite:
        lines.append(
            "their files on any other host, when a bot next starts there or `turntape forget` is run there"
        )
    if row_counts.get("conversation_turn"):
        lines += [f"their traces in {project.endpoint.where}" for project in job.remote.projects]
    return lines


def _format_session_ids(session_ids: list[str]) -> str:
    text = ", ".join(session_ids[:_MAX_DISPLAYED_IDS])
    hidden_count = len(session_ids) - _MAX_DISPLAYED_IDS
    return f"{text}, and {hidden_count:,} more" if hidden_count > 0 else text
