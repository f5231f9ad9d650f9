"""The entry point of retention's child process: `python -m turntape._retention_process MAX_AGE`."""

import sys

from turntape.analysis.filters import parse_time
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.core.text import remove_control_characters
from turntape.jobs.deletion import DeletionJob
from turntape.proxy.ingest import ingest_spool


def main(max_age: str) -> None:
    """Delete the data older than `max_age`. If any remains, write the reasons to stderr and exit with 1."""
    try:
        job = DeletionJob(Settings.load(), ingest_spool)
        warnings = job.execute(job.create_plan(before=parse_time(max_age))).warnings
    except TurntapeError as error:
        warnings = [str(error)]
    if warnings:
        sys.exit(remove_control_characters("\n".join(warnings), include_bidi=True))


if __name__ == "__main__":
    main(sys.argv[1])
