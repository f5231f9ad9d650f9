"""Explains a provider's error to the caller: the cause, and the fix."""

from pipecat.frames.frames import ErrorFrame, Frame, OutputTransportMessageUrgentFrame
from pipecat.processors.frameworks.rtvi import RTVIProcessor
from pipecat.utils.errors import ErrorCategory, extract_http_status_code

from turntape.bot.provider_config import ProviderConfig
from turntape.bot.providers import get_provider_config
from turntape.bot.transports.channel import UNEXPLAINED_ERROR, CallerSafeText
from turntape.bot.tts.errors import Cause, SynthesisError
from turntape.core.provider_errors import ErrorKind, classify_exception

STAGE_NAMES = {"stt": "speech recognition", "llm": "language model", "tts": "voice"}
_MODEL_SETTINGS = {
    "stt": "TURNTAPE_STT_MODEL",
    "llm": "TURNTAPE_LLM_MODEL",
    "tts": "TURNTAPE_TTS_MODEL, TURNTAPE_VOICE",
}
_CATEGORIES_BY_CAUSE = {
    Cause.AUTHENTICATION: ErrorCategory.AUTHENTICATION,
    Cause.NO_CREDIT: ErrorCategory.QUOTA,
    Cause.RATE_LIMIT: ErrorCategory.RATE_LIMIT,
    Cause.INVALID_SETTINGS: ErrorCategory.INVALID_REQUEST,
}
_EXPLANATIONS_BY_CAUSE = {
    Cause.VOICE_NOT_FOUND: "does not have the voice. Check TURNTAPE_VOICE.",
    Cause.MODEL_NOT_FOUND: "does not have the model. Check TURNTAPE_TTS_MODEL.",
    Cause.INVALID_TEXT: "rejected the text of the reply.",
    Cause.TEXT_TOO_LONG: "rejected the text of the reply as too long.",
    Cause.CONCURRENCY_LIMIT: "says that the account is over its concurrency limit.",
    Cause.SERVER: "had an internal error.",
    Cause.CONNECTION_CLOSED: "closed the connection during the reply.",
    Cause.NO_AUDIO: "returned no audio for the reply.",
}


def get_category(error: ErrorFrame) -> ErrorCategory | None:
    """Return Pipecat's category, corrected where the status code alone is misleading."""
    if isinstance(error.exception, SynthesisError):
        return _CATEGORIES_BY_CAUSE.get(error.exception.cause)
    is_tool_error = error.category is ErrorCategory.APPLICATION
    if (
        error.exception
        and not is_tool_error
        and classify_exception(error.exception).kind is ErrorKind.NO_CREDIT
    ):
        return ErrorCategory.QUOTA
    return error.category


def explain_error(error: ErrorFrame) -> str:
    """Return a message that is safe to send to the caller, since it quotes no provider text."""
    config = get_provider_config(error.processor) if error.processor else None
    if config is None:
        return UNEXPLAINED_ERROR
    if config.is_local:
        return f"The local {STAGE_NAMES[config.stage]} failed. The bot's terminal says why."
    return f"{config.vendor} ({STAGE_NAMES[config.stage]}) {_describe_cause(error, config)}"


def explain_rtvi_errors(rtvi: RTVIProcessor) -> None:
    """Make `rtvi` send the explanation of each ErrorFrame in place of its text, whatever the transport."""
    explanations: dict[str, str] = {}

    def store_explanation(_: RTVIProcessor, frame: Frame) -> None:
        if isinstance(frame, ErrorFrame):
            explanations[frame.error] = UNEXPLAINED_ERROR  # It remains if explain() raises.
            explanations[frame.error] = explain_error(frame)

    def replace_text(_: RTVIProcessor, frame: Frame) -> None:
        match frame:
            case OutputTransportMessageUrgentFrame(
                message={"type": "error", "data": {"error": text} as data}
            ):
                # Text with no ErrorFrame is the bot's own, from RTVIProcessor.send_error().
                data["error"] = CallerSafeText(explanations.pop(text, text))

    rtvi.add_event_handler("on_before_process_frame", store_explanation)
    rtvi.add_event_handler("on_before_push_frame", replace_text)


def _describe_cause(error: ErrorFrame, config: ProviderConfig) -> str:
    url_name = f"{config.provider.upper()}_BASE_URL"
    match get_category(error):
        case ErrorCategory.AUTHENTICATION if config.key is None:
            return f"requires an API key. Set {config.key_name} and start the bot again."
        case ErrorCategory.AUTHENTICATION | ErrorCategory.AUTHORIZATION:
            return f"refused the key. Check {config.key_name} and start the bot again."
        case ErrorCategory.QUOTA:
            return "says that the account is out of credit."
        case ErrorCategory.RATE_LIMIT:
            return "says that the account is over its rate limit or quota."
        case ErrorCategory.INVALID_REQUEST:
            return f"rejected the request. Check {_MODEL_SETTINGS[config.stage]} and {url_name}."
    if isinstance(error.exception, SynthesisError):
        return _EXPLANATIONS_BY_CAUSE[error.exception.cause]
    if status := error.exception and extract_http_status_code(error.exception):
        return f"failed with status {status}."
    if _is_connection_error(error.exception):
        return f"could not be reached. Check {url_name if config.has_custom_endpoint else 'the network'}."
    return "reported an error. The bot's terminal says what."


def _is_connection_error(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, OSError):  # The SDKs wrap it, some of them twice.
        error = error.__cause__ or error.__context__
    return error is not None
