"""Retries of blocking operations."""

import logging
from collections.abc import Callable

import stamina

# An exception type, or a function that returns False to give up, or else the delay in seconds.
type RetryPolicy = type[Exception] | Callable[[BaseException], bool | float]

_OPERATION_NAME = "turntape"

# stamina logs a warning without details for each retry. Callers report the final error instead.
logging.getLogger("stamina").addFilter(
    lambda record: getattr(record, "stamina.callable", None) != _OPERATION_NAME
)


def call_with_retry[T](action: Callable[[], T], retry_on: RetryPolicy, timeout_s: float | None = None) -> T:
    """Call `action` until it succeeds, and return its result.

    An exception type in `retry_on` is retried with exponential backoff. The last exception is raised if
    `retry_on` rejects it, or if the next attempt would start after `timeout_s`.
    """
    for attempt in stamina.retry_context(retry_on, attempts=None, timeout=timeout_s, name=_OPERATION_NAME):
        with attempt:
            result = action()
    return result
