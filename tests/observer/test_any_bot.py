"""Recording bots that were not written for turntape."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
import soundfile
from aiohttp import web
from opentelemetry import trace
from pipecat.frames.frames import LLMMessagesAppendFrame, MetricsFrame
from pipecat.pipeline.parallel_pipeline import ParallelPipeline
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.filters.identity_filter import IdentityFilter
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner
from sqlalchemy import func, select
from support import realtime
from support.pipeline_call import CollectingSink, PipelineCall, create_anthropic_llm, create_openai_llm
from support.waiting import wait_until

import turntape
from turntape.store.schema import conversation_turn, llm_call
from turntape.testing import BotProcess, Caller, OtlpReceiver, Reply, speak
from turntape.testing.server import ServerThread

QUESTION = "What is your name?"
PIPECAT_INIT_SCRIPT = (
    "import typer; from pipecat.cli.commands.init import init_command; typer.run(init_command)"
)
PIPECAT_INIT_OPTIONS = (
    "--bot-type web --transport smallwebrtc --mode cascade --stt deepgram_stt "
    "--llm openai_llm --tts cartesia_tts --no-deploy-to-cloud --no-context-hub"
)


async def run_text_call(llm, *questions, attach=lambda worker: None):
    """Run a call on a bot with no audio and no transport."""
    user, assistant = LLMContextAggregatorPair(context := LLMContext())
    worker = PipelineWorker(Pipeline([user, llm, assistant]))
    attach(worker)
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    for turn_count, question in enumerate(questions, 1):
        await worker.queue_frame(
            LLMMessagesAppendFrame([{"role": "user", "content": question}], run_llm=True)
        )
        await wait_until(lambda expected=2 * turn_count: len(context.messages) == expected)
    await worker.stop_when_done()
    await running
    await asyncio.to_thread(turntape.drain)


def read_turn_rows(store):
    with store.read() as connection:
        return connection.execute(select(conversation_turn).order_by("turn_number")).all()


@pytest.mark.realtime
async def test_turntape_run_records_generated_bot(rig, store, project, repo):
    subprocess.run(
        [sys.executable, "-c", PIPECAT_INIT_SCRIPT, "generated", *PIPECAT_INIT_OPTIONS.split()],
        check=True,
        capture_output=True,
    )
    arguments = (
        repo / "tests/support/redirected.py",
        "-m",
        "turntape",
        "run",
        project / "generated/server/bot.py",
    )
    with OtlpReceiver() as otlp, BotProcess(*arguments, env=rig.env | otlp.langfuse_env) as bot:
        async with Caller(bot.url) as caller:
            await caller.listen()
            exchange = await caller.ask(speak(QUESTION))
            await wait_until(lambda: len(read_turn_rows(store)) == 2)
        bot.wait_for_output("ended (hangup)")
    greeting, turn = read_turn_rows(store)
    assert (greeting.latency_missing_reason, turn.user_speech_text) == ("bot_spoke_first", QUESTION)
    # The server's jitter buffer is included. The caller's, which is as long, cannot be measured.
    assert turn.network_s == pytest.approx(0.08, abs=0.03)
    assert turn.voice_to_voice_response_time == pytest.approx(exchange.latency_s - 0.1, abs=0.1)
    assert soundfile.info(next(store.data_dir.glob("*.wav"))).channels == 2
    assert {span.trace_id for span in otlp.spans} == {greeting.trace_id, turn.trace_id}


@pytest.mark.parametrize("name", ["console", "sqlite", "wav", "otel", "jsonl", "custom"])
@pytest.mark.usefixtures("simulated_clock")
async def test_drop_in_file_writes_only_its_output(rig, store, repo, setenv, capsys, name):
    setenv(PIPECAT_SETUP_FILES=str(repo / "observers" / f"{name}.py"))
    with OtlpReceiver() as otlp:
        setenv(otlp.langfuse_env)
        async with PipelineCall(rig).call(sinks=()) as call:
            await call.ask(QUESTION)
    stdout = capsys.readouterr().out
    has_output = {
        "console": QUESTION in stdout,
        "custom": ": quick" in stdout or ": slow" in stdout,
        "otel": bool(otlp.spans),
        **{suffix: any(store.data_dir.glob(f"*.{suffix}")) for suffix in ("db", "wav", "jsonl")},
    }
    expected_outputs = {"db", "wav"} if name == "sqlite" else {name}
    assert {output for output in has_output if has_output[output]} == expected_outputs
    if name == "jsonl":
        turn, call_summary = map(json.loads, next(store.data_dir.glob("*.jsonl")).read_text().splitlines())
        assert (turn["user_speech_text"], turn["llm_calls"][0]["outcome"], call_summary["turn_count"]) == (
            QUESTION,
            "ok",
            1,
        )


@pytest.mark.usefixtures("simulated_clock")
async def test_second_attach_shares_recording_without_changing_pipeline(rig, store):
    call = PipelineCall(rig)
    call.worker.params.enable_metrics = call.worker.params.enable_usage_metrics = False
    processors = repr([stage.processors for stage in call.worker.pipeline.processors])
    pushed_frame_types = []
    call.speaker.add_event_handler(
        "on_after_push_frame", lambda _, frame: pushed_frame_types.append(type(frame))
    )
    first_recording = turntape.attach(call.worker, sinks=["store", call.heard], tags=["a"])
    async with call.call(tags="b"):
        await call.ask(QUESTION)
    assert call.recording is first_recording
    assert repr([stage.processors for stage in call.worker.pipeline.processors]) == processors
    assert MetricsFrame not in pushed_frame_types  # Pipecat's metrics are off, stay off, and are not needed.
    (turn,) = call.turns
    assert (len(read_turn_rows(store)), turn.call.tags, turn.cost_estimated) == (1, ("a", "b"), False)
    assert min(turn.input_tokens, turn.stt_audio_s, turn.tts_characters) > 0


@pytest.mark.usefixtures("simulated_clock")
async def test_pipecat_tracing_and_metrics_cause_no_duplicates(rig, store, setenv):
    call = PipelineCall(rig, worker={"enable_tracing": True})
    call.worker.params.enable_metrics = call.worker.params.enable_usage_metrics = True
    provider = trace.get_tracer_provider()
    with OtlpReceiver() as otlp:
        setenv(otlp.langfuse_env)
        async with call.call(sinks=("store", "otel")):
            await call.ask(QUESTION)
    assert trace.get_tracer_provider() is provider
    assert sum("langfuse.observation.usage_details" in span.attributes for span in otlp.spans) == 1
    with store.read() as connection:
        assert connection.scalar(select(func.count()).select_from(llm_call)) == len(rig.requests("llm")) == 1


@pytest.mark.usefixtures("simulated_clock")
async def test_parallel_pipelines(rig):
    def add_parallel_branches(stages):
        microphone, stt, user, llm, tts, speaker, assistant = stages
        return [
            microphone,
            ParallelPipeline([stt], [IdentityFilter()]),
            user,
            ParallelPipeline([llm, tts]),
            speaker,
            assistant,
        ]

    async with PipelineCall(rig, arrange=add_parallel_branches).call() as call:
        latency_s = await call.ask(QUESTION)
    (turn,) = call.turns
    assert (turn.user_speech_text, turn.llm_response_text, len(turn.llm_calls)) == (
        QUESTION,
        "Sure thing.",
        1,
    )
    assert turn.server_gap_s == pytest.approx(latency_s, abs=0.04)


async def look_up_name(params: FunctionCallParams):
    """Find the bot's name."""
    await params.result_callback("Tape")


@pytest.mark.usefixtures("simulated_clock")
async def test_speech_to_speech_model(rig):
    servers = ServerThread()
    url = f"ws://{servers.serve([web.get('/', realtime.handle_realtime_session)])}/"

    def create_llm(env):
        settings = OpenAIRealtimeLLMService.Settings(model="gpt-realtime")
        return OpenAIRealtimeLLMService(api_key="none", base_url=url, settings=settings)

    call = PipelineCall(
        rig,
        stt=None,
        llm=create_llm,
        tts=None,
        user=LLMUserAggregatorParams,
        tools=[look_up_name],
        audio_in_sample_rate=24000,
    )
    call.llm._context = call.context  # As after its greeting.
    call.llm.register_function("look_up_name", look_up_name)
    try:
        async with call.call():
            latency_s = await call.ask(QUESTION)
    finally:
        servers.close()
    (turn,) = call.turns
    assert (turn.user_speech_text, turn.llm_response_text) == (realtime.QUESTION, realtime.ANSWER)
    assert (turn.latency_source, turn.server_gap_s) == ("audio", pytest.approx(latency_s, abs=0.04))
    assert turn.stages.llm_s > 0.29
    assert [request.usage.output_audio_tokens for request in turn.llm_calls] == [30, 30]
    assert (turn.tool_calls[0].result, turn.cost_estimated, turn.interrupted) == ("Tape", False, False)
    assert turn.cost_usd == turn.llm_cost_usd > 0


@pytest.mark.usefixtures("simulated_clock")
async def test_bot_without_audio(rig, store):
    rig.answer("", Reply("Sure thing.", cached_tokens=4))
    sink = CollectingSink()
    await run_text_call(
        create_anthropic_llm(rig.env),
        "Hi",
        "Bye",
        attach=lambda worker: turntape.attach(worker, ["store", "wav", sink]),
    )
    assert [
        (row.user_speech_text, row.llm_response_text, row.latency_missing_reason)
        for row in read_turn_rows(store)
    ] == [
        ("Hi", "Sure thing.", "no_audio"),
        ("Bye", "Sure thing.", "no_audio"),
    ]
    assert (sink.calls[-1].end_reason, list(store.data_dir.glob("*.wav"))) == ("ended", [])
    usage = sink.turns[0].llm_calls[0].usage
    assert usage.input_tokens > usage.cached_tokens == 4


@pytest.mark.usefixtures("simulated_clock")
async def test_unsafe_or_reused_session_id_is_rewritten(rig, store):
    for question in ("First", "Second"):
        await run_text_call(
            create_openai_llm(rig.env),
            question,
            attach=lambda worker: turntape.attach(worker, ["store"], "../room 1"),
        )
    session_ids = {row.user_speech_text: row.session_id for row in read_turn_rows(store)}
    assert session_ids["First"] == "_._room_1"
    assert session_ids["Second"].startswith("_._room_1-")


@pytest.mark.usefixtures("simulated_clock")
async def test_documented_sink_loads_as_object_path_or_entry_point(rig, repo, project, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (repo / "docs/recording.md").read_text(), re.S)
    _, sink_source, attach_source = blocks
    (project / "call_log.py").write_text(sink_source)
    (project / "call_log-1.dist-info").mkdir()
    (project / "call_log-1.dist-info/METADATA").write_text("Name: call_log\nVersion: 1\n")
    (project / "call_log-1.dist-info/entry_points.txt").write_text(
        "[turntape.sinks]\ncall-log = call_log:CallLog\n"
    )
    monkeypatch.syspath_prepend(project)
    await run_text_call(
        create_openai_llm(rig.env), "By object", attach=lambda worker: exec(attach_source, {"worker": worker})
    )
    for name in ("call_log:CallLog", "call-log"):
        monkeypatch.setenv("TURNTAPE_SINKS", name)
        await run_text_call(
            create_openai_llm(rig.env), f"By {name}", attach=lambda worker: turntape.attach(worker, sinks=[])
        )
    assert re.findall(r"By \S+", (project / "calls.log").read_text()) == [
        "By object",
        "By call_log:CallLog",
        "By call-log",
    ]


@pytest.mark.usefixtures("simulated_clock")
async def test_unknown_sink_fails_prepare_but_not_call(rig, store, caplog):
    with pytest.raises(turntape.TurntapeError, match="no sink named 'sqlit'"):
        turntape.prepare(["sqlit"])
    await run_text_call(
        create_openai_llm(rig.env),
        "Hi",
        attach=lambda worker: turntape.attach(worker, ["sqlit", CollectingSink, "store"]),
    )
    assert len(read_turn_rows(store)) == 1
    assert "no sink named 'sqlit'" in caplog.text
    assert "is not a sink" in caplog.text


def test_import_loads_neither_pipecat_nor_sqlalchemy():
    script = "import sys, turntape; turntape.Turn, turntape.Sink; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pipecat", "sqlalchemy"} & set(module_names)
