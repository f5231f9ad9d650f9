"""The caller's audio devices and simulated network. Uses private parts of aiortc and aioice."""

import asyncio
import heapq
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import av
import numpy as np
from aiortc import MediaStreamTrack, RTCRtpTransceiver
from aiortc.rtp import RtpPacket, is_rtcp

from turntape.audio.opus import OpusPacketEncoder
from turntape.caller.speech import RATE, Samples, find_audible_indices
from turntape.caller.tape import Track

FRAME_SAMPLES = RATE // 50
_RTP_WRAP = 2**32


@dataclass(frozen=True)
class Network:
    """Network impairments, applied in each direction.

    A packet is delayed by `delay_s` plus up to `jitter_s`, or dropped with probability `loss`.
    """

    delay_s: float = 0
    jitter_s: float = 0
    loss: float = 0
    seed: int = 0


class Clock:
    """A callable that returns the seconds since its construction."""

    def __init__(self) -> None:
        self.started_at = time.time()
        self._origin = time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() - self._origin


class Microphone(MediaStreamTrack):
    """An audio track that emits each 20 ms frame at the frame's end, as a sound card does."""

    kind = "audio"

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.track = Track()
        self.muted = False
        self.stalled_until_s = 0.0
        self._clock = clock
        self._position: int | None = None
        self._unsent = np.zeros(0, np.int16)
        self._encoder = OpusPacketEncoder(RATE, "stereo", 96000, application="voip")  # aiortc's settings.

    def play(self, samples: Samples) -> float:
        """Queue `samples`, and return the time at which they start."""
        position = self._get_position()
        # Part of the current frame has already been captured.
        gap_samples = max(0, round(self._clock() * RATE) - position - len(self._unsent))
        self._unsent = np.concatenate([self._unsent, np.zeros(gap_samples, np.int16), samples])
        return (position + len(self._unsent) - len(samples)) / RATE

    def _get_position(self) -> int:
        if self._position is None:
            self._position = round(self._clock() * RATE)
        return self._position

    async def recv(self) -> Any:
        position = self._get_position()
        await asyncio.sleep(max((position + FRAME_SAMPLES) / RATE, self.stalled_until_s) - self._clock())
        samples = np.zeros(FRAME_SAMPLES, np.int16)
        frame_samples = self._unsent[:FRAME_SAMPLES]
        self._unsent = self._unsent[FRAME_SAMPLES:]
        if not self.muted:
            samples[: len(frame_samples)] = frame_samples
        self.track.write_samples(position, samples)
        self._position = position + FRAME_SAMPLES
        return self._encoder.encode(samples.repeat(2).tobytes() if samples.any() else b"")


class _BufferedPacket(NamedTuple):
    """A received packet, with times in samples. A tuple, so that the heap orders by `timestamp`."""

    timestamp: int
    arrival: int
    payload: bytes


class Speaker:
    """Replaces aiortc's jitter buffer, which has no clock, and plays each packet `buffer_s` late.

    The playout time follows the minimum recent transit time. The delay increases immediately for a late
    packet, and decreases only in silence. `add` and `give_up` implement aiortc's interface.
    """

    def __init__(self, clock: Clock, buffer_s: float) -> None:
        self.track = Track()
        self.gaps: list[tuple[float, float]] = []
        self._clock = clock
        self._buffer_samples = round(buffer_s * RATE)
        self._decoder = av.CodecContext.create("libopus", "r")
        self._decoder.format = "s16"
        self._decoder.layout = "mono"
        self._decoder.sample_rate = RATE
        self._packets: list[_BufferedPacket] = []
        self._transit_times: deque[int] = deque(maxlen=50)
        self._first_timestamp: int | None = None
        self._offset = 0
        self._last_played_timestamp = -1
        self._playout_end = 0
        self._sound_end = -RATE

    def add(self, packet: RtpPacket, *_: object, **__: object) -> tuple[bool, list[object]]:
        if self._first_timestamp is None:
            self._first_timestamp = packet.timestamp - RATE
        timestamp = (packet.timestamp - self._first_timestamp) % _RTP_WRAP
        arrival = round(self._clock() * RATE)
        self._transit_times.append(arrival - timestamp)
        if packet.payload and timestamp > self._last_played_timestamp:
            heapq.heappush(self._packets, _BufferedPacket(timestamp, arrival, packet.payload))
        self.play_due_packets()
        return False, []

    def give_up(self, *_: object) -> tuple[bool, list[object]]:
        return False, []

    def play_due_packets(self) -> None:
        now = self._clock() * RATE
        while self._packets:
            timestamp, arrival, payload = self._packets[0]
            is_in_sound = self._playout_end - self._sound_end < FRAME_SAMPLES
            if self._playout_end - self._sound_end > 5 * FRAME_SAMPLES:
                self._offset = min(self._transit_times) + self._buffer_samples
            if timestamp + self._offset > now:
                return
            heapq.heappop(self._packets)
            self._offset = max(self._offset, arrival - timestamp)
            position = timestamp + self._offset
            if is_in_sound and position > self._playout_end:
                self.gaps.append((self._playout_end / RATE, position / RATE))
            for frame in self._decoder.decode(av.Packet(payload)):
                samples = frame.to_ndarray().reshape(-1, frame.layout.nb_channels)[:, 0].astype(np.int16)
                self.track.write_samples(position, samples)
                position += len(samples)
                if len(find_audible_indices(samples)):
                    self._sound_end = position
            self._last_played_timestamp = timestamp
            self._playout_end = position


class SimulatedLink:
    """A transceiver's connection to the bot, with the impairments of a `Network`."""

    def __init__(self, transceiver: RTCRtpTransceiver, speaker: Speaker, network: Network) -> None:
        self._dtls = cast(Any, transceiver.sender.transport)
        self._ice = self._dtls.transport._connection
        self._tasks: set[asyncio.Task[None]] = set()
        transceiver.receiver._RTCRtpReceiver__jitter_buffer = speaker  # type: ignore[attr-defined]
        if network != Network(seed=network.seed):
            self._dtls._send_rtp = self._add_impairments(self._dtls._send_rtp, network, "up")
            self._dtls._handle_rtp_data = self._add_impairments(self._dtls._handle_rtp_data, network, "down")

    def offer_loopback(self, is_exclusive: bool) -> None:
        """Add 127.0.0.1, which aioice omits, to the candidates. With `is_exclusive`, offer only that."""
        gather = self._ice.get_component_candidates

        def gather_with_loopback(component: int, addresses: list[str]) -> Any:
            if is_exclusive:
                return gather(component, ["127.0.0.1"])
            return gather(component, list(dict.fromkeys([*addresses, "127.0.0.1"])))

        self._ice.get_component_candidates = gather_with_loopback

    def drop_outgoing_packets(self) -> None:
        """Discard all further packets, including the DTLS close notification."""
        for protocol in self._ice._protocols:
            protocol.transport.sendto = lambda *_: None

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _add_impairments(
        self, deliver: Callable[..., Awaitable[None]], network: Network, direction: str
    ) -> Callable[..., Awaitable[None]]:
        generator = random.Random(f"{network.seed} {direction}")

        async def deliver_later(delay_s: float, data: bytes, times_ms: dict[str, int]) -> None:
            await asyncio.sleep(delay_s)
            with suppress(ConnectionError):
                await deliver(data, **{name: ms + round(delay_s * 1000) for name, ms in times_ms.items()})

        async def transmit(data: bytes, **times_ms: int) -> None:
            if is_rtcp(data):
                # Only outgoing reports pass here, so they take the whole round trip's delay.
                delay_s = 2 * network.delay_s + network.jitter_s
            elif generator.random() < network.loss:
                return
            else:
                delay_s = network.delay_s + generator.uniform(0, network.jitter_s)
            task = asyncio.create_task(deliver_later(delay_s, data, times_ms))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        return transmit
