"""Keeps errors in the telemetry from reaching the call."""

from collections.abc import Callable

from turntape.core.errors import describe_error, logger
from turntape.core.settings import mask_secrets

NOT_RECORDED = "This call will not be recorded."


def format_error(error: BaseException) -> str:
    """Return the description of `error`, with any configured key masked."""
    return mask_secrets(describe_error(error))


def call_and_log_error[T](
    function: Callable[[], T], consequence: str = "Not everything will be recorded."
) -> T | None:
    """Return the result of `function`. If it raises, log `consequence` and the cause, and return None."""
    try:
        return function()
    except Exception as error:
        logger.error("%s %s", consequence, format_error(error))
        return None
