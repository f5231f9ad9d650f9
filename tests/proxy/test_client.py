"""Real clients through the proxy: both official SDKs, Vercel's, a voice bot and the examples."""

import asyncio
import json
import os
import runpy
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import httpx2
import openai
import pytest
from support.proxy import Proxy, build_chat_events, build_request_body, get_unreachable_url
from support.waiting import block_until

from turntape import client
from turntape.analysis import graph
from turntape.core.errors import TurntapeError
from turntape.core.events import Request, current_request
from turntape.core.messages import Message
from turntape.store.schema import conversation, conversation_turn, llm_call, raw_call
from turntape.testing import BotProcess, Caller, Reply, Rig, ToolCall

FAST_RETRY = client.Retry(attempts=3, first_delay_s=0.001)
DEFAULT_REPLY = "Sure, I can help with that."


async def stream_reply_text(sdk):
    """Return the text of a streamed reply, from a sync or an async OpenAI client."""
    stream = sdk.chat.completions.create(**build_request_body(), stream=True)
    chunks = [chunk async for chunk in await stream] if asyncio.iscoroutine(stream) else list(stream)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.fixture(params=[client.openai, client.async_openai])
def create_client(request):
    return request.param


async def test_sdk_requests_are_tagged_and_recorded(rig_proxy, session):
    tags = {"session": session, "app": "shop", "environment": "test"}
    anthropic_request = {**build_request_body(), "model": "claude-haiku-4-5", "max_tokens": 9}
    assert (
        client.openai(**tags).chat.completions.create(**build_request_body()).choices[0].message.content
        == DEFAULT_REPLY
    )
    assert await stream_reply_text(client.async_openai(**tags)) == DEFAULT_REPLY
    assert client.anthropic(**tags).messages.create(**anthropic_request).content[0].text == DEFAULT_REPLY
    async with client.async_anthropic(**tags).messages.stream(**anthropic_request) as stream:
        final = await stream.get_final_message()
    calls = sorted(rig_proxy.proxy.wait_for_calls(session, 4)[1], key=lambda call: call.started_at)
    assert [(call.provider, call.outcome, call.bucket) for call in calls] == [
        (provider, "ok", tags) for provider in ("openai", "openai", "anthropic", "anthropic")
    ]
    assert len({call.reply_hash for call in calls}) == 1
    assert [call.estimated for call in calls] == [False, True, False, False]  # One did not ask for usage.
    assert (calls[3].input_tokens, calls[3].output_tokens) == (
        final.usage.input_tokens,
        final.usage.output_tokens,
    )


def test_responses_api_is_recorded(proxy, upstream, session, shared_data):
    upstream.enqueue_response((shared_data / "llm-streams/openai_responses_text.sse").read_bytes())
    with client.openai(session=session).responses.stream(model="gpt-4o", input="Hello") as stream:
        text = stream.get_final_response().output_text
    assert (
        graph.load_request_detail(proxy.store, proxy.wait_for_calls(session)[1][0].id).summary.replied == text
    )


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_vercel_sdk_tool_conversation_does_not_fork(request, session, needs, api):
    package_directory = needs(
        os.environ.get("TEST_VERCEL_AI_DIR"), "source .ci/setup/proxy.sh to test with Vercel's SDK"
    )
    if api == "responses":
        proxy = request.getfixturevalue("proxy")
        streams = request.getfixturevalue("shared_data") / "llm-streams"
        for name in ("tool_call", "text"):
            request.getfixturevalue("upstream").enqueue_response(
                (streams / f"openai_responses_{name}.sse").read_bytes()
            )
    else:
        rig_proxy = request.getfixturevalue("rig_proxy")
        tools = [ToolCall("get_capital", {"country": "France"})]
        rig_proxy.rig.answer("which capital", Reply(tools=tools), "The capital of France is Paris.")
        proxy = rig_proxy.proxy
    script = Path(__file__).with_name("vercel_client.cjs")
    process = subprocess.run(
        [needs(shutil.which("node"), "install Node"), script, api, f"{proxy.url}/v1", session],
        env={**os.environ, "NODE_PATH": f"{package_directory}/node_modules"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    _, calls = proxy.wait_for_calls(session, 2)
    assert result["text"] == "The capital of France is Paris."
    assert sum(call.input_tokens for call in calls) == result["usage"]["inputTokens"]
    assert [row.guide + row.text for row in graph.load_session_tree(proxy.store, session)] == [
        *(session, "Which capital has France?", 'get_capital({"country": "France"})', "Paris", result["text"])
    ]


@pytest.mark.parametrize("name", ["one_reply", "streaming", "several_turns"])
def test_examples_are_recorded(rig_proxy, repo, capsys, name):
    def count_requests():
        return len(graph.list_logged_requests(rig_proxy.proxy.store, app="examples"))

    initial_count = count_requests()
    reply_count = 3 if name == "several_turns" else 1
    runpy.run_path(repo / "examples" / f"{name}.py")
    assert capsys.readouterr().out.count(DEFAULT_REPLY) == reply_count
    block_until(lambda: count_requests() == initial_count + reply_count)


async def test_gateway_errors_are_retried(proxy, upstream, create_client):
    for status in (502, 503, 504):
        upstream.enqueue_response(status=status)
    upstream.enqueue_response("drop")
    assert (
        await stream_reply_text(create_client(retry=client.Retry(attempts=5, first_delay_s=0.001)))
        == "Hi there"
    )
    assert len(upstream.requests) == 5


async def test_timeout_is_retried(upstream, create_client):
    for _ in range(3):
        upstream.enqueue_response(threading.Event())
    with pytest.raises(openai.APITimeoutError):
        await stream_reply_text(
            create_client(retry=FAST_RETRY, proxy_url=upstream.url).with_options(
                timeout=httpx2.Timeout(30, read=0.05)
            )
        )
    block_until(lambda: len(upstream.requests) == 3)


@pytest.mark.parametrize(("status", "attempts"), [(503, 3), (500, 1), (429, 1), (400, 1)])
async def test_sdk_retries_are_disabled(proxy, upstream, create_client, status, attempts):
    for _ in range(9):
        upstream.enqueue_response(b"{}", status=status)
    with pytest.raises(openai.APIStatusError) as raised:
        await stream_reply_text(create_client(retry=FAST_RETRY))
    assert (raised.value.status_code, len(upstream.requests)) == (status, attempts)


async def test_no_retry_after_first_byte(proxy, upstream, create_client):
    upstream.enqueue_response(*build_chat_events("Hi", end=False), "drop")
    with pytest.raises((httpx2.RemoteProtocolError, openai.APIConnectionError)):
        await stream_reply_text(create_client(retry=FAST_RETRY, failover=True))
    assert len(upstream.requests) == 1


def test_backoff_doubles_with_jitter_up_to_maximum():
    retry = client.Retry(attempts=6, first_delay_s=1, longest_delay_s=5)
    delays_s = list(retry.generate_delays_s())
    assert all(
        max_delay_s / 2 <= delay_s <= max_delay_s
        for delay_s, max_delay_s in zip(delays_s, (1, 2, 4, 5, 5), strict=True)
    )
    assert delays_s != list(retry.generate_delays_s())
    assert [
        retry.apply_retry_after(httpx2.Response(503, headers={"Retry-After": s}), 1) for s in ("3", "60", "x")
    ] == [
        3,
        5,
        1,
    ]
    with pytest.raises(TurntapeError, match="at least 1 attempt"):
        client.Retry(attempts=0)


async def test_failover_omits_tags_and_token(upstream, create_client, monkeypatch, project):
    (project / ".env").write_text("OPENAI_API_KEY=sk-from-the-file\nTURNTAPE_TOKEN=our-own-token\n")
    monkeypatch.setenv("TURNTAPE_OPENAI_UPSTREAM", f"{upstream.url}/v1")
    with pytest.raises(openai.APIConnectionError):
        await stream_reply_text(create_client(retry=FAST_RETRY))
    sdk = create_client(retry=FAST_RETRY, failover=True, session="s").with_options(
        default_headers={"X-Tapes-App": "a"}
    )
    assert await stream_reply_text(sdk) == "Hi there"
    (received,) = upstream.requests
    assert (received.path, dict(received.headers)["Host"]) == ("/v1/chat/completions", upstream.url[7:])
    assert ("authorization", "Bearer sk-from-the-file") in [
        (name.lower(), value) for name, value in received.headers
    ]
    assert [name for name, _ in received.headers if name.lower().startswith("x-t")] == []


def test_transport_adds_no_headers_for_other_urls(upstream, monkeypatch):
    monkeypatch.setenv("TURNTAPE_TOKEN", "our-own-token")
    httpx2.Client(transport=client.Transport(session="s")).get(upstream.url)
    assert [name for name, _ in upstream.requests[0].headers if name.lower().startswith("x-t")] == []


@pytest.mark.parametrize("state", ["dead", "frozen"])
async def test_voice_request_bypasses_unavailable_proxy(upstream, state):
    with socket.create_server(("127.0.0.1", 0)) as frozen_server:  # The kernel accepts, but nothing responds.
        url = (
            get_unreachable_url() if state == "dead" else f"http://127.0.0.1:{frozen_server.getsockname()[1]}"
        )
        sdk = client.for_voice("openai", proxy_url=url, provider_url=upstream.url)
        assert await stream_reply_text(sdk) == "Hi there"
        upstream.enqueue_response(b"{}", status=503)
        with pytest.raises(openai.InternalServerError):
            await stream_reply_text(sdk)
    assert len(upstream.requests) == 2


async def test_slow_model_does_not_trigger_failover(proxy, upstream, session, monkeypatch):
    monkeypatch.setenv("TURNTAPE_PROXY_PATIENCE_S", "1")
    upstream.enqueue_response(1.5, *build_chat_events("Slow"))
    assert await stream_reply_text(client.for_voice("openai", session=session)) == "Slow"
    assert len(upstream.requests) == len(proxy.wait_for_calls(session)[0]) == 1


async def test_request_id_is_used_once_and_pause_is_not_recorded(proxy, session, monkeypatch):
    monkeypatch.setenv("TURNTAPE_PROXY_PATIENCE_S", "60")
    voice = client.for_voice("openai")
    with proxy.store.write() as connection:
        connection.execute(
            conversation.insert().values(session_id=session, started_at=1, updated_at=1, turn_count=0)
        )
    for request_id, sdk in [
        ("", voice),
        (session, voice),
        (session, voice),
        (session, client.async_openai()),
    ]:
        token = current_request.set(Request(session, request_id))
        await stream_reply_text(sdk)
        current_request.reset(token)
    raw_calls, calls = proxy.wait_for_calls(session, 3)
    assert len(raw_calls) == len(calls) == 3
    assert [call.id for call in calls].count(session) == 1


def test_ask_reports_failure_cause(proxy, upstream):
    messages = [Message.of("user", "Hello")]
    with pytest.raises(TurntapeError, match="Start `turntape proxy`"):
        client.ask(messages, proxy_url=get_unreachable_url(), retry=FAST_RETRY).wait()
    upstream.enqueue_response(b'{"error": {"message": "No key"}}', status=401)
    with pytest.raises(TurntapeError, match=r"No key.*Set ANTHROPIC_API_KEY"):
        client.ask(messages, model="claude-haiku-4-5").wait()
    upstream.enqueue_response(*build_chat_events("Hi", end=False))
    with pytest.raises(TurntapeError, match="mid-reply"):
        client.ask(messages).wait()


@pytest.mark.realtime
@pytest.mark.parametrize(
    ("provider", "model"), [("anthropic", "claude-haiku-5-5"), ("openai", "gpt-6-astra")]
)
async def test_bot_requests_are_joined_to_turns_once(repo, project, provider, model):
    with Rig(seconds_per_character=0.01) as rig:
        rig.answer("roll", Reply(tools=[ToolCall("roll_dice", {})]), "You got four.")
        upstream = {f"TURNTAPE_{provider.upper()}_UPSTREAM": rig.env[f"{provider.upper()}_BASE_URL"]}
        with Proxy(project, **upstream) as proxy:
            proxy_env = {
                "TURNTAPE_PROXY_URL": proxy.url,
                "TURNTAPE_LLM": provider,
                "TURNTAPE_LLM_MODEL": model,
                "TURNTAPE_PROXY_PATIENCE_S": "60",
            }
            with BotProcess(repo / "bots/003-bot-sqlite.py", env=rig.env | proxy_env) as bot:
                async with Caller(bot.url) as caller:
                    await caller.listen()
                    await caller.ask("Please roll two dice.")
    raw_calls, calls, turns = (proxy.select_rows(table) for table in (raw_call, llm_call, conversation_turn))
    successful_calls = [call for call in calls if call.outcome == "ok"]
    assert len(successful_calls) >= 3
    assert all(call.turn_number for call in calls)
    assert (
        {call.id for call in successful_calls}
        <= {raw.call_id for raw in raw_calls}
        <= {call.id for call in calls}
    )
    assert all(call.bucket["app"] == "voice" and call.stop_reason for call in successful_calls)
    assert sum(call.input_tokens or 0 for call in calls) == sum(turn.input_tokens for turn in turns)
    session_rows = graph.load_session_tree(proxy.store, calls[0].session_id)
    assert len(graph.load_tree(proxy.store, session_rows[0].hash)) == len(session_rows)
