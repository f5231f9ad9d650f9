"""Numeric helpers for arrays in which NaN means unknown."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def compute_percentile(sorted_values: Sequence[float] | Array, fraction: float) -> float | None:
    """Return the quantile at `fraction` (0 to 1) by linear interpolation, or None if there are no values."""
    if not len(sorted_values):
        return None
    position = fraction * (len(sorted_values) - 1)
    low = float(sorted_values[math.floor(position)])
    high = float(sorted_values[math.ceil(position)])
    return low + (high - low) * (position % 1)


def sort_known(values: Array) -> Array:
    """Return the values that are not NaN, sorted."""
    values = np.sort(values)
    return values[: np.searchsorted(values, values.dtype.type(np.nan))]


def sum_known(values: Array, axis: int = 0) -> Any:
    """Return the sum of the values that are not NaN, or NaN if all are."""
    is_unknown = np.isnan(values)
    return np.where(is_unknown.all(axis), np.nan, np.where(is_unknown, 0, values).sum(axis, dtype=float))


def to_optional_float(value: Any) -> float | None:
    """Convert a NumPy scalar to `float`, and NaN to None."""
    return None if value is None or math.isnan(value) else float(value)


def to_optional_int(value: Any) -> int | None:
    """Convert a NumPy scalar to `int`, and NaN to None."""
    return None if math.isnan(value) else int(value)
