"""Checks each provider through its own SDK, with the kind of request that a call makes.

Listing models is not enough: that also succeeds for a key with no credit, or no access to the model.
"""

from functools import partial

from turntape.bot.provider_config import ProviderConfig, select_provider
from turntape.bot.settings import ProviderSettings
from turntape.core.errors import TurntapeError, require_extra
from turntape.core.llm_models import get_reasoning_hint
from turntape.core.provider_errors import NO_CREDIT_HINT, ErrorKind, classify_exception
from turntape.core.providers import DEFAULT_CARTESIA_VOICE, DEFAULT_MODELS, Stage
from turntape.core.settings import Settings, mask_secrets
from turntape.doctor.llm import check_llm
from turntape.doctor.results import NamedChecks, Note, create_failing_check
from turntape.doctor.speech import check_cartesia, check_deepgram

_MAX_ERROR_LENGTH = 200
_STAGE_SUBJECTS = {"stt": "Speech to text", "llm": "Language model", "tts": "Voice"}
_MODEL_VARIABLES = {
    "stt": "TURNTAPE_STT_MODEL",
    "llm": "TURNTAPE_LLM_MODEL",
    "tts": "TURNTAPE_TTS_MODEL, TURNTAPE_VOICE",
}


def iter_provider_checks(settings: Settings) -> NamedChecks:
    """Yield a check for each stage's provider, for each unused API key, and for the proxy."""
    try:
        provider_settings = settings.get_section(ProviderSettings)
    except TurntapeError as error:
        yield "Providers", create_failing_check(error)
        return
    checked_providers = set()
    for stage in DEFAULT_MODELS:
        try:
            config = select_provider(stage, provider_settings)
        except TurntapeError as error:
            yield _STAGE_SUBJECTS[stage], create_failing_check(error)
        else:
            checked_providers.add(config.provider)
            yield _STAGE_SUBJECTS[stage], partial(_check_provider, config, provider_settings)
    # The configured models and voice belong to the providers in use, so other keys use the defaults.
    default_models = dict.fromkeys(("stt_model", "llm_model", "tts_model", "voice"))
    for stage, providers in DEFAULT_MODELS.items():
        for provider in providers:
            if provider not in checked_providers and getattr(provider_settings, f"{provider}_api_key"):
                checked_providers.add(provider)
                default_settings = provider_settings.model_copy(update={**default_models, stage: provider})
                yield (
                    "Unused key",
                    partial(_check_provider, select_provider(stage, default_settings), default_settings),
                )
    if provider_settings.proxy_url:
        yield "Proxy", partial(_check_proxy, provider_settings.proxy_url, settings)


def _check_provider(config: ProviderConfig, settings: ProviderSettings) -> str:
    if config.is_local:
        return _check_local_model(config.stage)
    if config.provider in ("deepgram", "cartesia"):
        require_extra("bot", config.provider)
    voice = settings.voice or DEFAULT_CARTESIA_VOICE
    description = f"{config.vendor} {config.model}"
    if config.provider == "cartesia":
        description += f", voice {voice}"
    if config.has_custom_endpoint:
        description += f", at {config.base_url}"
    warning = None
    try:
        if config.stage == "llm":
            warning = check_llm(config, settings)
        elif config.provider == "cartesia":
            check_cartesia(config, voice)
        else:
            check_deepgram(config)
    except TurntapeError as error:
        raise TurntapeError(f"{description}: {error}") from None
    except Exception as error:  # Four SDKs, two HTTP libraries and websockets share no base exception.
        raise TurntapeError(f"{description}: {_describe_exception(error, config)}") from None
    return Note(f"{description}: {warning}") if warning else description


def _check_local_model(stage: Stage) -> str:
    modules = ("piper_tts",) if stage == "tts" else ("ctranslate2", "faster_whisper")
    key_names = " or ".join(f"{provider.upper()}_API_KEY" for provider in DEFAULT_MODELS[stage])
    try:
        require_extra("local", *modules)
    except TurntapeError as error:
        # Not a failure: recording a user's own bot needs neither a key nor a local model.
        return Note(f"For turntape's own bots, set {key_names} or use a local model. {error}")
    return Note(
        f"A local demonstration model, downloaded when a bot first starts. For a better one, set {key_names}."
    )


def _describe_exception(exception: Exception, config: ProviderConfig) -> str:
    """Describe a failed request, and name the setting to fix."""
    error = classify_exception(exception)
    url_variable = f"{config.provider.upper()}_BASE_URL"
    model_variables = _MODEL_VARIABLES[config.stage]
    match error.kind:
        case ErrorKind.UNKNOWN if error.status is None:
            cause = mask_secrets(str(exception.__cause__ or exception))[:_MAX_ERROR_LENGTH]
            target = url_variable if config.has_custom_endpoint else "the network"
            return f"no response ({cause or type(exception).__name__}). Check {target}."
        case ErrorKind.AUTHENTICATION if config.key is None:
            return f"an API key is required. Set {config.key_name}."
        case ErrorKind.AUTHENTICATION:
            return f"the key was refused. Check {config.key_name}."
        case ErrorKind.AUTHORIZATION:
            hint = (
                f"The key is not authorized for this request. Check {config.key_name} and {model_variables}."
            )
        case ErrorKind.NO_CREDIT:
            hint = NO_CREDIT_HINT
        case ErrorKind.RATE_LIMIT:
            hint = "The account is over a rate limit or quota. Check its limits, or try again later."
        case ErrorKind.SERVER:
            hint = "The provider had a server error. Try again later."
        case _:
            url_hint = f" and {url_variable}" if config.has_custom_endpoint else ""
            hint = get_reasoning_hint(error.message) or f"Check {model_variables}{url_hint}."
    status = f"status {error.status}" if error.status else "an error"
    message = mask_secrets(error.message)[:_MAX_ERROR_LENGTH]
    return f"{status} ({message}). {hint}" if message else f"{status}. {hint}"


def _check_proxy(url: str, settings: Settings) -> str:
    from turntape.serving import get_token_headers
    from turntape.tracing.endpoint import Endpoint

    try:
        endpoint = Endpoint(
            "the proxy", url, get_token_headers(settings), "Check TURNTAPE_PROXY_URL and TURNTAPE_TOKEN."
        )
        endpoint.request("GET", "/health")
    except OSError as error:
        raise TurntapeError(
            f"{error} Start it with `turntape proxy`, or remove TURNTAPE_PROXY_URL."
        ) from None
    return url
