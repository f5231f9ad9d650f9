"""Opus encoding that is cheap enough for the event loop, for the bot and for the caller that tests it."""

from fractions import Fraction
from typing import Any

import av

RTP_RATE = 48000
PACKET_S = 0.02
_TIME_BASE = Fraction(1, RTP_RATE)


class OpusPacketEncoder:
    """Encodes packets that aiortc sends unchanged. `options` are FFmpeg's libopus options."""

    def __init__(self, sample_rate: int, layout: str, bits_per_s: int, **options: str) -> None:
        self._codec = av.CodecContext.create("libopus", "w")
        self._codec.format = "s16"
        self._codec.layout = layout
        self._codec.sample_rate = sample_rate
        self._codec.bit_rate = bits_per_s
        self._codec.options = {**options}
        self._samples_per_packet = round(sample_rate * PACKET_S)
        self.packet_bytes = 2 * self._samples_per_packet * self._codec.layout.nb_channels
        self.packet_count = 0
        self._is_steady_silence = False
        self._last_payload = b""

    def encode(self, pcm: bytes) -> Any:
        """Return the next 20 ms packet from 16-bit `pcm`, padded with silence."""
        # Once the last sound has decayed, silence always gives the same payload, so it is reused.
        if pcm or not self._is_steady_silence:
            frame = av.AudioFrame("s16", self._codec.layout, self._samples_per_packet)
            frame.planes[0].update(pcm.ljust(self.packet_bytes, b"\0"))
            frame.sample_rate = self._codec.sample_rate
            (payload,) = map(bytes, self._codec.encode(frame))
            self._is_steady_silence = not pcm and payload == self._last_payload
            self._last_payload = payload
        packet = av.Packet(self._last_payload)
        packet.pts = self.packet_count * round(RTP_RATE * PACKET_S)
        packet.time_base = _TIME_BASE
        self.packet_count += 1
        return packet
