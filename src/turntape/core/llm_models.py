"""The API and the reasoning parameters with which each LLM replies soonest.

The model is identified by its name, whatever the host. Gateways and clouds add a prefix or a suffix, as in
`openai/gpt-6-luna`, `databricks-gpt-6-1-sol` and `us.anthropic.claude-haiku-5-5`. An unknown model gets no
optional parameter, since compatible servers can reject it.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

Api = Literal["chat", "responses", "messages"]

ANTHROPIC_MAX_TOKENS = 4096  # Anthropic requires max_tokens, and every Claude model accepts this value.

# Neither a snapshot's date nor a parameter count, such as 6.7b, is part of a version.
_VERSION = r"(?P<major>\d)(?!\d|(?:\.\d+)?b\b)(?:[.-](?P<minor>\d)(?![\da-z]))?"
_GPT = re.compile(rf"(?<![a-z])gpt-{_VERSION}(?P<suffix>.*)")
_O_SERIES = re.compile(r"(?:^|/)o[134](?P<suffix>-.*)?$")
_CLAUDE = re.compile(rf"claude-(?P<line>[a-z]+)-{_VERSION}")
_NON_REASONING_VARIANTS = {"chat", "search", "audio", "realtime"}
_RESPONSES_ONLY_VARIANTS = {"pro", "codex", "cyber"}

# The other Claude models from version 5 on cannot turn thinking off.
_THINKING_OFF_TYPES = {
    ("haiku", (5, 5)): "disabled",
    ("sonnet", (5, 0)): "disabled",
    ("sonnet", (5, 5)): "between_tools",
    ("opus", (5, 0)): "disabled",
}


@dataclass(frozen=True)
class RequestProfile:
    """The API to call, and the `parameters` to add to the request's body."""

    api: Api
    parameters: dict[str, Any] = field(default_factory=dict)
    accepts_temperature: bool = False


REASONING_OFF = RequestProfile("chat", {"reasoning_effort": "none"}, accepts_temperature=True)


def get_request_profile(provider: str, model: str, *, has_tools: bool) -> RequestProfile:
    """Return the profile with the least reasoning. Every `provider` but Anthropic has OpenAI's API."""
    name = model.lower()
    if provider == "anthropic":
        return RequestProfile("messages", _get_thinking_parameters(name))
    if match := _GPT.search(name):
        return _get_gpt_profile(_parse_version(match), _parse_variants(match), has_tools)
    if match := _O_SERIES.search(name):
        return _build_reasoning_profile("low", use_responses="pro" in _parse_variants(match))
    return RequestProfile("chat")


def requires_reasoning_off(error_message: str) -> bool:
    """Whether Chat Completions rejected the tools because the model reasons by default.

    This is the only way to identify such a model behind an alias, such as an Azure deployment's name.
    """
    return "Function tools with reasoning_effort are not supported" in error_message


def get_reasoning_hint(error_message: str) -> str | None:
    """Return the fix if the model rejected `reasoning_effort="none"`."""
    if "'reasoning_effort' does not support 'none'" not in error_message:
        return None
    return (
        "This model accepts tools only through the Responses API, which is selected by the model's name: "
        "name the deployment after its model, or use a model that can turn reasoning off."
    )


def _get_gpt_profile(version: tuple[int, int], variants: set[str], has_tools: bool) -> RequestProfile:
    if version < (5, 0):
        return RequestProfile("chat", accepts_temperature="search" not in variants)
    if variants & _NON_REASONING_VARIANTS:
        return RequestProfile("chat")
    if "pro" in variants:
        return _build_reasoning_profile("high" if version == (5, 0) else "medium", use_responses=True)
    if variants & _RESPONSES_ONLY_VARIANTS:
        return _build_reasoning_profile("low", use_responses=True)
    if version == (5, 0):
        return _build_reasoning_profile("minimal", use_responses=False)
    if version < (6, 0) or variants & {"luna", "terra"} or (version == (6, 0) and "sol" in variants):
        return REASONING_OFF
    # These reject "none", and Chat Completions rejects tools at any other effort.
    return _build_reasoning_profile("low", use_responses=has_tools)


def _build_reasoning_profile(effort: str, *, use_responses: bool) -> RequestProfile:
    if use_responses:
        # Unlike Chat Completions, this API stores the conversation at the provider by default.
        return RequestProfile("responses", {"reasoning": {"effort": effort}, "store": False})
    return RequestProfile("chat", {"reasoning_effort": effort})


def _get_thinking_parameters(name: str) -> dict[str, Any]:
    match = _CLAUDE.search(name)
    if match is None or _parse_version(match) < (5, 0):
        return {}  # Thinking is off by default.
    if thinking_type := _THINKING_OFF_TYPES.get((match["line"], _parse_version(match))):
        return {"thinking": {"type": thinking_type}}
    return {"output_config": {"effort": "low"}}


def _parse_version(match: re.Match[str]) -> tuple[int, int]:
    return int(match["major"]), int(match["minor"] or 0)


def _parse_variants(match: re.Match[str]) -> set[str]:
    """Return the words after the version, up to the colon that starts a fine-tuned model's own name."""
    suffix = (match["suffix"] or "").partition(":")[0]
    return set(re.findall(r"[a-z]+", suffix))
