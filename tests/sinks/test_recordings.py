import io
import os
import subprocess
import sys
import time

import pytest
import soundfile
from fastapi.testclient import TestClient
from support.calls import store_call
from support.filled import count_table_rows, find_files_containing
from support.proxy import get_unreachable_url
from support.servers import SECRET, build_s3_env

import turntape
from turntape.analysis import Analysis, NotFoundError
from turntape.core.errors import UnavailableError
from turntape.core.settings import Settings
from turntape.dashboard.app import create_app
from turntape.jobs.upload import upload_spooled_recordings
from turntape.serving import AccessPolicy
from turntape.sinks.registry import create_sinks, is_session_id_used
from turntape.sinks.s3 import get_uploader
from turntape.store.bucket import Bucket, get_configured_bucket
from turntape.store.files import get_wav_path
from turntape.store.recordings import get_upload_spool_directory
from turntape.store.schema import forgotten, owed_deletion
from turntape.turns.records import Audio

PCM = bytes(range(256)) * 250  # One second.
CRASH_SCRIPT = """
import os
from turntape import Audio
from turntape.core.settings import Settings
from turntape.sinks.registry import create_sinks
create_sinks("wav", Settings.load())[0].write(Audio("crashed", 16000, 0, bytes(range(256)) * 250))
os._exit(9)
"""


@pytest.fixture
def uploaded(store, bucket):
    """The session id and the WAV bytes of a call whose recording is only in the bucket."""
    call, _ = store_call(store, session_id="far+away@1", started_at=time.time() - 100, sample_rate=48000)
    wav = get_wav_path(store.data_dir, call.session_id)
    bucket.upload(call.session_id, wav)
    wav_bytes = wav.read_bytes()
    wav.unlink()
    return call.session_id, wav_bytes


def run_upload_job():
    settings = Settings.load()
    upload_spooled_recordings(get_uploader(settings, get_configured_bucket(settings)))


def test_recording_moves_from_spool_to_bucket_on_close(store, bucket):
    (sink,) = create_sinks("wav", Settings.load())
    for second in range(100):  # Long enough to be uploaded in parts.
        sink.write(Audio("one", 16000, second * 16000, PCM))
    run_upload_job()
    assert bucket.get_size("one") is None
    assert Analysis(store).audio("one", 99).samples.tobytes() == PCM
    sink.close()
    assert list(get_upload_spool_directory(store.data_dir).iterdir()) == []
    assert Analysis(store).audio("one").samples.tobytes() == PCM * 100
    assert is_session_id_used("one", ["wav"], Settings.load())
    with pytest.raises(NotFoundError):
        Analysis(store).audio("two")


def test_crashed_recording_is_uploaded(store, bucket):
    assert subprocess.run([sys.executable, "-c", CRASH_SCRIPT]).returncode == 9
    run_upload_job()
    assert list(get_upload_spool_directory(store.data_dir).iterdir()) == []
    assert Analysis(store).audio("crashed").samples.tobytes() == PCM


def test_dashboard_fetches_only_requested_range(store, uploaded, monkeypatch):
    session_id, wav_bytes = uploaded
    range_sizes = []
    read = Bucket.read_range
    monkeypatch.setattr(
        Bucket, "read_range", lambda *args: range_sizes.append(args[3] - args[2]) or read(*args)
    )
    with TestClient(
        create_app(store, AccessPolicy.for_host("127.0.0.1", Settings.load()), Settings.load()),
        base_url="http://127.0.0.1",
    ) as client:
        url = f"/api/sessions/{session_id}"
        response = client.get(f"{url}/audio", headers={"Range": "bytes=2000000-2000999"})
        assert (response.status_code, response.content) == (206, wav_bytes[2_000_000:2_001_000])
        assert sum(range_sizes) < 100_000
        turn = client.get(f"{url}/turns/1/audio").content
        assert soundfile.info(io.BytesIO(turn)).duration > 1
        assert sum(range_sizes) < len(wav_bytes) / 2
        assert client.get(f"{url}/audio").content == wav_bytes


def test_read_failure_raises_instead_of_truncating(store, uploaded, monkeypatch):
    def read(self, session_id, start, end, original=Bucket.read_range):
        if start > 500_000:
            raise UnavailableError("Connection lost.")
        return original(self, session_id, start, end)

    monkeypatch.setattr(Bucket, "read_range", read)
    with pytest.raises(UnavailableError):
        Analysis(store).read_waveform(uploaded[0])


def test_bucket_deletion_is_retried_after_outage(store, bucket, uploaded, shell, monkeypatch):
    session_id, _ = uploaded
    with monkeypatch.context() as outage:
        outage.setenv("AWS_ENDPOINT_URL", get_unreachable_url())
        result = shell("forget", "--session", session_id, "--yes")
    assert (result.status, count_table_rows(store, owed_deletion)) == (1, 1)
    assert "1 recording not deleted" in result.err
    assert shell("forget", "--older-than", "1000d", "--yes").status == 0
    assert (bucket.get_size(session_id), find_files_containing(store.data_dir, session_id)) == (None, [])


def test_tombstoned_recording_is_not_uploaded(store, bucket, shell):
    store_call(store, session_id="late", wav=False)
    written_at = time.time()
    shell("forget", "--session", "late", "--yes")
    get_upload_spool_directory(store.data_dir).mkdir()
    (wav := get_wav_path(get_upload_spool_directory(store.data_dir), "late")).write_bytes(PCM)
    os.utime(wav, (written_at, written_at))
    run_upload_job()
    assert (count_table_rows(store, forgotten), wav.exists(), bucket.get_size("late")) == (1, False, None)


def test_wrong_key_is_masked_and_recording_stays_spooled(store, bucket, monkeypatch, caplog):
    bucket.check()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", wrong_key := SECRET + "-wrong")
    with pytest.raises(UnavailableError, match=r"SignatureDoesNotMatch.*AWS_SECRET_ACCESS_KEY"):
        get_configured_bucket(Settings.load()).check()
    (sink,) = create_sinks("wav", Settings.load())
    sink.write(Audio("one", 16000, 0, PCM))
    sink.close()
    assert "recordings stay in" in caplog.text
    assert wrong_key not in caplog.text
    assert Analysis(store).audio("one").samples.tobytes() == PCM
    get_wav_path(get_upload_spool_directory(store.data_dir), "one").unlink()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": ""}, "needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ({"TURNTAPE_RECORDINGS_URL": "recordings"}, "write s3://bucket"),
        ({"TURNTAPE_RECORDINGS_URL": "s3://a/../b"}, "write s3://bucket"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "Write AWS_ENDPOINT_URL as"),
    ],
)
def test_invalid_bucket_settings_fail_prepare_without_client(setenv, monkeypatch, store, overrides, cause):
    monkeypatch.setattr(Bucket, "__init__", lambda *_: pytest.fail("a client was made"))
    setenv(build_s3_env(get_unreachable_url(), "none") | overrides)
    with pytest.raises(turntape.TurntapeError, match=cause):
        turntape.prepare(["wav"])
    (sink,) = create_sinks("wav", Settings.load())
    sink.write(Audio("one", 16000, 0, PCM))
    sink.close()
    assert get_wav_path(store.data_dir, "one").exists()
