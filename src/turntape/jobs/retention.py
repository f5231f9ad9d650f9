"""Runs the deletion job periodically for expired calls, while a bot or the proxy is running."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from pydantic import field_validator

from turntape.core.errors import logger
from turntape.core.settings import SettingsSection
from turntape.core.text import collapse_whitespace
from turntape.store.files import FileOwnerLock, open_private_file

RUN_INTERVAL_S = 6 * 3600
_POLL_INTERVAL_S = 60
_LAST_RUN_FILE = ".retention"
# No minutes, because "6m" may be intended as six months.
_MAX_AGE_PATTERN = re.compile(r"[1-9]\d{0,5} ?(h|hours?|d|days?|w|weeks?)", re.I)


class RetentionSettings(SettingsSection):
    retention: str | None = None

    @field_validator("retention")
    @classmethod
    def _validate_max_age(cls, max_age: str | None) -> str | None:
        if max_age and not _MAX_AGE_PATTERN.fullmatch(max_age):
            raise ValueError("write how long calls are kept, such as 12h, 30d or 26w")
        return max_age


def run_retention_loop(data_dir: Path, max_age: str, project_directory: Path) -> None:
    """Delete expired calls every `RUN_INTERVAL_S`, until the process exits."""
    while True:
        with suppress(OSError):  # Another process holds the lock.
            run_retention_if_due(data_dir, max_age, project_directory)
        time.sleep(_POLL_INTERVAL_S)


def run_retention_if_due(data_dir: Path, max_age: str, project_directory: Path) -> None:
    """Delete the calls older than `max_age`, unless a process did so within `RUN_INTERVAL_S`."""
    last_run_path = data_dir / _LAST_RUN_FILE
    with FileOwnerLock(last_run_path):
        if _has_run_recently(last_run_path, max_age):
            return
        # A child process, so that deletion does not compete with audio for the interpreter lock.
        process = subprocess.run(
            [sys.executable, "-P", "-m", "turntape._retention_process", max_age],
            cwd=project_directory,
            env=os.environ | {"TURNTAPE_DATA_DIR": str(data_dir)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        with open_private_file(last_run_path, "wb") as file:
            file.write(max_age.encode())
    if process.returncode:
        logger.warning("Retention did not finish. %s", collapse_whitespace(process.stderr))


def _has_run_recently(last_run_path: Path, max_age: str) -> bool:
    if not last_run_path.exists() or last_run_path.read_text() != max_age:
        return False
    return 0 <= time.time() - last_run_path.stat().st_mtime < RUN_INTERVAL_S
