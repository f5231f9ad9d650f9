import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from turntape.bot import local
from turntape.core.errors import TurntapeError

constants = pytest.importorskip("huggingface_hub.constants")

from turntape.bot.local import convert, files  # noqa: E402


def set_hub_port(monkeypatch, port):
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # Skips the retry delays.


@pytest.fixture
def hub(project, monkeypatch):
    """A loopback hub with one repository, and empty caches."""
    state = SimpleNamespace(requests=[], assets=project / "assets")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.requests.append(self.path)
            exists = self.path.startswith("/acme/tiny/")
            self.send_response(200 if exists else 404)
            headers = (
                {"ETag": '"abc"', "X-Repo-Commit": "0" * 40} if exists else {"X-Error-Code": "RepoNotFound"}
            )
            for name, value in {"Content-Length": "7", **headers}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_port(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project / "hub"))
        monkeypatch.setattr("huggingface_hub.file_download.constants.HF_HUB_CACHE", str(project / "hub"))
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(state.assets))
        yield state
        server.shutdown()


def copy_weights(sources, directory):
    shutil.copyfile(sources[files.WEIGHTS_FILE], directory / "model.bin")


def get_converted_model(conversion=copy_weights, name="acme/tiny"):
    return files.get_converted_model_directory(name, "THE_SETTING", [files.WEIGHTS_FILE], conversion)


def test_model_is_downloaded_and_converted_once(hub, capsys):
    conversions = []
    with ThreadPoolExecutor(3) as pool:
        (directory,) = set(
            pool.map(
                lambda _: get_converted_model(
                    lambda *arguments: conversions.append(copy_weights(*arguments))
                ),
                range(3),
            )
        )
    assert (directory / "model.bin").read_bytes() == b"weights"
    assert directory.is_relative_to(hub.assets)
    assert len(conversions) == 1
    assert "Downloading acme/tiny" in capsys.readouterr().err
    hub.requests.clear()
    assert get_converted_model() == directory
    assert files.download_file("acme/tiny", files.WEIGHTS_FILE, "THE_SETTING").read_bytes() == b"weights"
    assert hub.requests == []


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space"), TurntapeError)],
)
def test_failed_conversion_leaves_no_files(hub, error, expected_type):
    def fail_halfway(sources, directory):
        (directory / "model.bin").write_bytes(b"wei")
        raise error

    with pytest.raises(expected_type):
        get_converted_model(fail_halfway)
    assert not list(hub.assets.rglob("model.bin"))
    assert (get_converted_model() / "model.bin").read_bytes() == b"weights"


def test_download_accepts_huge_etag_timeout(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 2_000_000_000)
    assert files.download_file("acme/tiny", files.WEIGHTS_FILE, "THE_SETTING").read_bytes() == b"weights"


@pytest.mark.parametrize("name", ["acme/typo", "./no/such/folder"])
def test_unknown_model_error_names_its_setting(hub, name):
    with pytest.raises(TurntapeError, match=r"Found no .* Correct THE_SETTING"):
        get_converted_model(name=name)


def test_unreachable_hub_error_is_one_line_with_hint(hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        set_hub_port(monkeypatch, closed.getsockname()[1])
        with pytest.raises(TurntapeError, match=r"^Could not download acme/tiny .* Check the connection.*$"):
            get_converted_model()


def test_wrong_model_type_is_rejected(hub, project, monkeypatch):
    (project / "mine").mkdir()
    for file in convert.LLAMA_FILES:
        (project / "mine" / file).write_text(json.dumps({"model_type": "bert"}))
    monkeypatch.setenv("TURNTAPE_LOCAL_LLM_MODEL", "mine")
    with pytest.raises(TurntapeError, match=r"it is a bert model.*TURNTAPE_LOCAL_LLM_MODEL"):
        local.prepare_llm()
    assert hub.requests == []


def test_whisper_converts_from_user_directory(synthesize, project, monkeypatch):
    (project / "my-whisper").mkdir()
    for file in convert.WHISPER_FILES:
        shutil.copyfile(files.download_file("openai/whisper-tiny", file, ""), project / "my-whisper" / file)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(project / "assets"))
    monkeypatch.setenv("TURNTAPE_LOCAL_STT_MODEL", "my-whisper")
    model = local.stt.models.get(local.prepare_stt())
    assert "France" in model.transcribe(synthesize("What is the capital of France?"), 16_000, "en")
    assert list((project / "assets").rglob("model.bin"))


@pytest.mark.parametrize(
    ("setting", "value", "prepare", "message"),
    [
        ("VOICE", "Alice", local.prepare_tts, "TURNTAPE_LOCAL_VOICE"),
        ("VOICE", ".env", local.prepare_tts, "Cannot load the model"),
        ("LANGUAGE", "klingon", local.prepare_stt, "TURNTAPE_LOCAL_LANGUAGE"),
        ("THREADS", "0", local.prepare_llm, "TURNTAPE_LOCAL_THREADS"),
    ],
)
def test_invalid_setting_is_named_in_error(local_models, monkeypatch, setting, value, prepare, message):
    monkeypatch.setenv(f"TURNTAPE_LOCAL_{setting}", value)
    with pytest.raises(TurntapeError, match=message):
        prepare()


def test_missing_extra_error_has_install_command(monkeypatch):
    monkeypatch.setattr("turntape.core.errors.find_spec", lambda _: None)
    monkeypatch.setenv("TURNTAPE_LOCAL_VOICE", "not-loaded-yet")
    with pytest.raises(TurntapeError, match=r"pip install .*\[local\]"):
        local.prepare_tts()
