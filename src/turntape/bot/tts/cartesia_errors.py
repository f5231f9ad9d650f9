"""Parses the `error` messages of Cartesia's socket."""

from typing import Any

from turntape.bot.tts.errors import Cause, SynthesisError
from turntape.core.provider_errors import ErrorKind, classify_error

_CAUSES_BY_CODE = {
    "concurrency_limited": Cause.CONCURRENCY_LIMIT,
    "quota_exceeded": Cause.NO_CREDIT,
    "voice_not_found": Cause.VOICE_NOT_FOUND,
    "model_not_found": Cause.MODEL_NOT_FOUND,
    "voice_model_mismatch": Cause.INVALID_SETTINGS,
    "language_not_supported": Cause.INVALID_SETTINGS,
    "plan_upgrade_required": Cause.INVALID_SETTINGS,
}
_CAUSES_BY_KIND = {
    ErrorKind.AUTHENTICATION: Cause.AUTHENTICATION,
    ErrorKind.AUTHORIZATION: Cause.AUTHENTICATION,
    ErrorKind.NO_CREDIT: Cause.NO_CREDIT,
    ErrorKind.RATE_LIMIT: Cause.RATE_LIMIT,
    ErrorKind.SERVER: Cause.SERVER,
    ErrorKind.UNKNOWN: Cause.SERVER,
}


def parse_error(message: dict[str, Any], *, suspects_text: bool) -> SynthesisError:
    """Classify an `error` message. `suspects_text` attributes a 4xx with no known code to the text."""
    status = message.get("status_code")
    code = message.get("error_code")
    error = classify_error(status, message)
    default_cause = Cause.INVALID_TEXT if suspects_text else Cause.INVALID_SETTINGS
    cause = _CAUSES_BY_CODE.get(code or "") or _CAUSES_BY_KIND.get(error.kind, default_cause)
    details = f"status_code={status}, error_code={code}, request_id={message.get('request_id')}"
    return SynthesisError(cause, f"Cartesia: {error.message or message.get('title')} ({details})")
