"""The loopback OpenAI and Anthropic APIs, through the vendors' SDKs."""

import json
import time

import anthropic
import openai
import pytest

from turntape.testing import Reply, Rig, ToolCall

ROLL = Reply("One moment.", [ToolCall("roll", {"sides": 6}), ToolCall("toss")], cached_tokens=1024)
FUNCTION_TOOL = {"type": "function", "function": {"name": "roll"}}


@pytest.fixture
def rig(rig):
    rig.set(llm_s=0, tokens_per_s=1000)
    rig.answer("ROLL", ROLL, "You got four.")
    return rig


def create_chat_client(rig, **options):
    client = openai.OpenAI(
        api_key="sk-mine",
        base_url=rig.env["OPENAI_BASE_URL"],
        max_retries=0,
        _strict_response_validation=True,
        **options,
    )
    return client.chat.completions


def create_user_message(text):
    return {"role": "user", "content": text}


def request_reply(rig, *messages, **options):
    return (
        create_chat_client(rig, **options)
        .create(model="gpt-4o", messages=messages)
        .choices[0]
        .message.content
    )


@pytest.mark.parametrize("streamed", [True, False])
def test_openai_calls_tools_then_answers(rig, streamed):
    request = {"model": "gpt-4o", "messages": [create_user_message("Please roll.")]}
    if streamed:
        with create_chat_client(rig).stream(**request, stream_options={"include_usage": True}) as stream:
            completion = stream.get_final_completion()
    else:
        completion = create_chat_client(rig).create(**request)
    (choice,) = completion.choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert (choice.message.content, choice.finish_reason) == ("One moment.", "tool_calls")
    assert calls == [("roll", {"sides": 6}), ("toss", {})]
    assert completion.usage.prompt_tokens > completion.usage.prompt_tokens_details.cached_tokens == 1024
    tool_messages = [
        {"role": "assistant", "content": None},
        {"role": "tool", "content": "4", "tool_call_id": "a"},
    ]
    assert request_reply(rig, create_user_message("Please roll."), *tool_messages) == "You got four."


@pytest.mark.parametrize("streamed", [True, False])
def test_anthropic_calls_tools_then_answers(rig, streamed):
    url = rig.env["ANTHROPIC_BASE_URL"]
    client = anthropic.Anthropic(api_key="key", base_url=url, _strict_response_validation=True).messages

    def complete(*messages):
        request = {"model": "claude-haiku-4-5", "max_tokens": 100, "messages": messages}
        if not streamed:
            return client.create(**request)
        with client.stream(**request) as stream:
            return stream.get_final_message()

    message = complete(create_user_message("Please roll."))
    text, *calls = message.content
    assert (text.text, message.stop_reason) == ("One moment.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("roll", {"sides": 6}), ("toss", {})]
    assert message.usage.input_tokens < message.usage.cache_read_input_tokens == 1024
    result = create_user_message([{"type": "tool_result", "tool_use_id": calls[0].id, "content": "4"}])
    answer = complete(
        create_user_message("Please roll."), {"role": "assistant", "content": "One moment."}, result
    )
    assert answer.content[0].text == "You got four."


def test_greeting_precedes_reply_rules(rig):
    prompt = {"role": "system", "content": 'Open with exactly "Ahoy!"'}
    greeting = {"role": "assistant", "content": "Ahoy!"}
    assert request_reply(rig, prompt) == "Ahoy!"
    assert request_reply(rig, prompt, greeting, create_user_message("Hi")) == "Sure, I can help with that."
    rig.answer("", "Pardon?")
    assert [request_reply(rig, prompt, greeting, create_user_message(text)) for text in ("Hi", "Roll")] == [
        "Pardon?",
        "One moment.",
    ]


def test_failure_modes_raise_sdk_errors(rig):
    for fault, error in [
        ("refuse", openai.AuthenticationError),
        ("error", openai.InternalServerError),
        ("drop", openai.APIConnectionError),
        ("hang", openai.APITimeoutError),
    ]:
        rig.fail("llm", fault)
        with pytest.raises(error):
            request_reply(rig, create_user_message("Hi"), timeout=0.5 if fault == "hang" else 30)
    rig.heal()
    assert request_reply(rig, create_user_message("Hi"))
    with pytest.raises(ValueError, match="Give one of"):
        rig.fail("llm", "explode")


def test_child_process_rig_samples_same_delays():
    def sample_delays(**options):
        with Rig(llm_s=(0.02, 0.06), **options) as rig:
            start_time = time.monotonic()
            for _ in range(3):
                request_reply(rig, create_user_message("Hi"))
            delays_s = [request.delay_s for request in rig.requests("llm")]
            assert time.monotonic() - start_time > sum(delays_s)
            assert rig.requests("llm")[0].headers["authorization"] == "Bearer sk-mine"
            return delays_s

    assert sample_delays(seed=1, process=True) == sample_delays(seed=1) != sample_delays(seed=2)


@pytest.mark.parametrize(
    ("model", "parameters", "expected"),
    [
        ("gpt-6-luna", {"tools": [FUNCTION_TOOL]}, "Function tools with reasoning_effort"),
        ("gpt-6-astra", {"tools": [FUNCTION_TOOL], "reasoning_effort": "low"}, "Function tools"),
        ("gpt-6-astra", {"reasoning_effort": "none"}, "does not support 'none'"),
        ("gpt-4o", {"reasoning_effort": "none"}, "Unrecognized request argument"),
        ("gpt-6-luna", {"temperature": 0}, "'temperature' is not supported"),
        ("gpt-6-luna", {"max_tokens": 9}, "'max_tokens' is not supported"),
    ],
)
def test_chat_completions_rejects_unsupported_parameters(rig, model, parameters, expected):
    with pytest.raises(openai.BadRequestError, match=expected):
        create_chat_client(rig).create(model=model, messages=[create_user_message("Hi")], **parameters)


def test_responses_stream_is_valid_for_the_sdk(rig):
    sdk = openai.OpenAI(api_key="key", base_url=rig.env["OPENAI_BASE_URL"], _strict_response_validation=True)
    with sdk, sdk.responses.stream(model="gpt-6-astra", input="Please roll.") as stream:
        response = stream.get_final_response()
    assert [item.type for item in response.output] == [
        "reasoning",
        "message",
        "function_call",
        "function_call",
    ]
    assert (response.output_text, response.output[2].arguments) == ("One moment.", '{"sides": 6}')
