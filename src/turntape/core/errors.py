"""User-facing errors."""

import logging
from importlib.util import find_spec

logger = logging.getLogger("turntape")


class TurntapeError(Exception):
    """An error that the user can fix. The message is one line that names the cause and the fix."""


class UnavailableError(TurntapeError, OSError):
    """A destination is temporarily unavailable, so the write can be retried."""


def describe_error(error: BaseException) -> str:
    """Return the message of `error`, prefixed with its type unless it is a `TurntapeError`."""
    return str(error) if isinstance(error, TurntapeError) else f"{type(error).__name__}: {error}"


def require_extra(extra: str, *modules: str) -> None:
    """Raise `TurntapeError` with the install command for `extra` if any top-level module is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise TurntapeError(
            f"This needs turntape's '{extra}' extra ({', '.join(missing)} not found). "
            f'In a clone of turntape, run: pip install ".[{extra}]"'
        )
