"""A WebRTC client that speaks to a bot and measures reply latency in the received audio."""

import asyncio
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import aiohttp
from aiortc import RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCRtpSender, RTCSessionDescription
from yarl import URL

from turntape.caller.media import Clock, Microphone, Network, SimulatedLink, Speaker
from turntape.caller.speech import Speech, find_speech_span, speak
from turntape.caller.tape import Exchange, Span, Tape
from turntape.core.errors import TurntapeError

Utterance = Speech | Path | str

PLAYOUT_BUFFER_S = 0.08  # The depth of aiortc's jitter buffer.
_POLL_INTERVAL_S = 0.02
_PEER_LEFT = {"type": "signalling", "message": {"type": "peerLeft"}}
_CLIENT_READY = {  # Many bots start their greeting on this message.
    "label": "rtvi-ai",
    "type": "client-ready",
    "id": "ready",
    "data": {"version": "2.3.0", "about": {"library": "turntape"}},
}
_NON_LOOPBACK_CANDIDATE = re.compile(r"^a=candidate:(?:\S+ ){4}(?!127\.).*\n", re.M)


def get_offer_url(url: str) -> URL:
    """Return the URL to which the WebRTC offer for the bot at `url` is posted."""
    with suppress(ValueError):
        address = URL(url if "://" in url else f"http://{url}")
        if address.scheme in ("http", "https") and address.host:
            path = address.path.rstrip("/").removesuffix(
                "/client"
            )  # The path of the page of Pipecat's runner.
            if not path.endswith("/offer"):
                path += "/api/offer"
            return address.with_path(path, keep_query=True)
    # The message omits `url`, which may contain a token.
    raise TurntapeError("That is not a bot's address. Give one such as http://127.0.0.1:7860")


class Caller:
    """A WebRTC caller, used as `async with Caller(url) as caller`. Times are seconds since construction.

    With `loopback`, it offers and tries only candidates on 127.0.0.1. It never uses a STUN server.
    """

    def __init__(
        self,
        url: str,
        *,
        network: Network | None = None,
        buffer_s: float = PLAYOUT_BUFFER_S,
        loopback: bool = True,
        request_data: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        timeout_s: float = 30,
    ) -> None:
        self._offer_url = get_offer_url(url)
        # Safe to display: the query and the user may contain a token.
        self.url = str(self._offer_url.with_query(None).with_user(None))
        self._headers = headers
        self.clock = Clock()
        self.messages: list[Any] = []
        self.answer: dict[str, Any] = {}
        self._network = network or Network()
        self._is_loopback_only = loopback
        self._request_data = request_data
        self._timeout_s = timeout_s
        self._microphone = Microphone(self.clock)
        self._speaker = Speaker(self.clock, buffer_s)
        self._utterances: list[tuple[str, Span]] = []
        self._reply_search_start_s = 0.0
        self._has_bot_left = False
        self._active_bot_jobs: set[str] = set()  # The running LLM request and tool calls, from RTVI messages.
        self._last_bot_activity_s = 0.0
        self.tape = Tape(self._microphone.track, self._speaker.track)

    @property
    def connected(self) -> bool:
        return self._peer.connectionState == "connected" and not self._has_bot_left

    @property
    def gaps(self) -> list[Span]:
        """The intervals in which a late or lost packet interrupted the bot's audio."""
        return self._speaker.gaps

    @property
    def exchanges(self) -> list[Exchange]:
        """Every utterance so far, each with the bot's audio up to the next utterance."""
        next_starts_s = [start_s for _, (start_s, _) in self._utterances[1:]] + [math.inf]
        return [
            self.tape.bot.exchange(text, span, until_s)
            for (text, span), until_s in zip(self._utterances, next_starts_s, strict=False)
        ]

    async def connect(self) -> None:
        self._peer = RTCPeerConnection(
            RTCConfiguration(iceServers=[], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE)
        )
        audio = self._peer.addTransceiver(self._microphone, "sendrecv")
        codecs = RTCRtpSender.getCapabilities("audio").codecs
        audio.setCodecPreferences([codec for codec in codecs if codec.mimeType == "audio/opus"])
        self._channel = self._peer.createDataChannel("chat")
        self._channel.on("open", lambda: self.send(_CLIENT_READY))
        self._channel.on("message", self._handle_message)
        self._link = SimulatedLink(audio, self._speaker, self._network)
        self._link.offer_loopback(is_exclusive=self._is_loopback_only)
        self._ping_task = asyncio.create_task(self._send_pings())
        try:
            await self._negotiate()
        except BaseException:
            await self.hang_up()
            raise

    async def say(self, utterance: Utterance) -> Exchange:
        """Play a `Speech`, an audio file or a text, and return when it has finished."""
        if not isinstance(utterance, Speech):
            utterance = speak(utterance) if isinstance(utterance, str) else Speech.read(utterance)
        first_s, last_s = find_speech_span(utterance.samples) or (0, utterance.duration_s)
        playback_start_s = self._microphone.play(utterance.samples)
        self._utterances.append((utterance.text, (playback_start_s + first_s, playback_start_s + last_s)))
        self._reply_search_start_s = playback_start_s + last_s
        self._active_bot_jobs.clear()
        await self._wait_until(
            lambda: self.clock() >= playback_start_s + utterance.duration_s, utterance.duration_s
        )
        return self.exchanges[-1]

    async def wait_for_reply(self, timeout_s: float | None = None) -> float | None:
        """Return the start of the bot's first sound since the last `say` or `listen`, or None on timeout."""

        def find_reply_start() -> float | None:
            return next(
                (start_s for start_s, _ in self.tape.bot.sounds if start_s >= self._reply_search_start_s),
                None,
            )

        await self._wait_until(
            lambda: find_reply_start() is not None, self._timeout_s if timeout_s is None else timeout_s
        )
        return find_reply_start()

    async def wait_for_quiet(self, quiet_s: float = 0.7, timeout_s: float = 120, work_s: float = 0) -> None:
        """Wait for `quiet_s` of silence, ignoring up to `work_s` while the bot's LLM or a tool runs."""
        sounds = self.tape.bot.sounds

        def get_idle_start_s() -> float:
            activity_s = math.inf if self._active_bot_jobs else self._last_bot_activity_s
            return min(max(sounds[-1][1], activity_s), sounds[-1][1] + work_s)

        await self._wait_until(lambda: not sounds or self.clock() - get_idle_start_s() >= quiet_s, timeout_s)

    async def listen(self, *, quiet_s: float = 0.7, timeout_s: float | None = None) -> Span | None:
        """Wait for the end of a reply or greeting. Return its start and end, or None on timeout."""
        if (start_s := await self.wait_for_reply(timeout_s)) is None:
            return None
        await self.wait_for_quiet(quiet_s)
        self._reply_search_start_s = self.tape.bot.sounds[-1][1]
        return start_s, self._reply_search_start_s

    async def ask(
        self, utterance: Utterance, *, quiet_s: float = 0.7, timeout_s: float | None = None
    ) -> Exchange:
        """Play `utterance`, and wait for the end of the reply."""
        await self.say(utterance)
        await self.listen(quiet_s=quiet_s, timeout_s=timeout_s)
        return self.exchanges[-1]

    async def barge_in(self, utterance: Utterance, *, after_s: float = 0.5) -> Exchange:
        """Play `utterance` at `after_s` seconds into the next reply."""
        if (start_s := await self.wait_for_reply()) is None:
            raise TimeoutError(f"The bot did not start a reply within timeout_s={self._timeout_s}.")
        await asyncio.sleep(start_s + after_s - self.clock())
        return await self.say(utterance)

    def mute(self, muted: bool = True) -> None:
        """Send silence, as a browser's muted microphone does."""
        self._microphone.muted = muted

    def stall(self, seconds: float) -> None:
        """Buffer the outgoing audio for `seconds`, and then send it in one burst."""
        self._microphone.stalled_until_s = self.clock() + seconds

    def send(self, message: dict[str, Any] | str) -> None:
        """Send `message` on the data channel."""
        self._channel.send(message if isinstance(message, str) else json.dumps(message))

    async def hang_up(self) -> None:
        self._ping_task.cancel()
        self._link.close()
        await self._peer.close()

    async def drop(self) -> None:
        """Disconnect without notifying the bot, as in a network failure."""
        self._link.drop_outgoing_packets()
        await self.hang_up()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.hang_up()

    async def _negotiate(self) -> None:
        await self._peer.setLocalDescription(await self._peer.createOffer())
        self.answer = await self._post_offer(self._peer.localDescription.sdp)
        sdp = (
            _NON_LOOPBACK_CANDIDATE.sub("", self.answer["sdp"])
            if self._is_loopback_only
            else self.answer["sdp"]
        )
        if self._is_loopback_only and "a=candidate:" not in sdp:
            raise TurntapeError(
                "The bot offers no candidate on 127.0.0.1. Start it with BotProcess, call loopback_only() in "
                "its process, or pass loopback=False."
            )
        try:
            await self._peer.setRemoteDescription(RTCSessionDescription(sdp, "answer"))
        except ValueError as error:
            raise TurntapeError(f"{self.url} gave an answer that WebRTC cannot use: {error}") from None
        await self._wait_until(lambda: self._channel.readyState == "open", self._timeout_s)
        if not self.connected:
            raise TurntapeError(
                f"{self.url} answered, but no audio path opened. Check that UDP can reach it."
            )

    async def _post_offer(self, sdp: str) -> dict[str, Any]:
        offer: dict[str, Any] = {"sdp": sdp, "type": "offer"}
        if self._request_data:
            offer["request_data"] = self._request_data
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(self._timeout_s)) as http,
                http.post(
                    self._offer_url, json=offer, headers=self._headers, allow_redirects=False
                ) as response,
            ):
                body = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise TurntapeError(f"Cannot reach {self.url} ({reason}). Is the bot running there?") from None
        with suppress(ValueError):
            if isinstance(answer := json.loads(body), dict) and isinstance(answer.get("sdp"), str):
                return answer
        raise TurntapeError(
            f"{self.url} did not take the call (HTTP {response.status}: {body[:200]!r}). "
            "Give the address of a Pipecat WebRTC bot."
        )

    def _handle_message(self, data: str | bytes) -> None:
        with suppress(ValueError):
            self.messages.append(message := json.loads(data))
            self._has_bot_left |= message == _PEER_LEFT
            self._track_bot_activity(message)

    def _track_bot_activity(self, message: Any) -> None:
        match message:
            case {"type": "bot-llm-started"}:
                self._active_bot_jobs.add("llm")
            case {"type": "bot-llm-stopped"}:
                self._active_bot_jobs.discard("llm")
            case {"type": "llm-function-call-in-progress", "data": {"tool_call_id": str(tool_call_id)}}:
                self._active_bot_jobs.add(tool_call_id)
            case {"type": "llm-function-call-stopped", "data": {"tool_call_id": str(tool_call_id)}}:
                self._active_bot_jobs.discard(tool_call_id)
            case _:
                return
        self._last_bot_activity_s = self.clock()

    async def _send_pings(self) -> None:
        """Send the keepalive messages by which Pipecat's server detects a connected client."""
        while True:
            if self._channel.readyState == "open":
                self.send(f"ping: {self.clock():.0f}")
            await asyncio.sleep(1)

    async def _wait_until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        """Return when `condition()` is true, `timeout_s` has elapsed, or the call has ended."""
        deadline = self.clock() + timeout_s
        while self.clock() < deadline and self._peer.connectionState not in ("closed", "failed"):
            self._speaker.play_due_packets()
            if condition() or self._has_bot_left:
                return
            await asyncio.sleep(_POLL_INTERVAL_S)
