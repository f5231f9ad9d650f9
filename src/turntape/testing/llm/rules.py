"""The vendors' models and errors, and the parameters that each model rejects.

The tables are independent of `turntape.core.llm_models`, so that the tests can find a mistake there.
"""

import re
from dataclasses import dataclass
from typing import Any, Protocol

Json = dict[str, Any]

NO_CREDIT_KEY = "loopback-no-credit-0123456789"  # The API key of an account whose balance is empty.

_FROM_LOW = ("low", "medium", "high", "xhigh")
_FROM_NONE = ("none", *_FROM_LOW)


@dataclass(frozen=True)
class ApiError:
    status: int
    body: Json


class VendorRules(Protocol):
    models: tuple[str, ...]
    server_error: ApiError
    no_credit_error: ApiError

    def build_key_error(self, key: str) -> ApiError: ...
    def describe_model(self, model: str) -> Json: ...
    def resolve_model(self, model: str) -> str: ...


@dataclass(frozen=True)
class _OpenAIModel:
    efforts: tuple[str, ...] = ()
    default_effort: str = "none"
    has_chat_api: bool = True
    shutdown_date: str | None = None


# Any other name is a model that has no reasoning parameter.
_OPENAI_MODELS = {
    "gpt-4o": _OpenAIModel(shutdown_date="2027-01-14"),
    "gpt-4o-mini": _OpenAIModel(shutdown_date="2027-01-14"),
    "gpt-4.1": _OpenAIModel(shutdown_date="2027-01-14"),
    "gpt-5.4-mini": _OpenAIModel(_FROM_NONE),
    "gpt-5.5-pro": _OpenAIModel(("medium", "high", "xhigh"), "high", has_chat_api=False),
    "gpt-5.6-luna": _OpenAIModel(_FROM_NONE, "medium"),
    "gpt-5.6-sol": _OpenAIModel(_FROM_NONE, "medium"),
    "gpt-6-luna": _OpenAIModel(_FROM_NONE, "medium"),
    "gpt-6-sol": _OpenAIModel(_FROM_NONE, "medium"),
    "gpt-6-astra": _OpenAIModel(_FROM_LOW, "medium"),
    "gpt-6.1-terra": _OpenAIModel(_FROM_NONE, "medium"),
    "gpt-6.1-sol": _OpenAIModel(_FROM_LOW, "medium"),
    "gpt-6.2-sol": _OpenAIModel(_FROM_LOW, "medium"),
}
# As on Azure, the request names the deployment and the response names the model.
_DEPLOYMENTS = {"small-deployment": "gpt-6-luna", "large-deployment": "gpt-6-astra"}

# The values of `thinking.type` that each Claude 5 model accepts.
_THINKING_TYPES = {
    "claude-haiku-5-5": ("adaptive", "disabled"),
    "claude-sonnet-5-5": ("adaptive", "between_tools"),
    "claude-opus-5-5": ("adaptive",),
}
_RETIREMENT_TIMES = {"claude-sonnet-4-5": "2026-11-30T00:00:00Z"}


def _build_openai_error(
    message: str,
    status: int = 400,
    error_type: str = "invalid_request_error",
    param: str | None = None,
    code: str | None = None,
) -> ApiError:
    return ApiError(status, {"error": {"message": message, "type": error_type, "param": param, "code": code}})


def _build_anthropic_error(
    message: str, status: int = 400, error_type: str = "invalid_request_error"
) -> ApiError:
    return ApiError(status, {"type": "error", "error": {"type": error_type, "message": message}})


class _OpenAIRules:
    models = tuple(_OPENAI_MODELS)
    server_error = _build_openai_error("The server had an error.", 500, "server_error")
    no_credit_error = _build_openai_error(
        "You exceeded your current quota.", 429, "insufficient_quota", code="insufficient_quota"
    )

    def build_key_error(self, key: str) -> ApiError:
        return _build_openai_error(f"Incorrect API key provided: {key}.", 401, code="invalid_api_key")

    def describe_model(self, model: str) -> Json:
        shutdown_date = _find_openai_model(model).shutdown_date
        return {
            "id": model,
            "object": "model",
            "created": 0,
            "owned_by": "system",
            "shutdown_date": shutdown_date,
        }

    def resolve_model(self, model: str) -> str:
        return _DEPLOYMENTS.get(model, model)


class _AnthropicRules:
    models = (*_THINKING_TYPES, *_RETIREMENT_TIMES)
    server_error = _build_anthropic_error("Internal server error", 500, "api_error")
    no_credit_error = _build_anthropic_error("Your credit balance is too low to access the Anthropic API.")

    def build_key_error(self, key: str) -> ApiError:
        return _build_anthropic_error("invalid x-api-key", 401, "authentication_error")

    def describe_model(self, model: str) -> Json:
        retires_at = _RETIREMENT_TIMES.get(model)
        lifecycle = "retired" if retires_at else "active"
        return {"id": model, "type": "model", "lifecycle": lifecycle, "retires_at": retires_at}

    def resolve_model(self, model: str) -> str:
        return model


OPENAI: VendorRules = _OpenAIRules()
ANTHROPIC: VendorRules = _AnthropicRules()


def validate_chat_request(body: Json) -> ApiError | None:
    model = _find_openai_model(body["model"])
    effort = body.get("reasoning_effort")
    if not model.has_chat_api:
        return _build_openai_error("This model is only supported in v1/responses.", 404, param="model")
    if error := _validate_reasoning(body, model, effort, "reasoning_effort"):
        return error
    if model.efforts and "max_tokens" in body:
        return _build_unsupported_parameter_error("max_tokens")
    if body.get("tools") and (effort or model.default_effort) != "none":
        return _build_openai_error(
            f"Function tools with reasoning_effort are not supported for {body['model']} in "
            "/v1/chat/completions. To use function tools, use /v1/responses "
            "or set reasoning_effort to 'none'.",
            param="reasoning_effort",
        )
    return None


def validate_responses_request(body: Json) -> ApiError | None:
    for name in ("messages", "max_tokens", "max_completion_tokens", "reasoning_effort"):
        if name in body:
            return _build_unsupported_parameter_error(name)
    if "include_usage" in body.get("stream_options", {}):
        return _build_unsupported_parameter_error("stream_options.include_usage")
    if any(tool["type"] == "function" and "name" not in tool for tool in body.get("tools", ())):
        return _build_openai_error("Missing required parameter: 'tools[0].name'.", param="tools[0].name")
    effort = body.get("reasoning", {}).get("effort")
    return _validate_reasoning(body, _find_openai_model(body["model"]), effort, "reasoning.effort")


def validate_messages_request(body: Json) -> ApiError | None:
    if "max_tokens" not in body:
        return _build_anthropic_error("max_tokens: Field required")
    if "tool_choice" in body and not body.get("tools"):
        return _build_anthropic_error("tool_choice may only be specified while providing tools.")
    thinking_types = _THINKING_TYPES.get(body["model"])
    thinking_type = body.get("thinking", {}).get("type")
    if thinking_type and thinking_type not in (thinking_types or ("enabled", "disabled")):
        return _build_anthropic_error(f'"thinking.type.{thinking_type}" is not supported for this model.')
    if thinking_types and "temperature" in body:
        return _build_anthropic_error("`temperature` is not supported for this model.")
    return None


def is_reasoning(body: Json) -> bool:
    """Whether the response to this Responses API request starts with a reasoning item."""
    effort = body.get("reasoning", {}).get("effort")
    return (effort or _find_openai_model(body["model"]).default_effort) != "none"


def _find_openai_model(model: str) -> _OpenAIModel:
    name = re.sub(r"^openai/|-\d{4}-\d\d-\d\d$", "", _DEPLOYMENTS.get(model, model))
    return _OPENAI_MODELS.get(name, _OpenAIModel())


def _validate_reasoning(body: Json, model: _OpenAIModel, effort: str | None, param: str) -> ApiError | None:
    if effort and not model.efforts:
        return _build_openai_error(f"Unrecognized request argument supplied: {param}")
    if effort and effort not in model.efforts:
        return _build_openai_error(
            f"Unsupported value: '{param}' does not support '{effort}' with this model. "
            f"Supported values are: {', '.join(map(repr, model.efforts))}.",
            param=param,
            code="unsupported_value",
        )
    if body.get("temperature", 1) != 1 and (effort or model.default_effort) != "none":
        return _build_unsupported_parameter_error("temperature")
    return None


def _build_unsupported_parameter_error(param: str) -> ApiError:
    message = f"Unsupported parameter: '{param}' is not supported with this model."
    return _build_openai_error(message, param=param, code="unsupported_parameter")
