"""Recordings in S3-compatible object storage."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import IO, Any, Self, override

from pydantic import AliasChoices, Field, SecretStr, field_validator, model_validator

from turntape.core.errors import TurntapeError, UnavailableError, require_extra
from turntape.core.settings import Settings, SettingsSection
from turntape.store.files import get_wav_path

_BUCKET_URL_PATTERN = re.compile(r"(?i:s3)://([\w.-]+)((?:/\w[\w.=+@-]*)*)/?", re.ASCII)
_ENDPOINT_PATTERN = re.compile(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", re.ASCII)
_ERROR_CODE_PATTERNS = (r"<Code>(\w+)<", r"status code: (\d+ \w+)")
_MIN_READ_BYTES = 1 << 16
_MAX_READ_AHEAD_BYTES = 1 << 23
_CHECK_KEY = ".turntape-check"


def _create_aliased_field(*variable_names: str) -> Any:
    return Field(default=None, validation_alias=AliasChoices(*variable_names))


class BucketSettings(SettingsSection):
    recordings_url: str | None = None
    recordings_role: bool = False
    endpoint: str | None = _create_aliased_field("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    region: str | None = _create_aliased_field("AWS_REGION", "AWS_DEFAULT_REGION")
    access_key_id: str | None = _create_aliased_field("AWS_ACCESS_KEY_ID")
    secret_access_key: SecretStr | None = _create_aliased_field("AWS_SECRET_ACCESS_KEY")
    session_token: SecretStr | None = _create_aliased_field("AWS_SESSION_TOKEN")

    @field_validator("recordings_url")
    @classmethod
    def _validate_bucket_url(cls, url: str | None) -> str | None:
        if url and not _BUCKET_URL_PATTERN.fullmatch(url):
            raise ValueError("write s3://bucket or s3://bucket/prefix, and any server in AWS_ENDPOINT_URL")
        return url

    @model_validator(mode="after")
    def _validate_connection(self) -> Self:
        if not self.recordings_url:
            return self
        # Without keys, the client would request credentials from the cloud's metadata address.
        if not (self.recordings_role or (self.access_key_id and self.secret_access_key)):
            raise ValueError(
                "TURNTAPE_RECORDINGS_URL needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or TURNTAPE_RECORDINGS_ROLE=true to use this machine's own role."
            )
        if self.endpoint and not _ENDPOINT_PATTERN.fullmatch(self.endpoint):
            raise ValueError("Write AWS_ENDPOINT_URL as https://host or http://host:port.")
        return self


def get_configured_bucket(settings: Settings) -> Bucket | None:
    """Return the bucket that TURNTAPE_RECORDINGS_URL names, or None if it is not set."""
    bucket_settings = settings.get_section(BucketSettings)
    return _get_shared_bucket(bucket_settings) if bucket_settings.recordings_url else None


@cache
def _get_shared_bucket(settings: BucketSettings) -> Bucket:
    return Bucket(settings)


class Bucket:
    """Recordings by session id. It is thread-safe, and raises `UnavailableError` if a request fails."""

    def __init__(self, settings: BucketSettings) -> None:
        require_extra("s3", "obstore")
        from obstore.store import S3Store

        name, _, prefix = str(settings.recordings_url)[len("s3://") :].rstrip("/").partition("/")
        endpoint = settings.endpoint and settings.endpoint.rstrip("/")
        self.location = f"s3://{name}/{prefix}".rstrip("/")
        if endpoint:
            self.location += f" at {endpoint}"
        config: dict[str, Any] = {
            "aws_endpoint_url_s3": endpoint,
            "region": settings.region,
            "access_key_id": settings.access_key_id,
            "secret_access_key": settings.secret_access_key and settings.secret_access_key.get_secret_value(),
            "session_token": settings.session_token and settings.session_token.get_secret_value(),
        }
        self._client = S3Store(
            name,
            prefix=prefix or None,
            client_options={"allow_http": bool(endpoint), "timeout": timedelta(seconds=60)},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
            **{key: value for key, value in config.items() if value},
        )

    def upload(self, session_id: str, path: Path) -> None:
        with self._translate_errors():
            self._client.put(
                _get_object_key(session_id), path, attributes={"Content-Type": "audio/wav"}, max_concurrency=2
            )

    def get_size(self, session_id: str) -> int | None:
        """Return the recording's size in bytes, or None if the bucket does not have it."""
        with self._translate_errors():
            try:
                return self._client.head(_get_object_key(session_id))["size"]
            except FileNotFoundError:
                return None

    def read_range(self, session_id: str, start: int, end: int) -> bytes:
        with self._translate_errors():
            return bytes(self._client.get_range(_get_object_key(session_id), start=start, end=end))

    def delete(self, session_ids: Sequence[str]) -> None:
        with self._translate_errors():
            self._client.delete([_get_object_key(session_id) for session_id in session_ids])

    def check(self) -> None:
        """Verify the permissions to write, read and delete, with a temporary object."""
        with self._translate_errors():
            self._client.put(_CHECK_KEY, b"ok")
            self._client.get_range(_CHECK_KEY, start=0, end=1)
            self._client.delete(_CHECK_KEY)

    @contextmanager
    def open(self, session_id: str, size: int) -> Iterator[IO[bytes]]:
        """Open a recording of `size` bytes as a seekable file that downloads ranges on demand."""
        reader = _RangeReader(self, session_id, size)
        try:
            with io.BufferedReader(reader, buffer_size=_MIN_READ_BYTES) as file:
                yield file
        finally:
            if reader.error:
                raise reader.error

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError

        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            text = str(error)
            # Only the error code is quoted, because the full text can contain the key and the signature.
            matches = (re.search(pattern, text) for pattern in _ERROR_CODE_PATTERNS)
            cause = next((match[1] for match in matches if match), "no response")
            if isinstance(error, PermissionDeniedError | UnauthenticatedError) or "403 Forbidden" in text:
                hint = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and their permissions."
            else:
                hint = "Check the server, TURNTAPE_RECORDINGS_URL, AWS_REGION and AWS_ENDPOINT_URL."
            raise UnavailableError(f"Cannot use {self.location} ({cause}). {hint}") from None


def _get_object_key(session_id: str) -> str:
    return get_wav_path(Path(), session_id).name


class _RangeReader(io.RawIOBase):
    """Reads an object with range requests, and doubles the range size while reads are sequential.

    A failed request is stored in `error` and reads as end of file, because libsndfile ignores exceptions.
    """

    def __init__(self, bucket: Bucket, session_id: str, size: int) -> None:
        self.error: TurntapeError | None = None
        self._bucket = bucket
        self._session_id = session_id
        self._size = size
        self._position = 0
        self._chunk = memoryview(b"")
        self._chunk_start = 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    @override
    def readinto(self, buffer: Any) -> int:
        if self.error or self._position >= self._size:
            return 0
        if not 0 <= self._position - self._chunk_start < len(self._chunk):
            try:
                self._download_chunk(len(buffer))
            except TurntapeError as error:
                self.error = error
                return 0
        offset = self._position - self._chunk_start
        data = self._chunk[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _download_chunk(self, min_bytes: int) -> None:
        is_sequential = self._position == self._chunk_start + len(self._chunk)
        read_ahead_bytes = min(2 * len(self._chunk), _MAX_READ_AHEAD_BYTES) if is_sequential else 0
        end = min(self._position + max(min_bytes, read_ahead_bytes, _MIN_READ_BYTES), self._size)
        self._chunk = memoryview(self._bucket.read_range(self._session_id, self._position, end))
        self._chunk_start = self._position
