"""The loopback Deepgram and Cartesia APIs, validated against the types in the vendors' SDKs."""

import asyncio
import base64
import json
import time

import numpy as np
import pytest
from cartesia.types import WebsocketResponse
from deepgram.listen.v1 import types as nova
from deepgram.listen.v2 import types as flux
from deepgram.speak.v1 import types as aura
from pydantic import BaseModel, TypeAdapter
from support.real_speech import load_questions, load_room_noise
from websockets import ConnectionClosedError, InvalidStatus, connect

from turntape.caller.speech import find_audible_indices, resample
from turntape.testing import LINES, RATE, Speech, speak

QUESTION = "What time do you open tomorrow?"
NOVA = TypeAdapter(nova.ListenV1Results | nova.ListenV1Metadata | nova.ListenV1UtteranceEnd)
FLUX = TypeAdapter(
    flux.ListenV2Connected | flux.ListenV2TurnInfo | flux.ListenV2FatalError | flux.ListenV2ConfigureSuccess
)
AURA = TypeAdapter(aura.SpeakV1Metadata | aura.SpeakV1Flushed | aura.SpeakV1Cleared | aura.SpeakV1Warning)
CARTESIA = TypeAdapter(WebsocketResponse)


@pytest.fixture
def rig(rig):
    rig.set(stt_s=0, tts_s=0)
    return rig


def connect_deepgram(rig, path):
    return connect(rig.env["DEEPGRAM_BASE_URL"] + path, proxy=None)


def connect_cartesia(rig):
    return connect(rig.env["CARTESIA_BASE_URL"] + "/tts/websocket", proxy=None)


def find_undeclared_fields(value):
    """Return the names of undeclared fields. The SDKs accept them, which would hide a misspelling."""
    if isinstance(value, BaseModel):
        return [*(value.model_extra or {}), *find_undeclared_fields(list(vars(value).values()))]
    return (
        [name for item in value for name in find_undeclared_fields(item)] if isinstance(value, list) else []
    )


async def read_messages(socket, types, last_type=None):
    messages = []
    async with asyncio.timeout(30):
        async for data in socket:
            messages.append(data if isinstance(data, bytes) else types.validate_json(data, strict=True))
            if last_type and getattr(messages[-1], "type", None) == last_type:
                break
    assert find_undeclared_fields(messages) == []
    return messages


async def send_messages(socket, *messages):
    for message in messages:
        if isinstance(message, Speech):
            audio = resample(message.samples, RATE, 16000).tobytes()
            for start in range(0, len(audio), 640):
                await socket.send(audio[start : start + 640])
        else:
            await socket.send(json.dumps({"type": message} if isinstance(message, str) else message))


def build_tts_request(text, context="a", **fields):
    output = {"container": "raw", "encoding": "pcm_s16le", "sample_rate": 24000}
    return {
        "transcript": text,
        "context_id": context,
        "output_format": output,
        "add_timestamps": True,
        **fields,
    }


def get_transcript(result):
    return result.channel.alternatives[0].transcript


async def test_nova_sends_interim_results_then_final(rig):
    async with connect_deepgram(
        rig, "/v1/listen?sample_rate=16000&interim_results=true&utterance_end_ms=1000&endpointing=400"
    ) as socket:
        await send_messages(socket, speak(QUESTION), Speech.silence(1.2), "CloseStream")
        interim, *_, end, summary = messages = await read_messages(socket, NOVA)
    (final,) = [message for message in messages if getattr(message, "is_final", False)]
    assert not interim.is_final
    assert get_transcript(interim).startswith("What time do you")
    assert "tomorrow" not in get_transcript(interim)
    assert (get_transcript(final), final.speech_final, final.from_finalize) == (QUESTION, True, False)
    assert end.last_word_end == pytest.approx(speak(QUESTION).words[-1].end_s, abs=0.03)
    assert summary.duration == pytest.approx(speak(QUESTION).duration_s + 1.2, abs=0.01)


async def transcribe(rig, *messages, query=""):
    async with connect_deepgram(rig, f"/v1/listen?sample_rate=16000{query}") as socket:
        await send_messages(socket, *messages, "CloseStream")
        *results, _ = await read_messages(socket, NOVA)
    return results


def assert_prompt_finals_of_complete_words(finals, speech):
    assert " ".join(map(get_transcript, finals)) == speech.text
    assert all(final.speech_final and not final.from_finalize for final in finals)
    assert 0.01 <= finals[-1].start + finals[-1].duration - speech.words[-1].end_s < 0.07


@pytest.mark.parametrize("line", LINES)
async def test_nova_sends_a_final_at_a_short_pause_by_default(rig, line):
    speech = speak(line).pause_after(2, 0.1)
    finals = await transcribe(rig, speech, Speech.silence(0.3))
    assert_prompt_finals_of_complete_words(finals, speech)
    assert any(get_transcript(final).endswith(speech.words[1].text) for final in finals)


async def test_nova_sends_finals_between_the_words_of_a_real_voice_in_room_noise(rig, shared_data):
    questions = load_questions(shared_data)
    rig.learn(*questions)
    final_count = 0
    for question in questions:
        finals = await transcribe(rig, question, load_room_noise(shared_data, 0.5))
        assert_prompt_finals_of_complete_words(finals, question)
        final_count += len(finals)
    assert final_count > 1.5 * len(questions)


@pytest.mark.parametrize(("silence_s", "expected"), [(0.3, []), (0.7, [""])])
async def test_nova_answers_finalize_only_if_enough_audio_follows_its_last_final(rig, silence_s, expected):
    results = await transcribe(rig, speak(QUESTION), Speech.silence(silence_s), "Finalize")
    assert [get_transcript(result) for result in results if result.from_finalize] == expected
    assert " ".join(map(get_transcript, results)).strip() == QUESTION


async def test_finalize_returns_only_received_words_in_order(rig):
    rig.set(stt_s=(0.05, 0.2), min_finalize_audio_s=0)
    samples = speak(QUESTION).samples
    split_index = round(1.42 * RATE)
    async with connect_deepgram(rig, "/v1/listen?sample_rate=16000&endpointing=false") as socket:
        start_time = time.monotonic()
        await send_messages(
            socket,
            Speech(samples[:split_index]),
            "Finalize",
            Speech(samples[split_index:]),
            "Finalize",
            "Finalize",
        )
        await send_messages(socket, "CloseStream")
        *results, _ = await read_messages(socket, NOVA)
    assert [get_transcript(result) for result in results] == ["What time do you open tomo", "rrow?", ""]
    assert all(result.from_finalize for result in results)
    assert time.monotonic() - start_time >= max(request.delay_s for request in rig.requests("stt"))


async def test_flux_resumes_after_eager_end_of_turn(rig):
    async with connect_deepgram(rig, "/v2/listen?sample_rate=16000") as socket:
        await send_messages(socket, {"type": "Configure", "thresholds": {"eager_eot_threshold": 0.5}})
        await send_messages(socket, speak(QUESTION).pause_after(3, 0.9), Speech.silence(0.6), "CloseStream")
        connected, configured, *turn = await read_messages(socket, FLUX)
    events = [(info.event, info.transcript) for info in turn if info.event != "Update"]
    assert (connected.type, configured.type) == ("Connected", "ConfigureSuccess")
    assert [event for event, _ in events] == [
        "StartOfTurn",
        "EagerEndOfTurn",
        "TurnResumed",
        "EagerEndOfTurn",
        "EndOfTurn",
    ]
    assert (events[1][1], events[-1][1]) == ("What time do", QUESTION)


async def test_flux_reports_an_error(rig):
    async with connect_deepgram(rig, "/v2/listen?sample_rate=16000") as socket:
        rig.fail("stt", "error")
        await send_messages(socket, speak(QUESTION), Speech.silence(0.6))
        assert (await read_messages(socket, FLUX, last_type="Error"))[-1].code == "INTERNAL_SERVER_ERROR"


async def test_cartesia_synthesizes_clauses_with_word_timestamps(rig):
    rig.set(leading_silence_s=0.2)
    async with connect_cartesia(rig) as socket:
        await send_messages(
            socket,
            *(build_tts_request(text, **{"continue": True}) for text in ("Of ", "course, ", "my ")),
            build_tts_request("friend"),
        )
        messages = await read_messages(socket, CARTESIA, last_type="done")
    audio = np.frombuffer(b"".join(base64.b64decode(m.data) for m in messages if m.type == "chunk"), np.int16)
    times = [m.word_timestamps for m in messages if m.type == "timestamps"]
    assert [request.text for request in rig.requests("tts")] == ["Of course,", "my friend"]
    assert [word for part in times for word in part.words] == ["Of", "course,", "my", "friend"]
    assert find_audible_indices(audio)[0] / 24000 == pytest.approx(0.2) == times[0].start[0]
    assert len(audio) / 24000 == pytest.approx(times[-1].end[-1])


async def test_cartesia_cancels_one_context_and_flushes_another(rig):
    async with connect_cartesia(rig) as socket:
        await send_messages(
            socket, build_tts_request("On and on. " * 200), {"context_id": "a", "cancel": True}
        )
        await send_messages(socket, build_tts_request("Hi", "b", flush=True))
        messages = await read_messages(socket, CARTESIA, last_type="done")
    assert [message.type for message in messages if message.context_id == "b"][-2:] == ["flush_done", "done"]
    assert [request.cancelled for request in rig.requests("tts")] == [True, False]


async def test_aura_speaks_on_flush_and_stops_on_clear(rig):
    async with connect_deepgram(rig, "/v1/speak?sample_rate=8000") as socket:
        await send_messages(socket, {"type": "Speak", "text": "On and on. " * 200}, "Flush", "Clear")
        await read_messages(socket, AURA, last_type="Cleared")
        await send_messages(socket, {"type": "Speak", "text": "Hello"}, "Flush")
        *audio, _ = await read_messages(socket, AURA, last_type="Flushed")
    assert len(b"".join(audio)) / 16000 == pytest.approx(len("Hello ") * 0.055)


@pytest.mark.parametrize(("fault", "status"), [("refuse", 401), ("error", 500)])
async def test_handshake_fails_configured_number_of_times(rig, fault, status):
    rig.fail("tts", fault, times=1)
    with pytest.raises(InvalidStatus, match=str(status)):
        await connect_cartesia(rig)
    async with connect_cartesia(rig):
        assert [request.fault for request in rig.requests("tts", "connect")] == [fault, None]


async def test_failure_modes_on_open_socket(rig):
    async with connect_cartesia(rig) as socket:
        rig.fail("tts", "hang", times=1)
        await send_messages(socket, build_tts_request("Never.", "a"), build_tts_request("Soon.", "b"))
        assert {
            message.context_id for message in await read_messages(socket, CARTESIA, last_type="done")
        } == {"b"}
        rig.fail("tts", "error")
        await send_messages(socket, build_tts_request("Hello.", "c"))
        assert (await read_messages(socket, CARTESIA, last_type="error"))[-1].status_code == 500
        rig.fail("tts", "drop")
        await send_messages(socket, build_tts_request("Hello.", "d"))
        with pytest.raises(ConnectionClosedError):
            await read_messages(socket, CARTESIA)


async def test_cartesia_context_expires_one_second_after_its_last_audio(rig):
    async with connect_cartesia(rig) as socket:
        await send_messages(socket, build_tts_request("Hello.", **{"continue": True}))
        await read_messages(socket, CARTESIA, last_type="done")
        assert time.time() - rig.requests("tts")[0].at > 1
        await send_messages(socket, build_tts_request("Too late."))
        [error] = await read_messages(socket, CARTESIA, last_type="error")
    assert error.status_code == 400
    assert [request.text for request in rig.requests("tts")] == ["Hello."]


async def test_cartesia_error_may_lack_context_id(rig):
    rig.inject_tts_error("concurrency_limited", times=1, has_context_id=False)
    async with connect_cartesia(rig) as socket:
        await send_messages(socket, build_tts_request("Hello."))
        [error] = await read_messages(socket, CARTESIA, last_type="error")
    assert (error.status_code, error.error_code, error.context_id) == (429, "concurrency_limited", None)


async def test_aura_refuses_flush_over_its_rate_limit(rig):
    async with connect_deepgram(rig, "/v1/speak") as socket:
        await send_messages(socket, *["Flush"] * 21)
        warning = (await read_messages(socket, AURA, last_type="Warning"))[-1]
    assert warning.code == "EXCESSIVE_FLUSH"
    assert len(rig.requests("tts", "refused flush")) == 1
