"""Sends the bots' first request to the configured LLM, and looks up the model's shutdown date."""

import asyncio
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

from turntape.bot.provider_config import ProviderConfig
from turntape.bot.settings import ProviderSettings
from turntape.core.errors import TurntapeError
from turntape.core.provider_errors import classify_exception
from turntape.core.providers import DEFAULT_LLM_MODELS, NO_KEY
from turntape.doctor.results import REQUEST_TIMEOUT_S

_RESPONSE_TIMEOUT_S = 3 * REQUEST_TIMEOUT_S


def check_llm(config: ProviderConfig, settings: ProviderSettings) -> str | None:
    """Return a note if the model's shutdown is announced.

    Raises TurntapeError if that date has passed, or else the SDK's exception if the request fails.
    """
    from loguru import logger

    logger.disable("pipecat")  # Its log lines quote the provider's errors, which can contain the key.
    logger.disable("turntape")
    try:
        return asyncio.run(_check_model(config, settings))
    finally:
        logger.enable("pipecat")
        logger.enable("turntape")


def get_today() -> date:
    return datetime.now(UTC).date()


async def _check_model(config: ProviderConfig, settings: ProviderSettings) -> str | None:
    async with _build_sdk_client(config) as sdk_client:
        try:
            await _send_opening_request(config, settings, sdk_client)
        except Exception as error:
            if classify_exception(error).status is not None:  # A shutdown explains a rejected request.
                await _check_shutdown_date(config, sdk_client)
            raise
        return await _check_shutdown_date(config, sdk_client)


def _build_sdk_client(config: ProviderConfig) -> Any:
    options: dict[str, Any] = {
        "api_key": config.key or NO_KEY,
        "base_url": config.base_url,
        "timeout": REQUEST_TIMEOUT_S,
        "max_retries": 0,
    }
    if config.provider == "anthropic":
        from anthropic import AsyncAnthropic

        return AsyncAnthropic(**options)
    from openai import AsyncOpenAI

    return AsyncOpenAI(**options)


async def _send_opening_request(config: ProviderConfig, settings: ProviderSettings, sdk_client: Any) -> None:
    """Run the bots' own service with no worker, since PIPECAT_SETUP_FILES would record a worker's call."""
    from pipecat.frames.frames import ErrorFrame, Frame, LLMContextFrame, LLMTextFrame
    from pipecat.processors.aggregators.llm_context import LLMContext
    from pipecat.processors.frame_processor import FrameDirection

    from turntape.bot.llm_services import build_llm, build_opening_message, build_system_prompt
    from turntape.bot.tools import roll_dice

    frames: list[Frame] = []
    tool_calls: list[Any] = []

    async def collect_frame(frame: Frame, *_: object, **__: object) -> None:
        frames.append(frame)

    async def collect_tool_calls(calls: list[Any]) -> None:
        tool_calls.extend(calls)

    service: Any = build_llm(config, build_system_prompt(settings), sdk_client)
    service.push_frame = collect_frame
    service.run_function_calls = collect_tool_calls
    context = LLMContext([build_opening_message()], tools=[roll_dice])
    async with asyncio.timeout(_RESPONSE_TIMEOUT_S):
        await service.process_frame(LLMContextFrame(context), FrameDirection.DOWNSTREAM)

    for frame in frames:
        if isinstance(frame, ErrorFrame):
            raise frame.exception or ConnectionError(frame.error)
    if not tool_calls and not any(isinstance(frame, LLMTextFrame) for frame in frames):
        raise ConnectionError("the response contains neither text nor a tool call")


async def _check_shutdown_date(config: ProviderConfig, sdk_client: Any) -> str | None:
    shutdown_date = await _fetch_shutdown_date(config, sdk_client)
    if shutdown_date is None:
        return None
    hint = "Set TURNTAPE_LLM_MODEL to a current model"
    if config.model != (default_model := DEFAULT_LLM_MODELS[config.provider]):
        hint += f", such as {default_model}"
    if shutdown_date <= get_today():
        raise TurntapeError(f"the model's shutdown date was {shutdown_date}. {hint}.")
    return f"the model shuts down on {shutdown_date}. {hint}."


async def _fetch_shutdown_date(config: ProviderConfig, sdk_client: Any) -> date | None:
    """Return None if no date is announced, or if the server has no usable models endpoint."""
    model = None
    if config.provider == "openai":  # More compatible servers list their models than serve them by id.
        with suppress(Exception):
            page = await sdk_client.models.list()
            model = next((listed for listed in page.data if listed.id == config.model), None)
    with suppress(Exception):
        model = model or await sdk_client.models.retrieve(config.model)
        value = model.retires_at if config.provider == "anthropic" else model.shutdown_date
        return datetime.fromisoformat(str(value)).date()
    return None
