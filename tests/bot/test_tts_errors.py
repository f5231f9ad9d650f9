"""Errors that a TTS provider reports inside an open socket."""

import pytest
from loguru import logger
from pipecat.frames.frames import InterruptionFrame
from support.serving import TurnCollector, get_turntape_messages, serve_numbered_bot
from support.spoken_call import SpokenCall
from support.waiting import wait_until

from turntape.bot.provider_errors import explain_error
from turntape.testing import Caller
from turntape.testing.tts_errors import CARTESIA_ERRORS

pytestmark = pytest.mark.usefixtures("simulated_clock")
SECONDS_PER_CHARACTER = 0.02
REPLY = "We open at nine. We close at five."
REPLY_S = (len(REPLY) + 1) * SECONDS_PER_CHARACTER


@pytest.fixture
def rig(rig):
    rig.set(seconds_per_character=SECONDS_PER_CHARACTER)
    rig.answer("", REPLY)
    return rig


@pytest.fixture
def error_log():
    lines = []
    handler_id = logger.add(lines.append, level="ERROR", filter="turntape")
    yield lines
    logger.remove(handler_id)


@pytest.mark.parametrize(
    ("code", "has_context_id", "explanation"),
    [
        ("quota_exceeded", True, "out of credit"),
        ("quota_exceeded", False, "out of credit"),
        ("voice_not_found", True, "does not have the voice. Check TURNTAPE_VOICE."),
        ("model_not_found", False, "does not have the model. Check TURNTAPE_TTS_MODEL."),
        ("unauthorized", False, "refused the key. Check CARTESIA_API_KEY"),
        ("bad_request", True, "rejected the request"),
    ],
)
async def test_permanent_error_ends_call_with_its_cause(
    rig, monkeypatch, error_log, code, has_context_id, explanation
):
    rig.inject_tts_error(code, has_context_id=has_context_id)
    provider_text = CARTESIA_ERRORS[code][2]
    sink = TurnCollector()
    async with serve_numbered_bot(rig, monkeypatch, sink) as server, Caller(server.url) as caller:
        await wait_until(lambda: sink.turns and server.call_manager.live_call_count == 0, timeout_s=10)
    [error] = get_turntape_messages(caller.messages, "error")
    assert explanation in error["message"]
    assert error["fatal"]
    assert provider_text not in str(caller.messages)
    [log_line] = error_log
    assert explanation in log_line
    assert provider_text in log_line
    [failure] = sink.turns[0].errors
    assert (failure.stage, provider_text in failure.message) == ("tts", True)
    assert sink.turns[0].llm_response_text is None


@pytest.mark.parametrize(
    ("provider", "code", "has_context_id"),
    [
        ("cartesia", "concurrency_limited", True),
        ("cartesia", "concurrency_limited", False),
        ("cartesia", "unavailable", True),
        ("deepgram", "NET-0000", True),
    ],
)
async def test_transient_error_before_audio_is_retried(rig, monkeypatch, provider, code, has_context_id):
    rig.inject_tts_error(code, times=2, has_context_id=has_context_id)
    async with SpokenCall(rig, monkeypatch, provider).call(()) as call:
        await call.play_reply()
    assert call.errors == []
    assert call.played_s == pytest.approx(REPLY_S, abs=0.06)
    assert call.history == [REPLY]


@pytest.mark.parametrize(
    ("provider", "code", "has_context_id", "explanation"),
    [
        ("cartesia", "concurrency_limited", False, "over its concurrency limit"),
        ("cartesia", "unavailable", True, "internal error"),
        ("cartesia", "bad_request", True, "rejected the text"),
        ("deepgram", "NET-0000", True, "internal error"),
        ("deepgram", "DATA-0001", True, "over its rate limit"),
        ("deepgram", "BIG-0001", True, "too long"),
    ],
)
async def test_failed_reply_is_reported_once_without_entering_history(
    rig, monkeypatch, provider, code, has_context_id, explanation
):
    async with SpokenCall(rig, monkeypatch, provider).call(()) as call:
        await call.play_reply()
        rig.inject_tts_error(code, has_context_id=has_context_id)
        await call.play_reply()
        rig.heal()
        await call.play_reply()
    [error] = call.errors
    assert explanation in explain_error(error)
    assert call.history == [REPLY, REPLY]
    assert call.played_s == pytest.approx(2 * REPLY_S, abs=0.1)


@pytest.mark.parametrize(
    ("provider", "code"), [("cartesia", "unavailable"), ("cartesia", "bad_request"), ("deepgram", "NET-0000")]
)
async def test_error_after_audio_is_not_retried(rig, monkeypatch, provider, code):
    rig.set(seconds_per_character=0.06)
    rig.inject_tts_error(code, times=1, skip_count=1)
    async with SpokenCall(rig, monkeypatch, provider).call(()) as call:
        await call.play_reply()
    assert len(call.errors) == 1
    assert call.played_s == pytest.approx(len("We open at nine. ") * 0.06, abs=0.06)
    assert call.history == ["We open at nine."]
    assert call.turns[-1].llm_response_text == "We open at nine."


@pytest.mark.parametrize(("fault", "explanation"), [("drop", "closed the connection"), ("hang", "no audio")])
async def test_cartesia_reply_without_response_stays_out_of_history(rig, monkeypatch, fault, explanation):
    async with SpokenCall(rig, monkeypatch, "cartesia").call(()) as call:
        rig.fail("tts", fault, times=1)
        await call.play_reply()
        await call.play_reply()
    [error] = call.errors
    assert explanation in explain_error(error)
    assert call.history == [REPLY]


async def test_third_consecutive_failed_reply_is_permanent(rig, monkeypatch):
    rig.inject_tts_error("BIG-0001")
    async with SpokenCall(rig, monkeypatch, "deepgram").call(()) as call:
        for _ in range(3):
            assert call.tts.is_usable
            await call.play_reply()
        assert not call.tts.is_usable
    assert all("BIG-0001" in error.error for error in call.errors)


@pytest.mark.parametrize(("provider", "code"), [("cartesia", "unavailable"), ("deepgram", "NET-0000")])
async def test_interruption_cancels_pending_retry(rig, monkeypatch, provider, code):
    rig.answer("again", "Goodbye now.")
    rig.inject_tts_error(code)
    async with SpokenCall(rig, monkeypatch, provider).call(()) as call:
        await call.request_reply()
        await wait_until(
            lambda: sum(bool(request.fault) for request in rig.requests("tts")) >= 2, timeout_s=5
        )
        await call.worker.queue_frame(InterruptionFrame())
        rig.heal()
        await call.play_reply("Try again.")
        await call.wait_for_quiet(1)
    assert call.history == ["Goodbye now."]
    assert call.played_s == pytest.approx(len("Goodbye now. ") * SECONDS_PER_CHARACTER, abs=0.06)


async def test_aura_reply_is_complete_over_flush_rate_limit(rig, monkeypatch):
    rig.answer("", "Yes")  # With no punctuation, it is synthesised only on a Flush.
    async with SpokenCall(rig, monkeypatch, "deepgram").call(()) as call:
        for _ in range(21):
            await call.play_reply()
    assert len(rig.requests("tts", "refused flush")) == 1
    assert (call.errors, call.history) == ([], ["Yes"] * 21)
