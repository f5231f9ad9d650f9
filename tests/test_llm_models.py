import typing

import pytest
from anthropic.resources.messages.messages import DEPRECATED_MODELS
from anthropic.types import Model
from openai.types import ChatModel

from turntape.core.llm_models import get_request_profile
from turntape.core.messages import Usage
from turntape.core.providers import DEFAULT_LLM_MODELS
from turntape.turns.prices import BUILT_IN_PRICES


@pytest.mark.parametrize(
    ("model", "expected_api", "expected_effort"),
    [
        ("GPT-6-Luna", "chat", "none"),
        ("gpt-6-luna-2026-09-22", "chat", "none"),
        ("gpt-6-sol", "chat", "none"),
        ("us.openai.gpt-6.1-terra", "chat", "none"),
        ("databricks-gpt-5-6-sol", "chat", "none"),
        ("ft:gpt-5.4-mini:acme:pro-support:abc", "chat", "none"),
        ("gpt-5.5-2026-04-23", "chat", "none"),
        ("gpt-5-2025-08-07", "chat", "minimal"),
        ("openai/o4-mini", "chat", "low"),
        ("prod-gpt-6-1-sol", "responses", "low"),
        ("gpt-6.2-sol-healthcare", "responses", "low"),
        ("gpt-6.3-astra", "responses", "low"),
        ("gpt-7", "responses", "low"),
        ("gpt-5-pro-2025-10-06", "responses", "high"),
        ("gpt-5.1-codex-max", "responses", "low"),
        ("gpt-5.3-chat-latest", "chat", None),
        ("gpt-4o-2024-08-06", "chat", None),
        ("gpt-35-turbo", "chat", None),
        ("openai/gpt-oss-120b", "chat", None),
        ("cerebras-gpt-6.7b", "chat", None),
        ("gemini-3-pro", "chat", None),
        ("anthropic/claude-opus-5-5", "chat", None),
    ],
)
def test_openai_profile_follows_the_model_name(model, expected_api, expected_effort):
    profile = get_request_profile("openai", model, has_tools=True)
    effort = profile.parameters.get("reasoning_effort") or profile.parameters.get("reasoning", {}).get(
        "effort"
    )
    assert (profile.api, effort) == (expected_api, expected_effort)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("us.anthropic.claude-haiku-5-5", {"thinking": {"type": "disabled"}}),
        ("anthropic/claude-sonnet-5.5", {"thinking": {"type": "between_tools"}}),
        ("claude-sonnet-5-20260630", {"thinking": {"type": "disabled"}}),
        ("claude-fable-5-1", {"output_config": {"effort": "low"}}),
        ("claude-haiku-4-5-20251001", {}),
        ("claude-3-5-haiku-latest", {}),
        ("glm-5", {}),
    ],
)
def test_anthropic_profile_follows_the_model_name(model, expected):
    assert get_request_profile("anthropic", model, has_tools=True).parameters == expected


def test_default_models_are_known_to_the_sdks():
    assert DEFAULT_LLM_MODELS["openai"] in typing.get_args(ChatModel)
    assert DEFAULT_LLM_MODELS["anthropic"] in typing.get_args(typing.get_args(Model)[0])
    assert DEFAULT_LLM_MODELS["anthropic"] not in DEPRECATED_MODELS


@pytest.mark.parametrize(("provider", "model"), DEFAULT_LLM_MODELS.items())
def test_default_model_is_priced(provider, model):
    assert BUILT_IN_PRICES.calculate_llm_cost(provider, model, Usage(1000, 1000)) > 0
