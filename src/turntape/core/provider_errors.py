"""Classifies a provider's HTTP error by its status and body, for any SDK."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from turntape.core.errors import TurntapeError

NO_CREDIT_HINT = "The account is out of credit. Check its billing page."

# Anthropic reports an empty balance or a spend limit as 400, and OpenAI as 429 or 400.
_NO_CREDIT_CODES = ("insufficient_quota", "billing_error", "billing_hard_limit_reached", "billing_not_active")
_NO_CREDIT_MESSAGE = re.compile(r"credit balance is too low|reached your specified [\w ]*usage limits", re.I)


class ErrorKind(StrEnum):
    AUTHENTICATION = "authentication"
    AUTHORIZATION = "authorization"
    NO_CREDIT = "no_credit"
    RATE_LIMIT = "rate_limit"
    NOT_FOUND = "not_found"
    INVALID_REQUEST = "invalid_request"
    SERVER = "server"
    UNKNOWN = "unknown"


_KINDS_BY_STATUS = {
    401: ErrorKind.AUTHENTICATION,
    402: ErrorKind.NO_CREDIT,
    403: ErrorKind.AUTHORIZATION,
    404: ErrorKind.NOT_FOUND,
    429: ErrorKind.RATE_LIMIT,
}


@dataclass(frozen=True, slots=True)
class ProviderError:
    """`message` is the provider's own text. It can quote a key, so apply `mask_secrets` before display."""

    kind: ErrorKind
    status: int | None
    message: str


class ProviderStatusError(TurntapeError):
    """An HTTP error that has been classified already."""

    def __init__(self, message: str, error: ProviderError) -> None:
        super().__init__(message)
        self.error = error


def classify_error(status: int | None, body: Any) -> ProviderError:
    """Classify an error response. `body` is bytes, text, parsed JSON or None."""
    error = _parse_error_object(body)
    message = error["message"]
    has_billing_code = error.get("code") in _NO_CREDIT_CODES or error.get("type") in _NO_CREDIT_CODES
    if has_billing_code or _NO_CREDIT_MESSAGE.search(message):
        kind = ErrorKind.NO_CREDIT
    elif status is None or status < 400:
        kind = ErrorKind.UNKNOWN
    elif status >= 500:
        kind = ErrorKind.SERVER
    else:
        kind = _KINDS_BY_STATUS.get(status, ErrorKind.INVALID_REQUEST)
    return ProviderError(kind, status, message)


def classify_exception(exception: BaseException) -> ProviderError:
    """Classify an exception of a provider's SDK or of websockets. `status` is None if it has no response."""
    if isinstance(exception, ProviderStatusError):
        return exception.error
    response = getattr(exception, "response", None)
    status = getattr(exception, "status_code", None) or getattr(response, "status_code", None)
    return classify_error(status, getattr(exception, "body", None) or getattr(response, "body", None))


def extract_error_message(body: Any) -> str:
    """Return the provider's message in `body`, or "". It can quote a key."""
    return str(_parse_error_object(body)["message"])


def _parse_error_object(body: Any) -> dict[str, Any]:
    """Return the innermost error object, with its text as `message`.

    OpenAI's SDK removes the outer object, and Anthropic's keeps it.
    """
    if isinstance(body, bytes | bytearray):
        body = body.decode(errors="replace")
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    while isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    if not isinstance(body, dict):
        return {"message": str(body or "")}
    message = body.get("message") or body.get("error") or body.get("detail") or body.get("err_msg")
    return body | {"message": str(message or "")}
