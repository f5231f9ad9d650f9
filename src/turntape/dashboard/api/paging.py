"""Pagination without a count query."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class UncountedPage[T]:
    """A page with no total. `more` is true if another page follows."""

    items: list[T]
    offset: int
    limit: int
    more: bool

    @classmethod
    def from_rows(cls, rows: list[T], offset: int, limit: int) -> Self:
        """Build a page from the result of a query for `limit + 1` rows."""
        return cls(rows[:limit], offset, limit, len(rows) > limit)
