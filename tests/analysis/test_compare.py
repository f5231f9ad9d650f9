import json
import runpy
from dataclasses import astuple

import numpy as np
import pytest
from support.analysis import START_TIME, add_call, create_priced_turn, create_timed_turn

from turntape.analysis.inference import (
    Estimate,
    compute_margin_of_error,
    compute_t_critical_value,
    estimate_ratio,
)


@pytest.mark.parametrize(
    ("confidence", "degrees_of_freedom", "expected"), [(0.95, 2, 4.303), (0.99, 10, 3.169), (0.95, 1e6, 1.96)]
)
def test_t_critical_values_match_table(confidence, degrees_of_freedom, expected):
    assert compute_t_critical_value(confidence, degrees_of_freedom) == pytest.approx(expected, abs=1e-3)


def test_standard_error_is_clustered_by_call():
    means = np.array([1.0, 1.2, 0.9, 1.1])
    single = estimate_ratio(means, np.ones(4))
    repeated = estimate_ratio(means * 50, np.full(4, 50))
    assert astuple(single) == pytest.approx(astuple(repeated))
    assert single.standard_error == pytest.approx(means.std(ddof=1) / 2)
    assert compute_margin_of_error(single, Estimate(1, 0, 4, 3), 0.95) == pytest.approx(
        3.182 * single.standard_error, rel=1e-3
    )


def test_power_and_false_positive_rate(repo):
    simulate = runpy.run_path(repo / "benchmarks/analysis_compare.py")["simulate_comparisons"]
    unchanged = simulate(30, 0, 400)
    shifted = simulate(100, 0.1, 50)
    assert 0.02 <= unchanged["worse"] <= 0.08
    assert unchanged["by turn, a 5% test of latency alone"] > 0.15
    assert shifted["worse"] >= 0.96


def add_release(store, name, day, shift_s=0.0, call_count=8, extra_turns=(), **labels):
    rng = np.random.default_rng(0)
    for index in range(call_count):
        turns = [
            create_timed_turn(0.8 + rng.normal(0, 0.03) + shift_s, "tts_s", **create_priced_turn(0.002))
            for _ in range(10)
        ]
        add_call(
            store,
            f"{name}-{index}",
            [*turns, *extra_turns],
            at=START_TIME + day * 86_400 + index,
            release=name,
            **labels,
        )


def get_verdicts(result):
    changes = json.loads(result.out)["changes"]
    return {change["name"]: change["verdict"] for change in changes if change["verdict"] != "no change"}


def test_slower_release_fails_with_its_stage(store, shell):
    add_release(store, "v9", 0, prompt_hash="aaaa11", llm_model="small", tags=["control"])
    add_release(store, "v10", 2, 0.1, prompt_hash="bbbb22", llm_model="large", tags=["trial"])
    slower = dict.fromkeys(["latency_mean", "latency_p50", "latency_p95", "tts_s"], "worse")
    for arguments in (
        [],
        ["v9"],
        ["aaaa", "bbbb"],
        ["--by", "model"],
        ["control", "trial"],
        ["--split", "2025-06-10"],
    ):
        result = shell("compare", *arguments, "--json")
        assert (result.status, get_verdicts(result)) == (1, slower), arguments
    assert "+100 ms" in shell("compare").out
    assert shell("compare", "--tolerance", 20).status == 0
    reversed_result = shell("compare", "v10", "v9", "--json")
    assert (reversed_result.status, get_verdicts(reversed_result)["latency_mean"]) == (0, "better")


def test_identical_releases_are_unchanged(store, shell):
    add_release(store, "a", 0)
    add_release(store, "b", 1)
    result = shell("compare", "--json")
    assert (result.status, get_verdicts(result)) == (0, {})


def test_unanswered_turns_and_failed_checks_are_regressions(any_store, shell, project):
    add_release(any_store, "a", 0)
    add_release(
        any_store, "b", 1, extra_turns=[{"latency_missing_reason": "llm_error", "llm_response_text": None}]
    )
    (project / "checks.yaml").write_text("checks: [{name: speaks, contains: hello}]")
    shell("eval", "checks.yaml")
    assert get_verdicts(shell("compare", "--json")) == {"unanswered": "worse", "eval:speaks": "worse"}
    (project / "checks.yaml").write_text("checks: [{name: speaks, contains: goodbye}]")
    shell("eval", "checks.yaml", "--release", "b")
    assert get_verdicts(shell("compare", "--json")) == {"unanswered": "worse"}


def test_invalid_comparison_exits_with_error(store, shell):
    add_release(store, "a", 0, call_count=3, tags=["x", "y"])
    assert "only one release" in shell("compare").err
    add_release(store, "b", 1, call_count=2)
    for arguments, expected_error in (
        ([], "release b has 2"),
        (["a", "z"], "In use: releases: b, a"),
        (["x", "y"], "both sides"),
    ):
        result = shell("compare", *arguments)
        assert (result.status, expected_error in result.err) == (2, True), result.err
