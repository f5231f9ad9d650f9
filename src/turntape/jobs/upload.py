"""Uploads the recordings that a crash or an outage left in the spool."""

import time
from contextlib import suppress

from turntape.sinks.s3 import RecordingUploader
from turntape.store.files import FileOwnerLock, list_session_files

SCAN_INTERVAL_S = 5.0


def run_upload_loop(uploader: RecordingUploader) -> None:
    """Scan the spool periodically, until the process exits."""
    while True:
        upload_spooled_recordings(uploader)
        time.sleep(SCAN_INTERVAL_S)


def upload_spooled_recordings(uploader: RecordingUploader) -> None:
    """Move each WAV file that no running process has locked to the bucket."""
    for session_id, path in list_session_files(uploader.spool_directory):
        with suppress(OSError), FileOwnerLock(path):  # A locked file raises TimeoutError.
            if path.exists():
                uploader.move_to_bucket(session_id)
