"""The three scripts, on a database in the format of Pipecat's evals course."""

import json
import os
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import pytest
import soundfile
from support.analysis import START_TIME, write_legacy_database, write_ramp_wav

GREETING = "I am here and ready to help!"
LONG_ID = "1749422100-" + "7" * 90
ROWS = [
    ("later", 1, START_TIME + 500, START_TIME + 502, "", "Hello there.", None, 0),
    (LONG_ID, 1, START_TIME, START_TIME + 3, "", "I am here, and ready to help.", 0, 0),
    (LONG_ID, 2, START_TIME + 5, START_TIME + 9, "What time is it?", "Noon.", 0.8, "False"),
    (LONG_ID, 3, START_TIME + 9, START_TIME + 14, "[bold]And\x1b[2J now?", "Still", 1.0, 1),
    (LONG_ID, 4, START_TIME + 14, START_TIME + 19.5, "Bye", "Bye.", 2.4, 0),
]


@pytest.fixture
def course_directory(project):
    data_directory = write_legacy_database(project, ROWS)
    write_ramp_wav(data_directory / f"conversation-{LONG_ID}.wav", 20)
    return data_directory


def test_list_sessions_is_untruncated_and_in_local_time(course_directory, repo):
    def list_sessions():
        script = [
            sys.executable,
            repo / "scripts/analyze_conversations.py",
            "list-sessions",
            "--show-percentiles",
        ]
        env = os.environ | {"COLUMNS": "40", "TZ": "XXX-2"}
        output = subprocess.run(script, env=env, capture_output=True, text=True, check=True).stdout
        return [" ".join(line.split()) for line in output.splitlines()]

    assert list_sessions() == [
        "Session ID First Turn Start Num Turns P50 V2V (s) P95 V2V (s)",
        f"{LONG_ID} 2025-06-09 00:35:00 4 1.000 2.260",
        "later 2025-06-09 00:43:20 1 - -",
    ]
    write_legacy_database(
        course_directory.parent, [("later", 2, START_TIME + 503, START_TIME + 505, "Hi", "Hi", 0.5, 0)]
    )
    assert list_sessions()[-1] == "later 2025-06-09 00:43:20 2 0.500 0.500"


def test_list_sessions_omits_percentiles_by_default(course_directory, shell):
    lines = shell("analyze_conversations.py", "list-sessions").out.splitlines()
    assert lines[1].split() == [LONG_ID, *str(datetime.fromtimestamp(START_TIME)).split(), "4"]


def test_show_session_prints_plain_text(course_directory, shell):
    out = shell("analyze_conversations.py", "show-session", LONG_ID).out
    assert [f"Turn {number}" in out for number in range(1, 6)] == [True] * 4 + [False]
    assert "latency 0.800 s\n  Caller  What time is it?\n  Bot     Noon." in out
    assert "[bold]And\ufffd[2J now?" in out
    assert out.count("interrupted") == 1


def test_cli_commands_read_course_database(course_directory, shell):
    stats = json.loads(shell("stats", "--json").out)
    assert (stats["latency"]["count"], stats["missing"]) == (3, {"bot_spoke_first": 2})
    assert (stats["interruptions"], stats["cost"]["total_usd"]) == (1, None)
    assert "Cost: unknown" in shell("stats").out
    assert "waited 2.40 s" in shell("anomalies").out
    assert len(shell("export").out.splitlines()) == 6


@pytest.mark.parametrize(
    ("turn", "first_ms", "last_ms"), [(1, 0, 3999), (2, 4000, 9999), (4, 13_000, 19_999)]
)
def test_turn_audio_is_padded_and_relative_to_first_turn(course_directory, shell, turn, first_ms, last_ms):
    result = shell("play_turn_audio.py", LONG_ID, turn, "--out", "turn.wav")
    samples, _ = soundfile.read("turn.wav", dtype="int16")
    assert (samples.ndim, samples[0], samples[-1]) == (1, first_ms, last_ms)
    assert f"{first_ms / 1000:.2f}s to {(last_ms + 1) / 1000:.2f}s" in result.out


@pytest.mark.skipif(sys.platform == "win32", reason="Windows plays through winsound")
@pytest.mark.parametrize("has_device", [True, False])
def test_play_writes_file_without_audio_device(course_directory, shell, project, monkeypatch, has_device):
    player = project / "aplay"
    player.write_text(f'#!/bin/sh\n/bin/cp "$2" {project}/played.wav\nexit {int(not has_device)}\n')
    player.chmod(0o755)
    monkeypatch.setenv("PATH", str(project))
    monkeypatch.setattr(tempfile, "tempdir", str(project))
    result = shell("play_turn_audio.py", LONG_ID, 2)
    assert (result.status, soundfile.info("played.wav").duration) == (0, 6)
    remaining_files = list(project.glob("turntape-*.wav"))
    assert remaining_files == ([] if has_device else [Path(result.out.split("Wrote ")[1].strip())])


def test_play_reports_invalid_arguments(course_directory, shell):
    recording = course_directory / f"conversation-{LONG_ID}.wav"
    for arguments, expected_error in (
        (["nobody", 1], "no session 'nobody'"),
        ([LONG_ID, 9], "turns are 1 to 4"),
        (["later", 1], "no recording"),
        ([LONG_ID, 1, "--out", recording], "store's own files"),
        ([LONG_ID, 1, "--out", "absent/x.wav"], "Cannot write"),
    ):
        result = shell("play_turn_audio.py", *arguments)
        assert (result.status, expected_error in result.err) == (2, True), result.err
    assert soundfile.info(recording).duration == 20


@pytest.mark.parametrize(
    ("flags", "expected_reason"), [(["--no-api"], "--no-api"), ([], "no OpenAI or Anthropic API key")]
)
def test_greeting_check_without_llm_compares_text(course_directory, shell, flags, expected_reason):
    result = shell("check_first_turn_greeting.py", *flags)
    assert result.status == 0
    assert f"Comparing normalised text, with no LLM ({expected_reason}" in result.out
    assert f'{LONG_ID}: EXACT\nlater: NOT EXACT  "Hello there."' in result.out
    assert result.out.endswith("Total: 2\nCorrect: 1\nIncorrect: 1\nPercentage correct: 50.0%\n")


def test_greeting_defaults_to_setting(course_directory, shell, monkeypatch):
    monkeypatch.setenv("TURNTAPE_GREETING", "Hello, there!")
    assert "later: EXACT" in shell("check_first_turn_greeting.py").out
