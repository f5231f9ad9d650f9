import json
import re

import pytest
from support.analysis import START_TIME, add_call, write_legacy_database
from support.calls import CONVERSATION, Exchange, store_call

from turntape.core.errors import TurntapeError
from turntape.evals.files import load_checks
from turntape.testing import OtlpReceiver

CANONICAL_YAML = "checks:\n  - name: polite\n    contains: no\n    min_pass_rate: 0.9\n"


@pytest.fixture
def run_eval(shell, project):
    def run_check(check, *flags):
        (project / "checks.yaml").write_text(f"checks: [{{name: it, {check}}}]", encoding="utf-8")
        result = shell("eval", "checks.yaml", "--json", *flags)
        (summary,) = json.loads(result.out)["checks"]
        return result.status, summary["passed"], summary["failed"], summary["errors"]

    return run_check


def test_check_kinds(any_store, run_eval):
    store_call(any_store, wav=False)
    for check, expected in {
        "turn: 1, exact: 'i am here, and ready to help'": (0, 1, 0, 0),
        "turn: 1, exact: I am here": (1, 0, 1, 0),
        "contains: paris": (1, 1, 4, 0),
        "contains: paris, min_pass_rate: 20%": (0, 1, 4, 0),
        "contains: paris, per: call": (0, 1, 0, 0),
        "not_contains: fran": (0, 5, 0, 0),
        "not_contains: fox, per: call": (0, 1, 0, 0),  # Generated, but never played.
        "not_pattern: 'four|five', per: call": (1, 0, 1, 0),
        r"when: '\bdie\b', pattern: 'rolled an? \w+'": (0, 1, 0, 0),
        "when: roll, tool: roll_dice": (0, 1, 0, 0),
        "when: capital, tool: roll_dice": (1, 0, 1, 0),
        "max_latency_s: 1.5": (1, 3, 1, 0),
        "max_latency_s: 2, per: call": (0, 1, 0, 0),
        "max_cost_usd: 0.005": (0, 5, 0, 0),
        "max_cost_usd: 0.005, per: call": (1, 0, 1, 0),
        "when: zeppelin, contains: x": (2, 0, 0, 0),
    }.items():
        assert run_eval(check) == expected, check


def test_unanswered_turn_fails_latency_check(store, run_eval):
    store_call(store, [Exchange(fails="llm"), Exchange()], wav=False)
    assert run_eval("max_latency_s: 60") == (1, 1, 1, 0)


def test_unrecorded_cost_or_tools_give_error(project, run_eval):
    write_legacy_database(project, [("a", 1, START_TIME, START_TIME + 1, "Roll", "Four", 1, 0)])
    assert run_eval("max_cost_usd: 1") == run_eval("tool: roll_dice") == (2, 0, 0, 1)


def test_empty_store_and_live_call_give_no_results(store, run_eval):
    assert run_eval("contains: hello") == (2, 0, 0, 0)
    add_call(store, "live", [1], ended_at=None)
    assert run_eval("contains: hello, per: call") == (2, 0, 0, 0)


def test_results_are_stored_displayed_exported_and_replaced(store, analysis, run_eval, shell):
    add_call(store, "a", [1, 1])
    run_eval("contains: goodbye")
    assert 'it: fail. The bot said "Hello."' in shell("show").out
    assert 'fail  a turn 2\n    The bot said "Hello."' in shell("eval", "checks.yaml").out
    assert json.loads(shell("export", "--json").out.splitlines()[0])["evals"] == {"it": "fail"}
    run_eval("contains: hello, per: call")
    detail = analysis.session("a")
    assert [(result.check, result.outcome) for result in detail.evals] == [("it", "pass")]
    assert [turn["evals"] for turn in detail.turns] == [[], []]


def test_scores_are_sent_once_and_retried_after_401(any_store, run_eval, monkeypatch):
    call, turns = store_call(any_store, CONVERSATION[:2], wav=False)
    with OtlpReceiver() as langfuse:
        for name, value in langfuse.langfuse_env.items():
            monkeypatch.setenv(name, value)

        def collect_sent_scores(check, *flags):
            request_count = len(langfuse.requests)
            run_eval(check, *flags)
            scores = [score for request in langfuse.requests[request_count:] for score in request.json()]
            return {score.get("traceId") or score["sessionId"]: score["value"] for score in scores}

        assert collect_sent_scores("contains: paris", "--no-scores") == {}
        langfuse.status = 401
        assert run_eval("contains: paris") == (1, 1, 1, 0)
        langfuse.status = 200
        assert collect_sent_scores("contains: paris") == {turns[0].trace_id: 0, turns[1].trace_id: 1}
        assert collect_sent_scores("contains: paris") == {}
        assert collect_sent_scores("contains: paris, per: call") == {call.session_id: 1}


@pytest.mark.parametrize(
    "data",
    [
        CANONICAL_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        b"---\n# Mine\n\nChecks:\n- Name: 'polite'\n\n  Contains: \"no\"  \n  min-pass-rate: 90%\n",
        b"- {name: polite, contains: no, min_pass_rate: .9}",
    ],
)
def test_checks_file_formats_are_equivalent(project, data):
    (project / "clean.yaml").write_text(CANONICAL_YAML)
    (project / "saved.yaml").write_bytes(data)
    (check,) = load_checks(project / "saved.yaml")
    assert [check] == load_checks(project / "clean.yaml")
    assert check.contains == "no"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Write `checks:`"),
        ("checks: []", "Write `checks:`"),
        ("checks:\n\t- name: a", "line 2: YAML is indented with spaces"),
        ("- name: a\n  contain: x", "line 2: unknown key 'contain'. Perhaps you mean contains"),
        ("- name: a\n  exact: x\n  name: b", "line 3: duplicate key name"),
        ("- {name: a, exact: x}\n- {name: a, exact: y}", "line 2: two checks are named 'a'"),
        ("- {name: a, exact: x, tool: y}", "exact and tool"),
        ("- {name: a}", "needs one of"),
        ("- {exact: x}", "name: Field required"),
        ("- name: a\n  pattern: '('", "line 2: pattern: it is not a regular expression"),
        ('- name: a\n  pattern: "\\bdie"', "single quotes"),
        ("- name: a\n  pattern: [a-z]", "single quotes"),
        ("- name: a\n  pattern: #", "single quotes"),
        ("- name: a\n  judge: Is it: good?", "single quotes"),
        ("- name: a\n  not_contains: '*'", "use a pattern"),
        ("- name: a\n  max_latency_s: 1,5", "line 2: max_latency_s"),
        ("- name: a\n  max_latency_s: nan", "max_latency_s"),
        pytest.param("[" * 3000, "nested too deeply", id="deep"),
        pytest.param("#" * 300_000, "too large", id="large"),
        ("- {name: caf\udce9, exact: x}", "UTF-8"),
    ],
)
def test_invalid_checks_file_is_reported(project, text, message):
    (project / "checks.yaml").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(TurntapeError, match=re.escape(message)):
        load_checks(project / "checks.yaml")


def test_documented_example_parses(repo, project):
    example = re.search(r"```yaml\n(.*?)```", (repo / "docs/evals.md").read_text(encoding="utf-8"), re.S)[1]
    (project / "checks.yaml").write_text(example, encoding="utf-8")
    assert len(load_checks(project / "checks.yaml")) == example.count("- name:") > 3
