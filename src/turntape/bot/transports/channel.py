"""A call's JSON messages: limits on incoming ones, and the format of outgoing ones."""

import time
from typing import Any

from pydantic_core import from_json

MAX_MESSAGE_BYTES = 256 * 1024  # The max-message-size in the SDP answer.
MAX_MESSAGES_PER_SECOND = 100
UNEXPLAINED_ERROR = "Something went wrong in the bot. Its terminal says what."
MALFORMED_MESSAGE_REPLY = {
    "label": "turntape",
    "type": "refused",
    "message": 'A message must be a JSON object with a "type", nested no more than 200 deep.',
}


class LimitExceededError(Exception):
    """The caller has exceeded a limit that no real client reaches, so the call ends."""


class MessageLimiter:
    """Limits the rate and size of one caller's messages."""

    def __init__(self) -> None:
        self._current_second = 0
        self._message_count = 0

    def check_message(self, message: str | bytes) -> None:
        second = int(time.monotonic())
        self._message_count = self._message_count + 1 if second == self._current_second else 1
        self._current_second = second
        if self._message_count > MAX_MESSAGES_PER_SECOND:
            raise LimitExceededError(f"More than {MAX_MESSAGES_PER_SECOND} messages came in one second.")
        if len(message.encode() if isinstance(message, str) else message) > MAX_MESSAGE_BYTES:
            raise LimitExceededError(f"A message was over the limit of {MAX_MESSAGE_BYTES:,} bytes.")


def parse_message(message: str | bytes) -> dict[str, Any] | None:
    """Return `message` as a JSON object with a string "type", or None if it is not one."""
    try:
        parsed = from_json(message, allow_inf_nan=False)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) and isinstance(parsed.get("type"), str) else None


def create_error_message(text: str, *, fatal: bool) -> dict[str, object]:
    return {"label": "turntape", "type": "error", "message": text, "fatal": fatal}


class CallerSafeText(str):
    """Error text that quotes no provider, and so may be sent to the caller."""


def hide_raw_error(message: Any) -> Any:
    """Replace the text of an RTVI `error` message unless it is `CallerSafeText`.

    A provider's text can quote a key, the prompt or account details. `Call` replaces it with an explanation;
    this covers a bot that does not use `Call`.
    """
    match message:
        case {"label": "rtvi-ai", "type": "error", "data": {"error": text} as data}:
            if not isinstance(text, CallerSafeText):
                return {**message, "data": {**data, "error": UNEXPLAINED_ERROR}}
    return message
