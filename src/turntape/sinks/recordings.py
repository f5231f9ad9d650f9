"""The factory of the `wav` sink, which writes to the data directory or to a bucket."""

from typing import override

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.sinks.base import Sink, SinkContext, SinkFactory, check_writable
from turntape.sinks.s3 import S3Sink
from turntape.sinks.wav import WavSink
from turntape.store.bucket import get_configured_bucket
from turntape.store.files import get_wav_path
from turntape.store.recordings import open_wav


class RecordingSinkFactory(SinkFactory):
    @override
    def prepare(self, settings: Settings) -> list[str]:
        check_writable(settings.data_dir)
        bucket = get_configured_bucket(settings)
        return [f"Audio: {bucket.location if bucket else settings.data_dir}"]

    @override
    def create_sinks(self, context: SinkContext) -> list[Sink]:
        settings = context.settings
        try:
            bucket = get_configured_bucket(settings)
        except TurntapeError:
            bucket = None  # Invalid bucket settings must not lose the audio. `prepare` reports them.
        return [S3Sink(settings, bucket) if bucket else WavSink(settings.data_dir)]

    @override
    def has_session(self, context: SinkContext, session_id: str) -> bool:
        settings = context.settings
        if "store" in context.enabled_sinks:  # The database knows the uploaded calls, which saves a request.
            return get_wav_path(settings.data_dir, session_id).exists()
        with open_wav(settings.data_dir, session_id, settings) as wav:
            return wav is not None
