"""Polling helpers. On a timeout they raise an error that shows the condition's source."""

import asyncio
import linecache
import time

DEFAULT_TIMEOUT_S = 20
_POLL_INTERVAL_S = 0.01


async def wait_until(condition, timeout_s=DEFAULT_TIMEOUT_S):
    """Return the first truthy result of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        _check_deadline(deadline, condition, timeout_s)
        await asyncio.sleep(_POLL_INTERVAL_S)
    return result


def block_until(condition, timeout_s=DEFAULT_TIMEOUT_S):
    """The synchronous form of `wait_until`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        _check_deadline(deadline, condition, timeout_s)
        time.sleep(_POLL_INTERVAL_S)
    return result


def _check_deadline(deadline, condition, timeout_s):
    if time.monotonic() > deadline:
        raise TimeoutError(f"Still false after timeout_s={timeout_s}: {_describe_condition(condition)}")


def _describe_condition(condition):
    code = getattr(condition, "__code__", None)
    if code is None:
        return repr(condition)
    source_line = linecache.getline(code.co_filename, code.co_firstlineno).strip()
    return f"{code.co_filename}:{code.co_firstlineno}: {source_line}"
