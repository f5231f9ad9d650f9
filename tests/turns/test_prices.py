from dataclasses import replace

import pytest

from turntape.core.errors import TurntapeError
from turntape.core.events import Service
from turntape.core.messages import Usage
from turntape.core.settings import Settings
from turntape.turns.prices import BUILT_IN_PRICES, PriceTable
from turntape.turns.records import LlmCall
from turntape.turns.requests import calculate_cost

USER_PRICES = """# Our contract
["Deepgram/Nova-3"]
Per_Minute = 0.006

["openai/in-house"]
per_1m_input_tokens = 2
per_1m_cached_tokens = 1
per_1m_output_tokens = 10
"""


@pytest.fixture
def load_prices(project, monkeypatch):
    """Return a function that writes the file of `TURNTAPE_PRICES` and loads its table."""
    monkeypatch.setenv("TURNTAPE_PRICES", "prices.toml")

    def write_and_load(text, **write_options):
        (project / "prices.toml").write_text(text, **write_options)
        return PriceTable.from_settings(Settings.load())

    return write_and_load


def test_cached_input_tokens_use_the_cache_rate():
    usage = Usage(1_000_000, 1_000_000, cached_tokens=500_000)
    cost = BUILT_IN_PRICES.calculate_llm_cost("anthropic", "claude-haiku-4-5", usage)
    assert cost == pytest.approx(0.5 + 0.05 + 5)


def test_longest_prefix_selects_the_price():
    assert BUILT_IN_PRICES.calculate_tts_cost(Service("deepgram", "aura-2-helena-en"), 1000) == 0.030
    assert BUILT_IN_PRICES.calculate_tts_cost(Service("deepgram", "aura-luna-en"), 1000) == 0.015


def test_local_provider_is_free():
    assert BUILT_IN_PRICES.calculate_stt_cost(Service("local", "openai/whisper-tiny"), 60) == 0


def test_unlisted_provider_has_unknown_cost():
    assert BUILT_IN_PRICES.calculate_stt_cost(Service("somebody", "else"), 60) is None


def test_user_file_with_bom_overrides_built_in_prices(load_prices):
    prices = load_prices(USER_PRICES, encoding="utf-8-sig", newline="\r\n")
    assert prices.calculate_stt_cost(Service("deepgram", "nova-3-general"), 120) == pytest.approx(0.012)
    assert prices.calculate_llm_cost("openai", "in-house", Usage(2_000_000, 1_000_000, 1_000_000)) == 13
    assert prices.calculate_tts_cost(Service("cartesia", "sonic-3"), 1000) == 0.05


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('["a/b"]\nper_minute = 0,006', "line 2"),
        ('["a/b"]\nper_minute = "$0.006"', "plain number"),
        ('["a/b"]\nper_minute = -1', "greater than or equal to 0"),
        ('["a/b"]\nper_hour = 1', "per_hour"),
        ("[nova]\nper_minute = 1", "provider and a model"),
        ('["a/b"]\nper_1m_input_tokens = 1', "give both"),
    ],
)
def test_invalid_file_error_names_the_cause(load_prices, text, cause):
    prices = load_prices(text)
    with pytest.raises(TurntapeError, match=cause):
        prices.raise_for_error()


def test_invalid_file_makes_costs_unknown(load_prices):
    prices = load_prices("nonsense")
    assert prices.calculate_tts_cost(Service("cartesia", "sonic-3"), 1000) is None
    assert prices.calculate_llm_cost("openai", "gpt-4o", Usage(1, 1)) is None


@pytest.mark.parametrize(
    ("provider", "model", "response_model"),
    [
        ("azure", "voice-deployment", "gpt-6-luna-2026-09-22"),
        ("openai", "gpt-4o", "gpt-6-luna"),
        ("openai", "gpt-6-luna", "internal-name"),
        ("openai", "openai/gpt-6-luna", None),
    ],
)
def test_alias_is_priced_as_the_responding_model(provider, model, response_model):
    usage = Usage(1000, 1000)
    cost = BUILT_IN_PRICES.calculate_llm_cost(provider, model, usage, response_model=response_model)
    assert cost == pytest.approx(0.0006)


def test_listed_price_of_an_alias_overrides_the_responding_model(load_prices):
    prices = load_prices(USER_PRICES)
    usage = Usage(1_000_000, 0)
    assert prices.calculate_llm_cost("openai", "in-house", usage, response_model="gpt-6-luna") == 2


def test_request_cancelled_before_its_response_uses_the_turns_response_model():
    cancelled = LlmCall(id="a", provider="azure", model="voice", started_at=1.8e9, outcome="cancelled")
    answered = replace(cancelled, id="b", outcome="ok", response_model="gpt-6-luna")
    other = replace(answered, id="c", model="summaries", response_model="gpt-6-astra")
    usage = Usage(1000, 0)
    assert calculate_cost(cancelled, usage, [cancelled, other], BUILT_IN_PRICES) is None
    cost = calculate_cost(cancelled, usage, [cancelled, other, answered], BUILT_IN_PRICES)
    assert cost == pytest.approx(0.0001)
