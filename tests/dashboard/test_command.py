import http.client
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest

from turntape.dashboard.health import is_serving
from turntape.serving import bind_listener
from turntape.store.files import get_wav_path, make_private_directory


@pytest.fixture
def start_dashboard():
    processes = []

    def start_process(*arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "turntape", "dashboard", *map(str, arguments)]
        processes.append(subprocess.Popen(command, text=True, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


def test_second_process_stands_by_and_takes_over(store, start_dashboard):
    first = start_dashboard("--attached", "--port", 0)
    url = first.stdout.readline().strip()
    port = urlsplit(url).port
    while not is_serving(url, store):
        assert first.poll() is None

    with socket.create_connection(("127.0.0.1", port)) as oversized:
        oversized.sendall(b"GET / HTTP/1.1\r\nX-Long: " + b"x" * 70_000)
        assert oversized.recv(100).startswith(b"HTTP/1.1 400")

    make_private_directory(store.data_dir)
    get_wav_path(store.data_dir, "long").write_bytes(bytes(50_000_000))
    paused_player = http.client.HTTPConnection("127.0.0.1", port)
    paused_player.request("GET", "/api/sessions/long/audio")
    unread_response = paused_player.getresponse()
    assert unread_response.status == 200

    second = start_dashboard("--attached", "--port", port)
    standalone = start_dashboard("--port", port)
    assert second.stdout.readline().strip() == url
    assert standalone.communicate()[0] == f"A dashboard for this store is already running: {url}\n"
    assert first.communicate() == ("", "")
    unread_response.close()
    paused_player.close()
    while not is_serving(url, store):
        assert second.poll() is None
        time.sleep(0.1)
    assert second.communicate() == ("", "")
    assert [process.returncode for process in (first, second, standalone)] == [0, 0, 0]


def test_dashboard_of_another_store_is_not_shared(api, start_dashboard, monkeypatch):
    monkeypatch.setenv("TURNTAPE_DATA_DIR", "other-data")
    monkeypatch.setenv("TURNTAPE_DASHBOARD_PORT", str(api.base_url.port))
    attached = start_dashboard("--attached")
    standalone = start_dashboard()
    assert urlsplit(attached.stdout.readline().strip()).port not in (None, api.base_url.port)
    assert f"Port {api.base_url.port} is in use" in standalone.communicate()[1]
    assert standalone.returncode == 2


def test_unresponsive_server_is_not_a_dashboard(store, monkeypatch):
    monkeypatch.setattr("turntape.dashboard.health.PROBE_TIMEOUT_S", 0.1)
    with bind_listener("127.0.0.1", 0) as unresponsive:
        assert not is_serving(f"http://127.0.0.1:{unresponsive.getsockname()[1]}", store)


def test_allowed_hosts_require_token(start_dashboard, monkeypatch):
    monkeypatch.setenv("TURNTAPE_ALLOWED_HOSTS", "calls.example")
    process = start_dashboard("--port", 0)
    assert "TURNTAPE_TOKEN" in process.communicate()[1]
    assert process.returncode == 2
