import csv
import io
import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from support.analysis import START_TIME, add_call, create_timed_turn, write_legacy_database
from support.calls import PROMPT, store_call

from turntape.analysis import Filter
from turntape.analysis.export import export_calls
from turntape.testing import OtlpReceiver

CONTROL_SEQUENCES = "[red]x\x1b]0;title\x07\x9b2J"


@pytest.mark.parametrize("arguments", ["sessions", "stats", "stats --by time", "anomalies", "export"])
def test_empty_store_prints_hint(shell, arguments):
    result = shell(*arguments.split())
    assert (result.status, "003-bot-sqlite.py" in result.err) == (0, True)


def test_unmatched_or_invalid_filters_are_reported(store, shell):
    add_call(store, "a", [1])
    assert "No sessions match" in shell("sessions", "--tag", "absent").err
    for arguments, expected_error in (
        (["stats", "--since", "soon"], "Cannot read 'soon'"),
        (["show", "zzz"], "turntape sessions"),
        (["show", "a", 10**30], "no turn"),
        (["anomalies", "--kind", "bogus"], "slow_turn"),
        (["sessions", "--search", "x" * 999], "at most 200"),
    ):
        result = shell(*arguments)
        assert (result.status, expected_error in result.err) == (2, True), result.err


def test_commands_print_text_and_json(any_store, shell):
    call, turns = store_call(any_store, tags=("web",))
    assert call.session_id in shell("sessions", "--tag", "web", "--model", "gpt-4o", "--sort", "worst").out
    assert json.loads(shell("sessions", "--json").out)["items"][0]["turn_count"] == 5
    show_output = shell("show").out
    assert "LLM first token        400 ms" in show_output
    assert "Unheard there lived a very patient fox." in show_output
    assert "roll_dice" in shell("show", "last", 3).out
    assert json.loads(shell("show", "last", 2, "--json").out)["turn"]["trace_id"] == turns[1].trace_id
    stats = shell("stats").out
    assert all(
        part in stats
        for part in ("p99", "1 turn without a latency", "cartesia", "Unheard output", "per minute")
    )
    assert "No anomalies in 1 session." in shell("anomalies").out
    assert json.loads(shell("anomalies", "--json").out)["anomalies"]["total"] == 0
    assert json.loads(shell("play", "last", "--out", "all.wav", "--json").out)["start_s"] == 0


def test_db_option_reads_another_database(project, shell):
    (project / "a?b").mkdir()
    data_directory = write_legacy_database(
        project / "a?b", [("external", 1, START_TIME, START_TIME + 1, "", "Hi", None, 0)]
    )
    assert "external" in shell("sessions", "--db", data_directory / "conversation_turns.db").out
    assert "external" not in shell("sessions").out


@pytest.mark.parametrize("arguments", ["sessions", "show", "stats", "stats --by release", "anomalies"])
def test_control_characters_are_escaped_on_terminal(store, shell, monkeypatch, arguments):
    errors = [{"at_s": 1, "stage": "llm", "message": CONTROL_SEQUENCES}]
    turn = create_timed_turn(1, user_speech_text=CONTROL_SEQUENCES, errors=errors, llm_cost_usd=1)
    add_call(store, "a", [turn], release=CONTROL_SEQUENCES, llm_provider="p", llm_model=CONTROL_SEQUENCES)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "140"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = shell(*arguments.split()).out
    assert "\x1b[1m" in out
    assert "[red]x\ufffd]0;title\ufffd\ufffd2J" in out
    assert not any(code in out for code in ("\x1b]", "\x07", "\x9b"))


def test_narrow_terminal_drops_optional_columns(store, shell, monkeypatch):
    call, _ = store_call(store, session_id="1800000000-0123456789ab", wav=False)
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    out = "".join(shell(command).out for command in ("sessions", "show", "stats"))
    assert call.session_id in out.splitlines()[1]
    assert max(map(len, out.splitlines())) <= 80


def test_data_commands_do_not_import_pipecat_or_sdks(store):
    commands = "sessions, show, play, stats, export, compare, anomalies, eval"
    code = f"import sys; from turntape.cli import {commands}; print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"pipecat", "openai", "anthropic", "alembic", "opentelemetry"} & set(loaded_modules)


def test_csv_export_preserves_text_and_escapes_formulas(store, analysis, shell, project):
    add_call(
        store,
        "a",
        [create_timed_turn(1, user_speech_text="=1+1", llm_response_text='Oui, "\u00e9t\u00e9"\nbis'), {}],
    )
    analysis.mark("a", 1, "bad", "@boss")
    assert "Wrote 2 turns" in shell("export", "--out", "turns.csv").err
    with (project / "turns.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["user_speech_text"], first["mark"], first["note"]) == ("'=1+1", "bad", "'@boss")
    assert first["llm_response_text"] == 'Oui, "\u00e9t\u00e9"\nbis'
    assert (first["voice_to_voice_response_time"], second["voice_to_voice_response_time"]) == ("1.0", "")
    assert sys.platform == "win32" or (project / "turns.csv").stat().st_mode & 0o077 == 0


def test_jsonl_export_includes_marks_tools_and_labels(any_store, analysis, shell, project):
    call, _ = store_call(any_store, tags=("web",), release="7")
    analysis.mark(call.session_id, 3, "good", "=fine")
    shell("export", "--mark", "good", "--out", "good.jsonl")
    (turn,) = map(json.loads, (project / "good.jsonl").read_text().splitlines())
    assert (turn["turn_number"], turn["note"], turn["tags"], turn["release"]) == (3, "=fine", ["web"], "7")
    assert turn["tool_calls"][0]["arguments"] == {"sides": 6}


def test_chat_export_gives_zero_weight_to_bad_or_interrupted_replies(store, analysis, shell):
    call, _ = store_call(store)
    analysis.mark(call.session_id, 2, "bad")
    example = json.loads(shell("export", "--format", "chat").out)
    messages = example["messages"]
    assert messages[0] == {"role": "system", "content": PROMPT}
    assert [message["content"] for message in messages if message.get("weight") == 0] == [
        "The capital of France is Paris.",
        "Once upon a time",
    ]
    tool_request, tool_result = messages[5:7]
    assert tool_request["tool_calls"][0]["id"] == tool_result["tool_call_id"]
    assert example["tools"][0]["function"]["name"] == "roll_dice"
    analysis.mark(call.session_id, 3, "good")
    only_good = json.loads(shell("export", "--format", "chat", "--mark", "good").out)["messages"]
    assert only_good[-1] == {"role": "assistant", "content": "You rolled a four."}


def test_failed_export_keeps_existing_file(store, shell, project, monkeypatch):
    def raise_disk_full(analysis, session_filter, output_format, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("turntape.cli.export.export_calls", raise_disk_full)
    (project / "turns.csv").write_text("older")
    assert "No space left" in shell("export", "--out", "turns.csv").err
    assert [path.read_text() for path in project.iterdir() if "turn" in path.name] == ["older"]


def test_export_memory_is_independent_of_store_size(project, analysis):
    rows = [
        (f"c{n}", turn, START_TIME + n, START_TIME + n, "a" * 200, "b", 1, 0)
        for n in range(1000)
        for turn in range(5)
    ]
    write_legacy_database(project, rows)

    def measure_peak_bytes(session_filter):
        tracemalloc.start()
        with open(os.devnull, "wb") as file:  # noqa: PTH123
            export_calls(analysis, session_filter, "jsonl", file)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    export_calls(analysis, Filter(until=START_TIME + 1), "jsonl", io.BytesIO())
    assert measure_peak_bytes(Filter()) < 1.5 * measure_peak_bytes(Filter(until=START_TIME + 100))


def test_trace_export_skips_delivered_turns(store, shell, monkeypatch):
    store_call(store, release="selected")
    store_call(store, session_id="other")
    with OtlpReceiver() as otlp:
        for name, value in otlp.langfuse_env.items():
            monkeypatch.setenv(name, value)
        for flags, expected_count in (([], 5), (["--json"], 5), (["--again"], 10)):
            assert shell("export", "--to", "langfuse", "--release", "selected", *flags).status == 0
            assert sum(span.name == "turn" for span in otlp.spans) == expected_count
