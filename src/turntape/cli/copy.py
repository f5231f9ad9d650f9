"""`turntape copy`"""

from pathlib import Path
from typing import Annotated

import typer

from turntape.cli._format import (
    format_count,
    print_lines,
    print_status,
    print_table,
    sanitize_line,
    show_progress_bar,
)
from turntape.core.errors import TurntapeError, require_extra
from turntape.core.settings import Settings
from turntape.jobs.copy import CopyJob
from turntape.proxy.ingest import ingest_spool
from turntape.store import Store


def command(
    url: Annotated[
        str | None,
        typer.Argument(help="postgresql://... By default, TURNTAPE_DATABASE_URL.", show_default=False),
    ] = None,
    source_path: Annotated[
        Path | None,
        typer.Option("--from", help="The SQLite file. By default, the one in the data directory."),
    ] = None,
) -> None:
    """Copy a SQLite store into PostgreSQL, and verify it. Nothing is deleted from the source.

    Calls already in the target are skipped. With TURNTAPE_RECORDINGS_URL set, recordings are copied too.
    """
    require_extra("postgres", "psycopg")
    settings = Settings.load()
    target = Store.from_settings(settings, url)
    if target.is_sqlite:
        raise TurntapeError("Give PostgreSQL's URL, here or in TURNTAPE_DATABASE_URL.")
    job = CopyJob(settings, source_path, target, ingest_spool)

    with show_progress_bar("Copying") as progress:
        result = job.copy_rows(progress)
    rows = [
        (name, f"{stats.copied_count:,}", f"{stats.skipped_count:,}")
        for name, stats in sorted(result.table_stats.items())
        if stats.copied_count or stats.skipped_count
    ]
    print_table(("Table", ">Copied", ">Skipped"), rows)
    row_count = sum(stats.copied_count for stats in result.table_stats.values())
    print_lines(
        f"Copied {format_count(row_count, 'row')} to {sanitize_line(target.location)}, and verified each."
    )

    if job.bucket:
        with show_progress_bar("Uploading") as progress:
            recording_count = job.copy_recordings(job.bucket, progress)
        print_lines(f"Copied {format_count(recording_count, 'recording')} to {job.bucket.location}.")
    if result.unknown_names:
        print_status(
            f"Not copied, since they are not in turntape's schema: {', '.join(result.unknown_names)}."
        )
    for session_id in result.live_session_ids:
        print_status(f"Call {session_id} has not ended, so it was skipped. Run this again later.")
    raise typer.Exit(1 if result.live_session_ids else 0)
