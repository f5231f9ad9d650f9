import json

import anthropic
import httpx2
import openai
import pytest

from turntape.core.provider_errors import ErrorKind, ProviderError, classify_error, classify_exception

LOW_BALANCE = "Your credit balance is too low to access the Anthropic API."
SPEND_LIMIT = "You have reached your specified workspace API usage limits."


def build_body(message, **fields):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message, **fields}}


@pytest.mark.parametrize("encode", [dict, json.dumps, lambda body: json.dumps(body).encode()])
@pytest.mark.parametrize(
    ("status", "message", "fields", "expected"),
    [
        (400, LOW_BALANCE, {}, ErrorKind.NO_CREDIT),
        (400, SPEND_LIMIT, {}, ErrorKind.NO_CREDIT),
        (429, "You exceeded your current quota.", {"code": "insufficient_quota"}, ErrorKind.NO_CREDIT),
        (402, "Payment required.", {}, ErrorKind.NO_CREDIT),
        (429, "Rate limit reached.", {"code": "rate_limit_exceeded"}, ErrorKind.RATE_LIMIT),
        (400, "max_tokens: Field required", {"code": ["not", "text"]}, ErrorKind.INVALID_REQUEST),
        (401, "invalid x-api-key", {}, ErrorKind.AUTHENTICATION),
        (403, "Forbidden.", {}, ErrorKind.AUTHORIZATION),
        (404, "model: claude-2", {}, ErrorKind.NOT_FOUND),
        (529, "Overloaded", {}, ErrorKind.SERVER),
    ],
)
def test_error_kind_depends_on_status_and_body(status, message, fields, expected, encode):
    body = encode(build_body(message, **fields))
    assert classify_error(status, body) == ProviderError(expected, status, message)


@pytest.mark.parametrize(
    ("body", "expected"),
    [(None, ""), (b"<h1>\xff</h1>", "<h1>\ufffd</h1>"), ({"error": "busy"}, "busy"), ("[1]", "[1]")],
)
def test_nonstandard_body_is_classified_by_status(body, expected):
    assert classify_error(502, body) == ProviderError(ErrorKind.SERVER, 502, expected)


@pytest.mark.parametrize("sdk_class", [openai.OpenAI, anthropic.Anthropic])
def test_sdk_exception_is_classified(sdk_class):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(400, json=build_body(LOW_BALANCE)))
    sdk = sdk_class(
        api_key="key", base_url="http://127.0.0.1", http_client=httpx2.Client(transport=transport)
    )
    with sdk, pytest.raises((openai.APIError, anthropic.APIError)) as raised:
        sdk.models.list()
    assert classify_exception(raised.value) == ProviderError(ErrorKind.NO_CREDIT, 400, LOW_BALANCE)


def test_exception_without_response_has_no_status():
    assert classify_exception(ConnectionError("refused")) == ProviderError(ErrorKind.UNKNOWN, None, "")
