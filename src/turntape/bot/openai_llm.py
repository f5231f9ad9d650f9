"""Builds Pipecat's service for OpenAI and compatible servers."""

from typing import Any

from loguru import logger
from openai import AsyncOpenAI, BadRequestError
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.llm_service import LLMService
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.responses.llm import OpenAIResponsesHttpLLMService

from turntape.bot.fast import compat
from turntape.bot.provider_config import ProviderConfig
from turntape.core.llm_models import (
    REASONING_OFF,
    get_reasoning_hint,
    get_request_profile,
    requires_reasoning_off,
)
from turntape.core.provider_errors import classify_exception
from turntape.core.providers import NO_KEY

# The (base_url, model) pairs that rejected tools until reasoning was turned off.
_reasoning_aliases: set[tuple[str, str]] = set()


class OpenAIChatLLMService(OpenAILLMService):
    """Retries with reasoning off if a model behind an alias rejects tools, and remembers the alias."""

    def __init__(self, *, base_url: str, model: str, **options: Any) -> None:
        super().__init__(base_url=base_url, **options)
        self._alias = (base_url, model)

    def build_chat_completion_params(self, params_from_context: Any) -> dict[str, Any]:
        parameters = super().build_chat_completion_params(params_from_context)
        if self._alias in _reasoning_aliases:
            return parameters | REASONING_OFF.parameters
        return parameters

    async def get_chat_completions(self, context: LLMContext) -> Any:
        is_known_alias = self._alias in _reasoning_aliases
        try:
            return await super().get_chat_completions(context)
        except BadRequestError as error:
            message = classify_exception(error).message
            if hint := get_reasoning_hint(message):
                logger.error(hint)
            if is_known_alias or not requires_reasoning_off(message):
                raise
        _reasoning_aliases.add(self._alias)
        return await self.get_chat_completions(context)


def build_openai_llm(config: ProviderConfig, prompt: str, sdk_client: AsyncOpenAI | None) -> LLMService[Any]:
    profile = get_request_profile(config.provider, config.model, has_tools=True)
    options: dict[str, Any] = {"api_key": config.key or NO_KEY, "base_url": config.base_url}
    settings: dict[str, Any] = {
        "model": config.model,
        "system_instruction": prompt,
        "extra": dict(profile.parameters),
    }
    service: OpenAIChatLLMService | OpenAIResponsesHttpLLMService
    if profile.api == "responses":
        # Over HTTP, since the proxy and most gateways do not relay WebSockets.
        service = OpenAIResponsesHttpLLMService(
            settings=OpenAIResponsesHttpLLMService.Settings(**settings), **options
        )
    else:
        service = OpenAIChatLLMService(
            model=config.model, settings=OpenAILLMService.Settings(**settings), **options
        )
        service.supports_developer_role = not config.has_custom_endpoint  # Many compatible servers reject it.
    if sdk_client:
        compat.set_sdk_client(service, sdk_client)
    return service
