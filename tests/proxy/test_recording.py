"""The proxy process: storage, outages, authentication and replay."""

import json
import re
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from sqlalchemy import select
from support.proxy import API_PATHS, Proxy, build_chat_events, build_request_body
from support.waiting import block_until

from turntape.analysis import graph
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.llm.routes import RouteSettings
from turntape.proxy import ingest
from turntape.proxy.recorder import ProxyRecorder, RecorderConfig
from turntape.proxy.sanitize import sanitize_call
from turntape.proxy.server import resolve_upstreams
from turntape.serving import bind_listener, get_listener_url
from turntape.store import Store
from turntape.store.raw import RawCall, save_raw_calls
from turntape.store.schema import conversation, llm_call, raw_call
from turntape.store.spool import Spool
from turntape.turns.prices import BUILT_IN_PRICES

CHAT = API_PATHS["chat"]


def build_raw_call(number, prompt="Hello", reply="Hi"):
    body = b"".join(build_chat_events(reply))
    request = json.dumps(build_request_body(prompt)).encode()
    fields = {"provider": "openai", "method": "POST", "path": CHAT, "api": "chat", "status": 200}
    return RawCall(
        id=f"r{number}", started_at=time.time(), request_body=request, response_body=body, **fields
    )


def test_nuls_and_lone_surrogates_are_stored(any_store):
    call = build_raw_call(1, "a\x00b\ud83d", "c\x00\udc00")
    call.tags = {"app": "\udcff"}
    call.request_headers = [("User-Agent", "\udcff")]
    Spool(any_store.data_dir).write([sanitize_call(call, [], 10**6, redact=False)])
    ingest.ingest_spool(any_store, BUILT_IN_PRICES)
    detail = graph.load_request_detail(any_store, "r1")
    assert (detail.summary.asked, detail.summary.replied) == ("a\ufffdb\ufffd", "c\ufffd\ufffd")
    assert detail.attempts[0].request_body == call.request_body


def test_spool_recovery_deduplicates_and_skips_damaged_file(any_store, caplog):
    spool = Spool(any_store.data_dir)
    with any_store.write() as connection:
        save_raw_calls(connection, [build_raw_call(1), build_raw_call(2)])
    for batch in ([build_raw_call(4)], [build_raw_call(2), build_raw_call(3)], [build_raw_call(3)]):
        spool.write(batch)
    damaged = spool.files()[0]
    damaged.write_bytes(damaged.read_bytes()[:-5])
    ingest.ingest_spool(any_store, BUILT_IN_PRICES)
    assert sorted(summary.id for summary in graph.list_logged_requests(any_store)) == ["r1", "r2", "r3"]
    assert [file.suffix for file in spool.folder.iterdir()] == [".damaged"]
    assert damaged.stem in caplog.text


def test_bot_request_waits_for_conversation_row(any_store):
    Spool(any_store.data_dir).write(
        [replace(build_raw_call(index), call_id=f"turn{index}", session_id=f"s{index}") for index in (1, 2)]
    )
    while ingest.ingest_batch(any_store, BUILT_IN_PRICES, settled_at=0):
        pass
    assert graph.list_logged_requests(any_store) == []
    with any_store.write() as connection:
        connection.execute(
            conversation.insert().values(session_id="s1", started_at=1, updated_at=1, turn_count=0)
        )
    ingest.ingest_spool(any_store, BUILT_IN_PRICES)
    assert {summary.id: summary.replied for summary in graph.list_logged_requests(any_store)} == {
        "turn1": None,
        "turn2": "Hi",
    }


async def test_full_queue_drops_bodies_then_calls(store):
    recorder = ProxyRecorder(RecorderConfig(None, store.data_dir, 10**6), max_queue_bytes=30_000)
    await recorder.start()
    for number in range(20):
        recorder.record_call(build_raw_call(number, "long " * 2000))
    await recorder.close(90)
    with store.read() as connection:
        reasons = connection.scalars(select(raw_call.c.problem).order_by(raw_call.c.started_at)).all()
    assert reasons[:2] == [None, None]
    assert (
        len(reasons) - 2
        == sum("queue was full" in reason for reason in reasons[2:])
        == recorder.bodies_dropped_count
    )
    assert min(recorder.bodies_dropped_count, recorder.dropped_count) > 0
    assert len(reasons) + recorder.dropped_count == 20


def test_store_outage_and_worker_crash_lose_no_calls(project, upstream):
    database = project / "db-and-recordings" / "conversation_turns.db"
    database.mkdir(parents=True)  # A directory at this path makes the database unavailable.
    with Proxy(project, TURNTAPE_OPENAI_UPSTREAM=upstream.url) as proxy:
        assert proxy.http.post(CHAT, json=build_request_body("While it is away")).is_success
        block_until(lambda: (proxy.get_health()["status"], proxy.get_health()["spooled"]) == ("degraded", 1))
        assert "turntape_proxy_store_up 0.0" in proxy.http.get("/metrics").text
        assert "wait to be stored" in proxy.output
        (worker,) = psutil.Process(proxy.process.pid).children()
        worker.kill()
        assert proxy.http.post(CHAT, json=build_request_body("With no worker")).is_success
        database.rmdir()
        block_until(lambda: len(proxy.select_rows(llm_call)) == 2 and proxy.get_health()["status"] == "ok")

        with sqlite3.connect(database, isolation_level=None, timeout=60) as lock_connection:
            lock_connection.execute("BEGIN IMMEDIATE")
            assert proxy.http.post(CHAT, json=build_request_body("While it is locked")).is_success
            block_until(lambda: proxy.get_health()["recorded"] == 3)
            (worker,) = psutil.Process(proxy.process.pid).children()
            proxy.process.kill()
            proxy.process.communicate()
            lock_connection.execute("ROLLBACK")
        block_until(lambda: len(proxy.select_rows(llm_call)) == 3)
        block_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_graceful_shutdown_with_postgresql_and_token(project, upstream, postgres_url):
    token = "a-long+enough/token"
    env = {"TURNTAPE_DATABASE_URL": postgres_url, "TURNTAPE_TOKEN": token}
    with Proxy(project, TURNTAPE_OPENAI_UPSTREAM=upstream.url, **env) as proxy, ThreadPoolExecutor(8) as pool:
        assert [proxy.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [
            200,
            401,
            401,
        ]
        auth_options = [
            {"headers": {"X-Turntape-Token": token}},
            {"headers": {"Authorization": f"Bearer {token}"}},
            {"params": {"token": token}},
        ]
        assert all(
            pool.map(
                lambda options: proxy.http.post(CHAT, json=build_request_body(), **options).is_success,
                auth_options * 10,
            )
        )
        resume = threading.Event()
        first, *rest = build_chat_events("Last", " words")
        upstream.enqueue_response(first, resume, *rest)
        with proxy.http.stream("POST", CHAT, json=build_request_body(), **auth_options[0]) as response:
            proxy.process.terminate()
            time.sleep(0.2)
            resume.set()
            assert response.read() == b"".join([first, *rest])
        assert proxy.process.wait(90) == 0
        assert [summary.outcome for summary in graph.list_logged_requests(proxy.store)] == ["ok"] * 31
        assert "enough" not in repr((upstream.requests, proxy.select_rows(raw_call), proxy.output))
        proxy.stop()


def test_throwaway_store_is_deleted_on_parent_exit(project, upstream):
    upstream.enqueue_response(threading.Event())
    env = {"TURNTAPE_OPENAI_UPSTREAM": upstream.url, "TURNTAPE_PROXY_TIMEOUT_S": "0.2"}
    with Proxy(project, "--throwaway", **env) as proxy:
        data_directory = Path(re.search(r"TURNTAPE_DATA_DIR=(.+)", proxy.output)[1])
        assert proxy.http.post(CHAT, json=build_request_body()).status_code == 504
        block_until(lambda: graph.list_logged_requests(Store.open(None, data_directory)))
        proxy.process.communicate(timeout=90)  # Closes its stdin.
    assert (proxy.process.returncode, data_directory.exists(), proxy.data_dir.exists()) == (0, False, False)


def test_non_loopback_host_requires_token(turntape):
    result = turntape("proxy", "--host", "0.0.0.0", "--port", "0")
    assert (result.status, "TURNTAPE_TOKEN" in result.err) == (2, True)


@pytest.mark.parametrize(
    "value", ["ollama", "v1=http://h", "a/b=http://h", "a=ftp://h", "a=http://u:hunter2@h"]
)
def test_invalid_upstream_setting_is_reported(monkeypatch, value):
    monkeypatch.setenv("TURNTAPE_UPSTREAMS", value)
    with pytest.raises(TurntapeError, match="TURNTAPE_UPSTREAMS") as raised:
        Settings.load().get_section(RouteSettings)
    assert "hunter2" not in str(raised.value)


def test_upstream_cannot_be_the_proxy(monkeypatch):
    with bind_listener("127.0.0.1", 0) as listener:
        proxy_url = get_listener_url(listener).replace("127.0.0.1", "localhost") + "/openai/v1"
        monkeypatch.delenv("TURNTAPE_OPENAI_UPSTREAM")
        monkeypatch.setenv("OPENAI_BASE_URL", proxy_url)
        assert (
            resolve_upstreams(Settings.load().get_section(RouteSettings), listener)["openai"]
            == "https://api.openai.com/v1"
        )
        monkeypatch.setenv("TURNTAPE_OPENAI_UPSTREAM", proxy_url)
        with pytest.raises(TurntapeError, match="TURNTAPE_OPENAI_UPSTREAM is this proxy's own"):
            resolve_upstreams(Settings.load().get_section(RouteSettings), listener)


@pytest.mark.parametrize("pace", ["original", "instant"])
def test_replay_serves_recorded_requests(proxy, upstream, session, project, pace):
    first, *rest = build_chat_events("Once", " more")
    upstream.enqueue_response(first, 0.3, *rest)
    upstream.enqueue_response(b"{}", status=500)
    upstream.enqueue_response(first, "drop")
    upstream.enqueue_response(first, "drop")
    for body in [build_request_body(session)] * 3 + [build_request_body(f"{session} was cut")]:
        with proxy.http.stream("POST", CHAT, json=body) as response:
            if len(upstream.requests) < 3:
                response.read()
            else:
                next(response.iter_raw())
    raw_calls, _ = proxy.wait_for_calls(session, 4)
    if pace == "instant":
        with proxy.store.write() as connection:  # At the original pace, the test would time out.
            connection.execute(
                raw_call.update().where(raw_call.c.session_id == session).values(chunks=[[9e3, 1]])
            )
    with Proxy(project, "--replay", "--pace", pace, TURNTAPE_DATA_DIR=str(proxy.data_dir)) as replay:
        started_at = time.monotonic()
        replayed = replay.http.post(
            f"/openai{CHAT}", content=json.dumps(build_request_body(session), indent=2, sort_keys=True)
        )
        assert replayed.content == b"".join([first, *rest])
        assert replayed.headers["content-type"] == "text/event-stream"
        assert pace == "instant" or time.monotonic() - started_at >= 0.3
        for unknown in (build_request_body(session, temperature=0), build_request_body(f"{session} was cut")):
            rejection = replay.http.post(CHAT, json=unknown)
            assert (rejection.status_code, "no complete recording" in rejection.text) == (404, True)
    assert len(upstream.requests) == len(raw_calls) == len(proxy.wait_for_calls(session)[0])
