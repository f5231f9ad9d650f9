import asyncio
import random

import numpy as np
import pytest
from aiortc.rtp import RtpPacket
from support.waiting import wait_until

from turntape.audio.opus import OpusPacketEncoder
from turntape.bot.fast.opus import OpusDecoder, OpusTrack, ReorderBuffer
from turntape.testing import LINES, BotProcess, Caller, Network, Rig


def reorder_packets(numbers):
    delivered = []
    packets = ReorderBuffer(lambda packet: delivered.append(packet and packet.sequence_number))
    for number in numbers:
        packets.add(RtpPacket(sequence_number=number))
    return packets, delivered


async def test_ordered_packets_pass_immediately_across_wraparound():
    assert reorder_packets([65534, 65535, 0, 1])[1] == [65534, 65535, 0, 1]


async def test_shuffled_and_duplicate_packets_are_delivered_once_in_order():
    generator = random.Random(1)
    shuffled = sorted(
        [*range(1, 300), *range(1, 300, 7)], key=lambda number: number + generator.uniform(0, 4)
    )
    assert reorder_packets([0, *shuffled])[1] == list(range(300))


async def test_lost_packet_is_skipped_and_late_packet_increases_timeout():
    packets, delivered = reorder_packets([1, 3, 4])
    assert delivered == [1]
    await wait_until(lambda: len(delivered) > 1)
    initial_timeout_s = packets.timeout_s
    packets.add(RtpPacket(sequence_number=2))
    assert delivered == [1, None, 3, 4]
    assert packets.timeout_s > initial_timeout_s


@pytest.mark.parametrize("jump", [500, 60000])
async def test_sequence_jump_is_not_concealed(jump):
    _, delivered = reorder_packets([1000, (1000 + jump) % 65536, (1001 + jump) % 65536])
    await wait_until(lambda: len(delivered) == 3)
    assert None not in delivered


async def test_pending_packet_count_is_bounded():
    packets, _ = reorder_packets(random.Random(1).sample(range(65536), 2000))
    assert len(packets._pending_packets) <= 100


@pytest.mark.usefixtures("simulated_clock")
@pytest.mark.parametrize(("rate", "write_ms", "slack_s"), [(24000, 40, 0), (8000, 10, 0), (48000, 30, 0.08)])
async def test_tone_round_trip_conceals_packet_loss(rate, write_ms, slack_s):
    tone = (8000 * np.sin(2 * np.pi * 440 * np.arange(round(0.48 * rate)) / rate)).astype(np.int16)
    track = OpusTrack(rate)
    decoded = bytearray()
    decoder = OpusDecoder(16000, "mono", decoded.extend, lambda: slack_s)

    async def write_tone():
        for chunk in np.split(tone, 480 // write_ms):
            await track.add_audio_bytes(chunk.tobytes())

    write_task = asyncio.create_task(write_tone())
    for number in range(36):
        packet = await track.recv()
        assert packet.pts == 960 * number
        decoder.add(None if number == 12 else RtpPacket(payload=bytes(packet)))
    await write_task
    decoder.add(RtpPacket(payload=b"\xff\xff\xff"))  # Damaged.
    samples = np.frombuffer(decoded, np.int16)
    peaks = np.abs(samples[: 35 * 320]).reshape(-1, 160).max(axis=1)
    assert len(samples) == pytest.approx(36 * 320, abs=32)
    assert peaks[2:47].min() > 4000
    assert peaks[-10:].max() < 10


@pytest.mark.parametrize(("slack_s", "packets"), [(0, 1), (0.039, 1), (0.05, 2), (0.06, 3), (5, 5)])
async def test_packets_are_batched_up_to_slack_and_flushed_on_timeout(slack_s, packets):
    encoder = OpusPacketEncoder(48000, "mono", 32000)
    lengths = []
    decoder = OpusDecoder(48000, "mono", lambda pcm: lengths.append(len(pcm) / 1920), lambda: slack_s)
    for _ in range(2 * packets + 1):
        decoder.add(RtpPacket(payload=bytes(encoder.encode(b""))))
    assert lengths[:2] == [packets, packets]
    await wait_until(lambda: sum(lengths) == 2 * packets + 1)


async def test_stopping_the_track_completes_a_pending_write():
    track = OpusTrack(24000)
    written = track.add_audio_bytes(bytes(48000))
    track.stop()
    assert written.result() is False


@pytest.mark.realtime
async def test_bot_transcribes_speech_with_jitter_and_loss(repo):
    with Rig() as rig, BotProcess(repo / "bots/001-bot-simple.py", env=rig.env) as bot:
        rig.answer("", "Yes.")
        async with Caller(bot.url, network=Network(jitter_s=0.03, loss=0.02)) as caller:
            assert await caller.wait_for_reply()
            assert (await caller.ask(LINES[6])).latency_s
        messages = rig.requests("llm")[-1].body["messages"]
    assert LINES[6] in " ".join(message["content"] for message in messages if message["role"] == "user")
