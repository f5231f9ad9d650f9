"""The requests of chat and replay, for each family of models."""

import pytest

from turntape import client
from turntape.core.errors import TurntapeError
from turntape.core.messages import Message, create_tool_call_block, create_tool_result_block
from turntape.testing import Reply, ToolCall
from turntape.testing.llm import NO_CREDIT_KEY

TOOLS = [{"name": "roll", "description": "Roll a die.", "parameters": {"type": "object", "properties": {}}}]
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"


@pytest.mark.parametrize(
    ("model", "tools", "expected_path"),
    [
        (None, TOOLS, CHAT),
        ("gpt-6-luna", TOOLS, CHAT),
        ("openai/gpt-6.1-terra", TOOLS, CHAT),
        ("small-deployment", TOOLS, CHAT),
        ("gpt-4.1", TOOLS, CHAT),
        ("gpt-6-astra", (), CHAT),
        ("gpt-6-astra", TOOLS, RESPONSES),
        ("gpt-5.5-pro", (), RESPONSES),
        ("claude-haiku-5-5", TOOLS, "/v1/messages"),
        ("claude-opus-5-5", TOOLS, "/v1/messages"),
    ],
)
def test_answer_is_priced_and_recorded_under_its_hash(rig_proxy, session, model, tools, expected_path):
    rig_proxy.rig.answer(session, "unused", Reply("Once more.", [ToolCall("roll", {"sides": 6})]))
    history = [
        Message.of("system", "Be brief."),
        Message.of("user", session),
        Message.of("assistant", "One moment.", [create_tool_call_block("call_1", "roll", {})]),
        Message("tool", (create_tool_result_block("call_1", "4"),)),
    ]
    answer = client.ask(history, model=model, tools=tools, session=session)

    assert "".join(answer) == "Once more."
    assert [call["arguments"] for call in answer.message.tool_calls] == [{"sides": 6}]
    assert rig_proxy.rig.requests("llm")[-1].path == expected_path
    request_count = 2 if model == "small-deployment" else 1
    _, calls = rig_proxy.proxy.wait_for_calls(session, request_count)
    (call,) = [call for call in calls if call.outcome == "ok"]
    assert call.reply_hash == answer.hash
    assert call.cost_usd == answer.cost_usd > 0


def test_responses_request_is_not_stored_by_the_provider(rig_proxy):
    client.ask([Message.of("user", "Hello")], model="gpt-6-astra", tools=TOOLS).wait()
    assert rig_proxy.rig.requests("llm")[-1].body["store"] is False


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_empty_balance_is_named(rig_proxy, monkeypatch, provider):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", NO_CREDIT_KEY)
    with pytest.raises(TurntapeError, match="account is out of credit"):
        client.ask([Message.of("user", "Hello")], provider=provider).wait()


def test_deployment_that_needs_responses_api_gets_a_hint(rig_proxy):
    with pytest.raises(TurntapeError, match="name the deployment after its model"):
        client.ask([Message.of("user", "Hello")], model="large-deployment", tools=TOOLS).wait()
