"""Parsing of recorded provider streams, compared with the vendors' SDKs."""

import json

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from support.proxy import SSE_HEADERS, build_chat_events, get_stream_api

from turntape import llm
from turntape.core.messages import (
    Message,
    Node,
    Usage,
    build_chain,
    create_tool_call_block,
    create_tool_result_block,
)
from turntape.core.settings import Settings
from turntape.llm import sse
from turntape.llm.routes import RouteSettings, build_upstream_url

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")


@pytest.fixture(scope="module")
def streams(shared_data):
    files = sorted((shared_data / "llm-streams").glob("*.sse"))
    assert len(files) == 17
    return {file.stem: (get_stream_api(file), file.read_bytes()) for file in files}


def parse_with_sdk(api, body):
    http = httpx2.Client(
        transport=httpx2.MockTransport(lambda _: httpx2.Response(200, content=body, headers=SSE_HEADERS))
    )
    if api == "messages":
        sdk = anthropic.Anthropic(api_key="k", http_client=http)
        with sdk.beta.messages.stream(model="m", max_tokens=1, messages=[]) as stream:
            return stream.get_final_message().model_dump(mode="json", warnings=False)
    sdk = openai.OpenAI(api_key="k", http_client=http)
    if api == "responses":
        with sdk.responses.stream(model="m", input="") as stream:
            return stream.get_final_response().model_dump(mode="json", warnings=False)
    state = ChatCompletionStreamState()
    for chunk in sdk.chat.completions.create(model="m", messages=[], stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.model_dump(mode="json", warnings=False)


def test_streams_parse_as_in_the_sdk(streams):
    for name, (api, body) in streams.items():
        actual = llm.parse_response_body(api, body)
        expected = llm.FORMATS[api].parse_response(parse_with_sdk(api, body))
        assert actual.is_complete, name
        assert actual.replies[0].content, name
        assert (actual.id, actual.model, actual.stop_reason) == (
            expected.id,
            expected.model,
            expected.stop_reason,
        ), name
        assert actual.usage == expected.usage, name
        if name != "anthropic_max_tokens_mid_tool":  # The SDK repairs truncated JSON. The parser keeps it.
            assert actual.replies == expected.replies, name


def test_resent_sdk_reply_has_same_hash(streams):
    for name, (api, body) in streams.items():
        if name == "anthropic_max_tokens_mid_tool":
            continue
        final = parse_with_sdk(api, body)
        if api == "chat":
            resent_body = {"messages": [final["choices"][0]["message"]]}
        elif api == "responses":
            resent_body = {"input": final["output"]}
        else:
            final["content"][-1]["cache_control"] = {"type": "ephemeral"}
            resent_body = {"messages": [{"role": "assistant", "content": final["content"]}]}
        sent = build_chain(llm.FORMATS[api].parse_request(resent_body).messages)
        assert sent == build_chain(llm.parse_response_body(api, body).replies[:1]), name


@pytest.mark.parametrize(
    ("name", "usage"),
    [
        ("anthropic_compaction", Usage(55096 + 100 + 181, 83 + 8, cached_tokens=55096)),
        ("anthropic_max_tokens_mid_tool", Usage(450, 124)),
        ("anthropic_server_tool", Usage(4714, 304)),
    ],
)
def test_anthropic_usage_includes_cache(streams, name, usage):
    assert llm.parse_response_body(*streams[name]).usage == usage


def test_parallel_tools_thinking_and_choices_are_parsed(streams):
    def parse_stream(name):
        return llm.parse_response_body(*streams[name])

    for name in ("openai_chat_parallel_tools", "anthropic_cached_parallel_tools"):
        first, second, *_ = parse_stream(name).replies[0].tool_calls
        assert first["id"] != second["id"]
        assert first["arguments"] != second["arguments"]
    assert [block["type"] for block in parse_stream("anthropic_thinking").replies[0].content] == [
        "thinking",
        "text",
    ]
    assert len({reply.text for reply in parse_stream("openai_chat_three_choices").replies}) == 3
    assert parse_stream("openai_responses_cached_web_search").usage.cached_tokens == 8320
    assert (
        parse_stream("anthropic_max_tokens_mid_tool")
        .replies[0]
        .tool_calls[0]["arguments"]
        .endswith("Filing taxes")
    )


@given(data=st.data())
def test_chunking_and_line_endings_do_not_matter(streams, data):
    api, body = streams[data.draw(st.sampled_from(sorted(streams)))]
    converted_body = body.replace(b"\n", data.draw(st.sampled_from([b"\n", b"\r\n", b"\r"])))
    offsets = sorted(data.draw(st.lists(st.integers(0, len(converted_body)), max_size=200)))
    pieces = [
        converted_body[start:end]
        for start, end in zip([0, *offsets], [*offsets, len(converted_body)], strict=True)
    ]
    actual = llm.FORMATS[api].parse_stream(sse.parse_events(pieces))
    expected = llm.parse_response_body(api, body)
    assert (actual.replies, actual.usage, actual.is_complete) == (expected.replies, expected.usage, True)


def test_truncated_stream_is_never_complete(streams):
    for name, (api, body) in streams.items():
        expected = llm.parse_response_body(api, body)
        for end in range(0, len(body), 53):
            partial = llm.parse_response_body(api, body[:end])
            assert partial.replies == expected.replies or not partial.is_complete, (name, end)
            assert not partial.replies or expected.replies[0].text.startswith(partial.replies[0].text), (
                name,
                end,
            )
    api, body = streams["openai_responses_text"]
    assert (
        llm.parse_response_body(api, body[: body.index(b"event: response.output_text.done")]).replies[0].text
    )


def test_tool_calls_with_same_index_stay_separate():
    calls = [{"index": 0, "id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    body = "".join(
        f"data: {json.dumps({'choices': [{'delta': {'tool_calls': [call]}}]})}\n\n" for call in calls
    )
    assert [
        call["name"] for call in llm.parse_response_body("chat", body.encode()).replies[0].tool_calls
    ] == [
        "a",
        "b",
    ]


def test_first_token_skips_empty_delta():
    events = build_chat_events("", "Hi", "!")
    assert llm.parse_response_body("chat", b"".join(events)).first_token_offset == len(events[0] + events[1])


def test_conversation_hash_is_api_independent():
    calls = [create_tool_call_block("c1", "roll", {"sides": 6}), create_tool_call_block("c2", "roll", {})]
    messages = [
        Message.of("system", "Be brief."),
        Message.of("user", "Roll twice"),
        Message.of("assistant", "Rolling.", calls),
        *(Message("tool", (create_tool_result_block(call_id, "4"),)) for call_id in ("c1", "c2")),
    ]
    for api in (llm.chat, llm.anthropic):
        assert api.parse_request(api.serialize_request(messages, ())).messages == messages
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Roll twice"}]},
        {"role": "assistant", "content": "Rolling. "},
        {"type": "function_call", "call_id": "c1", "name": "roll", "arguments": '{ "sides":6}'},
        {"type": "function_call", "call_id": "c2", "name": "roll", "arguments": ""},
        *({"type": "function_call_output", "call_id": call_id, "output": "4"} for call_id in ("c1", "c2")),
    ]
    assert llm.responses.parse_request({"instructions": "Be brief.", "input": items}).messages == messages


def test_thinking_is_not_hashed(streams):
    (reply,) = llm.parse_response_body(*streams["anthropic_thinking"]).replies
    assert Node.after(None, reply).hash == Node.after(None, Message.of("assistant", reply.text)).hash


@pytest.mark.parametrize(
    ("name", "upstream", "url"),
    [
        ("openai", "http://h", "http://h/x"),
        ("openai", "http://h/v1", "http://h/v1/x"),
        ("openai", "http://h/api", "http://h/api/x"),
        ("openai", "http://h/v1beta/openai", "http://h/v1beta/openai/x"),
        ("anthropic", "http://h/v1", "http://h/v1/x"),
        ("anthropic", "http://h/v1/me/anthropic", "http://h/v1/me/anthropic/v1/x"),
    ],
)
def test_upstream_url_matches_sdk(name, upstream, url):
    assert build_upstream_url(name, upstream, "/v1/x") == url


def test_base_url_is_default_upstream_unless_it_is_the_proxy(monkeypatch):
    assert (
        Settings.load().get_section(RouteSettings).get_upstream_url("openai") == "https://api.openai.com/v1"
    )
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:11434/v1/")
    assert (
        Settings.load().get_section(RouteSettings).get_upstream_url("openai") == "http://localhost:11434/v1"
    )
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:8090/openai/v1")
    assert (
        Settings.load().get_section(RouteSettings).get_upstream_url("openai") == "https://api.openai.com/v1"
    )
