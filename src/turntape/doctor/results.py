"""Runs one check. A check returns a description, or raises a `TurntapeError` that states the fix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NoReturn

from turntape.core.errors import TurntapeError
from turntape.core.settings import mask_secrets
from turntape.core.text import replace_unprintable

Check = Callable[[], str]
NamedChecks = Iterator[tuple[str, Check]]  # Each check with its subject.
State = Literal["ok", "note", "fail"]

REQUEST_TIMEOUT_S = 10.0


class Note(str):
    """A description that needs the user's attention, but is not a failure."""


@dataclass(frozen=True)
class CheckResult:
    subject: str
    state: State
    text: str


def run_check(subject: str, check: Check) -> CheckResult:
    """Run `check`. The result's text is one line, with every configured secret masked."""
    state: State
    try:
        text = check()
    except TurntapeError as error:
        state = "fail"
        text = str(error)
    else:
        state = "note" if isinstance(text, Note) else "ok"
    return CheckResult(subject, state, replace_unprintable(mask_secrets(text)))


def create_failing_check(error: TurntapeError) -> Check:
    def raise_error() -> NoReturn:
        raise error

    return raise_error
