"""Latency distributions, costs and trends over a series of calls."""

from collections import Counter
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from turntape.analysis.filters import DIMENSION_COLUMNS
from turntape.analysis.numeric import (
    Array,
    compute_percentile,
    sort_known,
    sum_known,
    to_optional_float,
    to_optional_int,
)
from turntape.analysis.results import Cost, Distribution, HistogramBin, ProviderCost, Stats, TrendPoint
from turntape.analysis.series import Series, SessionConfig
from turntape.analysis.summaries import LATENCY_SOURCES, get_reason_code
from turntape.analysis.turns import LATENCY, MISSING_LATENCY_REASONS, NOT_RECORDED
from turntape.core.errors import TurntapeError
from turntape.turns.records import STAGES

TREND_DIMENSIONS = ("time", "release", "prompt", "model")
MAX_TREND_POINTS = 60
_MAX_HISTOGRAM_BINS = 40
_BIN_WIDTHS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1.0)
_TREND_INTERVALS_MINUTES = (1, 5, 15, 60, 6 * 60, 1440, 7 * 1440, 28 * 1440, 364 * 1440)
_TREND_EPOCH = datetime(2001, 1, 1)  # A Monday, so that weekly intervals start on Mondays.


def compute_stats(series: Series) -> Stats:
    turn_count = int(series.counts.sum())
    latencies = sort_known(series.turns[LATENCY])
    interruption_count = int(np.nansum(series.sessions["interrupted"]))
    source_counts = {source: int(np.nansum(series.sessions[source])) for source in LATENCY_SOURCES}
    return Stats(
        sessions=len(series),
        turns=turn_count,
        minutes=float(series.sessions["duration_s"].sum() / 60),
        latency=_compute_distribution(latencies),
        stages={stage: _compute_distribution(sort_known(series.turns[stage])) for stage in STAGES},
        histogram=_compute_histogram(latencies),
        missing=_count_missing_reasons(series),
        sources={source: count for source, count in source_counts.items() if count},
        interruptions=interruption_count,
        interruption_rate=_divide_or_none(interruption_count, turn_count),
        cost=compute_cost(series),
    )


def _round_seconds(value: Any) -> float | None:
    """Round to microseconds, which hides the error of 32-bit storage."""
    seconds = to_optional_float(value)
    return None if seconds is None else round(seconds, 6)


def _divide_or_none(numerator: Any, denominator: Any) -> float | None:
    return to_optional_float(numerator / denominator) if denominator else None


def _sum_total(series: Series, name: str) -> Any:
    """Return the sum of a per-session total over all calls, or NaN if it is unknown for all."""
    return sum_known(series.sessions[name])


def _compute_distribution(sorted_values: Array) -> Distribution:
    if not len(sorted_values):
        return Distribution(count=0)
    return Distribution(
        count=len(sorted_values),
        mean_s=_round_seconds(sorted_values.mean(dtype=float)),
        p50_s=_round_seconds(compute_percentile(sorted_values, 0.5)),
        p95_s=_round_seconds(compute_percentile(sorted_values, 0.95)),
        p99_s=_round_seconds(compute_percentile(sorted_values, 0.99)),
        max_s=_round_seconds(sorted_values[-1]),
    )


def _compute_histogram(sorted_latencies: Array) -> list[HistogramBin]:
    """Return equal bins up to the 99.5th percentile, and an unbounded bin for any higher values."""
    if not len(sorted_latencies):
        return []
    upper_s = max(compute_percentile(sorted_latencies, 0.995) or 0, 0)
    fitting_widths_s = (width_s for width_s in _BIN_WIDTHS_S if upper_s / width_s < _MAX_HISTOGRAM_BINS)
    width_s = next(fitting_widths_s, _BIN_WIDTHS_S[-1])
    edge_count = min(int(upper_s / width_s), _MAX_HISTOGRAM_BINS) + 2
    edges = [round(index * width_s, 3) for index in range(edge_count)]
    edge_indices = np.searchsorted(sorted_latencies, np.array(edges[1:], sorted_latencies.dtype)).tolist()
    counts = np.diff([0, *edge_indices, len(sorted_latencies)]).tolist()
    bins = list(map(HistogramBin, edges, [*edges[1:], None], counts, strict=True))
    return bins if bins[-1].turns else bins[:-1]


def _count_missing_reasons(series: Series) -> dict[str, int]:
    """Return the number of turns without a latency by reason, in descending order."""
    reason_by_code = {get_reason_code(reason): reason for reason in MISSING_LATENCY_REASONS}
    codes = series.turns["reason"]
    counts: Counter[str] = Counter()
    for code, count in zip(*np.unique(codes[codes != 0], return_counts=True), strict=True):
        counts[reason_by_code.get(int(code), NOT_RECORDED)] += int(count)
    return dict(counts.most_common())


def compute_cost(series: Series) -> Cost:
    has_cost = ~np.isnan(series.sessions["cost_usd"])
    total_usd = _sum_total(series, "cost_usd")
    provider_costs = []
    for stage in ("stt", "llm", "tts"):
        provider_costs += _compute_provider_costs(series, stage)
    return Cost(
        total_usd=to_optional_float(total_usd),
        stt_usd=to_optional_float(_sum_total(series, "stt_cost_usd")),
        llm_usd=to_optional_float(_sum_total(series, "llm_cost_usd")),
        tts_usd=to_optional_float(_sum_total(series, "tts_cost_usd")),
        unheard_usd=to_optional_float(_sum_total(series, "unheard_cost_usd")),
        per_turn_usd=_divide_or_none(total_usd, series.counts[has_cost].sum()),
        per_minute_usd=_divide_or_none(total_usd, series.sessions["duration_s"][has_cost].sum() / 60),
        per_session_usd=_divide_or_none(total_usd, has_cost.sum()),
        input_tokens=to_optional_int(_sum_total(series, "input_tokens")),
        cached_tokens=to_optional_int(_sum_total(series, "cached_tokens")),
        output_tokens=to_optional_int(_sum_total(series, "output_tokens")),
        stt_audio_s=to_optional_float(_sum_total(series, "stt_audio_s")),
        tts_characters=to_optional_int(_sum_total(series, "tts_characters")),
        estimated_turns=to_optional_int(_sum_total(series, "cost_estimated")) or 0,
        unpriced_turns=to_optional_int(_sum_total(series, "unpriced")) or 0,
        by_provider=provider_costs,
    )


def _group_by_config(series: Series, *field_names: str) -> tuple[list[tuple[Any, ...]], Array]:
    """Return the distinct values of the `SessionConfig` fields `field_names`, and each call's group index."""
    field_indices = [SessionConfig._fields.index(name) for name in field_names]
    keys = (tuple(config[index] for index in field_indices) for config in series.configs)
    group_by_key: dict[tuple[Any, ...], int] = {}
    config_groups = np.array([group_by_key.setdefault(key, len(group_by_key)) for key in keys], int)
    return list(group_by_key), config_groups[series.sessions["config_index"]]


def _compute_provider_costs(series: Series, stage: str) -> list[ProviderCost]:
    """Return the cost of each provider and model of `stage`, in descending order."""
    services, session_groups = _group_by_config(series, f"{stage}_provider", f"{stage}_model")
    session_costs = series.sessions[f"{stage}_cost_usd"]
    provider_costs = []
    for group in np.unique(session_groups):
        provider, model = services[group]
        cost_usd = to_optional_float(sum_known(session_costs[session_groups == group]))
        if provider or cost_usd:
            provider_costs.append(ProviderCost(stage, provider, model, cost_usd))
    return sorted(provider_costs, key=lambda provider_cost: -(provider_cost.cost_usd or 0))


def compute_trend(series: Series, by: str) -> list[TrendPoint]:
    """Return up to `MAX_TREND_POINTS` of the newest points along the dimension `by`, oldest first."""
    if by not in TREND_DIMENSIONS:
        raise TurntapeError(f"Invalid trend dimension {by!r}. Use one of: {', '.join(TREND_DIMENSIONS)}.")
    if not series:
        return []
    if by == "time":
        return _compute_time_trend(series)
    labels, session_groups = _group_by_config(series, DIMENSION_COLUMNS[by].name)
    groups, first_indices = np.unique(session_groups, return_index=True)
    points = []
    for group in groups[np.argsort(first_indices)][-MAX_TREND_POINTS:]:
        (label,) = labels[group]
        points.append(_compute_point(label, series.select_sessions(np.flatnonzero(session_groups == group))))
    return points


def _compute_time_trend(series: Series) -> list[TrendPoint]:
    """Group calls by intervals of local time, so that days start at midnight across DST changes."""
    first = datetime.fromtimestamp(series.sessions["started_at"][0])
    last = datetime.fromtimestamp(series.sessions["started_at"][-1])
    intervals = [timedelta(minutes=minutes) for minutes in _TREND_INTERVALS_MINUTES]
    fitting_intervals = (
        interval for interval in intervals if (last - first) / interval < MAX_TREND_POINTS - 1
    )
    interval = next(fitting_intervals, intervals[-1])
    origin = first - (first - _TREND_EPOCH) % interval
    starts = [origin + interval * index for index in range(max((last - origin) // interval, 0) + 1)]
    edges = [None, *(start.timestamp() for start in starts[1:]), None]
    label_format = "%Y-%m-%d" if interval.days else "%Y-%m-%d %H:%M"
    points = []
    for start, since, until in zip(starts, edges, edges[1:], strict=False):
        session_indices = series.find_sessions_between(since, until)
        if len(session_indices):
            interval_series = series.select_sessions(session_indices)
            points.append(_compute_point(start.strftime(label_format), interval_series, start.timestamp()))
    return points


def _compute_point(label: str | None, series: Series, started_at: float | None = None) -> TrendPoint:
    latencies = sort_known(series.turns[LATENCY])
    turn_count = int(series.counts.sum())
    staged_turn_count = _sum_total(series, "staged")
    priced_turn_count = series.counts[~np.isnan(series.sessions["cost_usd"])].sum()
    total_usd = _sum_total(series, "cost_usd")
    return TrendPoint(
        label=label,
        started_at=started_at or float(series.sessions["started_at"][0]),
        sessions=len(series),
        turns=turn_count,
        p50_s=_round_seconds(compute_percentile(latencies, 0.5)),
        p95_s=_round_seconds(compute_percentile(latencies, 0.95)),
        stages={
            stage: _round_seconds(_divide_or_none(_sum_total(series, stage), staged_turn_count))
            for stage in STAGES
        },
        interruption_rate=_divide_or_none(_sum_total(series, "interrupted"), turn_count),
        cost_usd=to_optional_float(total_usd),
        stt_usd=to_optional_float(_sum_total(series, "stt_cost_usd")),
        llm_usd=to_optional_float(_sum_total(series, "llm_cost_usd")),
        tts_usd=to_optional_float(_sum_total(series, "tts_cost_usd")),
        cost_per_turn_usd=_divide_or_none(total_usd, priced_turn_count),
    )
