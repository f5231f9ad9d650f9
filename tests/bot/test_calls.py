"""Bot 001 on the loopback providers: requests, errors, and the Twilio and WebSocket transports."""

import asyncio
import base64
import hashlib
import json
import socket
import warnings
from contextlib import suppress
from xml.etree import ElementTree

import numpy as np
import pytest
import websockets
from support.serving import TurnCollector, get_turntape_messages, serve_bot, serve_numbered_bot
from support.waiting import wait_until

from turntape.bot import call
from turntape.bot.transports import twilio
from turntape.caller.speech import resample
from turntape.testing import Caller, Reply, Speech, ToolCall, speak

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import audioop

AUTH_TOKEN = "twilio-0123456789"
TWILIO_SETTINGS = {"TWILIO_AUTH_TOKEN": AUTH_TOKEN, "public_url": "https://bot.test"}


@pytest.fixture
def rig(rig):
    rig.set(seconds_per_character=0.02)
    return rig


def get_errors(caller):
    return get_turntape_messages(caller.messages, "error")


@pytest.mark.usefixtures("simulated_clock")
async def test_settings_reach_providers_and_caller_id_is_hashed(rig, monkeypatch):
    settings = {
        "STT_MODEL": "nova-2",
        "LLM_MODEL": "gpt-4o-mini",
        "VOICE": "my-voice",
        "PROMPT": "Be a pirate.",
    }
    for name, value in (settings | {"GREETING": "Ahoy there!"}).items():
        monkeypatch.setenv(f"TURNTAPE_{name}", value)
    secret = "0f8fad5b-d9cb-469f-a165-70867728950e"
    sink = TurnCollector()
    async with serve_numbered_bot(rig, monkeypatch, sink) as server:
        async with Caller(server.url, request_data={"caller_id": secret}) as caller:
            await caller.listen()
        await wait_until(lambda: sink.turns)

    request = rig.requests("llm")[0].body
    assert (request["model"], request["tools"][0]["function"]["name"]) == ("gpt-4o-mini", "roll_dice")
    assert request["messages"][0]["content"].startswith("Be a pirate.")
    assert rig.requests("tts")[0].body["voice"]["id"] == "my-voice"
    greeting = sink.turns[0]
    assert (greeting.llm_response_text, greeting.call.stt.model) == ("Ahoy there!", "nova-2")
    assert greeting.session_id == caller.answer["session_id"]
    assert greeting.call.caller_id == hashlib.sha256(secret.encode()).hexdigest()[:32]
    assert secret not in repr(sink.turns)


@pytest.mark.parametrize(
    "body", [None, [], {}, {"caller_id": 7}, {"caller_id": "1"}, {"caller_id": "x" * 999}]
)
def test_guessable_or_malformed_caller_id_is_ignored(body):
    assert call.get_hashed_caller_id(body) is None


@pytest.mark.parametrize(
    ("stage", "provider"),
    [("stt", "deepgram"), ("llm", "openai"), ("llm", "anthropic"), ("tts", "cartesia"), ("tts", "deepgram")],
)
@pytest.mark.usefixtures("simulated_clock")
async def test_rejected_api_key_ends_call_with_its_setting_name(rig, monkeypatch, stage, provider):
    monkeypatch.setenv(f"TURNTAPE_{stage.upper()}", provider)
    rig.fail(stage, "refuse")
    async with serve_numbered_bot(rig, monkeypatch) as server, Caller(server.url) as caller:
        await wait_until(lambda: get_errors(caller) and server.call_manager.live_call_count == 0)
    [error] = get_errors(caller)
    assert f"refused the key. Check {provider.upper()}_API_KEY" in error["message"]
    assert error["fatal"]
    assert rig.env[f"{provider.upper()}_API_KEY"] not in str(caller.messages)


@pytest.mark.usefixtures("simulated_clock")
async def test_call_continues_after_transient_error(rig, monkeypatch):
    rig.fail("llm", "error")
    async with serve_numbered_bot(rig, monkeypatch) as server, Caller(server.url) as caller:
        await wait_until(lambda: get_errors(caller))
        assert not get_errors(caller)[0]["fatal"]
        assert get_errors(caller)[0]["message"].startswith("OpenAI (language model) failed with status 5")
        rig.heal()
        assert (await caller.ask("What is your name?")).latency_s is not None


def test_twilio_signature_matches_published_example():
    form = {
        "To": "+18005551212",
        "From": "+14158675309",
        "Digits": "1234",
        "Caller": "+14158675309",
        "CallSid": "CA1234567890ABCDE",
    }
    url = "https://mycompany.com/myapp.php?foo=1&bar=2"
    assert twilio.compute_signature("12345", url, form.items()) == "RSOYDt4T1cUTdK1PDd93/VVr8B8="


async def post_webhook(server, auth_token=AUTH_TOKEN):
    form = {"CallSid": "CA1", "From": "+15555550100", "CallerName": ""}
    signature = twilio.compute_signature(auth_token, "https://bot.test/twilio/voice", form.items())
    return await server.http.post("/twilio/voice", data=form, headers={"X-Twilio-Signature": signature})


def open_stream(server, url="wss://bot.test/twilio/stream", auth_token=AUTH_TOKEN):
    headers = {"X-Twilio-Signature": twilio.compute_signature(auth_token, url)}
    return websockets.connect(f"ws{server.url[4:]}/twilio/stream", additional_headers=headers, proxy=None)


@pytest.mark.usefixtures("simulated_clock")
async def test_twilio_call_is_answered_and_recorded_at_8_khz(rig, monkeypatch):
    monkeypatch.setenv("TURNTAPE_TOKEN", "open-sesame-0123")  # Which Twilio does not have.
    sink = TurnCollector()
    received = []
    unsent_audio = bytearray()

    async def send_audio(stream):
        start_time = asyncio.get_running_loop().time()
        for chunk_index in range(10**6):
            payload = base64.b64encode(bytes(unsent_audio[:160]).ljust(160, b"\xff")).decode()
            del unsent_audio[:160]
            await stream.send(
                json.dumps({"event": "media", "streamSid": "MZ1", "media": {"payload": payload}})
            )
            await asyncio.sleep(start_time + (chunk_index + 1) * 0.02 - asyncio.get_running_loop().time())

    async def receive_messages(stream):
        async for message in stream:
            received.append(json.loads(message))

    def get_received_s():
        return (
            sum(
                len(base64.b64decode(message["media"]["payload"]))
                for message in received
                if message["event"] == "media"
            )
            / 8000
        )

    async with serve_numbered_bot(rig, monkeypatch, sink, **TWILIO_SETTINGS) as server:
        url = ElementTree.fromstring((await post_webhook(server)).text).find("Connect/Stream").get("url")
        async with open_stream(server, url) as stream:
            await stream.send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
            await stream.send(json.dumps({"event": "start", "start": {"streamSid": "MZ1", "callSid": "CA1"}}))
            tasks = [asyncio.create_task(loop(stream)) for loop in (send_audio, receive_messages)]
            await wait_until(lambda: get_received_s() > 0.4)
            question = Speech.silence(1) + speak("What is your name?")
            unsent_audio += audioop.lin2ulaw(resample(question.samples, 48000, 8000).tobytes(), 2)
            await wait_until(lambda: not unsent_audio)
            greeting_s = get_received_s()
            await wait_until(lambda: get_received_s() > greeting_s + 0.4)
            for task in tasks:
                task.cancel()
        await wait_until(lambda: len(sink.turns) == 2)

    assert {message["event"] for message in received} <= {"media", "clear"}  # Twilio accepts no other events.
    assert {message["streamSid"] for message in received} == {"MZ1"}
    assert sink.turns[1].user_speech_text == "What is your name?"
    assert sink.turns[1].server_gap_s > 0


@pytest.mark.usefixtures("simulated_clock")
async def test_twilio_rejects_unsigned_malformed_and_excess_calls():
    async with serve_bot(None, **TWILIO_SETTINGS) as server:
        assert (await post_webhook(server, "another-token")).status_code == 403
        with pytest.raises(websockets.InvalidStatus, match="403"):
            await open_stream(server, auth_token="another-token")
        for first_messages in ([], ["[]", "7"], [b"\0"], ['{"event": "start", "start": 1}'] * 2):
            async with open_stream(server, "wss://bot.test/twilio/stream/") as stream:
                with suppress(websockets.ConnectionClosed):
                    for message in first_messages:
                        await stream.send(message)
                await stream.wait_closed()
                assert (stream.close_code, "start messages" in stream.close_reason) == (1008, True)
        server.call_manager.max_calls = 0
        assert "busy" in ElementTree.fromstring((await post_webhook(server)).text).findtext("Say")
    async with serve_bot(None) as server:
        assert (await post_webhook(server)).status_code in (404, 405)


@pytest.mark.parametrize(
    ("messages", "expected_text"),
    [
        (['{"sample_rate": 1}'], "Open with"),
        ([b"\0\0"], "Open with"),
        (['{"sample_rate": 8000}', b"\0"], "16-bit"),
        (['{"sample_rate": 8000}', *[np.zeros(30_000, np.int16).tobytes()] * 40], "ahead of the clock"),
    ],
    ids=["rate", "no hello", "half a sample", "flood"],
)
@pytest.mark.usefixtures("simulated_clock")
async def test_websocket_rejects_invalid_input(rig, monkeypatch, messages, expected_text):
    async with serve_numbered_bot(rig, monkeypatch) as server:
        async with websockets.connect(f"ws{server.url[4:]}/api/socket", proxy=None) as websocket:
            with suppress(websockets.ConnectionClosed):
                for message in messages:
                    await websocket.send(message)
            assert expected_text in "".join([reply async for reply in websocket if isinstance(reply, str)])
        await wait_until(lambda: server.call_manager.live_call_count == 0)


@pytest.mark.parametrize(("vendor", "scheme"), [("Deepgram", "ws"), ("OpenAI", "http"), ("Cartesia", "ws")])
@pytest.mark.usefixtures("simulated_clock")
async def test_unreachable_provider_error_names_its_setting(rig, monkeypatch, vendor, scheme):
    setting = f"{vendor.upper()}_BASE_URL"
    with socket.socket() as unlistening_socket:  # Bound but not listening, so connections are refused.
        unlistening_socket.bind(("127.0.0.1", 0))
        rig.env[setting] = f"{scheme}://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        async with serve_numbered_bot(rig, monkeypatch) as server, Caller(server.url) as caller:
            await wait_until(lambda: get_errors(caller))
    assert get_errors(caller)[0]["message"].startswith(vendor)
    assert get_errors(caller)[0]["message"].endswith(f"could not be reached. Check {setting}.")


@pytest.mark.usefixtures("simulated_clock")
async def test_parallel_tool_calls_produce_one_response(rig, monkeypatch):
    rig.answer("roll", Reply(tools=[ToolCall("roll_dice", {})] * 2), "Two fine numbers.")
    sink = TurnCollector()
    async with serve_numbered_bot(rig, monkeypatch, sink) as server:
        async with Caller(server.url) as caller:
            await caller.listen(quiet_s=0.3)
            await caller.ask("Please roll two dice.")
        await wait_until(lambda: len(sink.turns) == 2)
    assert (len(sink.turns[1].tool_calls), sink.turns[1].llm_generated_text) == (2, "Two fine numbers.")


# On the simulated clock, its question is intermittently split into two turns.
@pytest.mark.realtime
async def test_declined_recording_stores_no_text(rig, monkeypatch):
    rig.answer("capital", "Paris.")
    sink = TurnCollector()
    async with serve_numbered_bot(rig, monkeypatch, sink) as server:
        async with Caller(server.url, request_data={"record": False}) as caller:
            await caller.listen(quiet_s=0.3)
            await caller.ask("Which city is France's capital?", quiet_s=0.3)
        await wait_until(lambda: len(sink.turns) == 2)
    for word in ("France", "Paris"):
        assert word in str(caller.messages)
        assert word not in repr(sink.turns)
