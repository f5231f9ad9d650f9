import threading
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from turntape.core.settings import Settings
from turntape.dashboard.app import DashboardServer
from turntape.serving import AccessPolicy, bind_listener, get_listener_url
from turntape.store import Store
from turntape.testing.browser import CHROMIUM_FLAGS, find_chromium
from turntape.testing.server import free_port

RECORD_PLAYBACK_START = (
    "addEventListener('playing', (e) => window.playingFrom = { s: e.target.currentTime }, true)"
)
expect.set_options(timeout=30_000)


@pytest.fixture(autouse=True)
def unused_proxy_port(project, monkeypatch):
    """Keep the tests away from a proxy that runs on the default port."""
    monkeypatch.setenv("TURNTAPE_PROXY_URL", f"http://127.0.0.1:{free_port()}")


@contextmanager
def run_dashboard():
    settings = Settings.load()
    listener = bind_listener("127.0.0.1", 0)
    server = DashboardServer(
        Store.from_settings(settings), AccessPolicy.for_host("127.0.0.1", settings), settings
    )
    thread = threading.Thread(target=server.run, args=[[listener]])
    thread.start()
    try:
        with httpx.Client(base_url=get_listener_url(listener), trust_env=False, timeout=60) as client:
            client.get("/health")
            yield client
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture
def api(store):
    """A client of a dashboard on the project's store."""
    with run_dashboard() as client:
        yield client


@pytest.fixture
def any_api(any_store):
    with run_dashboard() as client:
        yield client


@pytest.fixture(scope="module")  # While Playwright runs, no test can start an event loop.
def chromium(needs):
    path = needs(find_chromium(), "install Chromium to test the pages")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(chromium, api):
    """A page that fails its test on a script error, a CSP violation or a request to another host."""
    errors = []

    def on_request(request):
        if not request.url.startswith((str(api.base_url), "data:")):
            errors.append(request.url)

    def on_console_message(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    with chromium.new_context(base_url=str(api.base_url), viewport={"width": 1400, "height": 900}) as context:
        context.on("request", on_request)
        context.add_init_script(RECORD_PLAYBACK_START)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", on_console_message)
        yield page
    assert errors == []
