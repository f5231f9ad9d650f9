"""Comparisons of simulated calls, where the truth is known.

Calls differ in length, and each has its own line (10% spread), readiness to interrupt and price. Turns vary
by 18% within a call, and 1.5% of them have a long delay besides.
"""

from collections import Counter

import numpy as np

from turntape.analysis import LATENCY
from turntape.analysis.compare import compare_series
from turntape.analysis.series import Series
from turntape.analysis.summaries import TOTAL_FIELDS, get_reason_code


def simulate_calls(random, count, shift_s):
    lengths = 2 + random.poisson(random.gamma(2, 9, count))
    turns = lengths.sum()
    latency = np.repeat(random.lognormal(0, 0.1, count), lengths) * random.lognormal(0, 0.18, turns) + shift_s
    latency += (random.random(turns) < 0.015) * random.exponential(1.2, turns)
    failed = random.random(turns) < 0.004
    columns = {LATENCY: np.where(failed, np.nan, latency), "reason": failed * get_reason_code("llm_error")}
    series = Series({name: np.zeros(count) for name in TOTAL_FIELDS} | {"turn_count": lengths}, columns, [])
    series.sessions["timed"] = series.sum_by_session(~failed)
    series.sessions["interrupted"] = random.binomial(lengths, random.beta(2, 25, count)).astype(float)
    series.sessions["cost_usd"] = lengths * (0.005 + 0.0001 * lengths) * random.lognormal(0, 0.15, count)
    return series


def simulate_comparisons(count, shift_s, repeats, seed=0):
    """How often each verdict is reached, and how often a test that took turns as independent would alarm."""
    random, seen = np.random.default_rng(seed), Counter()
    for _ in range(repeats):
        sides = {"before": simulate_calls(random, count, 0), "after": simulate_calls(random, count, shift_s)}
        result = compare_series(sides)
        mean = next(change for change in result.changes if change.name == "latency_mean")
        seen["worse"] += result.worse
        seen["interval holds the truth"] += mean.low <= shift_s <= mean.high
        error = np.sqrt(sum(np.nanvar(side.turns[LATENCY]) / side.counts.sum() for side in sides.values()))
        seen["by turn, a 5% test of latency alone"] += mean.change > 1.645 * error
    return {name: times / repeats for name, times in seen.items()}
