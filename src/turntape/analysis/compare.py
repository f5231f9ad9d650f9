"""Statistical comparison of two sets of calls, to detect regressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from sqlalchemy import Connection, case, func, select

from turntape.analysis import Analysis
from turntape.analysis.anomalies import get_unanswered_mask
from turntape.analysis.filters import DIMENSION_COLUMNS, Filter
from turntape.analysis.inference import (
    MIN_CALLS,
    Estimate,
    compute_margin_of_error,
    estimate_quantile,
    estimate_ratio,
)
from turntape.analysis.series import Series
from turntape.analysis.turns import LATENCY
from turntape.core.errors import TurntapeError
from turntape.store.schema import conversation, eval_result
from turntape.turns.records import STAGE_LABELS

FALSE_POSITIVE_RATE = 0.05
DIMENSIONS = (*DIMENSION_COLUMNS, "tag")
_MIN_PROMPT_PREFIX_LENGTH = 4
Verdict = Literal["worse", "better", "no change", "too few calls"]
Unit = Literal["s", "usd", "share"]


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    unit: Unit
    estimator: Callable[[Series], Estimate | None]
    is_gating: bool = True  # Whether a regression fails the comparison, or is only informative.
    higher_is_better: bool = False


@dataclass(frozen=True)
class Change:
    """The difference in one metric. `low` and `high` bound its confidence interval."""

    name: str
    label: str
    unit: Unit
    decides: bool  # Whether a regression fails the comparison.
    before: float
    after: float
    change: float
    low: float | None
    high: float | None
    confidence: float
    verdict: Verdict


@dataclass(frozen=True)
class Side:
    """The label and size of one of the compared sets."""

    label: str
    sessions: int
    turns: int


@dataclass(frozen=True)
class Comparison:
    before: Side
    after: Side
    changes: list[Change]
    worse: bool


def _estimate_mean_latency(series: Series) -> Estimate | None:
    latency_sums = series.sum_by_session(np.nan_to_num(series.turns[LATENCY]))
    return estimate_ratio(latency_sums, series.sessions["timed"])


def _estimate_cost_per_turn(series: Series) -> Estimate | None:
    priced_turn_counts = np.where(series.sessions["unpriced"] == 0, series.counts, 0)
    return estimate_ratio(series.sessions["cost_usd"], priced_turn_counts)


def _estimate_unanswered_rate(series: Series) -> Estimate | None:
    return estimate_ratio(series.sum_by_session(get_unanswered_mask(series)), series.counts)


def _estimate_mean(total_name: str, count_name: str, series: Series) -> Estimate | None:
    return estimate_ratio(series.sessions[total_name], series.sessions[count_name])


def _estimate_pass_rate(counts_by_session: dict[str, tuple[int, int]], series: Series) -> Estimate | None:
    counts = [counts_by_session.get(session_id, (0, 0)) for session_id in series.sessions["session_id"]]
    pass_counts, result_counts = np.array(counts, float).T
    return estimate_ratio(pass_counts, result_counts)


PRIMARY_METRIC = Metric("latency_mean", "Latency, mean", "s", _estimate_mean_latency)
METRICS = (
    PRIMARY_METRIC,
    Metric(
        "latency_p50",
        "Latency, p50",
        "s",
        partial(estimate_quantile, column=LATENCY, fraction=0.5),
        is_gating=False,
    ),
    Metric("latency_p95", "Latency, p95", "s", partial(estimate_quantile, column=LATENCY, fraction=0.95)),
    *(
        Metric(stage, label, "s", partial(_estimate_mean, stage, "staged"), is_gating=False)
        for stage, label in STAGE_LABELS.items()
    ),
    Metric("cost_per_turn", "Cost per turn", "usd", _estimate_cost_per_turn),
    Metric("interruptions", "Interrupted", "share", partial(_estimate_mean, "interrupted", "turn_count")),
    Metric("unanswered", "Never answered", "share", _estimate_unanswered_rate),
)


def _load_eval_metrics(connection: Connection) -> list[Metric]:
    """Return a pass-rate metric for each check, from the results of its latest definition only."""
    result = eval_result.c
    pass_count = func.sum(case((result.outcome == "pass", 1), else_=0))
    metrics = []
    for name in connection.scalars(select(result.name).distinct().order_by(result.name)).all():
        latest_definition = connection.scalar(
            select(result.definition).filter_by(name=name).order_by(result.checked_at.desc()).limit(1)
        )
        rows = connection.execute(
            select(result.session_id, pass_count, func.count())
            .where(result.name == name, result.definition == latest_definition, result.outcome != "error")
            .group_by(result.session_id)
        )
        counts_by_session = {session_id: (passed, total) for session_id, passed, total in rows}
        estimator = partial(_estimate_pass_rate, counts_by_session)
        metrics.append(Metric(f"eval:{name}", f"Passes {name}", "share", estimator, higher_is_better=True))
    return metrics


def compare_calls(analysis: Analysis, sides: dict[str, Filter], tolerance: float = 0) -> Comparison:
    """Compare two sets of calls on all metrics and eval checks.

    Args:
        sides: The label and filter of the calls before the change, then of those after it.
        tolerance: The change to ignore, as a fraction of the value before.
    """
    series_by_label = {label: analysis.series(session_filter) for label, session_filter in sides.items()}
    before, after = series_by_label.values()
    if overlap_count := len(before.find_sessions(after.sessions["session_id"].tolist())):
        raise TurntapeError(
            f"{overlap_count:,} of the calls are on both sides. Choose sides that do not overlap."
        )
    with analysis.store.read() as connection:
        return compare_series(series_by_label, [*METRICS, *_load_eval_metrics(connection)], tolerance)


def compare_series(
    sides: dict[str, Series], metrics: Sequence[Metric] = METRICS, tolerance: float = 0
) -> Comparison:
    """Compare two labelled series on those of `metrics` that both have values for."""
    for label, series in sides.items():
        if (call_count := np.count_nonzero(series.counts)) < MIN_CALLS:
            raise TurntapeError(
                f"A comparison needs {MIN_CALLS} calls per side, and {label} has {call_count}."
            )
    estimates: dict[Metric, tuple[Estimate, Estimate]] = {}
    for metric in metrics:
        before, after = map(metric.estimator, sides.values())
        if before and after:
            estimates[metric] = (before, after)
    # Half of the false positive rate goes to the primary metric. The gating metrics that vary share the rest.
    secondary_count = sum(
        metric.is_gating and metric is not PRIMARY_METRIC and before.standard_error + after.standard_error > 0
        for metric, (before, after) in estimates.items()
    )
    changes = []
    for metric, (before, after) in estimates.items():
        test_count = 1 if metric is PRIMARY_METRIC else max(secondary_count, 1)
        confidence = 1 - FALSE_POSITIVE_RATE / test_count
        changes.append(_compute_change(metric, before, after, confidence, tolerance))
    before_side, after_side = (
        Side(label, len(series), int(series.counts.sum())) for label, series in sides.items()
    )
    is_worse = any(change.decides and change.verdict == "worse" for change in changes)
    return Comparison(before_side, after_side, changes, is_worse)


def _compute_change(
    metric: Metric, before: Estimate, after: Estimate, confidence: float, tolerance: float
) -> Change:
    difference = after.value - before.value
    margin = compute_margin_of_error(before, after, confidence)
    epsilon = 1e-5 if metric.unit == "s" else 1e-12
    verdict: Verdict = "no change"
    if margin is None:
        verdict = "too few calls"
    elif abs(difference) - margin > tolerance * abs(before.value) + epsilon:
        verdict = "better" if (difference > 0) == metric.higher_is_better else "worse"
    if metric.unit == "share" and margin == 0:
        margin = None  # Zero sample variance of a rate does not justify an interval of zero width.
    return Change(
        name=metric.name,
        label=metric.label,
        unit=metric.unit,
        decides=metric.is_gating,
        before=before.value,
        after=after.value,
        change=difference,
        low=None if margin is None else difference - margin,
        high=None if margin is None else difference + margin,
        confidence=confidence,
        verdict=verdict,
    )


def split_sides_at(split_time: float, label: str, base_filter: Filter) -> dict[str, Filter]:
    """Return the sides for the calls of `base_filter` before and since `split_time`."""
    until = split_time if base_filter.until is None else min(split_time, base_filter.until)
    since = split_time if base_filter.since is None else max(split_time, base_filter.since)
    return {
        f"before {label}": replace(base_filter, until=until),
        f"since {label}": replace(base_filter, since=since),
    }


def resolve_sides(
    analysis: Analysis, values: list[str], dimension: str | None, base_filter: Filter
) -> dict[str, Filter]:
    """Return the sides for two releases, prompts, models, environments or tags.

    `dimension` is inferred if it is None. Missing `values` default to the newest ones.
    """
    if len(values) == 2 and values[0] == values[1]:
        raise TurntapeError(f"Both sides are {values[0]!r}. Name two different values to compare.")
    if values and not dimension:
        dimension = _infer_dimension(analysis, values)
    if len(values) < 2:
        dimension, values = _complete_with_newest(analysis, values, dimension, base_filter)
    assert dimension
    return {f"{dimension} {value}": _restrict_filter(base_filter, dimension, value) for value in values}


def _restrict_filter(base_filter: Filter, dimension: str, value: str) -> Filter:
    if dimension == "tag":
        return replace(base_filter, tags=(*base_filter.tags, value))
    return replace(base_filter, **{dimension: value})  # type: ignore[arg-type]


def _infer_dimension(analysis: Analysis, values: list[str]) -> str:
    """Return the only dimension in which all `values` occur."""
    choices = analysis.choices()

    def has_value(dimension: str, value: str) -> bool:
        stored_values = choices[f"{dimension}s"]
        if dimension == "prompt" and len(value) >= _MIN_PROMPT_PREFIX_LENGTH:
            return any(prompt_hash.startswith(value) for prompt_hash in stored_values)
        return value in stored_values

    matches = [dimension for dimension in DIMENSIONS if all(has_value(dimension, value) for value in values)]
    requested = " and ".join(map(repr, values))
    if len(matches) > 1:
        raise TurntapeError(f"{requested} could be a {' or a '.join(matches)}. Specify which with --by.")
    if not matches:
        in_use = "; ".join(f"{name}: {', '.join(stored[:5])}" for name, stored in choices.items() if stored)
        raise TurntapeError(
            f"Found no releases, prompts, models or tags named {requested}. In use: {in_use or 'none'}."
        )
    return matches[0]


def _complete_with_newest(
    analysis: Analysis, values: list[str], dimension: str | None, base_filter: Filter
) -> tuple[str, list[str]]:
    """Return a dimension and two of its values: `values`, followed by the newest others."""
    if dimension == "tag":
        raise TurntapeError("Name the two tags to compare.")
    missing_count = 2 - len(values)
    for candidate in [dimension] if dimension else ["release", "prompt", "model"]:
        column = DIMENSION_COLUMNS[candidate]
        query = (
            select(column)
            .where(column.is_not(None), *base_filter.build_conditions())
            .group_by(column)
            .order_by(func.min(conversation.c.started_at))
        )
        with analysis.store.read() as connection:
            other_values = [value for value in connection.scalars(query) if value not in values]
        if len(other_values) >= missing_count:
            return candidate, [*values, *other_values[-missing_count:]]
    raise TurntapeError(
        f"These calls have only one {dimension or 'release, prompt and model'}, or none. "
        "Set TURNTAPE_RELEASE when you run the bot, or compare two time ranges with --split."
    )
