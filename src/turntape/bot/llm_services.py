"""The hosted LLM's service, system prompt and first message, for the bots and for `turntape doctor`."""

from typing import Any

from pipecat.services.llm_service import LLMService

from turntape.bot.provider_config import ProviderConfig
from turntape.bot.settings import DEFAULT_PROMPT, ProviderSettings


def build_llm(config: ProviderConfig, prompt: str, sdk_client: Any = None) -> LLMService[Any]:
    """Import only the SDK that `config` needs. `sdk_client` replaces the service's default client."""
    if config.provider == "anthropic":
        from turntape.bot.anthropic_llm import build_anthropic_llm

        return build_anthropic_llm(config, prompt, sdk_client)
    from turntape.bot.openai_llm import build_openai_llm

    return build_openai_llm(config, prompt, sdk_client)


def build_system_prompt(settings: ProviderSettings) -> str:
    prompt = settings.read_custom_prompt() or DEFAULT_PROMPT
    return f'{prompt}\n\nOpen the call by saying exactly: "{settings.greeting}"'


def build_opening_message() -> Any:
    return {"role": "developer", "content": "The caller has just connected. Open the call."}
