import socket

import pytest
from fastapi import FastAPI, Request, WebSocket
from starlette.datastructures import Headers
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.serving import (
    TOKEN_HEADER,
    AccessPolicy,
    AccessPolicyMiddleware,
    bind_listener,
    get_listener_url,
    get_token_headers,
)

TOKEN = "open-sesame-0123"


def create_policy(host):
    return AccessPolicy.for_host(host, Settings.load())


def get_status(guard, token=None, **headers):
    headers = {"host": "127.0.0.1:7860"} | {name.replace("_", "-"): value for name, value in headers.items()}
    refusal = guard.check(Headers(headers), token)
    return refusal.status if refusal else 200


def create_client(host="127.0.0.1"):
    app = FastAPI()

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def get_body_size(request: Request):
        return len(await request.body())

    @app.websocket("/live")
    async def handle_stream(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text("hello")

    app.add_middleware(
        AccessPolicyMiddleware,
        guard=create_policy(host),
        max_body_bytes=100,
        public_paths={"/health"},
    )
    return TestClient(app, base_url="http://127.0.0.1", follow_redirects=False)


@pytest.mark.parametrize("host", ["127.0.0.1:7860", "localhost:7860", "LOCALHOST", "[::1]:7860"])
def test_loopback_host_names_are_allowed(host):
    assert get_status(create_policy("127.0.0.1"), host=host, origin=f"http://{host}") == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "other.test"},
        {"host": "127.0.0.1.other.test"},
        {"host": "other.test@127.0.0.1"},
        {"host": "127.0.0.1/other.test"},
        {"host": "192.0.2.7"},
        {"host": "[::1"},
        {"host": ""},
        {"origin": "https://other.test"},
        {"origin": "http://127.0.0.1:3000"},
        {"origin": "null"},
        {"sec_fetch_site": "cross-site", "sec_fetch_mode": "no-cors"},
    ],
    ids=str,
)
def test_foreign_host_or_origin_is_refused(headers):
    assert get_status(create_policy("127.0.0.1"), **headers) == 403


def test_cross_site_navigation_is_allowed():
    assert (
        get_status(
            create_policy("127.0.0.1"),
            sec_fetch_site="cross-site",
            sec_fetch_mode="navigate",
        )
        == 200
    )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "bot.test", ""])
def test_non_loopback_bind_requires_token(host):
    with pytest.raises(TurntapeError, match="TURNTAPE_TOKEN"):
        create_policy(host)


def test_allowed_public_host_requires_token(monkeypatch):
    monkeypatch.setenv("TURNTAPE_ALLOWED_HOSTS", "https://Bot.test/")
    with pytest.raises(TurntapeError, match="TURNTAPE_TOKEN"):
        create_policy("127.0.0.1")
    monkeypatch.setenv("TURNTAPE_TOKEN", TOKEN)
    assert (
        get_status(
            create_policy("127.0.0.1"),
            TOKEN,
            host="bot.test",
            origin="https://bot.test",
        )
        == 200
    )


def test_token_is_accepted_in_query_or_headers(monkeypatch):
    monkeypatch.setenv("TURNTAPE_TOKEN", TOKEN)
    guard = create_policy("0.0.0.0")
    assert get_status(guard, TOKEN, host="192.0.2.7:7860") == 200
    assert get_status(guard, authorization=f"Bearer {TOKEN}") == 200
    assert get_status(guard, authorization="Bearer sk-provider", **get_token_headers(Settings.load())) == 200
    assert get_status(guard) == get_status(guard, TOKEN[:-1]) == get_status(guard, "é\ud800") == 401
    assert get_status(guard, TOKEN, host="other.test") == 403


def test_short_token_error_omits_the_token(monkeypatch):
    monkeypatch.setenv("TURNTAPE_TOKEN", "abc12")
    with pytest.raises(TurntapeError, match="TURNTAPE_TOKEN") as error:
        create_policy("0.0.0.0")
    assert "abc12" not in str(error.value)


def test_query_token_sets_cookie_that_authorizes_websockets(monkeypatch):
    monkeypatch.setenv("TURNTAPE_TOKEN", TOKEN)
    client = create_client("0.0.0.0")
    assert (client.get("/").status_code, client.get("/health").status_code) == (401, 200)
    with pytest.raises(WebSocketDisconnect), client.websocket_connect("ws://127.0.0.1/live"):
        pass

    first = client.get(
        f"http://127.0.0.1//other.test?tab=cost&token={TOKEN}", headers={"Accept": "text/html"}
    )
    assert first.headers["location"] == "/other.test?tab=cost"
    assert "HttpOnly" in first.headers["set-cookie"]
    assert TOKEN not in first.headers["set-cookie"]
    assert client.get("/").status_code == 200
    with client.websocket_connect("ws://127.0.0.1/live") as stream:
        assert stream.receive_text() == "hello"


def test_wrong_token_sets_no_cookie_on_public_path(monkeypatch):
    monkeypatch.setenv("TURNTAPE_TOKEN", TOKEN)
    assert (
        "set-cookie"
        not in create_client().get("/health?token=wrong", headers={TOKEN_HEADER: "wrong"}).headers
    )


def test_cross_origin_websocket_is_refused():
    headers = {"Origin": "https://other.test"}
    with (
        pytest.raises(WebSocketDisconnect),
        create_client().websocket_connect("ws://127.0.0.1/live", headers=headers),
    ):
        pass


def test_body_limit_applies_with_or_without_content_length():
    client = create_client()
    assert client.post("/", content=b"x" * 100).json() == 100
    assert client.post("/", content=b"x" * 101).status_code == 413
    assert client.post("/", content=iter([b"x" * 60] * 2)).status_code == 413


def test_content_security_policy_allows_only_self():
    assert "default-src 'self'" in create_client().get("/").headers["content-security-policy"]


def test_bind_errors_name_the_port():
    with bind_listener("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        assert get_listener_url(first) == f"http://127.0.0.1:{port}"
        assert first.proto == socket.IPPROTO_TCP
        with pytest.raises(TurntapeError, match=rf"^Port {port} is in use\. .*--port\.$"):
            bind_listener("127.0.0.1", port)
    with pytest.raises(TurntapeError, match="no port 70000"):
        bind_listener("127.0.0.1", 70000)
