"""Rules that detect anomalous turns and calls. Each rule is vectorized over all turns."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, field_validator

from turntape.analysis.numeric import Array
from turntape.analysis.series import Series
from turntape.analysis.summaries import get_reason_code
from turntape.analysis.turns import LATENCY
from turntape.core.settings import SettingsSection, split_commas
from turntape.turns.records import UNANSWERED_REASONS

MIN_BASELINE_TURNS = 3
MIN_BASELINE_SESSIONS = 3
MIN_TURNS_PER_SESSION = 3  # A shorter call is not compared with other calls.
_NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Ratio = Annotated[float, Field(ge=1, allow_inf_nan=False)]


class Thresholds(SettingsSection):
    """The thresholds of the anomaly and observation rules."""

    slow_turn_s: _NonNegative = 2.0
    spike_deviations: _NonNegative = 1.5
    spike_least_s: _NonNegative = 0.5
    context_growth_tokens: _NonNegative = 500
    context_growth_ratio: _Ratio = 1.2
    baseline_sessions: int = Field(20, ge=MIN_BASELINE_SESSIONS, le=200)
    slow_session_ratio: _Ratio = 1.5
    slow_session_least_s: _NonNegative = 0.3
    dear_session_ratio: _Ratio = 2.0
    loop_stall_s: _NonNegative = 0.2
    large_context_tokens: _NonNegative = 8000
    spend_marks_usd: tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...] = (0.1, 1, 10)

    _split_lists = field_validator("spend_marks_usd", mode="before")(split_commas)


class RuleMatches(NamedTuple):
    """The turns that match a rule. A call-level rule reports the call's last turn."""

    turn_indices: Array
    baselines: Array  # The value that each match was compared with, or NaN.


Rule = Callable[[Series, Thresholds], RuleMatches]


def _match_turns(turn_mask: Array) -> RuleMatches:
    turn_indices = np.flatnonzero(turn_mask)
    return RuleMatches(turn_indices, np.full(len(turn_indices), np.nan))


def _match_sessions(series: Series, session_mask: Array, baselines: Array | None = None) -> RuleMatches:
    session_indices = np.flatnonzero(session_mask & (series.counts > 0))
    last_turn_indices = series.turn_offsets[session_indices + 1] - 1
    if baselines is None:
        return RuleMatches(last_turn_indices, np.full(len(session_indices), np.nan))
    return RuleMatches(last_turn_indices, baselines[session_indices])


def get_unanswered_mask(series: Series) -> Array:
    """Return, for each turn, whether the caller spoke and got no response."""
    codes = np.array([get_reason_code(reason) for reason in UNANSWERED_REASONS], np.float32)
    return np.isin(series.turns["reason"], codes)


def _find_unanswered(series: Series, _: Thresholds) -> RuleMatches:
    return _match_turns(get_unanswered_mask(series))


def _find_provider_errors(series: Series, _: Thresholds) -> RuleMatches:
    return _match_turns(series.turns["failed"] > 0)


def _find_slow_turns(series: Series, thresholds: Thresholds) -> RuleMatches:
    return _match_turns(series.turns[LATENCY] > thresholds.slow_turn_s)


def _find_spikes(series: Series, thresholds: Thresholds) -> RuleMatches:
    """Match turns whose latency is an outlier relative to the other turns of the same call."""
    latencies = series.turns[LATENCY]
    zero_filled = np.where(np.isnan(latencies), 0, latencies)
    other_counts = series.sessions["timed"] - 1
    sums = series.sum_by_session(zero_filled)
    square_sums = series.sum_by_session(zero_filled * zero_filled)
    # The latency at which a turn exceeds the mean of the other turns by `spike_least_s`.
    min_spike_s = (sums + thresholds.spike_least_s * other_counts) / np.maximum(other_counts + 1, 1)
    min_spike_s = np.where(other_counts >= MIN_BASELINE_TURNS, min_spike_s, np.inf).astype(latencies.dtype)
    candidates = np.flatnonzero(latencies >= np.repeat(min_spike_s, series.counts))

    # The mean and variance of the other turns, for each candidate.
    session_indices = series.get_session_indices(candidates)
    latency_s = latencies[candidates].astype(float)
    other_count = other_counts[session_indices]
    mean_s = (sums[session_indices] - latency_s) / other_count
    variance = (square_sums[session_indices] - latency_s**2 - other_count * mean_s**2) / (other_count - 1)
    is_spike = latency_s > mean_s + thresholds.spike_deviations * np.sqrt(np.maximum(variance, 0))

    # A turn with a tool call makes a second LLM request, whose normal duration is not an anomaly.
    mean_llm_s = (series.sessions["llm_s"][session_indices] - series.turns["llm_s"][candidates]) / other_count
    has_tool_call = series.turns["tools_s"][candidates] > 0
    is_spike &= ~(has_tool_call & (latency_s - mean_llm_s - mean_s < thresholds.spike_least_s))
    return RuleMatches(candidates[is_spike], mean_s[is_spike])


def _find_talked_over(series: Series, _: Thresholds) -> RuleMatches:
    has_reason = series.turns["reason"] == get_reason_code("talked_over")
    return _match_turns((series.turns["talked_over"] > 0) | has_reason)


def _find_loop_stalls(series: Series, thresholds: Thresholds) -> RuleMatches:
    return _match_turns(series.turns["loop_stall_s"] > thresholds.loop_stall_s)


def _find_context_growth(series: Series, thresholds: Thresholds) -> RuleMatches:
    context_tokens = series.turns["context_tokens"]
    llm_turn_indices = np.flatnonzero(context_tokens > 0)
    jumps = np.flatnonzero(np.diff(context_tokens[llm_turn_indices]) >= thresholds.context_growth_tokens)
    previous_indices = llm_turn_indices[jumps]
    turn_indices = llm_turn_indices[jumps + 1]
    previous_tokens = context_tokens[previous_indices]
    is_match = series.get_session_indices(turn_indices) == series.get_session_indices(previous_indices)
    is_match &= context_tokens[turn_indices] >= previous_tokens * thresholds.context_growth_ratio
    return RuleMatches(turn_indices[is_match], previous_tokens[is_match])


def _compute_trailing_medians(values: Array, window_size: int) -> Array:
    """Return, for each call, the median of the known values of the preceding `window_size` calls."""
    padded = np.concatenate([np.full(window_size, np.nan), values]).astype(np.float32)
    windows = np.sort(sliding_window_view(padded, window_size)[:-1])
    cumulative_counts = np.concatenate([[0], np.cumsum(~np.isnan(padded))])
    known_counts = (cumulative_counts[window_size:] - cumulative_counts[:-window_size])[:-1]
    indices = np.arange(len(values))
    medians = (windows[indices, (known_counts - 1) // 2] + windows[indices, known_counts // 2]) / 2
    return np.where(known_counts >= MIN_BASELINE_SESSIONS, medians, np.nan)


def _find_slow_sessions(series: Series, thresholds: Thresholds) -> RuleMatches:
    p50_s = np.where(series.sessions["timed"] >= MIN_TURNS_PER_SESSION, series.sessions["p50_s"], np.nan)
    baselines = _compute_trailing_medians(p50_s, thresholds.baseline_sessions)
    is_slow = p50_s > baselines * thresholds.slow_session_ratio
    is_slow &= p50_s - baselines >= thresholds.slow_session_least_s
    return _match_sessions(series, is_slow, baselines)


def _find_expensive_sessions(series: Series, thresholds: Thresholds) -> RuleMatches:
    is_comparable = (series.counts >= MIN_TURNS_PER_SESSION) & (series.sessions["unpriced"] == 0)
    per_turn_usd = np.where(is_comparable, series.sessions["cost_usd"] / np.maximum(series.counts, 1), np.nan)
    baselines = _compute_trailing_medians(per_turn_usd, thresholds.baseline_sessions)
    is_expensive = (baselines > 0) & (per_turn_usd > baselines * thresholds.dear_session_ratio)
    return _match_sessions(series, is_expensive, baselines)


def _find_large_contexts(series: Series, thresholds: Thresholds) -> RuleMatches:
    return _match_sessions(series, series.sessions["max_context_tokens"] >= thresholds.large_context_tokens)


def _find_cache_hits(series: Series, _: Thresholds) -> RuleMatches:
    return _match_sessions(series, series.sessions["cached_tokens"] > 0)


def _find_high_spend(series: Series, thresholds: Thresholds) -> RuleMatches:
    min_spend_usd = min(thresholds.spend_marks_usd, default=np.inf)
    return _match_sessions(series, series.sessions["cost_usd"] >= min_spend_usd)


TURN_RULES: dict[str, Rule] = {
    "unanswered": _find_unanswered,
    "provider_error": _find_provider_errors,
    "slow_turn": _find_slow_turns,
    "spike": _find_spikes,
    "talked_over": _find_talked_over,
    "loop_stall": _find_loop_stalls,
    "context_growth": _find_context_growth,
}
ANOMALY_RULES: dict[str, Rule] = {
    **TURN_RULES,
    "slow_session": _find_slow_sessions,
    "dear_session": _find_expensive_sessions,
}
OBSERVATION_RULES: dict[str, Rule] = {
    "large_context": _find_large_contexts,
    "cache_hits": _find_cache_hits,
    "spend": _find_high_spend,
}


def count_anomalous_turns(series: Series, thresholds: Thresholds) -> Array:
    """Return, for each call, the number of turns that match at least one turn-level rule."""
    matches = [rule(series, thresholds).turn_indices for rule in TURN_RULES.values()]
    turn_indices = np.unique(np.concatenate(matches))
    return np.bincount(series.get_session_indices(turn_indices), minlength=len(series))
