import json

import pytest

from turntape import memory
from turntape.cli import build_app, run_app
from turntape.store.schema import conversation

ANN = "abcdef01" * 4
AMY = "abcdef02" * 4


@pytest.fixture
def run_command(capsys):
    def invoke(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_app(build_app(["memory"]), ["memory", *arguments])
        output = capsys.readouterr()
        return exit_info.value.code, output.out + output.err

    return invoke


def test_add_list_delete(any_store, run_command):
    assert "Nothing is remembered" in run_command()[1]
    with any_store.write() as connection:
        call = {"session_id": "1-a", "caller_id": ANN, "started_at": 0, "updated_at": 0, "turn_count": 0}
        connection.execute(conversation.insert(), call)
    assert run_command("add", "1-a", "Lives", "in", "Oslo")[0] == 0
    assert "It replaces: Lives in Oslo" in run_command("add", "ABCDEF01", "Lives in Rome")[1]
    assert "Already known" in run_command("add", ANN, "lives in rome")[1]
    run_command("add", "--new", "customer-7", "Likes [bold]tea\x1b[2J")

    listing = run_command()[1]
    assert all(text in listing for text in ("Lives in Rome", "customer-7", "[bold]tea"))
    assert "\x1b" not in listing
    assert "newest 1" in run_command("list", "--limit", "1")[1]
    (fact,) = json.loads(run_command("list", ANN[:12], "--json")[1])
    assert (fact["caller_id"], fact["text"], fact["source"]) == (ANN, "Lives in Rome", "manual")

    assert run_command("delete", fact["id"]) == (0, "Deleted 1 fact.\n")
    assert run_command("delete", "--caller", "customer-7") == (0, "Deleted 1 fact.\n")
    assert memory.facts(any_store) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "stranger", "Likes tea"], "--new"),
        (["add", "abcdef0", "Likes tea"], "Give more of the id"),
        (["add", ANN, " "], "cannot be empty"),
        (["delete"], "either"),
        (["delete", "--caller", ""], "No caller"),
        (["delete", "nope"], "No memory has the id"),
        (["list", "%"], "No caller"),
    ],
)
def test_invalid_arguments_change_nothing(store, run_command, arguments, message):
    before = {memory.add(store, caller, "Likes jazz") for caller in (ANN, AMY)}
    status, output = run_command(*arguments)
    assert (status, message in output) == (2, True)
    assert set(memory.facts(store)) == before
