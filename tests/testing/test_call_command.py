import asyncio
import json
from pathlib import Path

import pytest
from support.stored import read_stored_rows
from support.waiting import wait_until

from turntape.caller.call_runner import CallSummary, StoredTurn, TurnOutcome
from turntape.cli import build_app, run_app
from turntape.testing import BotProcess, Caller, Reply, Rig, Speech, Tape, ToolCall, free_port, speak

STOCK_BOT = Path(__file__).with_name("stock_bot.py")
OPEN = "What time do you open tomorrow?"
STORY = "Tell me a long story."
STOP = "Wait, stop right there."


@pytest.fixture
def run_call_command(capsys, monkeypatch):
    monkeypatch.setattr("aioice.ice.get_host_addresses", lambda **_: ["127.0.0.1"])

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_app(build_app(["call"]), ["call", *arguments])
        captured = capsys.readouterr()
        return exit_info.value.code, captured.out or captured.err

    return run


@pytest.fixture(scope="module")
def stock_bot_url():
    with Rig() as rig, BotProcess(STOCK_BOT, env=rig.env) as bot:
        rig.answer("", "Yes.")
        rig.answer("cost", "")
        yield bot.url


@pytest.mark.realtime
def test_concurrent_calls_to_stock_bot(run_call_command, stock_bot_url):
    speak(OPEN).write("Question.WAV")
    status, output = run_call_command(
        stock_bot_url, "Question.WAV", STORY, "--calls", "2", "--json", "--save", "calls"
    )
    report = json.loads(output)
    assert (status, report["failures"]) == (0, [])
    assert [(turn["call"], turn["heard"], turn["reply"]) for turn in report["turns"]] == [
        (number, transcript, "Yes.") for number in (1, 2) for transcript in (OPEN, STORY)
    ]
    latencies_s = [
        turn.latency_s for number in (1, 2) for turn in Tape.read(f"calls/call-{number}.wav").exchanges()
    ]
    assert [turn["latency_s"] for turn in report["turns"]] == pytest.approx(latencies_s, abs=0.001)
    assert report["summary"]["max_s"] == pytest.approx(max(latencies_s), abs=0.001)


@pytest.mark.realtime
def test_talk_over_and_no_reply_fail(run_call_command, stock_bot_url):
    (speak(OPEN) + Speech.silence(4.5) + speak(STORY)).write("slow.wav")
    status, output = run_call_command(
        stock_bot_url, "How much does it cost?", "slow.wav", "--timeout", "1.5", "--quiet", "0.3"
    )
    assert status == 1
    assert "unanswered" in output
    assert "Failed: 1 of 2 turns had no reply" in output
    assert "Failed: the bot talked over the caller in 1 of 2 turns" in output


@pytest.mark.realtime
def test_silence_during_tool_and_llm_does_not_end_reply(run_call_command):
    with Rig(llm_s=1.5) as rig, BotProcess(STOCK_BOT, env=rig.env | {"DICE_S": "2.5"}) as bot:
        rig.answer("dice", Reply("Let me see.", tools=[ToolCall("roll_dice", {"sides": 6})]), "There you go.")
        status, output = run_call_command(bot.url, "Please roll two dice.", "--json")
    (turn,) = json.loads(output)["turns"]
    assert (status, turn["reply"]) == (0, "Let me see. There you go.")


@pytest.mark.realtime
def test_replay_of_stored_call_fails_on_slower_bot(run_call_command, repo, monkeypatch):
    async def record_call(url):
        async with Caller(url, headers={"X-Turntape-Token": "open-sesame"}) as caller:
            await caller.listen(quiet_s=1)
            await caller.say(STORY)
            await caller.barge_in(STOP, after_s=1)
            await caller.listen()
        await wait_until(lambda: read_stored_rows("conversation")[0]["ended_at"])
        return read_stored_rows("conversation")[0]["session_id"]

    monkeypatch.setenv("TURNTAPE_TOKEN", "open-sesame")
    with Rig() as rig, BotProcess(repo / "bots/003-bot-sqlite.py", env=rig.env) as bot:
        rig.answer("story", "Once upon a time there was a bot. " * 20)
        rig.answer("stop", "Fine.")
        session_id = asyncio.run(record_call(bot.url))
        rig.set(llm_s=1.5)
        rig.answer("stop", "[red]No.")
        status, output = run_call_command(bot.url, "--from", session_id)

    assert status == 1
    assert "slower than in the stored call" in output
    assert all(text in output for text in (STORY, STOP, "before  Fine.", "reply   [red]No.")), output
    turns = [
        (turn["user_speech_text"], turn["interrupted"])
        for turn in read_stored_rows("conversation_turn", "turn_start_time")
    ]
    assert turns == [(None, False), (STORY, True), (STOP, False)] * 2


def test_limits_apply_to_p95_and_median_change():
    turns = [
        TurnOutcome(1, 1, "", latency_s, before=StoredTurn(2, 1.0, None, False, "caller"))
        for latency_s in (1.0, 1.1, 2.0)
    ]
    assert CallSummary.of(turns).faults(max_p95_s=2.0, tolerance_s=0.2) == []
    assert CallSummary.of(turns).faults(max_p95_s=1.5, tolerance_s=0.05) == [
        "p95 is 1.910 s, over the limit of 1.5 s",
        "the median turn is 0.100 s slower than in the stored call",
    ]


def test_change_excludes_playout_buffer_for_server_latency():
    assert TurnOutcome(
        1, 1, "", 1.08, before=StoredTurn(2, 1.0, None, False, "audio")
    ).change_s == pytest.approx(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Is the bot running there?"),
        (["gone.wav"], "Cannot read gone.wav"),
        (["empty.wav"], "has no sound"),
        (["--from", "nobody"], "nobody"),
        (["Hello.", "--from", "nobody"], "not both"),
    ],
)
def test_invalid_input_prints_error(run_call_command, arguments, message):
    Speech.silence(0).write("empty.wav")
    status, output = run_call_command(f"127.0.0.1:{free_port()}", *arguments)
    assert status == 2
    assert message in output.splitlines()[-1]
