import numpy as np
import pytest
from support.analysis import START_TIME, add_call, create_priced_turn, create_timed_turn
from support.calls import CONVERSATION, Exchange, store_call

from turntape.analysis import Analysis, Filter
from turntape.core.errors import TurntapeError

STEADY_LATENCIES_S = [0.8, 0.9, 0.85, 0.8]


def summarize_findings(findings):
    return [(item.kind, item.turn_number, item.stage) for item in findings.items]


def test_healthy_calls_have_no_anomalies(store, analysis):
    rng = np.random.default_rng(0)
    for index in range(8):
        exchanges = [Exchange(llm_s=rng.uniform(0.25, 0.6), stt_s=rng.uniform(0.1, 0.2)) for _ in range(25)]
        store_call(
            store,
            [*CONVERSATION, *exchanges],
            session_id=f"c{index}",
            started_at=START_TIME + index,
            wav=False,
        )
    assert analysis.stats().turns == 8 * 30
    assert summarize_findings(analysis.anomalies()) == []


@pytest.mark.parametrize(
    ("anomalous_exchange", "expected"),
    [
        (Exchange(tts_s=0.8), {("spike", "tts_s")}),
        (Exchange(stt_s=1.5), {("spike", "stt_s"), ("slow_turn", "stt_s")}),
        (Exchange(tool_s=1.5), {("spike", "tools_s"), ("slow_turn", "tools_s")}),
        (Exchange(fails="llm"), {("unanswered", "llm_s"), ("provider_error", "llm_s")}),
        (Exchange(fails="tts"), {("unanswered", "tts_s"), ("provider_error", "tts_s")}),
        (Exchange(stall_s=0.4), {("loop_stall", None)}),
        (Exchange(stall_s=0.4, stt_s=0.5), {("loop_stall", "stt_s")}),
        (Exchange("And so on. " * 10, cached_tokens=3000), {("context_growth", "llm_s")}),
    ],
)
def test_anomaly_reports_turn_and_stage(store, analysis, anomalous_exchange, expected):
    call, _ = store_call(store, [Exchange()] * 4 + [anomalous_exchange] + [Exchange()] * 2, wav=False)
    assert set(summarize_findings(analysis.anomalies())) == {(kind, 5, stage) for kind, stage in expected}
    turn_findings = analysis.turn(call.session_id, 5).findings
    assert {item.kind for item in turn_findings if item.anomaly} == {kind for kind, _ in expected}
    assert analysis.sessions().items[0].anomalous_turns == 1


def test_spikes_match_reference_implementation(store, analysis):
    rng, expected = np.random.default_rng(1), set()
    for index in range(25):
        latencies = 0.3 + rng.lognormal(0, 0.8, rng.integers(1, 12))
        add_call(store, f"c{index}", [{}, *latencies], at=START_TIME + index)
        for turn_index, latency_s in enumerate(latencies):
            others = np.delete(latencies, turn_index)
            if len(others) >= 3 and latency_s - others.mean() > max(1.5 * others.std(ddof=1), 0.5):
                expected.add((f"c{index}", turn_index + 2))
    findings = analysis.anomalies(kind="spike", limit=1000).items
    assert len(expected) > 10
    assert {(item.session_id, item.turn_number) for item in findings} == expected


def test_uniformly_slow_turns_report_longest_stage(store, analysis):
    add_call(store, "a", [create_timed_turn(2.5, "tts_s"), create_timed_turn(2.5, "tts_s", stt_s=0.15), 2.0])
    assert summarize_findings(analysis.anomalies()) == [("slow_turn", 2, "tts_s"), ("slow_turn", 1, "tts_s")]


def test_talked_over_and_unanswered_turns(store, analysis):
    unanswered_turn = {"latency_missing_reason": "no_reply", "context_tokens": 90}
    add_call(
        store,
        "a",
        [create_timed_turn(1, talked_over=True), unanswered_turn, {"latency_missing_reason": "call_ended"}],
    )
    assert summarize_findings(analysis.anomalies()) == [
        ("unanswered", 2, "llm_s"),
        ("talked_over", 1, "turn_decision_s"),
    ]


def test_context_growth_ignores_previous_call(store, analysis):
    add_call(store, "a", [{"context_tokens": 100}])
    add_call(store, "b", [{}, {"context_tokens": 5000}, {"context_tokens": 5600}], at=START_TIME + 1)
    assert summarize_findings(analysis.anomalies()) == []


def test_session_baseline_ignores_filter(any_store):
    for index in range(25):
        add_call(
            any_store,
            f"c{index:02}",
            [create_timed_turn(latency_s, **create_priced_turn(0.002)) for latency_s in STEADY_LATENCIES_S],
            at=START_TIME + index,
        )
    slow = [
        create_timed_turn(latency_s + 0.7, "stt_s", **create_priced_turn(0.002))
        for latency_s in STEADY_LATENCIES_S
    ]
    expensive = [
        create_timed_turn(latency_s, **create_priced_turn(0.002, latency_s / 50))
        for latency_s in STEADY_LATENCIES_S
    ]
    add_call(any_store, "slow", slow, at=START_TIME + 30, release="new")
    add_call(any_store, "expensive", expensive, at=START_TIME + 31, release="new")
    analysis = Analysis(any_store)
    expected = [("dear_session", 2, "tts_s"), ("slow_session", 2, "stt_s")]
    assert (
        summarize_findings(analysis.anomalies())
        == summarize_findings(analysis.anomalies(Filter(release="new")))
        == expected
    )
    assert analysis.session("slow").findings == analysis.anomalies(kind="slow_session").items


def test_usage_observations(store, analysis):
    usage = [(7800, 0), (8100, 0), (8300, 4000)]
    turns = [
        {
            "context_tokens": token_count,
            "input_tokens": token_count,
            "cached_tokens": cached,
            **create_priced_turn(0.06),
        }
        for token_count, cached in usage
    ]
    add_call(store, "a", turns)
    findings = analysis.observations()
    assert summarize_findings(findings) == [
        ("large_context", 2, "llm_s"),
        ("cache_hits", 3, "llm_s"),
        ("spend", 2, None),
    ]
    assert "4,000 of the call's 24,200" in findings.items[1].message
    assert analysis.anomalies().total == 0


def test_finding_pages_are_contiguous(store, analysis):
    for index in range(4):
        add_call(
            store,
            f"c{index}",
            [*STEADY_LATENCIES_S, 3, create_timed_turn(1, talked_over=True)],
            at=START_TIME + index,
        )
    all_findings = analysis.anomalies()
    assert all_findings.counts == {"slow_turn": 4, "spike": 4, "talked_over": 4}
    assert [
        item for offset in (0, 5, 10) for item in analysis.anomalies(limit=5, offset=offset).items
    ] == all_findings.items


def test_thresholds_come_from_settings(store, monkeypatch):
    add_call(store, "a", [1.5])
    assert Analysis(store).anomalies().total == 0
    monkeypatch.setenv("TURNTAPE_SLOW_TURN_S", "1.2")
    monkeypatch.setenv("TURNTAPE_SPEND_MARKS_USD", "5, 50")
    assert Analysis(store).anomalies().total == 1
    assert Analysis(store).thresholds.spend_marks_usd == (5, 50)
    monkeypatch.setenv("TURNTAPE_SLOW_TURN_S", "soon")
    with pytest.raises(TurntapeError, match="TURNTAPE_SLOW_TURN_S"):
        Analysis(store)
