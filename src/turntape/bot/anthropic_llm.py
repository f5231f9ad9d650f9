"""Builds Pipecat's Anthropic service."""

from typing import Any

from anthropic import AsyncAnthropic
from pipecat.adapters.llm.services.anthropic_adapter import AnthropicLLMAdapter
from pipecat.services.anthropic.llm import AnthropicLLMService
from pipecat.services.llm_service import LLMService

from turntape.bot.provider_config import ProviderConfig
from turntape.core.llm_models import get_request_profile
from turntape.core.providers import NO_KEY


class _SerialToolsAdapter(AnthropicLLMAdapter):
    async def get_llm_invocation_params(self, *arguments: Any, **options: Any) -> Any:
        parameters: dict[str, Any] = dict(await super().get_llm_invocation_params(*arguments, **options))
        if parameters["tools"]:  # The API rejects tool_choice in a request with no tools.
            parameters.setdefault("tool_choice", {"type": "auto", "disable_parallel_tool_use": True})
        return parameters


class AnthropicSerialToolsLLMService(AnthropicLLMService):
    """Requests one tool call per reply, since Pipecat runs only the last `tool_use` block of a reply."""

    adapter_class = _SerialToolsAdapter


def build_anthropic_llm(
    config: ProviderConfig, prompt: str, sdk_client: AsyncAnthropic | None
) -> LLMService[Any]:
    key = config.key or NO_KEY
    profile = get_request_profile(config.provider, config.model, has_tools=True)
    return AnthropicSerialToolsLLMService(
        api_key=key,
        client=sdk_client or AsyncAnthropic(api_key=key, base_url=config.base_url),
        settings=AnthropicLLMService.Settings(
            model=config.model, system_instruction=prompt, extra=dict(profile.parameters)
        ),
    )
