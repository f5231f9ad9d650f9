"""SQL conditions on `conversation` that decide whether a call is in progress."""

import time

from sqlalchemy import ColumnElement

from turntape.store.schema import conversation

# A live call writes at least twice a minute. Another host's locks are not visible, so a timeout is used.
ABANDONED_AFTER_S = 15 * 60


def is_live(*, include_abandoned: bool = False) -> ColumnElement[bool]:
    """True for a call that has not ended and was updated within `ABANDONED_AFTER_S`.

    `include_abandoned` drops the timeout. Views use it, and show a call as live until recovery closes it.
    """
    is_open = conversation.c.ended_at.is_(None)
    if include_abandoned:
        return is_open
    return is_open & (conversation.c.updated_at >= time.time() - ABANDONED_AFTER_S)


def is_abandoned() -> ColumnElement[bool]:
    """True for a call that has not ended and is no longer live, which recovery must close."""
    return is_live(include_abandoned=True) & ~is_live()
