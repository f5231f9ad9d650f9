"""Base URLs with no version, and forward proxies, in the relay and in failover."""

import os

import pytest
from support.proxy import Proxy, build_request_body, get_unreachable_url

from turntape import client
from turntape.llm.routes import get_forward_proxy

BASE_PATHS = ["", "/serving-endpoints", "/openai/deployments/voice", "/v1", "/v1beta/openai"]
SINGLE_ATTEMPT = client.Retry(attempts=1)


@pytest.fixture(autouse=True)
def unset_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower() in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
            monkeypatch.delenv(name)


def send_chat_request(**options):
    with client.openai(retry=SINGLE_ATTEMPT, **options) as sdk:
        list(sdk.chat.completions.create(**build_request_body(), stream=True))


def test_relay_appends_the_endpoint_to_the_base_url(project, upstream):
    upstreams = ",".join(f"host{index}={upstream.url}{path}" for index, path in enumerate(BASE_PATHS))
    with Proxy(project, TURNTAPE_UPSTREAMS=upstreams) as proxy:
        for index in range(len(BASE_PATHS)):
            send_chat_request(provider=f"host{index}", proxy_url=proxy.url)
        proxy.http.post("/host0/v1/messages", json=build_request_body())
        proxy.http.get("/host0/v1/models", headers={"Anthropic-Version": "2023-06-01"})
    expected = [f"{path}/chat/completions" for path in BASE_PATHS]
    assert [received.path for received in upstream.requests] == [*expected, "/v1/messages", "/v1/models"]


@pytest.mark.parametrize("base_path", BASE_PATHS)
def test_failover_appends_the_endpoint_to_the_base_url(upstream, base_path):
    send_chat_request(failover=True, provider_url=upstream.url + base_path)
    assert [received.path for received in upstream.requests] == [f"{base_path}/chat/completions"]


def test_forward_proxy_without_scheme_is_used(project, upstream, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", upstream.url.removeprefix("http://"))
    base_url = "http://llm.invalid/v1"
    with Proxy(project, TURNTAPE_OPENAI_UPSTREAM=base_url) as proxy:
        send_chat_request(proxy_url=proxy.url)
    send_chat_request(proxy_url=get_unreachable_url(), failover=True, provider_url=base_url)
    assert [dict(received.headers)["Host"] for received in upstream.requests] == ["llm.invalid"] * 2


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("127.0.0.1:3128", "http://127.0.0.1:3128"),
        ("user:secret@localhost:3128", "http://user:secret@localhost:3128"),
        ("https://127.0.0.1:3128", "https://127.0.0.1:3128"),
    ],
)
def test_https_proxy_scheme_defaults_to_http(monkeypatch, value, expected):
    monkeypatch.setenv("HTTPS_PROXY", value)
    assert get_forward_proxy("https://llm.invalid/v1") == expected
