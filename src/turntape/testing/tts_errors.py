"""The errors that the loopback TTS providers can send inside an open socket."""

from dataclasses import dataclass

from aiohttp import WSCloseCode

# Each error's status_code, error_code and message.
CARTESIA_ERRORS: dict[str, tuple[int, str | None, str]] = {
    "concurrency_limited": (429, "concurrency_limited", "The plan allows 2 simultaneous contexts."),
    # The status is that of the concurrency limit, so only error_code shows that a retry is useless.
    "quota_exceeded": (429, "quota_exceeded", "No credits remain in this billing period."),
    "voice_not_found": (404, "voice_not_found", "No voice has this ID."),
    "model_not_found": (400, "model_not_found", "No model has this ID."),
    "unauthorized": (401, None, "Invalid API key."),
    "bad_request": (400, None, "The request failed validation."),
    "unavailable": (503, None, "No capacity is available."),
}
# Aura reports an error as a close frame, with the key as its reason.
AURA_CLOSE_CODES = {
    "DATA-0001": WSCloseCode.POLICY_VIOLATION,  # Too many characters in a time window.
    "BIG-0001": WSCloseCode.MESSAGE_TOO_BIG,  # Too many characters in one message.
    "NET-0000": WSCloseCode.INTERNAL_ERROR,
}


@dataclass
class InjectedError:
    """An error for `remaining_count` clauses (None is unlimited), after `skip_count` successful ones."""

    code: str
    remaining_count: int | None
    skip_count: int
    has_context_id: bool

    def __post_init__(self) -> None:
        known_codes = [*CARTESIA_ERRORS, *AURA_CLOSE_CODES]
        if self.code not in known_codes:
            raise ValueError(f"Unknown TTS error code={self.code!r}. Use one of {known_codes}.")


class ErrorInjector:
    """Holds the injected error for all connections, so that it outlasts a reconnection."""

    def __init__(self) -> None:
        self._error: InjectedError | None = None

    def set_error(self, error: InjectedError | None) -> None:
        self._error = error

    def take_error(self) -> InjectedError | None:
        """Return the error for the next clause, or None if the clause succeeds."""
        error = self._error
        if error is None or error.remaining_count == 0:
            return None
        if error.skip_count:
            error.skip_count -= 1
            return None
        if error.remaining_count is not None:
            error.remaining_count -= 1
        return error
