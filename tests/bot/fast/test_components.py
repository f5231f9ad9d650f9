import asyncio
import os
import subprocess
import sys

import httpx
import httpx2
import numpy as np
import pytest
from aiortc.rtp import RtpPacket
from deepgram.listen.v1 import client as deepgram_client
from hypothesis import given
from hypothesis import strategies as st
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADState
from pipecat.frames.frames import (
    BotStartedSpeakingFrame,
    InputAudioRawFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.services import websocket_service
from pipecat.services.deepgram.stt import DeepgramSTTService
from pipecat.utils.text.simple_text_aggregator import SimpleTextAggregator

from turntape.audio.opus import OpusPacketEncoder
from turntape.bot import fast
from turntape.bot.fast import compat, models
from turntape.bot.fast.clauses import FirstClauseAggregator
from turntape.bot.fast.early_transcription import EarlyTranscriber
from turntape.bot.fast.opus import OpusDecoder
from turntape.bot.fast.pauses import PauseDetector
from turntape.caller.speech import resample
from turntape.testing import LINES, RATE, Speech, free_port, speak

CONNECT_FUNCTIONS = (websocket_service, "websocket_connect"), (deepgram_client, "websockets_client_connect")


def split_into_frames(speech):
    samples = resample(speech.samples, RATE, 16000)
    return [samples[start : start + 320].tobytes() for start in range(0, len(samples) - 319, 320)]


def find_pause_times_s(speech):
    detector = PauseDetector()
    times_s = []
    for index, frame in enumerate(split_into_frames(speech), 1):
        detector.process_audio(frame, 16000, is_speaking=index > 10)
        if detector.is_paused:
            times_s.append(index * 0.02)
    return times_s


@pytest.mark.parametrize("gain", [1, 0.1])
@pytest.mark.parametrize("line", LINES)
def test_pause_is_detected_after_speech_and_never_within_a_word(line, gain):
    speech = speak(line)
    padded = speech + Speech.silence(0.2)
    times_s = find_pause_times_s(Speech((padded.samples * gain).astype(np.int16)))
    assert times_s[-1] > speech.duration_s
    assert not [
        word for word in speech.words for at_s in times_s if word.start_s + 0.03 < at_s < word.end_s - 0.03
    ]


def test_loud_noise_is_neither_pause_nor_resumed_speech():
    noisy = (speak(LINES[0]) + Speech.silence(1)).with_noise(-22)
    assert not find_pause_times_s(noisy)
    detector = PauseDetector()
    for index, frame in enumerate(split_into_frames(noisy)):
        detector.process_audio(frame, 16000, is_speaking=10 < index < 60)
    assert not detector.has_resumed


async def aggregate_segments(tokens, splits_at_words=True, is_slow_llm=False):
    aggregator = FirstClauseAggregator(SimpleTextAggregator(), splits_at_words, is_slow_llm)
    actual = [segment.text for token in tokens async for segment in aggregator.aggregate(token)]
    return [*actual, rest.text] if (rest := await aggregator.flush()) else actual


@pytest.mark.parametrize(
    "expected",
    [
        ["Sure,", "I can, and I will."],
        ["We open at nine", "in the morning.", "Come early, please."],
        ["Hi.", "Yes, we do have one free."],
        ["Really?!", "Well, fine."],
        ["It costs about 1,000 dollars", "a year."],
        ["At 10:30 see https://example.org today."],
        ["Your code is <spell>AB, CD</spell> and no more."],
        ['He said "no, never" to all of us.'],
    ],
)
async def test_only_first_sentence_is_split(expected):
    assert await aggregate_segments([" ".join(expected)]) == expected


async def test_clause_is_not_split_without_splits_at_words():
    expected = ["We open at nine in the morning,", "mostly."]
    assert await aggregate_segments([" ".join(expected)], splits_at_words=False) == expected


@pytest.mark.parametrize(
    "expected",
    [
        ["I'm sorry,", "but I can not", "tell you the time today, which is a pity,", "as you asked."],
        ["Hi.", "We are open from", "nine in the morning.", "Come early, please, and bring a friend."],
        ["Sure,", "it is <spell>AB, CD, EF, GH, IJ</spell> and no more."],
    ],
)
async def test_segments_grow_for_slow_llm(expected):
    assert await aggregate_segments([" ".join(expected)], is_slow_llm=True) == expected


@given(st.lists(st.text("ab 1,.!?:<é", max_size=6), max_size=20), st.booleans())
async def test_aggregation_preserves_text(tokens, is_slow_llm):
    actual = await aggregate_segments(tokens, is_slow_llm=is_slow_llm)
    assert "".join(actual).replace(" ", "") == "".join(tokens).replace(" ", "")


async def test_shared_vad_matches_stock_vad():
    speeches = [
        split_into_frames(Speech.silence(0.5) + speak(line) + Speech.silence(2.5))[:200] for line in LINES[:2]
    ]
    stock = [SileroVADAnalyzer() for _ in speeches]
    shared = [fast.user_params().vad_analyzer for _ in speeches]
    for analyzer in (*stock, *shared):
        analyzer.set_sample_rate(16000)
    states = set()
    for concurrent_frames in zip(*speeches, strict=True):
        for frame, stock_vad, shared_vad in zip(concurrent_frames, stock, shared, strict=True):
            states.add(state := await stock_vad.analyze_audio(frame))
            assert await shared_vad.analyze_audio(frame) == state
    assert len(states) == 4
    assert shared[0]._model.session is shared[1]._model.session


async def collect_decisions(speech, batches):
    """Return the packet index of each VAD transition and pause, and the number of decoded frames."""
    vad = fast.user_params().vad_analyzer
    stt = DeepgramSTTService(api_key="key")
    transcriber = EarlyTranscriber(stt)
    stt._sample_rate = 16000
    vad.set_sample_rate(16000)
    actual = []
    decoded = []
    frame_count = 0
    is_speaking = False
    encoder = OpusPacketEncoder(16000, "mono", 48000)
    decoder = OpusDecoder(
        16000, "mono", decoded.append, lambda: batches * min(vad.slack_s, transcriber.slack_s)
    )
    for index, pcm in enumerate(split_into_frames(speech)):
        decoder.add(RtpPacket(payload=bytes(encoder.encode(pcm))))
        if not decoded:
            continue
        audio = decoded.pop()
        frame_count += 1
        was_paused = transcriber.pause_detector.is_paused
        await transcriber._on_frame(stt, InputAudioRawFrame(audio, 16000, 1))
        if transcriber.pause_detector.is_paused and not was_paused and is_speaking:
            actual.append(("pause", index))
        if await vad.analyze_audio(audio) is (VADState.QUIET if is_speaking else VADState.SPEAKING):
            is_speaking = not is_speaking
            actual.append(("voice", index))
            vad_frame = VADUserStartedSpeakingFrame() if is_speaking else VADUserStoppedSpeakingFrame()
            await transcriber._on_frame(stt, vad_frame)
        if index % 50 == 0:
            await transcriber._on_frame(stt, BotStartedSpeakingFrame())
    return actual, frame_count


@pytest.mark.parametrize("noise_db", [-75, -45])
async def test_batching_halves_frame_count_without_delaying_decisions(noise_db):
    speech = sum((speak(line) + Speech.silence(2.03) for line in LINES), Speech.silence(1)).with_noise(
        noise_db
    )
    (expected, packets), (actual, frame_count) = (
        await collect_decisions(speech, False),
        await collect_decisions(speech, True),
    )
    assert len(expected) >= 2 * len(LINES)
    assert actual == expected
    assert frame_count < packets / 2


@pytest.fixture
def shared_certificates(monkeypatch):
    context_factories = [(library._transports.default, "create_ssl_context") for library in (httpx, httpx2)]
    for module, name in (*CONNECT_FUNCTIONS, *context_factories):
        monkeypatch.setattr(module, name, getattr(module, name))  # Restored after the test.
    compat.share_certificates.__wrapped__()


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_http_clients_share_only_default_ssl_context(shared_certificates, library):
    first, second, unverified = (
        library.AsyncClient(verify=verify)._transport._pool._ssl_context for verify in (True, True, False)
    )
    assert first is second
    assert (first.check_hostname, unverified.check_hostname) == (True, False)


async def test_websockets_share_verifying_ssl_context(shared_certificates, monkeypatch):
    contexts = []

    async def refuse_connection(*_, ssl=None, **__):
        contexts.append(ssl)
        raise ConnectionRefusedError

    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", refuse_connection)
    for scheme in ("wss", "ws"):
        for module, name in CONNECT_FUNCTIONS:
            with pytest.raises(ConnectionRefusedError):
                await getattr(module, name)(f"{scheme}://127.0.0.1:{free_port()}")
    assert contexts == [contexts[0], contexts[0], None, None]
    assert contexts[0].check_hostname


def test_lazily_imported_deepgram_client_shares_ssl_context():
    script = (
        "import deepgram; from turntape.bot import fast; fast.prepare();"
        "from deepgram.listen.v1.client import websockets_client_connect as connect; print(connect.func)"
    )
    assert b"share_certificates" in subprocess.check_output([sys.executable, "-c", script])


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux gives a thread a priority of its own.")
def test_smart_turn_thread_has_lower_priority():
    before = os.nice(0)
    assert models.create_smart_turn()._model_executor.submit(os.nice, 0).result() > before == os.nice(0)


@pytest.mark.parametrize("sample_rate", [8000, 16000])
async def test_shared_smart_turn_matches_stock_after_another_call_ends(sample_rate):
    ended, shared, stock = models.create_smart_turn(), models.create_smart_turn(), LocalSmartTurnAnalyzerV3()
    probabilities = []
    for analyzer in (ended, shared, stock):
        analyzer.set_sample_rate(sample_rate)
        analyzer.append_audio(resample(speak(LINES[0]).samples, RATE, sample_rate).tobytes(), True)
        _, metrics = await analyzer.analyze_end_of_turn()
        probabilities.append(metrics.probability)
        await analyzer.cleanup()
    assert probabilities == [probabilities[-1]] * 3
    assert shared._session is ended._session
