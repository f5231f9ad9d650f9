"""Change detection for the set of stored calls."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import BigInteger, ColumnElement, Connection, cast, func, select

from turntape.store.schema import conversation

# A call's version: its `updated_at` in microseconds. `session_summary.stamp` is the version summarized.
STAMP = cast(conversation.c.updated_at * 1e6, BigInteger)
CHECKSUM_MODULUS = 2**32


class Fingerprint(NamedTuple):
    """Changes when any call is added, updated or deleted, even if the writers' clocks disagree."""

    session_count: int
    checksum: int

    @classmethod
    def from_stamps(cls, stamps: NDArray[np.int64]) -> Fingerprint:
        return cls(len(stamps), int((stamps % CHECKSUM_MODULUS).sum()))


def load_fingerprint(connection: Connection, stamp: ColumnElement[int] = STAMP) -> Fingerprint:
    """Return the fingerprint of the table that the `stamp` column belongs to."""
    session_count, checksum = connection.execute(
        select(func.count(), func.sum(stamp % CHECKSUM_MODULUS))
    ).one()
    return Fingerprint(session_count, int(checksum or 0))
