"""The chat and its traces, through the real proxy to a loopback provider."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from support.calls import PROMPT, store_call

from turntape.analysis import graph
from turntape.testing import Rig

API_KEY = "sk-a-key-that-no-page-may-show"


@pytest.fixture
def rig(store, monkeypatch):
    with Rig() as rig:
        for name, value in {**rig.env, "OPENAI_API_KEY": API_KEY}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("TURNTAPE_PROXY_URL")
        command = [sys.executable, "-m", "turntape", "proxy", "--attached", "--port", "0"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy:
            monkeypatch.setenv("TURNTAPE_PROXY_URL", proxy.stdout.readline().split()[-1])
            yield rig


def send_message(page, text):
    expect(page.get_by_label("Send")).to_be_visible()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def get_last_request_texts(rig):
    return [message["content"] for message in rig.requests("llm")[-1].body["messages"]]


def test_chat_keeps_context_and_cost_per_session(store, rig, page):
    rig.answer("", "Hello <b>you</b>.")
    page.goto("/chat")
    send_message(page, "Hi")
    send_message(page, "Again")
    expect(page.locator(".bubble .hash")).to_have_count(2)
    assert get_last_request_texts(rig) == ["Hi", "Hello <b>you</b>.", "Again"]
    stat_texts = page.locator(".stat b").all_inner_texts()
    chat_url = page.url
    assert re.fullmatch(r"\$0\.0+[1-9]\d*", stat_texts[1])

    page.get_by_role("button", name="New session").click()
    expect(page.locator(".stat b")).to_have_text(["0", "$0"])
    send_message(page, "Afresh")
    expect(page.locator(".bubble .hash")).to_have_count(1)
    assert get_last_request_texts(rig) == ["Afresh"]

    page.goto("/traces")
    expect(page.locator(".request .preview")).to_have_text(["Afresh", "Again", "Hi"])
    page.locator(".request").nth(1).click()
    expect(page.locator(".tree-node")).to_have_count(4)
    for direction in ("Sent", "Received"):
        page.locator("summary", has_text=direction).click()
    for text in ("200", "/v1/chat/completions", '"stream": true', "data: [DONE]"):
        expect(page.locator(".attempt")).to_contain_text(text)
    assert API_KEY not in page.content()

    page.goto(chat_url)
    expect(page.locator(".bubble > .text")).to_have_text(
        ["Hi", "Hello <b>you</b>.", "Again", "Hello <b>you</b>."]
    )
    expect(page.locator(".stat b")).to_have_text(stat_texts)


def test_chat_from_checkout_handles_error_and_cancellation(store, rig, page):
    _, turns = store_call(store)
    graph.set_checked_out_hash(store, turns[1].llm_calls[0].reply.hash)
    page.goto("/chat")
    expect(page.locator(".branch-marker")).to_be_visible()

    rig.fail("llm", "refuse")
    send_message(page, "And of Spain?")
    expect(page.locator(".notice")).to_contain_text("HTTP 401")
    expect(page.get_by_label("Message", exact=True)).to_have_value("And of Spain?")

    rig.heal()
    rig.set(tokens_per_s=10)
    rig.answer("Spain", "Madrid" + " and so on" * 2000)
    page.get_by_label("Send").click()
    expect(page.locator(".pending")).to_contain_text("Madrid and")
    assert [get_last_request_texts(rig)[0], *get_last_request_texts(rig)[-2:]] == [
        PROMPT,
        "The capital of France is Paris.",
        "And of Spain?",
    ]
    page.get_by_label("Stop").click()
    expect(page.locator(".stat b").last).to_have_text("—")

    page.goto("/traces?outcome=cancelled")
    expect(page.locator(".request .preview")).to_have_text(["And of Spain?"])
    for branch in ("And of Spain?", "Roll a die for me."):
        expect(page.locator(".tree-node", has_text=branch).locator("[data-line]")).to_have_count(1)


def test_chat_without_proxy_shows_hint(api, page):
    page.goto("/chat")
    expect(page.locator(".notice")).to_contain_text("turntape proxy")
    response = api.post("/api/chat", json={"session": "a", "messages": [{"role": "user", "text": "Hi"}]})
    assert (response.status_code, "turntape proxy" in response.json()["detail"]) == (502, True)
