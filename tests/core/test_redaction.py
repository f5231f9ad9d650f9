import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.filled import count_table_rows, create_raw_call, find_files_containing, ingest_raw_calls
from support.proxy import (
    API_PATHS,
    SSE_HEADERS,
    Proxy,
    Upstream,
    build_chat_events,
    build_request_body,
    get_stream_api,
)
from support.stored import read_stored_rows
from support.waiting import block_until

from turntape import client, memory
from turntape.core import redaction
from turntape.llm import parse_response_body
from turntape.proxy.sanitize import sanitize_call
from turntape.store.callers import hash_caller_id
from turntape.store.raw import RawCall
from turntape.store.schema import raw_call as raw_calls
from turntape.testing import BotProcess, Caller

PHRASINGS = Path(__file__).with_name("phrasings.txt").read_text("utf-8").splitlines()[1:]
CARD = "4532 0151 1283 0366"
REPLY = f"Your card is {CARD}, and I wrote to jo.smith@example.com today."
MASKED = "Your card is [card number], and I wrote to [e-mail] today."
ARGUMENTS = '{"id": 4532015112830366, "to": "jo.smith\\u0040example.com", "seats": 2}'
SENSITIVE_FRAGMENT = re.compile(rb"4532|0151|1283|0366|smith")


def test_phrasings():
    masked = [
        re.sub(r"\[[a-z -]+\]", "#", redaction.mask_text(re.sub("[«»]", "", line))) for line in PHRASINGS
    ]
    assert masked == [re.sub("«.*?»", "#", line) for line in PHRASINGS]


@pytest.mark.timeout(60)  # A pattern that backtracks takes hours.
@pytest.mark.parametrize("unit", ["1 ", "a ", "a.", "a@", "a at ", "a dot ", "123 x ", "a_", " "])
def test_repetitive_text_is_masked_without_backtracking(unit):
    assert redaction.mask_text(unit * (100_000 // len(unit)) + f'\n"{REPLY}').endswith(MASKED)


def build_redacted_call(api, response, request=None, **fields):
    sizes = [(0.1 * index, len(part)) for index, part in enumerate(response)]
    call = RawCall(
        id="1",
        started_at=1,
        provider="openai",
        method="POST",
        path=API_PATHS[api],
        api=api,
        tags={"redact": "true"},
        request_body=json.dumps(request or build_request_body(api=api)).encode(),
        response_body=b"".join(response),
        chunks=sizes,
        **fields,
    )
    return sanitize_call(call, [], 10**8, redact=False)


def serialize_events(events):
    return [f"event: e\r\ndata: {json.dumps(event)}\r\n\r\n".encode() for event in events]


def build_stream(api, texts, arguments):
    if api == "chat":
        first_delta = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "pay"}}
        first_delta["function"]["arguments"] = arguments[0]
        calls = [first_delta, *({"index": 0, "function": {"arguments": piece}} for piece in arguments[1:])]
        choices = [{"delta": {"content": text}, "logprobs": {"content": [{"token": text}]}} for text in texts]
        return serialize_events(
            {"choices": [choice]}
            for choice in choices + [{"delta": {"tool_calls": [call]}} for call in calls]
        )
    if api == "messages":
        blocks = [
            {"type": "text", "text": ""},
            {"type": "tool_use", "id": "toolu_1", "name": "pay", "input": {}},
        ]
        deltas = [(0, {"text": text}) for text in texts] + [
            (1, {"partial_json": piece}) for piece in arguments
        ]
        return serialize_events(
            [
                {"type": "content_block_start", "index": index, "content_block": block}
                for index, block in enumerate(blocks)
            ]
            + [{"type": "content_block_delta", "index": index, "delta": delta} for index, delta in deltas]
        )
    items = [
        {"type": "message", "role": "assistant"},
        {"type": "function_call", "call_id": "c", "name": "pay"},
    ]
    deltas = [(0, "output_text", text) for text in texts] + [
        (1, "function_call_arguments", piece) for piece in arguments
    ]
    return serialize_events(
        [
            {"type": "response.output_item.added", "output_index": index, "item": item}
            for index, item in enumerate(items)
        ]
        + [
            {"type": f"response.{kind}.delta", "output_index": index, "delta": piece}
            for index, kind, piece in deltas
        ]
        + [{"type": "response.output_text.done", "text": "".join(texts)}]
    )


def split_evenly(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


@pytest.mark.parametrize("api", API_PATHS)
@given(st.integers(1, 30), st.integers(20, 500))
def test_stream_is_masked_for_any_delta_and_chunk_size(api, delta_size, chunk_size):
    body = b"".join(build_stream(api, split_evenly(REPLY, delta_size), split_evenly(ARGUMENTS, delta_size)))
    call = build_redacted_call(api, split_evenly(body, chunk_size))
    (reply,) = parse_response_body(api, call.response_body).replies
    assert reply.text == MASKED
    assert reply.content[-1]["arguments"] == {"id": "[card number]", "to": "[e-mail]", "seats": 2}
    assert not SENSITIVE_FRAGMENT.search(call.response_body)
    assert b'"token"' not in call.response_body
    assert sum(size for _, size in call.chunks) == len(call.response_body)


def test_masking_preserves_stream_metadata(shared_data):
    files = list(shared_data.rglob("*.sse"))
    assert files
    for file in files:
        api = get_stream_api(file)
        body = file.read_bytes()
        before = parse_response_body(api, body)
        after = parse_response_body(api, build_redacted_call(api, [body]).response_body)
        for part in ("id", "model", "usage", "stop_reason", "is_complete"):
            assert getattr(after, part) == getattr(before, part), file.name
        assert [[block["type"] for block in row.content] for row in after.replies] == [
            [block["type"] for block in row.content] for row in before.replies
        ]


def test_request_keeps_parameters_and_drops_media():
    def build_request(card):
        audio = {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        content = [{"type": "text", "text": f"It is {card}."}, audio, image]
        return build_request_body(content, model="a-1234567", seed=12345678, user="jo.smith@example.com")

    call = build_redacted_call("chat", [], build_request(CARD))
    stored = json.loads(call.request_body)
    assert (stored["model"], stored["seed"], stored["user"]) == ("a-1234567", 12345678, "[e-mail]")
    assert not re.search(rb"4532|UklG|AAAA", call.request_body)
    assert (
        call.request_key == build_redacted_call("chat", [], build_request("4111 1111 1111 1111")).request_key
    )


def test_truncated_or_undecodable_body_is_not_stored():
    events = build_chat_events("It is 45", "32 01", "51 1283", end=False)
    assert parse_response_body(
        "chat", build_redacted_call("chat", [*events[:2], events[2][:-12]]).response_body
    ).replies[0].text == ("It is [number]")
    compressed = build_redacted_call(
        "chat", [REPLY.encode()], response_headers=[("Content-Encoding", "unheard-of")]
    )
    assert (compressed.response_body, "not kept" in compressed.problem) == (b"", True)
    assert (
        build_redacted_call("chat", [f"<p>{REPLY}</p>".encode()]).response_body == f"<p>{MASKED}</p>".encode()
    )


@pytest.mark.parametrize("set_for", ["proxy", "client"])
def test_proxy_relays_original_and_stores_masked(project, setenv, set_for):
    upstream = Upstream()
    proxy_env = {"TURNTAPE_REDACT": "true"} if set_for == "proxy" else {}
    compressed = gzip.compress(b"".join(build_chat_events(*split_evenly(REPLY, 3))))
    upstream.enqueue_response(
        *split_evenly(compressed, 40), headers=SSE_HEADERS | {"Content-Encoding": "gzip"}
    )
    with Proxy(project, TURNTAPE_OPENAI_UPSTREAM=upstream.url, **proxy_env) as proxy:
        setenv({"TURNTAPE_PROXY_URL": proxy.url, "TURNTAPE_REDACT": str(set_for == "client")})
        with client.openai(api_key="none", session="s", failover=False) as sdk:
            events = sdk.chat.completions.create(**build_request_body(f"Charge {CARD}"), stream=True)
            assert "".join(event.choices[0].delta.content or "" for event in events if event.choices) == REPLY
        (raw,), (call,) = proxy.wait_for_calls("s")
    upstream.close()
    assert CARD.encode() in upstream.requests[0].body
    assert (call.outcome, call.output_tokens, call.first_token_s is None) == ("ok", 7, False)
    assert [row["text"] for row in read_stored_rows("message")] == ["Charge [card number]", MASKED]
    assert not SENSITIVE_FRAGMENT.search(raw.request_body + raw.response_body)
    assert find_files_containing(project, "4532 0") + find_files_containing(project, "smith") == []


def test_spool_does_not_restore_deleted_session(store, shell):
    spooled_call = create_raw_call("2", "s", "Hello again", "Hi")
    ingest_raw_calls(store, create_raw_call("1", "s", "Hello", "Hi"))
    shell("forget", "--session", "s", "--yes")
    ingest_raw_calls(store, spooled_call, create_raw_call("3", "s", "A new session", "Hi"))
    assert [row["id"] for row in read_stored_rows("raw_call")] == ["3"]


@pytest.mark.realtime
async def test_bot_004_stores_no_masked_or_declined_data(rig, repo, store, shell, needs):
    needs(shutil.which("espeak-ng"), "espeak-ng is needed to speak a phone number")
    number = rig.speech("Remember that my code is seven nine eight six three seven nine.")
    rig.answer("my code", "Saved 798 6379. [MEMORY: Can be rung on 798 6379]")
    rig.answer("Friday", "Friday is booked. [MEMORY: Dines on Friday]")
    alex = "alex-0123456789abcdef"
    blake = "blake-0123456789abcdef"
    env = rig.env | {"TURNTAPE_REDACT": "true", "TURNTAPE_LOG_LEVEL": "debug", "TURNTAPE_SINKS": "jsonl"}
    with BotProcess(repo / "bots" / "004-bot-memory.py", env=env) as bot:
        async with Caller(bot.url, request_data={"caller_id": alex}) as caller:
            await caller.listen()
            await caller.ask("My name is Alex and I live in Lisbon.")
            assert (await caller.ask(number)).latency_s is not None
        block_until(
            lambda: not list(store.data_dir.glob("live/*")) and count_table_rows(store, raw_calls) >= 2
        )
        assert "Remember that my code is [phone number]." in [
            row["user_speech_text"] for row in read_stored_rows("conversation_turn")
        ]
        assert any("Lisbon" in fact.text for fact in memory.facts(store))
        assert not [fact for fact in memory.facts(store) if "rung" in fact.text or "code" in fact.text]
        for secret in ("nine eight", "798 6", " 6379"):
            assert (find_files_containing(store.data_dir, secret), secret in bot.output) == ([], False)

        async with Caller(bot.url, request_data={"caller_id": blake, "record": False}) as caller:
            await caller.listen()
            assert (await caller.ask("I would like to book a table on Friday evening.")).latency_s is not None
            assert shell("forget", "--caller", alex, "--yes").status == 0
            assert (
                find_files_containing(store.data_dir, "Lisbon")
                + find_files_containing(store.data_dir, hash_caller_id(alex))
                == []
            )
            assert "still in progress" in shell("forget", "--caller", blake, "--yes").err
    assert [turn["user_speech_text"] for turn in read_stored_rows("conversation_turn")] == [
        None,
        "[not recorded]",
    ]
    assert (find_files_containing(store.data_dir, "Friday"), "Friday" in bot.output) == ([], False)
    assert (list(store.data_dir.glob("*.wav")), count_table_rows(store, raw_calls)) == ([], 0)


@pytest.mark.realtime
async def test_debug_logs_omit_declined_call(rig, repo):
    with BotProcess(
        repo / "bots" / "001-bot-simple.py", env=rig.env | {"TURNTAPE_LOG_LEVEL": "debug"}
    ) as bot:
        for record, line in (
            (True, "Please roll two dice."),
            (False, "My name is Alex and I live in Lisbon."),
        ):
            async with Caller(bot.url, request_data={"record": record}) as caller:
                await caller.listen()
                assert (await caller.ask(line)).latency_s is not None
    assert "'content': 'Please roll two dice.'" in bot.output
    assert "Lisbon" not in bot.output
