"""Limits, types and formatting that the jobs share."""

from collections.abc import Callable

from turntape.store import Store
from turntape.turns.prices import PriceTable

MAX_IDS_PER_QUERY = 500

# Receives the completed count and the total count.
type ProgressCallback = Callable[[int, int], object]

# Moves the proxy's spooled requests into the store. Entry points pass it in: the proxy is a higher layer.
type SpoolIngester = Callable[[Store, PriceTable], object]


def ignore_progress(completed_count: int, total_count: int) -> None:
    """The `ProgressCallback` of a job that shows no progress."""


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 call" or "1,200 calls"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
