import io
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
import soundfile
from aiohttp import web
from opentelemetry import trace
from support.backends import create_call, create_trace_sinks, send_call
from support.calls import GREETING, PROMPT, Exchange, synthesize_turn_audio

from turntape.core.errors import TurntapeError
from turntape.core.messages import Message, Usage, build_chain
from turntape.core.settings import Settings
from turntape.sinks.otel import scores
from turntape.sinks.otel.deliveries import DeliveryLog
from turntape.tracing import langfuse
from turntape.tracing.encoding import MAX_REQUEST_BYTES
from turntape.turns.records import Audio, Failure

SCORES_PATH = "/api/public/scores"


def get_field(span, name):
    return span.attributes.get(f"langfuse.observation.{name}")


def get_spans(server, turn, name=None):
    return [span for span in server.spans if span.trace_id == turn.trace_id and name in (None, span.name)]


def replace_llm_call(turn, **changes):
    return replace(turn, llm_calls=(replace(turn.llm_calls[0], **changes),))


def test_turn_is_one_trace_in_its_session(langfuse_server):
    call, turns = create_call(caller_id="c0ffee", tags=("vip",), release="1.2", environment="Pre Prod")
    assert not send_call(call, turns)

    assert {span.trace_id for span in langfuse_server.spans} == {turn.trace_id for turn in turns}
    root, *children = get_spans(langfuse_server, turns[2])
    names = ["caller speech", "stt", "turn decision", "llm", "roll_dice", "llm", "tts", "playback"]
    assert [child.name for child in children] == names
    assert (root.parent_id, {child.parent_id for child in children}) == (None, {root.span_id})
    assert len({span.span_id for span in langfuse_server.spans}) == len(langfuse_server.spans)
    assert (get_field(root, "input"), get_field(root, "output")) == (
        "Roll a die for me.",
        "You rolled a four.",
    )
    assert get_field(root, "metadata.voice_to_voice_response_time") == pytest.approx(1.93)
    assert (get_field(root, "metadata.session_id"), get_field(root, "metadata.turn_number")) == (
        call.session_id,
        3,
    )
    common_attributes = {
        "session.id": call.session_id,
        "user.id": "c0ffee",
        "langfuse.trace.tags": ["vip"],
        "langfuse.release": "1.2",
        "langfuse.environment": "pre-prod",
    }
    assert all(common_attributes.items() <= span.attributes.items() for span in langfuse_server.spans)
    assert (
        langfuse_server.get_accepted_requests(langfuse.OTLP_PATH)[0].headers["x-langfuse-ingestion-version"]
        == "4"
    )
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def test_span_times_match_turn_times(langfuse_server):
    call, (turn,) = create_call([Exchange(stt_s=0.25, llm_s=0.7)])
    send_call(call, [turn])
    span = {span.name: span for span in langfuse_server.spans}

    assert span["turn"].start_ns / 1e9 == pytest.approx(turn.turn_start_time, abs=1e-5)
    assert span["turn"].end_ns / 1e9 == pytest.approx(turn.turn_end_time, abs=1e-5)
    gap_s = (span["playback"].start_ns - span["caller speech"].end_ns) / 1e9
    assert gap_s == pytest.approx(turn.server_gap_s, abs=1e-5)
    first_token = datetime.fromisoformat(get_field(span["llm"], "completion_start_time")).timestamp()
    assert first_token - span["llm"].start_ns / 1e9 == pytest.approx(0.7, abs=0.002)


def test_llm_span_has_messages_tools_and_reply(langfuse_server):
    call, turns = create_call()
    send_call(call, turns)
    tool_request_span, reply_span = get_spans(langfuse_server, turns[2], "llm")
    (tool,) = get_spans(langfuse_server, turns[2], "roll_dice")

    request = json.loads(get_field(reply_span, "input"))
    assert request["messages"][0] == {"role": "system", "content": PROMPT}
    assert request["messages"][-1]["role"] == "tool"
    assert request["tools"][0]["function"]["name"] == "roll_dice"
    assert (
        json.loads(get_field(tool_request_span, "output"))["tool_calls"][0]["function"]["name"] == "roll_dice"
    )
    assert (get_field(tool_request_span, "type"), get_field(tool_request_span, "model.name")) == (
        "generation",
        "gpt-4o",
    )
    assert [get_field(tool, name) for name in ("type", "input", "output")] == [
        "tool",
        '{"sides":6}',
        '{"rolled":4}',
    ]


def test_usage_and_cost_are_not_double_counted(langfuse_server):
    call, turns = create_call()
    usage = Usage(1000, 50, cached_tokens=600, cache_write_tokens=100, reasoning_tokens=20)
    turns[1] = replace_llm_call(turns[1], usage=usage)
    send_call(call, turns)

    assert json.loads(get_field(get_spans(langfuse_server, turns[1], "llm")[0], "usage_details")) == {
        "input": 300,
        "input_cached_tokens": 600,
        "input_cache_creation": 100,
        "output": 30,
        "output_reasoning_tokens": 20,
    }
    for turn in turns:
        costs = [get_field(span, "cost_details") for span in get_spans(langfuse_server, turn)]
        assert sum(json.loads(cost)["total"] for cost in costs if cost) == pytest.approx(turn.cost_usd)


def test_greeting_interruption_and_failure_spans(langfuse_server):
    story = Exchange("Tell me a story.", "Once upon a time there was a fox.", cut_after_words=4)
    call, turns = create_call([Exchange(None, GREETING), story, Exchange(fails="llm"), Exchange()])
    send_call(call, turns)
    greeting, interrupted, failed = (
        {span.name: span for span in get_spans(langfuse_server, t)} for t in turns[:3]
    )

    assert get_field(greeting["turn"], "input") == "(the bot spoke first)"
    assert get_field(interrupted["turn"], "output") == "Once upon a time"
    assert (get_field(interrupted["interruption"], "type"), get_field(interrupted["playback"], "level")) == (
        "event",
        "WARNING",
    )
    assert get_field(failed["turn"], "output") == "(nothing was said: the LLM failed)"
    assert {get_field(failed[name], "level") for name in ("turn", "llm", "llm error")} == {"ERROR"}
    assert failed["llm"].error == get_field(failed["llm error"], "status_message") == "Error code: 500"


def test_secrets_and_surrogates_are_sanitized(langfuse_server, configure):
    configure(OPENAI_API_KEY="sk-proj-0123456789")
    call, (turn,) = create_call([Exchange()])
    errors = (Failure(1.0, "llm", "Incorrect API key: sk-proj-0123456789"),)
    assert not send_call(call, [replace(turn, errors=errors, user_speech_text="olá \ud83d")])

    assert get_field(get_spans(langfuse_server, turn, "turn")[0], "input") == "olá \ufffd"
    assert get_spans(langfuse_server, turn, "llm error")[0].error == "Incorrect API key: [key]"
    assert not any(b"sk-proj" in request.body for request in langfuse_server.requests)


def test_oversized_turn_keeps_prompt_and_newest_messages(langfuse_server):
    call, (turn,) = create_call([Exchange()])
    history = [Message.of("user", f"{number} " + "word " * 2000) for number in range(400)]
    context = build_chain([Message.of("system", PROMPT), *history, Message.of("user", "The last one.")])
    assert not send_call(call, [replace_llm_call(turn, context=tuple(context))])

    assert len(langfuse_server.get_accepted_requests(langfuse.OTLP_PATH)[0].body) < MAX_REQUEST_BYTES
    first, marker, *_, last = json.loads(get_field(get_spans(langfuse_server, turn, "llm")[0], "input"))[
        "messages"
    ]
    assert (first["content"], last["content"]) == (PROMPT, "The last one.")
    assert marker["content"].endswith("earlier messages left out)")


@pytest.mark.parametrize("supports_score_lists", [True, False])
def test_latency_and_interruption_are_sent_as_scores(langfuse_server, supports_score_lists):
    langfuse_server.supports_score_lists = supports_score_lists
    call, turns = create_call(environment="Pre Prod")
    assert not send_call(call, turns)

    scores_by_key = {(score["traceId"], score["name"]): score for score in langfuse_server.scores.values()}
    assert [scores_by_key[turn.trace_id, "interrupted"]["value"] for turn in turns] == [0, 0, 0, 1, 0]
    assert (turns[0].trace_id, "voice_to_voice_s") not in scores_by_key
    latency = scores_by_key[turns[1].trace_id, "voice_to_voice_s"]
    assert (latency["value"], latency["dataType"]) == (turns[1].voice_to_voice_response_time, "NUMERIC")
    assert {score["environment"] for score in scores_by_key.values()} == {"pre-prod"}


def test_rate_limited_calls_share_score_requests(langfuse_server, monkeypatch):
    monkeypatch.setattr(scores, "REQUEST_INTERVAL_S", 0.3)
    monkeypatch.setattr(scores, "MAX_BURST_REQUESTS", 0)
    langfuse_server.queued_responses[SCORES_PATH] = [web.Response(status=429, headers={"retry-after": "1"})]
    send_call(*create_call([Exchange()], session_id="first"))
    calls = [create_call([Exchange()] * 2, session_id=f"call-{number}") for number in range(20)]
    with ThreadPoolExecutor(len(calls)) as pool:
        assert not any(pool.map(lambda call: send_call(*call), calls))

    assert len(langfuse_server.scores) == 2 + 80
    assert len(langfuse_server.get_accepted_requests(SCORES_PATH)) < 30  # For 41 turns.


def test_cloud_request_rate_is_within_free_plan(monkeypatch):
    clock = [1000.0]
    sent_at = []

    class FakeCloudProject:
        url = "https://us.cloud.langfuse.com"

        def post_scores(self, batch):
            sent_at.append(clock[0])

    class FakeTime:
        def monotonic(self):
            return clock[0]

        def sleep(self, seconds):
            clock[0] += seconds

    monkeypatch.setattr(scores, "time", FakeTime())
    destination = scores.ScoreDestination("scores", FakeCloudProject())
    _, turns = create_call()
    for _ in range(100):
        destination.send(turns, DeliveryLog("scores"))

    assert 20 < max(sum(start <= at <= start + 60 for at in sent_at) for start in sent_at) < 30


def create_audio(turns, rate=8000):
    samples = (synthesize_turn_audio(turns, turns[-1].audio_end_s + 1, rate) * 32767).astype(np.int16)
    step = rate // 4
    return samples, [
        Audio("", rate, at, samples[at : at + step].tobytes()) for at in range(0, len(samples), step)
    ]


def test_audio_is_not_sent_by_default(langfuse_server):
    call, turns = create_call()
    send_call(call, turns, *create_audio(turns)[1])
    assert {request.path for request in langfuse_server.requests} == {langfuse.OTLP_PATH, SCORES_PATH}


def test_each_trace_has_its_turn_audio(langfuse_server, configure):
    configure(TURNTAPE_TRACE_AUDIO="true")
    call, turns = create_call()
    samples, chunks = create_audio(turns)
    langfuse_server.queued_responses["/api/public/media"] = [web.Response(status=503)]
    assert not send_call(call, turns, *chunks)

    for turn in turns:
        (span,) = get_spans(langfuse_server, turn, "audio")
        media_id = (
            get_field(span, "output").removeprefix("@@@langfuseMedia:type=audio/wav|id=").partition("|")[0]
        )
        media = langfuse_server.media[media_id]
        assert (media["traceId"], media["observationId"]) == (turn.trace_id, span.span_id)
        assert (media["uploadHttpStatus"], media["contentLength"]) == (200, len(media["wav"]))
        clip, rate = soundfile.read(io.BytesIO(media["wav"]), dtype="int16")
        assert np.array_equal(
            clip, samples[round(turn.audio_start_s * rate) : round(turn.audio_end_s * rate)]
        )
    uploads = [request for request in langfuse_server.requests if request.method == "PUT"]
    assert not any("authorization" in upload.headers for upload in uploads)


def test_rejected_key_is_logged_once_with_hint(langfuse_server, configure, caplog):
    configure(LANGFUSE_SECRET_KEY="sk-lf-from-another-region")
    for session_id in ("one", "two"):
        assert send_call(*create_call(session_id=session_id))["langfuse"] == 5

    (log_message,) = {record.message for record in caplog.records if record.levelno >= logging.WARNING}
    assert "refused the key" in log_message
    assert "LANGFUSE_BASE_URL" in log_message
    assert "us.cloud.langfuse.com" in log_message
    assert "sk-lf" not in log_message


def test_eval_scores_are_batched_and_idempotent(langfuse_server, configure):
    results = [
        langfuse.Score(name="polite", value=True, session_id=f"s{number}", at=1.8e9, comment="Said thanks")
        for number in range(250)
    ]
    langfuse_server.queued_responses[SCORES_PATH] = [
        None,
        web.Response(status=429, headers={"retry-after": "0"}),
    ]
    assert langfuse.send_scores(Settings.load(), results) == 250
    assert len(langfuse_server.get_accepted_requests(SCORES_PATH)) == 3
    assert next(iter(langfuse_server.scores.values()))["comment"] == "Said thanks"

    configure(TURNTAPE_TRACE_TEXT="false")
    langfuse.send_scores(Settings.load(), results)
    assert len(langfuse_server.scores) == 250
    assert not any("comment" in score for score in langfuse_server.scores.values())


def test_rejected_scores_raise(langfuse_server):
    answer = {"accepted": 0, "rejected": 1, "errors": [{"message": "Bad name"}]}
    langfuse_server.queued_responses[SCORES_PATH] = [web.json_response(answer, status=207)]
    with pytest.raises(TurntapeError, match="Bad name"):
        langfuse.send_scores(Settings.load(), [langfuse.Score(name="x", value=1, session_id="s", at=1.8e9)])


def test_delete_traces_returns_remaining_ids_when_rate_limited(langfuse_server, configure):
    configure(ENABLE_TRACING="false")
    ids = [f"{number:032x}" for number in range(120)]
    langfuse_server.queued_responses["/api/public/traces"] = [
        None,
        web.Response(status=429, headers={"retry-after": "7200"}),
    ]
    (project,) = langfuse.get_projects(Settings.load(), include_disabled=True)

    remaining_ids, error_message = project.delete_traces(ids)
    assert (langfuse_server.deleted_trace_ids, remaining_ids) == (ids[:50], ids[50:])
    assert "120 minutes" in error_message


def test_trace_url_needs_no_request(langfuse_server, configure):
    assert langfuse.get_trace_url(Settings.load(), "abc") == f"{langfuse_server.url}/trace/abc"
    configure(ENABLE_TRACING="false")
    assert langfuse.get_trace_url(Settings.load(), "abc") is None
    assert not langfuse_server.requests


@pytest.mark.parametrize("same_project", [True, False])
def test_pipecat_tracing_omits_duplicate_usage(langfuse_server, receiver, configure, same_project):
    configure(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"{langfuse_server.url}/api/public/otel" if same_project else receiver.url
    )
    _, (turn,) = create_call([Exchange()])
    create_trace_sinks(pipecat_tracing=True)[0].write(turn)

    (llm,), (tts,) = (get_spans(langfuse_server, turn, name) for name in ("llm", "tts"))
    billed = [get_field(llm, name) is not None for name in ("usage_details", "cost_details", "model.name")]
    assert billed == [not same_project] * 3
    assert get_field(llm, "metadata.input_tokens") == (turn.input_tokens if same_project else None)
    assert get_field(tts, "cost_details")
