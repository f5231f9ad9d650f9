"""The call server with a bot that only keeps its connection open, and so needs no providers."""

import asyncio
import json
import re
import socket

import pytest
import websockets
from aioice import stun
from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from support.serving import get_turntape_messages, serve_bot
from support.waiting import wait_until

from turntape.bot.transports import channel, connection, ice
from turntape.core.errors import TurntapeError
from turntape.testing import Caller


class IdleBot:
    def __init__(self):
        self.calls = []
        self.messages = []

    async def __call__(self, runner_args):
        self.calls.append(runner_args)
        peer_connection = runner_args.webrtc_connection
        peer_connection.add_event_handler("app-message", lambda _, message: self.messages.append(message))
        await peer_connection.connect()
        await wait_until(lambda: peer_connection.pc.connectionState == "closed", timeout_s=60)


@pytest.fixture
def bot():
    return IdleBot()


@pytest.fixture
async def peer():
    peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
    peer.addTransceiver("audio")
    with ice.use_host_addresses(["127.0.0.1"]):
        await peer.setLocalDescription(await peer.createOffer())
    yield peer
    await peer.close()


@pytest.fixture
def offer(peer):
    return {"sdp": peer.localDescription.sdp, "type": "offer"}


def remove_candidates(sdp):
    return re.sub(r"a=(candidate:|end-of-candidates).*\n", "", sdp)


async def test_calls_over_limit_are_refused_until_one_ends(bot):
    async with serve_bot(bot, max_calls=2) as server:
        async with Caller(server.url), Caller(server.url):
            with pytest.raises(TurntapeError, match=r"503.*busy"):
                await Caller(server.url).connect()
            assert (await server.http.get("/health")).json() == {"status": "ok", "calls": 2, "max_calls": 2}
            metrics = (await server.http.get("/metrics")).text
            assert "turntape_live_calls 2.0" in metrics
            assert "turntape_refused_calls_total 1.0" in metrics
        await wait_until(lambda: server.call_manager.live_call_count == 0)
        async with Caller(server.url):
            await wait_until(lambda: len({call.session_id for call in bot.calls}) == 3)


async def test_concurrent_offers_respect_call_limit(bot, offer):
    async with serve_bot(bot, max_calls=3) as server:
        answers = await asyncio.gather(*(server.http.post("/api/offer", json=offer) for _ in range(10)))
    assert sorted(answer.status_code for answer in answers) == [200] * 3 + [503] * 7


async def test_unconnected_offer_starts_no_bot_and_frees_its_slot(bot, offer, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_S", 0.3)
    async with serve_bot(bot) as server:
        answer = (
            await server.http.post("/api/offer", json=offer | {"sdp": remove_candidates(offer["sdp"])})
        ).json()
        trickle_request = {"pc_id": answer["pc_id"], "candidates": []}
        async with asyncio.timeout(30):
            while (await server.http.patch("/api/offer", json=trickle_request)).status_code != 404:
                await asyncio.sleep(0.1)
        assert (bot.calls, server.call_manager.live_call_count) == ([], 0)


async def test_trickle_ice_and_renegotiation_succeed(bot, peer, offer):
    async with serve_bot(bot) as server:
        body = {"sdp": remove_candidates(offer["sdp"]), "type": "offer", "requestData": {"plan": "gold"}}
        answer = (await server.http.post("/api/offer", json=body)).json()
        assert {line.split()[4] for line in ice.parse_candidates(answer["sdp"])} == {"127.0.0.1"}

        async def send_candidates(*lines):
            candidates = [{"candidate": line.strip(), "sdp_mid": "0", "sdp_mline_index": 0} for line in lines]
            body = {"pc_id": answer["pc_id"], "candidates": candidates}
            return (await server.http.patch("/api/offer", json=body)).status_code

        assert await send_candidates("nonsense") == 400
        assert await send_candidates(*ice.parse_candidates(offer["sdp"]), "") == 200
        # With none of the bot's candidates, the call connects only if the trickled one is used.
        await peer.setRemoteDescription(RTCSessionDescription(remove_candidates(answer["sdp"]), "answer"))
        await wait_until(lambda: bot.calls)
        renegotiation = await server.http.post("/api/offer", json=offer | {"pc_id": answer["pc_id"]})
        assert renegotiation.json()["pc_id"] == answer["pc_id"]
        assert [call.body for call in bot.calls] == [{"plan": "gold"}]


async def test_offer_with_mdns_candidates_connects(bot, peer, offer):
    mdns_offer = offer | {"sdp": re.sub(r"127\.0\.0\.1(?= \d+ typ)", "a1b2.local", offer["sdp"])}
    async with serve_bot(bot) as server:
        answer = (await server.http.post("/api/offer", json=mdns_offer)).json()
        await peer.setRemoteDescription(RTCSessionDescription(answer["sdp"], "answer"))
        await wait_until(lambda: bot.calls)
        assert bot.calls[0].session_id == answer["session_id"]


async def test_configured_stun_server_is_used(bot, offer):
    class StunServer(asyncio.DatagramProtocol):
        def datagram_received(self, data, address):
            reply = stun.Message(
                stun.Method.BINDING, stun.Class.RESPONSE, stun.parse_message(data).transaction_id
            )
            reply.attributes["XOR-MAPPED-ADDRESS"] = ("127.0.0.9", address[1])
            udp.sendto(bytes(reply), address)

    loop = asyncio.get_running_loop()
    udp, _ = await loop.create_datagram_endpoint(StunServer, ("127.0.0.1", 0), family=socket.AF_INET)
    url = f"stun:127.0.0.1:{udp.get_extra_info('sockname')[1]}"
    async with serve_bot(bot, ice_servers=(url,)) as server:
        assert (await server.http.get("/api/config")).json()["ice_servers"] == [{"urls": url}]
        assert re.search(
            r"127\.0\.0\.9 \d+ typ srflx", (await server.http.post("/api/offer", json=offer)).text
        )
    udp.close()


async def test_invalid_offer_is_rejected_and_holds_no_slot(bot, offer):
    def create_body(sdp):
        return json.dumps(offer | {"sdp": sdp})

    sdp = offer["sdp"]
    bodies = [
        (b"", 400, "Invalid JSON"),
        (b"\xff\xfe", 400, "Invalid JSON"),
        ("[" * 50_000, 400, "recursion limit"),
        ("{}", 400, "sdp"),
        (json.dumps(offer | {"type": "answer"}), 400, "type"),
        (create_body("hello"), 400, "must be audio"),
        (create_body("m=audio"), 400, "not a usable"),
        (create_body(re.sub(r"a=ice-pwd.*\n", "", sdp)), 400, "not a usable"),
        (create_body(sdp + "m=audio 9 UDP/TLS/RTP/SAVPF 0\r\n" * 20), 400, "8 media sections"),
        (create_body(sdp + "a=candidate:1 1 udp 1 127.0.0.1 9 typ host\r\n" * 300), 400, "200 candidates"),
        (create_body(sdp + "x" * 70_000), 400, "65536"),
        ("x" * 200_000, 413, "131,072 bytes"),
    ]
    async with serve_bot(bot, max_calls=1) as server:
        for body, status, expected_text in bodies:
            response = await server.http.post("/api/offer", content=body)
            assert response.status_code == status
            assert expected_text in response.json()["detail"]
        assert (await server.http.post("/api/offer", json=offer)).status_code == 200


async def test_malformed_messages_are_dropped_without_ending_call(bot):
    malformed = ["{", "[]", '{"type": 1}', '{"type": "heard", "gap_s": NaN}', "[" * 5000]
    async with serve_bot(bot) as server, Caller(server.url) as caller:
        for message in [*malformed, {"type": "fine"}]:
            caller.send(message)
        await wait_until(
            lambda: (
                {"type": "fine"} in bot.messages
                and len(get_turntape_messages(caller.messages, "refused")) == len(malformed)
            )
        )
        assert {message["type"] for message in bot.messages} == {"client-ready", "fine"}


@pytest.mark.parametrize(
    ("messages", "expected_text"),
    [([{"type": "x" * channel.MAX_MESSAGE_BYTES}], "262,144 bytes"), ([{"type": "x"}] * 3000, "one second")],
    ids=["oversized", "flood"],
)
async def test_exceeding_message_limits_ends_call_with_error(bot, messages, expected_text):
    async with serve_bot(bot) as server, Caller(server.url) as caller:
        assert f"max-message-size:{channel.MAX_MESSAGE_BYTES}" in caller.answer["sdp"]
        caller._channel.transport._remote_max_message_size = 0  # A caller that disregards it.
        await wait_until(lambda: bot.messages)
        for message in messages:
            caller.send(message)
        await wait_until(
            lambda: (
                get_turntape_messages(caller.messages, "error") and server.call_manager.live_call_count == 0
            )
        )
        assert expected_text in get_turntape_messages(caller.messages, "error")[0]["message"]


async def test_bot_exception_is_reported_without_details():
    async def failing_bot(runner_args):
        raise RuntimeError("an inner detail")

    async with serve_bot(failing_bot) as server, Caller(server.url) as caller:
        await wait_until(lambda: get_turntape_messages(caller.messages, "error"))
        assert "could not take the call" in get_turntape_messages(caller.messages, "error")[0]["message"]
        assert "inner detail" not in str(caller.messages)


async def test_non_loopback_server_requires_token_except_for_health(bot, offer, monkeypatch):
    monkeypatch.setenv("TURNTAPE_TOKEN", "open-sesame-0123")
    async with serve_bot(bot, policy_host="0.0.0.0") as server:
        for path in ("/", "/app.js", "/api/config", "/metrics"):
            assert (await server.http.get(path)).status_code == 401
        assert (await server.http.post("/api/offer", json=offer)).status_code == 401
        with pytest.raises(websockets.InvalidStatus, match="403"):
            await websockets.connect(f"ws{server.url[4:]}/api/socket", proxy=None)
        assert (await server.http.get("/health")).status_code == 200
        async with Caller(server.url, headers={"Authorization": "Bearer open-sesame-0123"}):
            await wait_until(lambda: bot.calls)


async def test_only_allowed_origin_can_post_offer(bot, offer, monkeypatch):
    monkeypatch.setenv("TURNTAPE_ALLOWED_ORIGINS", "http://localhost:5173")
    async with serve_bot(bot) as server:
        foreign = await server.http.post("/api/offer", json=offer, headers={"Origin": "https://other.test"})
        listed = await server.http.post("/api/offer", json=offer, headers={"Origin": "http://localhost:5173"})
    assert (foreign.status_code, listed.status_code) == (403, 200)
    assert listed.headers["access-control-allow-origin"] == "http://localhost:5173"
