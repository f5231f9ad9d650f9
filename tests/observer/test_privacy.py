import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pipecat.processors.aggregators.llm_response_universal import LLMUserAggregatorParams
from pipecat.services.llm_service import FunctionCallParams
from support.pipeline_call import PipelineCall, create_flux_stt, find_sound_intervals
from support.waiting import wait_until

import turntape
from turntape.core import events as ev
from turntape.core import redaction
from turntape.core.messages import Message
from turntape.recording.privacy import PrivacyFilter
from turntape.store.calls import load_events
from turntape.testing import OtlpReceiver, Reply, ToolCall
from turntape.turns import derive
from turntape.turns.records import Audio

NAME = "What is your name?"
COST = "How much does it cost?"
SECRET = "My name is Alex and I live in Lisbon."
ALL_SINKS = ("console", "otel", "store", "wav", "jsonl")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My card is 4111 1111 1111 1111, thanks.", "My card is [card number], thanks."),
        ("It's 4111-1111-1111-1112.", "It's [card number]."),
        (
            "four one one one, one one one one, um, double two three four. Five six seven eight ok",
            "[card number] ok",
        ),
        ("Call +1 (415) 555-0132 now", "Call [phone number] now"),
        ("Call (415) 555-0132 now", "Call [phone number] now"),
        ("oh seven seven double oh, nine hundred, twenty-one please", "[phone number] please"),
        ("five five five 0132 is mine", "[phone number] is mine"),
        ("Write to jo.smith+x@example.co.uk today", "Write to [e-mail] today"),
        ("It is jo dot smith at gmail dot com.", "It is [e-mail]."),
        ("it's j o smith at example.com thanks", "it's [e-mail] thanks"),
        ("my email is jo smith 42 at hot mail dot com", "my email is [e-mail]"),
        ("It starts with 4111.", "It starts with [number]."),
        ("five five five one two", "[number]"),
    ],
)
def test_mask_replaces_personal_data(text, expected):
    assert redaction.mask_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "A table for two at 7:30 on 2027-01-15.",
        "I was born in 1984",
        "That is $1,250,000.00, or 1,100,000 euros.",
        "I work at acme.com",
        "Roll two dice, one at a time.",
        "Meet me at noon. Come early.",
        "about two thousand five hundred",
        "see call_01d6cb2f1234567890",
    ],
)
def test_mask_preserves_other_text(text):
    assert redaction.mask_text(text) == text


@given(st.lists(st.integers(0, 60), max_size=12))
def test_masking_is_independent_of_chunking(split_offsets):
    text = "Use 4111 1111 1111 1111 or a@b.com, and ring 555 0132 later."
    boundaries = [0, *sorted(split_offsets), len(text)]
    pieces = [text[start:end] for start, end in zip(boundaries, boundaries[1:], strict=False)]  # noqa: RUF007
    assert "".join(redaction.mask_pieces(pieces)) == redaction.mask_text(text)


def test_mask_json_preserves_structure_and_ids():
    call = {"type": "tool_call", "id": "12345678"}
    value = call | {"arguments": {"id": 4111111111111111, "to": ["a@b.com", 7]}}
    assert redaction.mask_json(value) == call | {"arguments": {"id": "[card number]", "to": ["[e-mail]", 7]}}


def test_number_split_across_messages_is_masked():
    privacy_filter = PrivacyFilter(redacts=True)
    groups = ["Ring me on seven nine eight six", "three seven nine please.", "A table for two."]
    masked_texts = [
        next(privacy_filter.filter_messages([Message.of("user", group)])).text for group in groups
    ]
    assert masked_texts == ["Ring me on [number]", "[phone number] please.", "A table for two."]


def test_frame_overlapping_pause_start_is_silenced():
    privacy_filter = PrivacyFilter(redacts=False)
    privacy_filter.filter_event(ev.RecordingPaused(at_s=1.0))
    (audio,) = privacy_filter.release(
        [Audio("call", 1000, 0, np.ones((2000, 2), np.int16).tobytes())], lambda: 0
    )
    assert np.frombuffer(audio.pcm, np.int16)[::2].tolist() == [1] * 900 + [0] * 1100


def test_summary_of_paused_speech_is_hidden():
    privacy_filter = PrivacyFilter(redacts=False)
    question = Message.of("user", COST)
    for kind in (ev.RecordingPaused, ev.RecordingResumed, ev.CallerTurnStarted):
        privacy_filter.filter_event(kind(at_s=1))
    list(privacy_filter.filter_messages([Message.of("user", SECRET), question]))
    later = [Message.of("user", "Conversation summary: Alex, of Lisbon."), question, Message.of("user", NAME)]
    assert [message.text for message in privacy_filter.filter_messages(later)] == [
        "[not recorded]",
        COST,
        NAME,
    ]


@pytest.fixture
def read_all_output(project, setenv, capsys):
    with OtlpReceiver() as otlp:
        setenv(otlp.langfuse_env)

        def read_output():
            files = (
                path.read_bytes() for path in project.rglob("*") if path.is_file() and path.suffix != ".wav"
            )
            assert otlp.spans
            return b"".join(files).decode("latin-1") + capsys.readouterr().out + repr(otlp.spans)

        yield read_output


async def save_phone(params: FunctionCallParams, phone: str):
    """Store the caller's number."""
    await params.result_callback({"saved": phone})


@pytest.mark.usefixtures("simulated_clock")
async def test_redaction_masks_outputs_and_silences_speech(rig, store, monkeypatch, needs, read_all_output):
    needs(shutil.which("espeak-ng"), "espeak-ng is needed to speak a phone number")
    monkeypatch.setenv("TURNTAPE_REDACT", "true")
    number = rig.speech("Ring me on seven nine eight six three seven nine please.")
    rig.answer("Ring", Reply(tools=[ToolCall("save_phone", {"phone": "798-6379"})]), "Saved 798 6379.")
    # No VAD, because it can classify espeak-ng's voice as silence and split a word.
    async with PipelineCall(rig, tools=[save_phone], stt=create_flux_stt, user=LLMUserAggregatorParams).call(
        ALL_SINKS
    ) as call:
        for question in (NAME, number, COST):
            await call.ask(question)
        call.say(number)
        hangup_sample_count = (
            len(call.microphone.pending_samples) - 16000
        )  # Hang up before any digits are transcribed.
        await wait_until(lambda: len(call.microphone.pending_samples) < hangup_sample_count)
    first, masked, last, *_ = call.turns
    assert (masked.user_speech_text, masked.llm_response_text) == (
        "Ring me on [phone number] please.",
        "Saved [phone number].",
    )
    assert (masked.tool_calls[0].result, masked.tts_characters) == ({"saved": "[phone number]"}, 15)
    assert masked.latency_source == "audio"
    assert "seven nine eight" in str(rig.requests("llm")[-1].body)  # The LLM still receives the number.
    output = read_all_output()
    assert COST in output
    assert not [part for part in ("nine eight", "798-6", "798 6", '"6379') if part in output]
    audio, rate = call.read_wav()
    # The caller's last word fades for up to 40 ms after its last sample above -40 dBFS.
    for channel, part, tolerance_s in ((0, "caller_speech", 0.05), (1, "playback", 0.03)):
        ends = [getattr(turn.timeline, part).end_s for turn in (first, last)]
        assert [end for _, end in find_sound_intervals(audio[:, channel], rate)] == pytest.approx(
            ends, abs=tolerance_s
        )
    with store.read() as connection:
        assert derive(load_events(connection, first.session_id))[1] == call.turns


@pytest.mark.usefixtures("simulated_clock")
async def test_api_key_in_tool_result_is_masked(rig, monkeypatch, read_all_output):
    monkeypatch.setenv("WEATHER_API_KEY", "wk-0123456789")
    rig.answer("name", Reply(tools=[ToolCall("save_phone", {"phone": ""})]), "It failed.")

    async def return_error(params):
        await params.result_callback({"error": "401 for /today?key=wk-0123456789"})

    call = PipelineCall(rig)
    call.llm.register_function("save_phone", return_error)
    async with call.call(ALL_SINKS):
        await call.ask(NAME)
    assert call.turns[0].tool_calls[0].result == {"error": "401 for /today?key=[key]"}
    assert "wk-0123456789" not in read_all_output()


@pytest.mark.usefixtures("simulated_clock")
async def test_pause_hides_text_and_audio_in_later_requests(rig, read_all_output):
    rig.answer("Lisbon", "Lisbon is lovely.")
    async with PipelineCall(rig).call(ALL_SINKS) as call:
        await call.ask(NAME)
        call.recording.pause()
        latency_s = await call.ask(SECRET)
        call.recording.resume()
        await call.ask(COST)
    first, paused, last = call.turns
    assert (paused.user_speech_text, paused.llm_response_text) == ("[not recorded]", "[not recorded]")
    assert (paused.server_gap_s, paused.cost_usd > 0) == (pytest.approx(latency_s, abs=0.04), True)
    assert (first.user_speech_text, last.user_speech_text, last.llm_calls[0].context[-1].message.text) == (
        NAME,
        COST,
        COST,
    )
    assert "Lisbon" not in read_all_output()
    audio, rate = call.read_wav()
    assert not np.any(audio[round(paused.audio_start_s * rate) : round(paused.audio_end_s * rate)])
    assert len(find_sound_intervals(audio[:, 0], rate)) == 2


@pytest.mark.usefixtures("simulated_clock")
async def test_call_paused_from_start_has_no_wav(rig, store, read_all_output):
    call = PipelineCall(rig)
    turntape.attach(call.worker, sinks=()).pause()
    async with call.call(ALL_SINKS):
        await call.ask(SECRET)
    assert call.turns[0].voice_to_voice_response_time > 0
    assert "Lisbon" not in read_all_output()
    assert not list(store.data_dir.glob("*.wav"))
