"""The errors that a TTS provider reports inside an open socket, and when to retry them."""

from enum import Enum, auto

# The delay before each retry. A caller hears their sum as silence.
RETRY_DELAYS_S = (0.2, 0.5, 1.0)


class Cause(Enum):
    AUTHENTICATION = auto()
    NO_CREDIT = auto()
    VOICE_NOT_FOUND = auto()
    MODEL_NOT_FOUND = auto()
    INVALID_SETTINGS = auto()
    INVALID_TEXT = auto()
    TEXT_TOO_LONG = auto()
    CONCURRENCY_LIMIT = auto()
    RATE_LIMIT = auto()
    SERVER = auto()
    CONNECTION_CLOSED = auto()
    NO_AUDIO = auto()

    @property
    def is_permanent(self) -> bool:
        """True if every later request of the call would fail too."""
        return self in _PERMANENT_CAUSES

    @property
    def is_transient(self) -> bool:
        """True if the same request can succeed on a retry."""
        return self in _TRANSIENT_CAUSES


_PERMANENT_CAUSES = {
    Cause.AUTHENTICATION,
    Cause.NO_CREDIT,
    Cause.VOICE_NOT_FOUND,
    Cause.MODEL_NOT_FOUND,
    Cause.INVALID_SETTINGS,
}
_TRANSIENT_CAUSES = {Cause.CONCURRENCY_LIMIT, Cause.RATE_LIMIT, Cause.SERVER, Cause.CONNECTION_CLOSED}


class SynthesisError(Exception):
    """`message` quotes the provider, so it is for the log and the store, never for the caller."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
