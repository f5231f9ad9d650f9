"""Estimates with standard errors clustered by call.

The turns of a call share a caller, a connection and a time, so they are not independent samples.
"""

import math
from dataclasses import dataclass

import numpy as np

from turntape.analysis.numeric import Array, compute_percentile, sort_known
from turntape.analysis.series import Series

MIN_CALLS = 3
_MAX_DEGREES_OF_FREEDOM = 10_000
_INTEGRATION_STEPS = 20_000


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    standard_error: float  # NaN if there are too few calls.
    call_count: int
    degrees_of_freedom: float = math.nan


def estimate_ratio(amounts: Array, counts: Array) -> Estimate | None:
    """Estimate `sum(amounts) / sum(counts)` from one element per call, with a jackknife standard error."""
    is_usable = (counts > 0) & ~np.isnan(amounts)
    amounts = amounts[is_usable]
    counts = counts[is_usable].astype(float)
    call_count = len(counts)
    if not call_count:
        return None
    value = float(amounts.sum() / counts.sum())
    if call_count < MIN_CALLS:
        return Estimate(value, math.nan, call_count)
    leave_one_out = (amounts.sum() - amounts) / (counts.sum() - counts)
    standard_error = math.sqrt((call_count - 1) * leave_one_out.var())
    # Calls of unequal length carry less information than their number (Kish's effective sample size).
    effective_size = counts.sum() ** 2 / (counts**2).sum()
    return Estimate(value, standard_error, call_count, float(max(effective_size - 1, MIN_CALLS - 1)))


def estimate_quantile(series: Series, column: str, fraction: float) -> Estimate | None:
    """Estimate a quantile of a per-turn column by Woodruff's method.

    The standard error of the fraction of turns below the quantile is mapped back through the distribution.
    """
    values = series.turns[column]
    sorted_values = sort_known(values)
    value = compute_percentile(sorted_values, fraction)
    if value is None:
        return None
    below = estimate_ratio(series.sum_by_session(values <= value), series.sum_by_session(~np.isnan(values)))
    assert below
    # With almost no turns above the quantile, its error cannot be estimated.
    if math.isnan(below.standard_error) or len(sorted_values) * (1 - fraction) < MIN_CALLS:
        return Estimate(value, math.nan, below.call_count)
    low = max(fraction - 2 * below.standard_error, 0)
    high = min(fraction + 2 * below.standard_error, 1)
    width = (compute_percentile(sorted_values, high) or 0) - (compute_percentile(sorted_values, low) or 0)
    standard_error = below.standard_error * width / (high - low) if high > low else 0.0
    return Estimate(value, standard_error, below.call_count, below.degrees_of_freedom)


def compute_margin_of_error(before: Estimate, after: Estimate, confidence: float) -> float | None:
    """Return the half-width of Welch's interval for the difference, or None if there are too few calls."""
    standard_error = math.hypot(before.standard_error, after.standard_error)
    if math.isnan(standard_error):
        return None
    if standard_error < 1e-12:
        return 0.0
    denominator = sum(side.standard_error**4 / side.degrees_of_freedom for side in (before, after))
    return compute_t_critical_value(confidence, standard_error**4 / denominator) * standard_error


def compute_t_critical_value(confidence: float, degrees_of_freedom: float) -> float:
    """Return the two-sided critical value of Student's t distribution.

    With t = sqrt(df) * tan(a), the density of a is proportional to cos(a)^(df - 1), which is integrated.
    """
    degrees_of_freedom = min(degrees_of_freedom, _MAX_DEGREES_OF_FREEDOM)
    angles = np.linspace(0, math.pi / 2, _INTEGRATION_STEPS + 1)
    densities = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1)
    cumulative = np.concatenate([[0], np.cumsum(densities)])
    angle = np.interp(confidence * cumulative[-1], cumulative, angles)
    return math.sqrt(degrees_of_freedom) * math.tan(angle)
