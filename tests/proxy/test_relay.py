"""Relaying and recording of requests and responses."""

import gzip
import json
import random
import socket
import threading
import zlib
from compression import zstd

import brotli
import httpx2
import pytest
from sqlalchemy import text
from support.proxy import (
    API_PATHS,
    SSE_HEADERS,
    build_chat_events,
    build_request_body,
    get_stream_api,
    get_unreachable_url,
)
from support.waiting import block_until

from turntape import llm
from turntape.analysis import graph
from turntape.store.schema import message, raw_call

CHAT = API_PATHS["chat"]


def split_randomly(body, seed, split_count=12):
    offsets = sorted(random.Random(seed).sample(range(1, len(body)), split_count))
    return [body[start:end] for start, end in zip([0, *offsets], [*offsets, len(body)], strict=True)]


def receive_raw_response(proxy, path, body):
    """Return the undecoded response body, and whether it was complete."""
    parts = []
    try:
        with proxy.http.stream("POST", path, json=body) as response:
            for part in response.iter_raw():
                parts.append(part)
    except httpx2.RemoteProtocolError:
        return b"".join(parts), False
    return b"".join(parts), True


def send_raw_request(proxy, request):
    with socket.create_connection(("127.0.0.1", httpx2.URL(proxy.url).port), timeout=60) as connection:
        connection.sendall(request)
        return connection.recv(65536).decode()


@pytest.mark.parametrize("form", ["cut", "gzipped", "truncated", "gzipped and truncated"])
def test_provider_streams_are_relayed_and_recorded(proxy, upstream, session, shared_data, form):
    files = sorted((shared_data / "llm-streams").glob("*.sse"))
    is_truncated = "truncated" in form
    is_gzipped = "gzipped" in form
    for file in files:
        body = gzip.compress(file.read_bytes()) if is_gzipped else file.read_bytes()
        body = body[: len(body) * 2 // 5] if is_truncated else body
        headers = SSE_HEADERS | ({"Content-Encoding": "gzip"} if is_gzipped else {})
        parts = split_randomly(body, file.name)
        if is_truncated:
            parts.append("drop")
        upstream.enqueue_response(*parts, headers=headers)
        assert receive_raw_response(
            proxy, API_PATHS[get_stream_api(file)], build_request_body(file.name, get_stream_api(file))
        ) == (body, not is_truncated)
    raw_calls, _ = proxy.wait_for_calls(session, len(files))
    for file in files:
        (raw,) = [raw for raw in raw_calls if file.name.encode() in raw.request_body]
        detail = graph.load_request_detail(proxy.store, raw.call_id)
        expected = llm.parse_response_body(raw.api, file.read_bytes())
        if is_truncated:
            assert file.read_bytes().startswith(raw.response_body)
            assert raw.response_body
            assert (raw.ending, detail.summary.outcome) == ("broken", "error")
        else:
            assert raw.response_body == file.read_bytes()
            assert detail.reply.message == expected.replies[0]
            assert (detail.summary.outcome, detail.summary.output_tokens) == (
                "ok",
                expected.usage.output_tokens,
            )
            assert 0 < detail.summary.first_token_s <= detail.summary.duration_s


@pytest.mark.parametrize(
    ("name", "compress"), [("br", brotli.compress), ("deflate", zlib.compress), ("zstd", zstd.compress)]
)
def test_compressed_response_is_stored_decompressed(proxy, upstream, session, name, compress):
    body = b"".join(build_chat_events("Hi"))
    upstream.enqueue_response(
        *split_randomly(compress(body), 1, 3), headers=SSE_HEADERS | {"Content-Encoding": name}
    )
    assert receive_raw_response(proxy, CHAT, build_request_body()) == (compress(body), True)
    assert proxy.wait_for_calls(session)[0][0].response_body == body


def test_compressed_request_is_parsed(proxy, upstream, session):
    body = gzip.compress(json.dumps(build_request_body("Squeezed")).encode())
    assert proxy.http.post(CHAT, content=body, headers={"Content-Encoding": "gzip"}).is_success
    assert (
        graph.load_request_detail(proxy.store, proxy.wait_for_calls(session)[1][0].id).summary.asked
        == "Squeezed"
    )


def test_chunks_are_not_buffered(proxy, upstream):
    resume = threading.Event()
    first, *rest = build_chat_events("One", "Two")
    upstream.enqueue_response(first, resume, *rest)
    with proxy.http.stream("POST", CHAT, json=build_request_body()) as response:
        chunks = response.iter_raw()
        assert next(chunks) == first
        resume.set()
        assert b"".join(chunks) == b"".join(rest)


def test_request_is_forwarded_without_tags(proxy, upstream, session):
    body = b'{ "messages" : [],\r\n"model":"m\\u00e9" }'
    tags = {"X-Tapes-App": "caf\u00e9".encode(), "x-tapes-environment": "test", "X-Turntape-Request": session}
    sent = proxy.http.post(
        f"/openai{CHAT}?a=%2f+b&a=2&flag", content=body, headers={"X-Own": "1", **tags}
    ).request
    (received,) = upstream.requests
    assert (received.path, received.body) == (f"{CHAT}?a=%2f+b&a=2&flag", body)
    expected = {
        name: value for name, value in sent.headers.items() if not name.startswith(("x-t", "connection"))
    }
    assert {name.lower(): value for name, value in received.headers} == expected | {
        "host": upstream.url.removeprefix("http://")
    }
    (call,) = proxy.wait_for_calls(session)[1]
    assert call.bucket == {"session": session, "app": "caf\u00e9", "environment": "test"}


def test_http_error_is_relayed_and_recorded(proxy, upstream, session):
    body = b'{"error": {"message": "Slow down"}}'
    upstream.enqueue_response(
        body, status=429, headers=[("Retry-After", "7"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
    )
    response = proxy.http.post(CHAT, json=build_request_body())
    proxy.http.cookies.clear()
    assert (response.status_code, response.content, response.headers["retry-after"]) == (429, body, "7")
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    (call,) = proxy.wait_for_calls(session)[1]
    assert (call.outcome, call.error, call.input_tokens, call.cost_usd) == (
        "error",
        "HTTP 429: Slow down",
        None,
        None,
    )
    proxy.http.post(CHAT, json=build_request_body())
    assert "Cookie" not in dict(upstream.requests[1].headers)


def test_stream_error_is_recorded(proxy, upstream, session):
    upstream.enqueue_response(
        b'event: error\ndata: {"type": "error", "error": {"message": "Overloaded"}}\n\n'
    )
    proxy.http.post(API_PATHS["messages"], json=build_request_body())
    assert [(call.outcome, call.error) for call in proxy.wait_for_calls(session)[1]] == [
        ("error", "Overloaded")
    ]


@pytest.mark.parametrize(
    ("path", "headers", "expected_path"),
    [
        ("/v1/models?limit=1", {}, "/v1/models?limit=1"),
        ("/v1/models", {"anthropic-version": "2023-06-01"}, "/claude/v1/models"),
        ("/anthropic/v1/messages/count_tokens", {}, "/claude/v1/messages/count_tokens"),
        ("/gemini/v1/files/a%2Fb", {}, "/v1beta/openai/files/a%2Fb"),
    ],
)
def test_other_paths_are_recorded_without_bodies(proxy, upstream, session, path, headers, expected_path):
    upstream.enqueue_response(b"made-a-secret", status=307, headers={"Location": f"{upstream.url}/elsewhere"})
    response = proxy.http.put(path, content=iter([b"up", b"load"]), headers=headers)
    assert (response.status_code, response.text) == (307, "made-a-secret")
    assert [(received.method, received.path, received.body) for received in upstream.requests] == [
        ("PUT", expected_path, b"upload")
    ]
    (raw,), calls = proxy.wait_for_calls(session)
    assert (raw.status, raw.request_body, raw.response_body, calls) == (307, b"", b"", [])
    assert [summary.method for summary in graph.list_logged_requests(proxy.store, session_id=session)] == [
        "PUT"
    ]


def test_head_and_unrecorded_requests_are_not_stored(proxy, upstream, session):
    upstream.enqueue_response(status=404)
    assert proxy.http.head("/openai/v1/").status_code == 404
    assert proxy.http.post(
        CHAT, json=build_request_body("Private"), headers={"X-Turntape-Unrecorded": "1"}
    ).is_success
    proxy.http.post(CHAT, json=build_request_body("Public"))
    assert [json.loads(raw.request_body) for raw in proxy.wait_for_calls(session)[0]] == [
        build_request_body("Public")
    ]


@pytest.mark.parametrize("first", [build_chat_events("So far", end=False), []])
def test_disconnect_cancels_upstream_and_records_partial_reply(proxy, upstream, session, first):
    upstream.enqueue_response(*first, threading.Event())
    body = json.dumps(build_request_body(session))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nX-Tapes-Session: {session}"
    with socket.create_connection(("127.0.0.1", httpx2.URL(proxy.url).port), timeout=60) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        block_until(lambda: upstream.requests and (not first or b"So far" in connection.recv(65536)))
    block_until(lambda: upstream.requests[0].cancelled)
    summary = graph.load_request_detail(proxy.store, proxy.wait_for_calls(session)[1][0].id).summary
    assert (summary.outcome, summary.asked) == ("cancelled", session)
    assert (summary.replied, summary.estimated) == (("So far", True) if first else (None, None))


def test_unreachable_upstream_returns_502(proxy, session):
    response = proxy.http.post(f"/gone{CHAT}", json=build_request_body())
    assert response.status_code == 502
    assert get_unreachable_url() in response.json()["error"]["message"]
    assert [(call.provider, call.outcome) for call in proxy.wait_for_calls(session)[1]] == [("gone", "error")]


@pytest.mark.parametrize(
    "body",
    [
        b"\x00\xff not events",
        b"data: {broken\n\ndata: [DONE]\n\n",
        b'data: {"choices": 5}\n\n',
        b'{"choices": [], "usage": {"prompt_tokens": 1e30}}',
    ],
)
def test_unparsable_response_is_relayed_and_stored(proxy, upstream, session, body):
    upstream.enqueue_response(body)
    assert proxy.http.post(CHAT, json=build_request_body()).content == body
    (raw,), (call,) = proxy.wait_for_calls(session)
    assert raw.response_body == body
    assert call.error


def test_credentials_are_not_stored(proxy, upstream, session):
    keys = [
        f"sk-{location}-0123456789" for location in ("bearer", "header", "query", "body", "gateway", "cookie")
    ]
    upstream.enqueue_response(
        json.dumps({"error": {"message": f"Bad {keys[:4]}"}}).encode(),
        status=401,
        headers={"Set-Cookie": keys[5]},
    )
    response = proxy.http.post(
        f"{CHAT}?key={keys[2]}",
        json=build_request_body(mcp_servers=[{"authorization_token": keys[3]}]),
        headers={"Authorization": f"Bearer {keys[0]}", "X-Api-Key": keys[1], "X-Pass": keys[4]},
    )
    proxy.http.cookies.clear()
    assert keys[0] in response.text
    assert dict(upstream.requests[0].headers)["Authorization"] == f"Bearer {keys[0]}"
    assert "[key]" in proxy.wait_for_calls(session)[1][0].error
    stored_bytes = (
        b"".join(file.read_bytes() for file in proxy.data_dir.glob("*.db*")) + proxy.output.encode()
    )
    assert session.encode() in stored_bytes
    assert [key for key in keys if key.encode() in stored_bytes] == []


def test_resent_history_is_deduplicated(proxy, upstream, session):
    first_messages = [{"role": "system", "content": session}, {"role": "user", "content": "One"}]
    replied = [*first_messages, {"role": "assistant", "content": [{"type": "text", "text": "Hi there\n"}]}]
    for model, messages in [
        ("gpt-4o", first_messages),
        ("gpt-4o", first_messages),
        ("gpt-4o-mini", first_messages),
        ("gpt-4o-mini", [*replied, {"role": "user", "content": "Two"}]),
        ("gpt-4o", [*replied, {"role": "user", "content": "Two, edited"}]),
    ]:
        proxy.http.post(CHAT, json={"model": model, "messages": messages})
    _, calls = proxy.wait_for_calls(session, 5)
    rows = graph.load_tree(proxy.store, calls[0].reply_hash)
    assert [row.guide + row.text for row in rows] == [
        *(session, "One", "Hi there"),
        *("├─ Two", "│  Hi there"),
        *("└─ Two, edited", "   Hi there"),
    ]
    assert rows[2].models == ("gpt-4o", "gpt-4o-mini")
    with proxy.store.read() as connection:
        sums = "SELECT model, sum(prompt_tokens) FROM nodes WHERE bucket LIKE :session GROUP BY model"
        assert dict(connection.execute(text(sums), {"session": f"%{session}%"}).all()) == {
            "gpt-4o": 33,
            "gpt-4o-mini": 22,
        }
    assert calls[0].cost_usd == pytest.approx(11 * 2.5e-6 + 7 * 10e-6)


def test_each_choice_is_a_branch(proxy, upstream, session):
    upstream.enqueue_response(
        json.dumps({"choices": [{"message": {"content": word}} for word in ("A", "B")]}).encode()
    )
    proxy.http.post(CHAT, json=build_request_body(session, n=2))
    (call,) = proxy.wait_for_calls(session)[1]
    assert {row.text for row in proxy.select_rows(message, message.c.parent_hash == call.context_hash)} == {
        "A",
        "B",
    }


@pytest.mark.parametrize("reference_type", ["previous_response_id", "item_reference"])
def test_referenced_response_continues_chain(proxy, upstream, session, reference_type):
    for content in ("First", "Second"):
        output = [
            {"type": "message", "id": f"msg_{content}", "role": "assistant", "content": [{"text": content}]}
        ]
        upstream.enqueue_response(json.dumps({"id": f"resp_{content}{session}", "output": output}).encode())
    first_input, second_input = ({"role": "user", "content": content} for content in (session, "More"))
    second_body = {"input": [second_input], reference_type: f"resp_First{session}"}
    if reference_type == "item_reference":
        second_body = {"input": [first_input, {"type": reference_type, "id": "msg_First"}, second_input]}
    for body in ({"input": [first_input]}, second_body):
        proxy.http.post(API_PATHS["responses"], json={"model": "m", "instructions": "Be brief", **body})
    last = max(proxy.wait_for_calls(session, 2)[1], key=lambda call: call.started_at)
    texts = [node.message.text for node in graph.load_history(proxy.store, last.reply_hash)]
    assert texts == ["Be brief", session, "First", "More", "Second"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "reason"),
    [
        (CHAT, b'{"model": ', {}, 400, "not valid JSON"),
        (CHAT, b"", {}, 400, "not valid JSON"),
        (CHAT, b"\xff\xfe\xfd", {}, 400, "not valid JSON"),
        (CHAT, b"[1]", {}, 400, "JSON object"),
        (CHAT, b"[" * 200_000, {}, 400, "nested too deeply"),
        (CHAT, b"[" + b"[]," * 1_100_000, {}, 413, "commas and brackets"),
        (CHAT, [b" " * 1_000_000] * 9, {}, 413, "TURNTAPE_PROXY_MAX_BODY_MB"),
        (CHAT, b"{}", {"X-Tapes-App": "a" * 300}, 400, "X-Tapes-App"),
        (CHAT, b"{}", {"Host": "other.example"}, 403, "Host"),
        (CHAT, b"{}", {"Origin": "https://other.example"}, 403, "Other sites"),
        (CHAT, b"{}", {"Upgrade": "websocket"}, 501, "WebSockets"),
        ("/mistral/v1/chat/completions", b"{}", {}, 404, "/openai/"),
        ("/gemini/v1/%2e%2e/x", b"{}", {}, 400, ".."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_requests_are_rejected(proxy, upstream, path, body, headers, status, reason):
    response = proxy.http.post(path, content=iter(body) if isinstance(body, list) else body, headers=headers)
    assert response.status_code == status
    assert reason in response.json()["error"]["message"]
    assert upstream.requests == []


def test_oversized_body_is_rejected_before_upload(proxy):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: "
    assert send_raw_request(proxy, f"{head}{10**12}\r\n\r\n".encode()).startswith("HTTP/1.1 413")
    assert send_raw_request(proxy, f"{head}2\r\n\r\n".encode()).startswith("HTTP/1.1 100")


def test_malformed_header_is_not_logged(proxy):
    assert " 400 " in send_raw_request(
        proxy, b"GET /v1/models HTTP/1.1\r\nAuthorization: sk-typed-0123\x00\r\n\r\n"
    )
    assert "sk-typed" not in proxy.output


def test_oversized_response_is_relayed_and_stored_truncated(proxy, upstream, session):
    upstream.enqueue_response(*[b": padding\n" * 100_000] * 9)
    upstream.enqueue_response(gzip.compress(b" " * 50_000_000, 1), headers={"Content-Encoding": "gzip"})
    assert len(proxy.http.post(CHAT, json=build_request_body()).content) == 9_000_000
    assert receive_raw_response(proxy, CHAT, build_request_body())[1]
    first, second = proxy.wait_for_calls(session, 2)[0]
    assert "Only the first 8,000,000 bytes" in first.problem
    assert max(len(first.response_body), len(second.response_body)) == 8_000_000


def test_health_and_metrics(proxy, session):
    proxy.http.post(CHAT, json=build_request_body())
    proxy.wait_for_calls(session)
    assert (proxy.get_health()["status"], proxy.get_health()["dropped"]) == ("ok", 0)
    metrics = proxy.http.get("/metrics").text
    assert 'turntape_proxy_requests_total{ending="complete",provider="openai",status="200"}' in metrics
    assert "turntape_proxy_first_byte_seconds_bucket" in metrics
    assert proxy.select_rows(raw_call, raw_call.c.path.in_(["/health", "/metrics"])) == []
