import io
import time
from datetime import datetime

import numpy as np
import orjson
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from support.analysis import START_TIME, add_call, create_priced_turn, create_timed_turn
from support.calls import PROMPT, store_call

from turntape.analysis import STAGE_COLOURS, Analysis, Filter, NotFoundError, parse_time
from turntape.analysis.numeric import compute_percentile
from turntape.analysis.turns import get_unspoken_text
from turntape.core.errors import TurntapeError
from turntape.store.files import get_wav_path
from turntape.turns.records import STAGES


@given(st.lists(st.floats(0, 100), min_size=1), st.floats(0, 1))
def test_percentile_matches_numpy(values, fraction):
    assert compute_percentile(sorted(values), fraction) == pytest.approx(
        np.quantile(values, fraction), abs=1e-9
    )


def test_stats_match_stored_rows(any_store):
    rng = np.random.default_rng(0)
    calls = [0.3 + rng.lognormal(0, 0.5, rng.integers(1, 30)) for _ in range(12)]
    greeting = {"latency_missing_reason": "bot_spoke_first", "interrupted": True}
    for index, latencies in enumerate(calls):
        add_call(
            any_store, f"call-{index}", [greeting, *latencies], at=START_TIME + index, release=f"r{index % 2}"
        )
    for session_filter, expected_calls in ((Filter(), calls), (Filter(release="r1"), calls[1::2])):
        stats = Analysis(any_store).stats(session_filter)
        all_latencies = np.concatenate(expected_calls)
        expected = np.percentile(all_latencies, (50, 95, 99))
        latency = stats.latency
        llm = stats.stages["llm_s"]
        assert [latency.p50_s, latency.p95_s, latency.p99_s] == pytest.approx(expected, abs=1e-5)
        assert [llm.p50_s, llm.p95_s, llm.p99_s] == pytest.approx(expected - 0.2, abs=1e-5)
        assert (
            sum(histogram_bin.turns for histogram_bin in stats.histogram)
            == latency.count
            == len(all_latencies)
        )
        assert (stats.missing, stats.sources) == (
            {"bot_spoke_first": len(expected_calls)},
            {"caller": len(all_latencies)},
        )
        assert stats.interruption_rate == len(expected_calls) / stats.turns


def test_cost_totals_match_calls_and_providers(any_store):
    first, turns = store_call(any_store, wav=False)
    second, second_turns = store_call(any_store, session_id="b", model="claude-haiku-4-5", wav=False)
    stats = Analysis(any_store).stats()
    cost = stats.cost
    assert cost.total_usd == pytest.approx(first.cost_usd + second.cost_usd)
    assert cost.total_usd == pytest.approx(sum(provider_cost.cost_usd for provider_cost in cost.by_provider))
    by_provider = {provider_cost.provider: provider_cost.cost_usd for provider_cost in cost.by_provider}
    assert by_provider["anthropic"] == pytest.approx(sum(turn.llm_cost_usd for turn in second_turns))
    assert cost.unheard_usd == pytest.approx(sum(turn.unheard_cost_usd for turn in turns + second_turns))
    assert cost.per_minute_usd == pytest.approx(cost.total_usd / stats.minutes)
    assert cost.per_turn_usd == pytest.approx(cost.total_usd / 10)


def test_unknown_cost_is_none(store, analysis):
    add_call(store, "unknown", [1, 1])
    assert (analysis.cost().total_usd, analysis.cost().input_tokens) == (None, None)
    add_call(store, "partly", [create_priced_turn(0.009), {"tts_cost_usd": 0.002}], at=START_TIME + 100)
    cost = analysis.cost()
    assert (cost.total_usd, cost.per_turn_usd, cost.unpriced_turns) == pytest.approx((0.012, 0.006, 3))


@pytest.fixture
def sample_analysis(any_store):
    transcript = "I\u2019d like a REFUND, 100% of it"
    add_call(
        any_store,
        "a",
        [1, create_timed_turn(4, user_speech_text=transcript)],
        tags=["web", "vip"],
        release="1",
        llm_model="x",
    )
    add_call(
        any_store,
        "b",
        [create_timed_turn(2, **create_priced_turn(1))],
        at=START_TIME + 100,
        tags=["web"],
        prompt_hash="abc123",
    )
    add_call(any_store, "c-77", [{}, {}, {}], at=START_TIME + 200, release="1", tts_model="x", caller_id="me")
    return Analysis(any_store)


def test_filter_is_consistent_across_queries(sample_analysis):
    sample_analysis.mark("b", 1, "bad")
    for session_filter, expected in {
        Filter(since=START_TIME + 100): ["b", "c-77"],
        Filter(until=START_TIME + 100): ["a"],
        Filter(since=START_TIME + 1, release="1"): ["c-77"],
        Filter(tags=("web", "vip")): ["a"],
        Filter(model="x"): ["a", "c-77"],
        Filter(prompt="ABC"): ["b"],
        Filter(prompt="%"): [],
        Filter(caller_id="me"): ["c-77"],
        Filter(session_id="b"): ["b"],
        Filter(session_id="b", release="1"): [],
        Filter(search="refund i'd"): ["a"],
        Filter(search="hello!", tags=("web",)): ["a", "b"],
        Filter(search="-77"): ["c-77"],
        Filter(search="r_fund"): [],
        Filter(search="'; DROP TABLE x\x00"): [],
        Filter(mark="bad"): ["b"],
    }.items():
        assert sample_analysis.session_ids(session_filter) == expected, session_filter
        assert sample_analysis.series(session_filter).sessions["session_id"].tolist() == expected
        page = sample_analysis.sessions(session_filter, "oldest")
        assert ([item.session_id for item in page.items], page.total) == (expected, len(expected))


def test_session_sorting_puts_unknown_last(sample_analysis):
    def get_order(*arguments, session_filter=Filter(), **options):  # noqa: B008
        return [
            item.session_id for item in sample_analysis.sessions(session_filter, *arguments, **options).items
        ]

    assert get_order() == ["c-77", "b", "a"]
    assert get_order("worst") == ["a", "b", "c-77"]
    assert get_order("cost")[0] == "b"
    assert get_order("turns", limit=1, offset=1) == ["a"]
    assert get_order("worst", session_filter=Filter(search="hello"), limit=1, offset=1) == ["b"]
    worst = sample_analysis.sessions(sort="worst").items[0]
    assert (worst.worst_s, worst.worst_turn, worst.anomalous_turns, worst.tags) == (4, 2, 1, ["vip", "web"])
    assert sample_analysis.choices()["models"] == ["x"]


def test_turn_pagination_spans_calls(sample_analysis):
    def get_order(*arguments, **options):
        page = sample_analysis.turns(Filter(), *arguments, **options)
        return [f"{turn['session_id']}/{turn['turn_number']}" for turn in page.items], page.total

    assert get_order("worst") == (["a/2", "b/1", "a/1"], 3)
    assert get_order("worst", limit=1, offset=1) == (["b/1"], 3)
    assert get_order("newest", limit=2, offset=2) == (["c-77/1", "b/1"], 6)
    assert get_order("newest", offset=9) == ([], 6)


def test_trend_by_time_and_release(store, analysis):
    for day in range(30):
        add_call(
            store,
            f"call-{day}",
            [1 + day // 15],
            at=START_TIME + day * 86_400,
            release=("9", "10")[day // 15],
        )
    days = analysis.trend()
    assert [point.p50_s for point in days] == [1] * 15 + [2] * 15
    assert {datetime.fromtimestamp(point.started_at).hour for point in days} == {0}
    releases = analysis.trend(by="release")
    assert [(point.label, point.sessions) for point in releases] == [("9", 15), ("10", 15)]
    assert sum(releases[1].stages.values()) == pytest.approx(2)


def test_turn_detail(any_store):
    call, _ = store_call(any_store)
    analysis = Analysis(any_store)
    analysis.mark(call.session_id, 3, "good", " Rolled. ")
    detail = analysis.turn(call.session_id, 3)
    first, second = detail.llm_calls
    assert [first["context"][0]["text"], first["context"][-1]["text"]] == [PROMPT, "Roll a die for me."]
    assert (second["context"][-1]["role"], second["reply"]["text"]) == ("tool", "You rolled a four.")
    assert detail.tool_calls[0]["result"] == {"rolled": 4}
    assert (detail.turn["mark"], detail.turn["note"]) == ("good", "Rolled.")
    session_json = orjson.loads(orjson.dumps([analysis.session(call.session_id), detail]))[0]
    assert session_json["has_audio"]
    assert session_json["turns"][3]["unspoken_text"] == "there lived a very patient fox."


@pytest.mark.parametrize(
    ("generated", "spoken", "expected"),
    [
        ("Hello, world. Bye.", "Hello world", "Bye."),
        ("Hello, world!", "hello world", None),
        ('He said "go away".', "He said", '"go away".'),
        ("Never spoken.", None, "Never spoken."),
        (None, "Hi", None),
    ],
)
def test_unspoken_text(generated, spoken, expected):
    assert get_unspoken_text(generated, spoken) == expected


def test_mark_update_clearing_and_validation(sample_analysis):
    sample_analysis.mark("a", 1, "good")
    sample_analysis.mark("a", 2, "good")
    sample_analysis.mark("a", 2, "bad", "Too slow")
    assert [(mark.turn_number, mark.note) for mark in sample_analysis.marks(Filter(mark="bad")).items] == [
        (2, "Too slow")
    ]
    sample_analysis.mark("a", 2, None)
    assert sample_analysis.marks().total == 1
    for arguments, expected_error in (
        (("a", 9, "bad"), "1 to 2"),
        (("a", 1, "meh"), "good or bad"),
        (("a", 1, None, "x" * 5000), "4,000"),
    ):
        with pytest.raises(TurntapeError, match=expected_error):
            sample_analysis.mark(*arguments)


def test_session_id_resolves_from_prefix_or_suffix(store, analysis):
    add_call(store, "1700-abc", [1])
    add_call(store, "1701-def", [1], at=START_TIME + 1)
    assert [analysis.resolve(text) for text in ("abc", "1701", "last")] == [
        "1700-abc",
        "1701-def",
        "1701-def",
    ]
    with pytest.raises(NotFoundError, match="several"):
        analysis.resolve("17")
    with pytest.raises(NotFoundError, match="turntape sessions"):
        analysis.resolve("%")


def test_audio_clip_and_waveform(store, analysis):
    add_call(store, "a", [1, 1, 1])
    samples = np.zeros((15_000, 2), np.int16)
    samples[2500, 0] = -32768
    samples[14_999, 1] = 16384
    soundfile.write(get_wav_path(store.data_dir, "a"), samples, 1000)
    clip = analysis.read_turn_audio("a", 2)
    assert (clip.start_s, clip.end_s) == (9, 15)
    assert (soundfile.read(io.BytesIO(clip.wav()), dtype="int16")[0] == samples[9000:]).all()
    assert analysis.read_waveform("a", 3).channels == [[1, 0, 0], [0, 0, 0.5]]
    assert analysis.read_waveform("a", 10, 99).channels == [[], []]
    with pytest.raises(NotFoundError, match=r"15\.0 s long"):
        analysis.read_turn_audio("a", 3)
    with pytest.raises(NotFoundError, match="no recording"):
        analysis.audio("../a")
    get_wav_path(store.data_dir, "a").write_text("not a sound")
    with pytest.raises(TurntapeError, match="damaged"):
        analysis.audio("a")


def test_parse_time_formats():
    assert parse_time("2025-06-08") == parse_time(" 2025/06/08 00:00 ") == datetime(2025, 6, 8).timestamp()
    assert parse_time("2025-06-08t22:35z") == parse_time("1749422100") == START_TIME
    assert parse_time("2 Days") == pytest.approx(time.time() - 2 * 86_400, abs=60)
    assert parse_time("yesterday") < parse_time("today") <= time.time()
    for invalid_text in ("01/02/2025", "3 months", "nan", ""):
        with pytest.raises(TurntapeError, match="2025-06-08"):
            parse_time(invalid_text)


def test_stage_colours_are_distinct():
    assert tuple(STAGE_COLOURS) == STAGES
    assert len(set(STAGE_COLOURS.values())) == len(STAGES)
