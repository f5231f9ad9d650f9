"""Features that Pipecat added or rewrote after 1.15. A test skips where its feature is absent."""

import asyncio
import inspect
import time
from contextlib import closing

import pytest
from aiohttp import web
from pipecat.frames import frames
from pipecat.pipeline.llm_switcher import LLMSwitcher
from pipecat.pipeline.service_switcher import ServiceSwitcherStrategyFailover
from pipecat.services.settings import STTSettings
from pipecat.services.stt_service import STTService
from pipecat.turns.user_turn_strategies import FilterIncompleteUserTurnStrategies
from pytest import approx  # noqa: PT013
from support.pipeline_call import PipelineCall, create_anthropic_llm, create_openai_llm, create_user_params

from turntape.testing import Reply, ToolCall
from turntape.testing.server import ServerThread

pytestmark = pytest.mark.usefixtures("simulated_clock")

QUESTION = "What is your name?"
ANSWER = "I am Tape."
FILLER = "Still looking."
SILENT_MARK = "∅"  # The reply with which the LLM declines to reassure the caller.


def requires_frame(name):
    return pytest.mark.skipif(not hasattr(frames, name), reason=f"this Pipecat has no {name}")


class LateConfirmationStt(STTService):
    """Sends the transcript as soon as the VAD stops, and confirms 0.5 s later that it is complete."""

    def __init__(self, env):
        super().__init__(settings=STTSettings(model="mine", language=None), ttfs_p99_latency=3.0)

    async def run_stt(self, audio):
        yield None

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.VADUserStoppedSpeakingFrame):
            self.create_task(self.transcribe())

    async def transcribe(self):
        await self.push_frame(frames.TranscriptionFrame(QUESTION, "", ""))
        await asyncio.sleep(0.5)
        await self.push_frame(frames.TranscriptionFinalizedFrame())


@requires_frame("TranscriptionFinalizedFrame")
async def test_wait_for_finalization_is_stt_time(rig):
    async with PipelineCall(rig, stt=LateConfirmationStt).call() as call:
        latency_s = await call.ask(QUESTION)
    (turn,) = call.turns
    assert turn.user_speech_text == QUESTION
    assert turn.server_gap_s == approx(latency_s, abs=0.04)
    assert turn.stages.stt_s == approx(0.5, abs=0.1)
    assert turn.stages.turn_decision_s < 0.1
    assert turn.timeline.stt.duration_s > 0.5


def create_call_with_slow_tool(rig, result_ready, *replies):
    """The LLM calls the tool, and then gives one of `replies` for each request."""
    from pipecat.turns.wait_reassurance.llm_extension import WaitReassuranceLLMExtension

    async def look_up_name(params):
        await result_ready.wait()
        await params.result_callback("Tape")

    remaining_replies = [Reply(tools=[ToolCall("look_up_name")]), *replies]

    def set_next_reply(_, frame):
        if isinstance(frame, frames.LLMContextFrame):
            rig.answer("", remaining_replies.pop(0) if remaining_replies else SILENT_MARK)

    call = PipelineCall(rig)
    call.llm.add_event_handler("on_before_process_frame", set_next_reply)
    call.llm.register_function("look_up_name", look_up_name, cancel_on_interruption=False)
    call.llm.add_extension(WaitReassuranceLLMExtension(interval_secs=1.0))
    return call


@requires_frame("UserWaitingFrame")
async def test_reassurance_belongs_to_the_turn_of_its_tool(rig):
    call = create_call_with_slow_tool(rig, result_ready := asyncio.Event(), SILENT_MARK, FILLER, ANSWER)
    async with call.call():
        latency_s = await call.ask(QUESTION)
        result_ready.set()
        await call.wait_for_reply(time.monotonic())
        await call.wait_for_quiet()
    (turn,) = call.turns
    assert (turn.user_speech_text, turn.interrupted) == (QUESTION, False)
    assert turn.llm_response_text == turn.llm_generated_text == f"{FILLER} {ANSWER}"
    assert [(request.outcome, request.estimated) for request in turn.llm_calls] == [("ok", False)] * 4
    assert [(tool.outcome, tool.result) for tool in turn.tool_calls] == [("ok", "Tape")]
    assert turn.server_gap_s == approx(latency_s, abs=0.04)
    assert turn.stages.tools_s > 1.9


@requires_frame("UserWaitingFrame")
async def test_reassurance_after_another_question_is_a_turn_with_no_latency(rig):
    call = create_call_with_slow_tool(rig, asyncio.Event(), FILLER, "You are welcome.", FILLER)
    async with call.call():
        await call.wait_for_reply(call.say(QUESTION))
        await call.wait_for_quiet(0)
        latency_s = await call.ask(rig.speech("Thank you."))
        await call.wait_for_reply(time.monotonic())
        await call.wait_for_quiet()
    assert [(turn.user_speech_text, turn.llm_response_text) for turn in call.turns] == [
        (QUESTION, FILLER),
        ("Thank you.", "You are welcome."),
        (None, FILLER),
    ]
    assert call.turns[1].server_gap_s == approx(latency_s, abs=0.04)
    assert call.turns[2].latency_missing_reason == "bot_spoke_first"


async def test_turn_completion_marker_is_not_generated_text(rig):
    def create_filtering_params():
        params = create_user_params()
        stop = params.user_turn_strategies.stop
        params.user_turn_strategies = FilterIncompleteUserTurnStrategies(stop=stop)
        return params

    rig.answer("name", f"● {ANSWER}")
    async with PipelineCall(rig, user=create_filtering_params).call() as call:
        await call.ask(QUESTION)
    (turn,) = call.turns
    assert turn.llm_response_text == turn.llm_generated_text == ANSWER


@pytest.fixture
def unauthorized_url():
    async def reject_request(request):
        await asyncio.sleep(0.2)
        return web.json_response({"error": {"code": "invalid_api_key"}}, status=401)

    with closing(ServerThread()) as servers:
        yield f"http://{servers.serve([web.post('/chat/completions', reject_request)])}"


@pytest.mark.skipif(
    "retry_on_failover" not in inspect.signature(LLMSwitcher).parameters,
    reason="this Pipecat does not retry after failover",
)
async def test_retry_after_failover_answers_the_same_turn(rig, unauthorized_url):
    def add_backup_llm(stages):
        microphone, stt, user, llm, *output = stages
        llms = [llm, create_anthropic_llm(rig.env)]
        switcher = LLMSwitcher(llms, ServiceSwitcherStrategyFailover, retry_on_failover=True)
        return [microphone, stt, user, switcher, *output]

    rig.answer("name", ANSWER)
    rig.set(llm_s=0.3)
    call = PipelineCall(
        rig,
        llm=lambda env: create_openai_llm(env | {"OPENAI_BASE_URL": unauthorized_url}),
        arrange=add_backup_llm,
    )
    async with call.call():
        latency_s = await call.ask(QUESTION)
    (turn,) = call.turns
    assert [(request.provider, request.outcome) for request in turn.llm_calls] == [
        ("openai", "error"),
        ("anthropic", "ok"),
    ]
    assert [error.stage for error in turn.errors] == ["llm"]
    assert (turn.llm_response_text, turn.interrupted) == (ANSWER, False)
    assert turn.server_gap_s == approx(latency_s, abs=0.04)
    assert turn.stages.llm_s > 0.5
    assert turn.llm_calls[1].cost_usd > 0
