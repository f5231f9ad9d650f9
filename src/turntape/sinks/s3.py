"""Writes a call's audio to the upload spool, and moves it to the bucket when the call ends."""

from functools import cache
from typing import override

from turntape.core.errors import describe_error, logger
from turntape.core.settings import Settings
from turntape.sinks.wav import WavSink
from turntape.store import Store
from turntape.store.bucket import Bucket
from turntape.store.database import DATABASE_FILE_NAME
from turntape.store.files import FileOwnerLock, get_wav_path, make_private_directory
from turntape.store.recordings import get_upload_spool_directory
from turntape.store.tombstones import load_tombstone_times
from turntape.turns.records import Audio


class S3Sink(WavSink):
    def __init__(self, settings: Settings, bucket: Bucket) -> None:
        super().__init__(get_upload_spool_directory(settings.data_dir))
        self._uploader = get_uploader(settings, bucket)
        self._file_lock: FileOwnerLock | None = None
        self._session_id = ""

    @override
    def write(self, audio: Audio) -> None:
        if self._file_lock is None:
            make_private_directory(self._data_dir.parent)
            self._file_lock = FileOwnerLock(get_wav_path(self._data_dir, audio.session_id))
            self._session_id = audio.session_id
        super().write(audio)

    @override
    def close(self) -> None:
        if self._file_lock:
            with self._file_lock:
                super().close()
                self._uploader.move_to_bucket(self._session_id)


class RecordingUploader:
    """Moves WAV files from the spool to the bucket. Logs once when uploads fail, and once on recovery."""

    def __init__(self, settings: Settings, bucket: Bucket) -> None:
        self.spool_directory = get_upload_spool_directory(settings.data_dir)
        self._settings = settings
        self._bucket = bucket
        self._is_failing = False

    def move_to_bucket(self, session_id: str) -> None:
        """Upload and delete one file, whose lock the caller holds. On failure it stays in the spool."""
        path = get_wav_path(self.spool_directory, session_id)
        try:
            stat = path.stat()
            if stat.st_size and not self._has_tombstone(session_id, stat.st_mtime):
                self._bucket.upload(session_id, path)
            if self._has_tombstone(session_id, stat.st_mtime):  # It may have been deleted during the upload.
                self._bucket.delete([session_id])
            path.unlink()
        except Exception as error:
            if not self._is_failing:
                logger.warning(
                    "Upload failed; recordings stay in %s. %s", self.spool_directory, describe_error(error)
                )
            self._is_failing = True
        else:
            if self._is_failing:
                logger.warning("Uploads to %s have resumed.", self._bucket.location)
            self._is_failing = False

    def _has_tombstone(self, session_id: str, modified_at: float) -> bool:
        settings = self._settings
        if not (settings.database_url or (settings.data_dir / DATABASE_FILE_NAME).exists()):
            return False
        with Store.from_settings(settings).read() as connection:
            return modified_at <= load_tombstone_times(connection, [session_id]).get(session_id, -1)


@cache
def get_uploader(settings: Settings, bucket: Bucket) -> RecordingUploader:
    """Return the uploader that all calls and the upload job share, so that an outage is logged once."""
    return RecordingUploader(settings, bucket)
