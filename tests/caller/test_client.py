"""The caller and the browser, against a peer that answers each sound with a tone after a fixed delay."""

import asyncio
import time
from fractions import Fraction

import av
import numpy as np
import pytest
from aiohttp import web
from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.codecs.base import EncoderConfig
from aiortc.codecs.opus import OpusEncoder
from aiortc.rtp import RtpPacket

from turntape.caller.media import FRAME_SAMPLES, Speaker
from turntape.caller.speech import find_audible_indices
from turntape.core.errors import TurntapeError
from turntape.testing import RATE, BotProcess, Browser, Caller, Network, Speech, find_chromium, free_port

REPLY_DELAY_S = 0.6
TONE = (8000 * np.sin(np.arange(RATE) * 2 * np.pi * 400 / RATE)).astype(np.int16)
BEEP = Speech(TONE[: RATE // 2])
PAGE = """<audio autoplay></audio><img src="http://elsewhere.invalid/pixel"><script type="module">
const peer = new RTCPeerConnection();
const audio = {noiseSuppression: false, echoCancellation: false};
peer.addTrack((await navigator.mediaDevices.getUserMedia({audio})).getTracks()[0]);
peer.ontrack = ({track}) => document.querySelector("audio").srcObject = new MediaStream([track]);
await peer.setLocalDescription();
await new Promise((done) => peer.onicecandidate = (e) => e.candidate?.address == "127.0.0.1" && done());
const sdp = peer.localDescription.sdp.replace(/a=candidate:(?!.* 127.0.0.1 ).*\\r\\n/g, "");
const answer = await fetch("/api/offer", {method: "POST", body: JSON.stringify({sdp})});
await peer.setRemoteDescription(await answer.json());
</script>"""


def create_audio_frame(samples, position):
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate = RATE
    frame.pts = position
    frame.time_base = Fraction(1, RATE)
    return frame


class ToneReplyTrack(MediaStreamTrack):
    """A track that is clocked by the caller's audio, so that its delay is independent of load."""

    kind = "audio"

    def __init__(self, source):
        super().__init__()
        self.source = source
        self.position = 0
        self.last_sound = -9 * RATE
        self.arrivals = []

    async def recv(self):
        received = (await self.source.recv()).to_ndarray()[0, ::2]
        self.arrivals.append(time.monotonic())
        if len(audible_indices := find_audible_indices(received)):
            self.last_sound = self.position + audible_indices[-1]
        tone_offsets = (
            self.position + np.arange(len(received)) - self.last_sound - round(REPLY_DELAY_S * RATE)
        )
        tone = np.where(
            (tone_offsets >= 0) & (tone_offsets < RATE // 2), TONE[tone_offsets % RATE], 0
        ).astype(np.int16)
        self.position += len(received)
        return create_audio_frame(tone, self.position)


@pytest.fixture
async def peer(monkeypatch):
    monkeypatch.setattr("aioice.ice.get_host_addresses", lambda **_: ["127.0.0.1"])
    peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))
    peer.on("track", lambda track: peer.addTrack(ToneReplyTrack(track)))

    async def handle_offer(request):
        await peer.setRemoteDescription(RTCSessionDescription((await request.json())["sdp"], "offer"))
        await peer.setLocalDescription(await peer.createAnswer())
        return web.json_response({"sdp": peer.localDescription.sdp, "type": "answer"})

    async def handle_page(request):
        return web.Response(text=PAGE, content_type="text/html")

    app = web.Application()
    app.add_routes([web.post("/api/offer", handle_offer), web.get("/", handle_page)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    peer.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield peer
    await peer.close()
    await runner.cleanup()


@pytest.mark.realtime
async def test_latency_includes_network_and_buffers(peer):
    async with Caller(peer.url, network=Network(delay_s=0.1)) as caller:
        turn = await caller.ask(BEEP, quiet_s=0.3)
    # The peer's delay, the round trip, the peer's four packets and the caller's 80 ms. Load only adds.
    assert REPLY_DELAY_S + 0.2 + 0.16 <= turn.latency_s < REPLY_DELAY_S + 1.5
    assert not turn.talked_over
    caller.tape.write("call.wav")
    assert caller.tape.read("call.wav").exchanges()[0].latency_s == pytest.approx(turn.latency_s, abs=0.001)


@pytest.mark.realtime
async def test_mute_stall_and_drop(peer, monkeypatch):
    # The caller offers only 127.0.0.1, whatever addresses the host has.
    addresses = iter([["127.0.0.9"], ["127.0.0.1"], ["127.0.0.1"]])
    monkeypatch.setattr("aioice.ice.get_host_addresses", lambda **_: next(addresses))
    async with Caller(peer.url) as caller:
        assert "127.0.0.9" not in peer.remoteDescription.sdp
        reply_track = peer.getSenders()[0].track
        caller.mute()
        assert (await caller.ask(BEEP, timeout_s=0.3)).latency_s is None
        assert reply_track.last_sound < 0
        caller.stall(0.5)
        await asyncio.sleep(1)
        assert np.diff(reply_track.arrivals).max() > 0.4
        await caller.drop()
        await asyncio.sleep(0.3)
        assert peer.connectionState == "connected"


def play_packets(get_arrival_s):
    """Return a speaker that has played silence and a tone, with packet times from `get_arrival_s`."""
    now = [0.0]
    encoder = OpusEncoder()
    packets = []
    samples = np.concatenate([np.zeros(RATE, np.int16), TONE, np.zeros(RATE // 2, np.int16)])
    for number, start in enumerate(range(0, len(samples), FRAME_SAMPLES)):
        config = EncoderConfig(content_hint="", max_payload_size=1200, target_bitrate=None)
        (payload,), _ = encoder.encode(
            create_audio_frame(samples[start : start + FRAME_SAMPLES], start), config=config
        )
        if (at_s := get_arrival_s(number)) is not None:
            packets.append((at_s, number, RtpPacket(timestamp=(start - 5000) % 2**32, payload=payload)))
    speaker = Speaker(lambda: now[0], buffer_s=0.08)
    for now[0], _, packet in sorted(packets):
        speaker.add(packet)
    return speaker


def test_speaker_absorbs_jitter_and_reports_gaps():
    steady = play_packets(lambda number: number * 0.02)
    jittery = play_packets(lambda number: number * 0.02 + 0.05 * (number % 2))
    assert steady.track.sounds[0][0] == pytest.approx(1.08, abs=0.01)
    assert (jittery.track.sounds, jittery.gaps, steady.gaps) == (steady.track.sounds, [], [])
    (lost,) = play_packets(lambda number: None if number == 70 else number * 0.02).gaps
    (late,) = play_packets(lambda number: max(number * 0.02, 1.7 if number >= 70 else 0)).gaps
    assert (lost, late) == (pytest.approx((1.48, 1.5)), pytest.approx((1.48, 1.7)))


async def test_connection_error_omits_token(peer):
    for url, message in [
        (f"127.0.0.1:{free_port()}/?token=sesame", "Cannot reach"),
        (f"{peer.url}/nothing?token=sesame", "HTTP 404"),
        ("ftp://127.0.0.1", "not a bot's address"),
    ]:
        with pytest.raises(TurntapeError, match=message) as error:
            await Caller(url).connect()
        assert "sesame" not in str(error.value)


def test_bot_startup_error_includes_output(project):
    (project / "bot.py").write_text("import sys; sys.exit(f'no key for {sys.argv[1:3]}')")
    with (
        pytest.raises(TurntapeError, match=r"(?s)status 1.*no key for \['--host', '127.0.0.1'\]"),
        BotProcess("bot.py"),
    ):
        pass


@pytest.mark.realtime
async def test_browser_records_audio_and_foreign_requests(peer, needs):
    needs(find_chromium(), "Chromium is not installed")
    async with Browser(Speech.silence(2) + BEEP, record=True) as browser, asyncio.timeout(60):
        await browser.page.goto(peer.url)
        while not (tape := await browser.tape()).bot.sounds:
            await asyncio.sleep(0.2)
    assert REPLY_DELAY_S + 0.08 < tape.exchanges()[0].latency_s < REPLY_DELAY_S + 1.5
    assert browser.foreign_requests == ["http://elsewhere.invalid/pixel"]
    assert browser.errors == []
