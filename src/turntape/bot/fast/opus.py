"""WebRTC Opus input and output on the event loop, in mono, with no fixed jitter buffer delay."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import av
from aiortc import AudioStreamTrack
from aiortc.mediastreams import MediaStreamError
from aiortc.rtp import RtpPacket

from turntape.audio.opus import PACKET_S, RTP_RATE, OpusPacketEncoder

SAMPLE_RATES = (8000, 12000, 16000, 24000, 48000)
_BIT_RATE = 48000
_INITIAL_TIMEOUT_S = 0.06
_MAX_TIMEOUT_S = 0.32
_MAX_CONCEALED_PACKETS = 16
_MAX_REORDERED_PACKETS = 100
_SEQUENCE_MODULUS = 1 << 16
_MAX_BATCH_S = 0.1  # The longest frame that Deepgram recommends.


class ReorderBuffer:
    """A jitter buffer that holds packets only while an earlier one is missing.

    The server plays no audio, so it needs no steady clock. `deliver` receives None for a lost packet.
    """

    def __init__(self, deliver: Callable[[RtpPacket | None], None]) -> None:
        self.timeout_s = _INITIAL_TIMEOUT_S
        self._deliver = deliver
        self._next_sequence_number: int | None = None
        self._pending_packets: dict[int, tuple[float, RtpPacket]] = {}
        self._skipped_numbers: deque[int] = deque(maxlen=_MAX_CONCEALED_PACKETS)
        self._timer: asyncio.TimerHandle | None = None

    def add(self, packet: RtpPacket) -> None:
        number = packet.sequence_number
        if self._next_sequence_number is None:
            self._next_sequence_number = number
        if 0 < (self._next_sequence_number - number) % _SEQUENCE_MODULUS <= _MAX_REORDERED_PACKETS:
            # The packet was late rather than lost, so increase the timeout.
            if number in self._skipped_numbers:
                self._skipped_numbers.remove(number)
                self.timeout_s = min(_MAX_TIMEOUT_S, self.timeout_s + 2 * PACKET_S)
            return
        self._pending_packets[number] = time.monotonic(), packet
        while len(self._pending_packets) > _MAX_REORDERED_PACKETS:
            self._skip_missing_packets()
        self._deliver_in_order()

    def _deliver_in_order(self) -> None:
        assert self._next_sequence_number is not None
        while self._next_sequence_number in self._pending_packets:
            self._deliver(self._pending_packets.pop(self._next_sequence_number)[1])
            self._next_sequence_number = (self._next_sequence_number + 1) % _SEQUENCE_MODULUS
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._pending_packets:
            elapsed_s = time.monotonic() - min(
                arrival_time for arrival_time, _ in self._pending_packets.values()
            )
            self._timer = asyncio.get_running_loop().call_later(
                self.timeout_s - elapsed_s, self._skip_missing_packets
            )

    def _skip_missing_packets(self) -> None:
        assert self._next_sequence_number is not None
        missing_count = min(
            (number - self._next_sequence_number) % _SEQUENCE_MODULUS for number in self._pending_packets
        )
        if missing_count <= _MAX_CONCEALED_PACKETS:
            for offset in range(missing_count):
                self._skipped_numbers.append((self._next_sequence_number + offset) % _SEQUENCE_MODULUS)
                self._deliver(None)
        self._next_sequence_number = (self._next_sequence_number + missing_count) % _SEQUENCE_MODULUS
        self._deliver_in_order()


class OpusDecoder:
    """Decodes Opus packets to 16-bit audio in the pipeline's format.

    The pipeline's cost per frame hardly depends on its duration, so up to `get_slack_s()` seconds of packets
    are batched into one frame.
    """

    def __init__(
        self,
        sample_rate: int,
        layout: str,
        deliver: Callable[[bytes], None],
        get_slack_s: Callable[[], float],
    ) -> None:
        self._codec = av.CodecContext.create("libopus", "r")
        self._codec.format = "s16"
        self._codec.layout = layout
        self._codec.sample_rate = RTP_RATE
        self._decoded_fifo = av.AudioFifo()
        self._resampler = av.AudioResampler("s16", layout, sample_rate)
        self._deliver = deliver
        self._get_slack_s = get_slack_s
        self._sample_bytes = 2 * av.AudioLayout(layout).nb_channels
        self._concealment_packet = b""
        self._batch: list[bytes] = []
        self._packet_s = PACKET_S
        self._timer: asyncio.TimerHandle | None = None

    def add(self, packet: RtpPacket | None) -> None:
        data = packet.payload if packet else self._concealment_packet
        if not data:
            return
        # A header with no frame after it asks the codec to conceal one (RFC 6716, 3.2.1).
        self._concealment_packet = bytes([data[0] & 0b11111100])
        self._batch.append(data)
        slack_s = min(self._get_slack_s(), _MAX_BATCH_S)
        if len(self._batch) >= int(slack_s / self._packet_s + 1e-6):
            self._decode_batch()
        elif self._timer is None:  # In case the stream stops here.
            self._timer = asyncio.get_running_loop().call_later(slack_s + PACKET_S, self._decode_batch)

    def _decode_batch(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        batch = self._batch
        self._batch = []
        for data in batch:
            with suppress(av.FFmpegError):
                for frame in self._codec.decode(av.Packet(data)):
                    self._packet_s = frame.samples / RTP_RATE
                    self._decoded_fifo.write(frame)
        if decoded := self._decoded_fifo.read():
            for resampled in self._resampler.resample(decoded):
                self._deliver(bytes(resampled.planes[0])[: resampled.samples * self._sample_bytes])


class OpusTrack(AudioStreamTrack):
    """Replaces Pipecat's RawAudioTrack, and returns encoded packets so that aiortc skips its encoder."""

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        self._encoder = OpusPacketEncoder(
            sample_rate, "mono", _BIT_RATE, application="lowdelay", compression_level="5"
        )
        self._packet_bytes = self._encoder.packet_bytes
        self._pcm = bytearray()
        self._write_future: asyncio.Future[bool] | None = None
        self._has_underrun = False
        self._start_time: float | None = None

    def add_audio_bytes(self, pcm: bytes) -> asyncio.Future[bool]:
        """Queue `pcm`. The returned future completes when less than one packet remains."""
        self._pcm += pcm
        self._has_underrun = False
        self._write_future = asyncio.get_running_loop().create_future()
        self._complete_write_if_drained()
        return self._write_future

    def stop(self) -> None:
        """Fail the pending write, which nothing would complete."""
        if self._write_future and not self._write_future.done():
            self._write_future.set_result(False)
        super().stop()

    async def recv(self) -> Any:
        if self.readyState != "live":
            raise MediaStreamError
        if self._start_time is None:
            # Align all calls to one packet clock, so that the event loop wakes once for all of them.
            self._start_time = time.monotonic() // PACKET_S * PACKET_S
        # Always yields, so that after a stall the writer can keep up with the packets that are due.
        await asyncio.sleep(self._start_time + self._encoder.packet_count * PACKET_S - time.monotonic())
        return self._encoder.encode(await self._read_packet_pcm())

    async def _read_packet_pcm(self) -> bytes:
        if len(self._pcm) < self._packet_bytes and not self._has_underrun:
            # The writer needs a few event loop iterations. Sending silence instead would cause a click.
            self._has_underrun = True
            await asyncio.sleep(0.002)
        pcm = bytes(self._pcm[: self._packet_bytes])
        del self._pcm[: self._packet_bytes]
        self._complete_write_if_drained()
        return pcm

    def _complete_write_if_drained(self) -> None:
        if len(self._pcm) < self._packet_bytes and self._write_future and not self._write_future.done():
            self._write_future.set_result(True)
