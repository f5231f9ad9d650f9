"""The bots' LLM services in a text-only pipeline, against loopback servers that validate each request."""

import asyncio
import json

import pytest
from pipecat.frames.frames import LLMMessagesAppendFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.workers.runner import WorkerRunner
from support.serving import TurnCollector
from support.waiting import wait_until

import turntape
from turntape.bot import Providers, roll_dice
from turntape.testing import Reply, ToolCall

FINAL_TEXT = "Two fine numbers."
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"


@pytest.fixture
def rig(rig, setenv):
    rig.set(llm_s=0, tokens_per_s=10_000)
    setenv(rig.env)
    rolls = [ToolCall("roll_dice", {"sides": 6}), ToolCall("roll_dice", {"sides": 20})]
    rig.answer("roll", Reply(tools=rolls), FINAL_TEXT)
    rig.answer("talk", FINAL_TEXT)
    return rig


async def run_turn(text, context):
    """Send `text` as the user's message. Returns the pipeline's errors and the recorded LLM calls."""
    user, assistant = LLMContextAggregatorPair(context)
    worker = PipelineWorker(Pipeline([user, Providers().build_llm(), assistant]), enable_rtvi=False)
    errors = []
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame.error))
    sink = TurnCollector()
    recording = turntape.attach(worker, sinks=[sink])
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    runner_task = asyncio.create_task(runner.run())
    await worker.queue_frame(LLMMessagesAppendFrame([{"role": "user", "content": text}], run_llm=True))
    try:
        await wait_until(lambda: errors or FINAL_TEXT in str(context.messages))
    finally:
        await worker.cancel()
        await runner_task
    await recording.wait_closed()
    return errors, [call for turn in sink.turns for call in turn.llm_calls]


def get_rolled_sides(context):
    results = [
        message for message in context.messages if isinstance(message, dict) and message["role"] == "tool"
    ]
    return sorted(json.loads(result["content"])["sides"] for result in results)


@pytest.mark.parametrize(
    ("model", "expected_path", "expected_reasoning"),
    [
        (None, CHAT, "none"),
        ("gpt-6-luna", CHAT, "none"),
        ("openai/gpt-6-luna", CHAT, "none"),
        ("gpt-5.6-sol-2026-07-09", CHAT, "none"),
        ("small-deployment", CHAT, "none"),
        ("gpt-4.1", CHAT, None),
        ("gpt-6-astra", RESPONSES, {"effort": "low"}),
        ("openai/gpt-6.1-sol", RESPONSES, {"effort": "low"}),
        ("gpt-5.5-pro", RESPONSES, {"effort": "medium"}),
    ],
)
async def test_openai_model_runs_tools_with_minimum_reasoning(
    rig, monkeypatch, model, expected_path, expected_reasoning
):
    if model:
        monkeypatch.setenv("TURNTAPE_LLM_MODEL", model)
    context = LLMContext(tools=[roll_dice])
    errors, calls = await run_turn("Please roll two dice.", context)

    assert errors == []
    assert get_rolled_sides(context) == [6, 20]
    request = rig.requests("llm")[-1]
    assert request.path == expected_path
    assert request.body.get("reasoning_effort", request.body.get("reasoning")) == expected_reasoning
    assert [call.outcome for call in calls] == ["ok", "ok"]
    assert all(call.cost_usd > 0 and call.response_model and not call.estimated for call in calls)


async def test_compatible_server_gets_no_reasoning_parameter(rig, monkeypatch):
    monkeypatch.setenv("TURNTAPE_LLM_MODEL", "openai/gpt-oss-120b")
    errors, _ = await run_turn("Please roll two dice.", LLMContext(tools=[roll_dice]))
    assert errors == []
    assert "reasoning_effort" not in rig.requests("llm")[-1].body


async def test_deployment_is_rejected_only_once_per_process(rig, monkeypatch):
    monkeypatch.setenv("TURNTAPE_LLM_MODEL", "small-deployment")
    for _ in range(2):
        await run_turn("Let us talk.", LLMContext(tools=[roll_dice]))
    assert [request.body.get("reasoning_effort") for request in rig.requests("llm")] == [None, "none", "none"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (None, {"thinking": {"type": "disabled"}}),
        ("claude-sonnet-5-5", {"thinking": {"type": "between_tools"}}),
        ("claude-opus-5-5", {"output_config": {"effort": "low"}}),
    ],
)
async def test_anthropic_model_rolls_both_dice(rig, monkeypatch, model, expected):
    monkeypatch.setenv("TURNTAPE_LLM", "anthropic")
    if model:
        monkeypatch.setenv("TURNTAPE_LLM_MODEL", model)
    context = LLMContext(tools=[roll_dice])
    errors, calls = await run_turn("Please roll two dice.", context)

    assert errors == []
    assert get_rolled_sides(context) == [6, 20]
    body = rig.requests("llm")[-1].body
    assert {name: body[name] for name in ("thinking", "output_config") if name in body} == expected
    assert [(call.provider, call.cost_usd > 0) for call in calls] == [("anthropic", True)] * 3


async def test_anthropic_request_without_tools_has_no_tool_choice(rig, monkeypatch):
    monkeypatch.setenv("TURNTAPE_LLM", "anthropic")
    errors, _ = await run_turn("Let us talk.", LLMContext())
    assert errors == []
    assert "tool_choice" not in rig.requests("llm")[-1].body
