"""Release 0.1.0's stored data opens unchanged, and every name that it showed to users still exists.

The files in data/ were written by that release. Never regenerate them from later code.
"""

import dataclasses
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
from dashboard.conftest import run_dashboard
from support import release

import turntape
from turntape.cli import build_app, run_app
from turntape.core import events as ev
from turntape.store import Store
from turntape.store.calls import load_events
from turntape.store.spool import read_spool_file as read_spool_file
from turntape.turns import derive

DATA_DIRECTORY = Path(__file__).with_name("data")
RELEASED = json.loads((DATA_DIRECTORY / "release-0.1.0.json").read_text())
SESSION_WITH_TOOLS = "1799217594-89c79a273cd5"
CRASHED_SESSION = "1799217672-8720eed953ff"
TABLES = (
    *("conversation", "conversation_tag", "conversation_turn", "event", "llm_call", "memory", "message"),
    *("raw_call", "tool_call", "turn_mark"),
)
DOCUMENTED_NAMES = {
    "turntape": "Audio Call Events Recording Sink Turn TurntapeError attach drain prepare",
    "turntape:Recording": "pause resume wait_closed",
    "turntape.analysis": "Analysis Filter",
    "turntape.analysis:Analysis": "stats",
    "turntape.bot": "Call Providers fast local main prometheus roll_dice",
    "turntape.bot:Call": "accept run",
    "turntape.bot:Providers": "opening services",
    "turntape.bot.fast": "prepare tune user_params",
    "turntape.bot.local": "prepare_llm prepare_stt prepare_tts",
    "turntape.bot.memory": "Memory",
    "turntape.client": "anthropic async_anthropic async_openai for_voice openai",
    "turntape.memory": "add callers delete delete_all edit facts",
    "turntape.store:Store": "open",
    "turntape.turns.records": "Audio Call Events Turn",
    "turntape.testing": "LINES BotProcess Browser Caller Exchange Network OtlpReceiver Reply Rig Speech Tape "
    "ToolCall loopback_only speak",
    "turntape.testing:Caller": "ask barge_in drop exchanges gaps hang_up listen mute say send stall "
    "wait_for_reply",
    "turntape.testing:Rig": "answer fail heal learn requests set speech",
    "turntape.testing:Speech": "labelled pause_after read silence with_noise write",
    "turntape.testing:Tape": "exchanges read",
}


@pytest.fixture
def database_path(project):
    shutil.unpack_archive(DATA_DIRECTORY / "store-0.1.0.tar.xz", project / "db-and-recordings")
    return project / "db-and-recordings/conversation_turns.db"


def assert_contains_rows(rows, expected_rows, ignored_columns=()):
    """Later releases may add columns. They must keep each released value."""
    assert len(rows) == len(expected_rows) > 0
    for row, expected_row in zip(rows, expected_rows, strict=True):
        expected = {name: value for name, value in expected_row.items() if name not in ignored_columns}
        assert {name: row[name] for name in expected} == expected


def read_session_rows(database_path, table, session_ids):
    return [row for row in release.read_table(database_path, table) if row["session_id"] in session_ids]


def test_opening_keeps_every_row(database_path):
    before = {table: release.read_table(database_path, table) for table in TABLES}
    Store.open().close()
    for table, rows in before.items():
        assert_contains_rows(release.read_table(database_path, table), rows)


def test_crashed_call_is_recovered_as_the_release_would(database_path):
    turntape.prepare(["store"])
    for table, expected_rows in RELEASED["recovered"].items():
        assert_contains_rows(read_session_rows(database_path, table, {CRASHED_SESSION}), expected_rows)
    assert not list(database_path.parent.glob("live/*.jsonl"))


def test_rederive_reproduces_the_released_turns(database_path):
    calls = release.read_table(database_path, "conversation")
    ended = {call["session_id"] for call in calls if call["ended_at"]}
    tables = ("conversation", "conversation_turn", "tool_call")
    before = {table: read_session_rows(database_path, table, ended) for table in tables}
    with pytest.raises(SystemExit, match="0"):
        run_app(build_app(["rederive"]), ["rederive"])
    for table, rows in before.items():
        assert_contains_rows(read_session_rows(database_path, table, ended), rows, ["updated_at"])


def test_every_released_event_keeps_its_kind_and_fields():
    for kind, field_names in RELEASED["events"].items():
        assert set(field_names) <= {field.name for field in dataclasses.fields(ev.EVENT_CLASS_BY_KIND[kind])}


def test_released_events_are_written_back_unchanged(database_path):
    lines = next(database_path.parent.glob("live/*.jsonl")).read_text().splitlines()
    assert lines
    for stored in map(json.loads, lines):
        assert ev.serialize_event(ev.parse_event(stored)).items() >= stored.items()


def test_released_spool_file_is_read():
    (path,) = DATA_DIRECTORY.glob("*.calls")
    header = json.loads(path.read_bytes().partition(b"\n")[0])
    (raw_call,) = read_spool_file(path)
    values = raw_call.as_dict()
    sizes = {name: len(values[name]) for name in ("request_body", "response_body")}
    assert json.loads(json.dumps(values | sizes)).items() >= header.items()


def test_commands_keep_their_flags():
    assert set(RELEASED["flags"]) - set(release.list_flags()) == set()


def test_settings_keep_their_variables():
    assert set(RELEASED["settings"]) - set(release.list_setting_variables()) == set()


@pytest.mark.parametrize(("owner", "names"), DOCUMENTED_NAMES.items())
def test_documented_names_exist(owner, names):
    for name in names.split():
        assert pkgutil.resolve_name(f"{owner}.{name}") is not None


def test_sink_records_keep_their_attributes(database_path):
    for name, attributes in RELEASED["records"].items():
        record_type = getattr(turntape, name)
        assert set(attributes) <= {field.name for field in dataclasses.fields(record_type)} | {
            *dir(record_type)
        }
    with Store.open().read() as connection:
        _, turns = derive(load_events(connection, SESSION_WITH_TOOLS))
    as_json = json.loads(json.dumps([dataclasses.asdict(turn) for turn in turns]))
    assert set(RELEASED["turn"]) - release.list_key_paths(as_json) == set()


def test_json_output_keeps_its_keys(database_path, monkeypatch):
    monkeypatch.setenv("TURNTAPE_PROXY_URL", "http://127.0.0.1:1")
    turntape.prepare(["store"])
    for command_line, key_paths in RELEASED["commands"].items():
        output = release.run_json_command(command_line)
        assert set(key_paths) - release.list_key_paths(output) == set(), command_line
    with run_dashboard() as client:
        for path, key_paths in RELEASED["api"].items():
            assert set(key_paths) - release.list_key_paths(client.get(f"/api/{path}").json()) == set(), path
