import json
from contextlib import closing
from datetime import date

import pytest
from aiohttp import web
from support.calls import store_call
from support.proxy import SSE_HEADERS, build_chat_events
from typer.testing import CliRunner

from turntape.cli import build_app
from turntape.testing import Rig
from turntape.testing.llm import NO_CREDIT_KEY
from turntape.testing.server import ServerThread


def run_doctor(*arguments):
    return CliRunner().invoke(build_app(["doctor"]), ["doctor", *arguments], catch_exceptions=False)


def get_findings():
    result = run_doctor("--json")
    findings = {
        finding["subject"]: (finding["state"], finding["text"]) for finding in json.loads(result.stdout)
    }
    assert result.exit_code == any(state == "fail" for state, _ in findings.values())
    return findings


def has_failure(findings, subject, *fragments):
    state, text = findings[subject]
    return state == "fail" and all(fragment in text for fragment in fragments)


@pytest.fixture
def rig(configure):
    with Rig() as running:
        configure(running.env)
        yield running


def test_new_project_passes_without_creating_files(project):
    result = run_doctor()
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "No problems found.")
    assert "DEEPGRAM_API_KEY" in result.stdout
    assert [path.name for path in project.iterdir()] == [".env"]


def test_checks_use_configured_models_and_voice(rig, configure, langfuse_server):
    configure(TURNTAPE_STT_MODEL="nova-2", TURNTAPE_LLM_MODEL="gpt-5.4-mini", TURNTAPE_VOICE="my-voice")
    findings = get_findings()

    assert {state for state, _ in findings.values()} <= {"ok", "note"}
    assert rig.requests("stt", "connect")[0].query["model"] == "nova-2"
    assert [request.body["model"] for request in rig.requests("llm")] == ["gpt-5.4-mini", "claude-haiku-5-5"]
    assert rig.requests("tts")[0].body["voice"]["id"] == "my-voice"
    assert findings["Traces"] == ("ok", f"Langfuse at {langfuse_server.url}, project Bistro")


@pytest.mark.parametrize(("llm", "tts"), [("openai", "cartesia"), ("anthropic", "deepgram")])
def test_rejected_key_is_reported_without_its_value(rig, configure, llm, tts):
    configure(TURNTAPE_LLM=llm, TURNTAPE_TTS=tts)
    for stage in ("stt", "llm", "tts"):
        rig.fail(stage, "refuse")
    findings = get_findings()

    for subject, provider in (("Speech to text", "deepgram"), ("Language model", llm), ("Voice", tts)):
        assert has_failure(findings, subject, "refused", f"{provider.upper()}_API_KEY")
    assert "loopback-" not in str(findings)


def test_unknown_model_or_voice_names_its_setting(configure):
    async def reject_model(request):
        return web.json_response({"error": {"message": "No such model for sk-0123456789"}}, status=404)

    async def reject_voice(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.receive()
        await socket.send_json(
            {"type": "error", "done": True, "status_code": 404, "message": "Voice not found"}
        )
        await socket.receive()
        return socket

    with closing(ServerThread()) as server:
        routes = [web.post("/v1/chat/completions", reject_model), web.get("/v1/listen", reject_model)]
        host = server.serve([*routes, web.get("/tts/websocket", reject_voice)], 0)
        configure(OPENAI_BASE_URL=f"http://{host}/v1", OPENAI_API_KEY="sk-0123456789")
        configure(DEEPGRAM_BASE_URL=f"ws://{host}", CARTESIA_BASE_URL=f"ws://{host}")
        findings = get_findings()
    assert has_failure(findings, "Speech to text", "TURNTAPE_STT_MODEL")
    assert has_failure(findings, "Language model", "No such model for [key]", "TURNTAPE_LLM_MODEL")
    assert has_failure(findings, "Voice", "Voice not found", "TURNTAPE_VOICE")


def test_unreachable_server_names_its_url_setting(configure, receiver):
    receiver.close()
    configure(receiver.env, OPENAI_BASE_URL=f"{receiver.url}/v1", TURNTAPE_PROXY_URL=receiver.url)
    findings = get_findings()
    assert has_failure(findings, "Language model", "OPENAI_BASE_URL")
    assert has_failure(findings, "Proxy", "turntape proxy")
    assert has_failure(findings, "Traces", "Cannot reach", receiver.url)


def test_all_failures_are_reported(configure, project):
    (project / "file").touch()
    configure(TURNTAPE_LLM="anthropic", TURNTAPE_DATA_DIR="file/data", LANGFUSE_PUBLIC_KEY="pk-lf-1")
    findings = get_findings()
    assert has_failure(findings, "Language model", "ANTHROPIC_API_KEY")
    assert has_failure(findings, "Data directory", "TURNTAPE_DATA_DIR")
    assert has_failure(findings, "Traces", "LANGFUSE_SECRET_KEY")


def test_invalid_env_file_and_corrupt_database_fail(project):
    (project / "db-and-recordings").mkdir()
    (project / "db-and-recordings" / "conversation_turns.db").write_text("not a database " * 100)
    assert has_failure(get_findings(), "Database", "damaged")
    (project / ".env").write_text("A=1\nOPENAI_API_KEY sk-1\n")
    assert has_failure(get_findings(), "Settings", "line 2")


def test_undelivered_turns_are_counted(any_store, langfuse_server, configure):
    store_call(any_store, wav=False)
    findings = get_findings()
    assert findings["Database"][1].endswith("with 1 call")
    assert "not there: 5. Send them with `turntape export --to langfuse`" in findings["Traces"][1]

    configure(LANGFUSE_SECRET_KEY="sk-lf-wrong")
    assert has_failure(get_findings(), "Traces", "refused the key", "region")


def test_backend_checks_send_no_spans(configure, backend_variables, receiver, coval):
    for variables in backend_variables.values():
        configure(variables)
    configure(TURNTAPE_TRACES=",".join([*backend_variables, "coval"]))
    assert run_doctor().exit_code == 0
    assert (len(receiver.requests), len(coval.requests), receiver.spans) == (5, 1, [])

    receiver.status = coval.status = 401
    report = run_doctor().stdout
    assert all(f"Check {name}" in report for name in ("DD_API_KEY", "WANDB_API_KEY", "COVAL_API_KEY"))
    assert "6 of " in report


@pytest.mark.parametrize("model", ["gpt-6-luna", "gpt-6-astra", "claude-haiku-5-5"])
def test_llm_request_has_the_bots_prompt_and_tools(rig, configure, model):
    provider = "anthropic" if model.startswith("claude") else "openai"
    configure(TURNTAPE_LLM=provider, TURNTAPE_LLM_MODEL=model, TURNTAPE_PROMPT="Be a pirate.")
    assert get_findings()["Language model"][0] == "ok"
    body = rig.requests("llm")[0].body
    assert "roll_dice" in json.dumps(body["tools"])
    assert "Be a pirate." in json.dumps(body)


def test_deployment_that_rejects_tools_fails(rig, configure):
    configure(TURNTAPE_LLM_MODEL="large-deployment")
    assert has_failure(get_findings(), "Language model", "'none'", "name the deployment after its model")


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_empty_balance_points_to_billing(rig, configure, provider):
    configure({f"{provider.upper()}_API_KEY": NO_CREDIT_KEY}, TURNTAPE_LLM=provider)
    state, text = get_findings()["Language model"]
    assert state == "fail"
    assert "out of credit" in text
    assert "TURNTAPE_LLM_MODEL" not in text


@pytest.mark.parametrize(
    ("provider", "model", "shutdown_date", "today", "expected_state"),
    [
        ("openai", "gpt-4o", "2027-01-14", "2027-01-13", "note"),
        ("openai", "gpt-4o", "2027-01-14", "2027-01-14", "fail"),
        ("openai", "gpt-4o-2024-08-06", "2027-01-14", "2027-02-01", "fail"),
        ("anthropic", "claude-sonnet-4-5", "2026-11-30", "2026-12-01", "fail"),
    ],
)
def test_shutdown_date_is_reported(
    rig, configure, monkeypatch, provider, model, shutdown_date, today, expected_state
):
    monkeypatch.setattr("turntape.doctor.llm.get_today", lambda: date.fromisoformat(today))
    configure(TURNTAPE_LLM=provider, TURNTAPE_LLM_MODEL=model)
    state, text = get_findings()["Language model"]
    assert state == expected_state
    assert shutdown_date in text
    assert "TURNTAPE_LLM_MODEL" in text


@pytest.mark.parametrize(
    "models_body", [None, "<html>", "[]", '{"data": [{"id": "local", "shutdown_date": "soon"}]}']
)
def test_missing_or_malformed_models_endpoint_passes(configure, models_body):
    async def get_models(_):
        return web.Response(
            text=models_body, content_type="application/json", status=200 if models_body else 404
        )

    async def complete(_):
        return web.Response(body=b"".join(build_chat_events("Hello", end=False)), headers=SSE_HEADERS)

    with closing(ServerThread()) as server:
        host = server.serve([web.post("/chat/completions", complete), web.get("/models", get_models)])
        configure(OPENAI_BASE_URL=f"http://{host}", TURNTAPE_LLM_MODEL="local")
        assert get_findings()["Language model"][0] == "ok"


def test_model_removed_after_shutdown_fails_with_its_date(configure):
    async def get_models(_):
        return web.json_response({"data": [{"id": "old", "shutdown_date": "2020-01-02"}]})

    with closing(ServerThread()) as server:
        host = server.serve([web.get("/v1/models", get_models)])
        configure(OPENAI_BASE_URL=f"http://{host}/v1", TURNTAPE_LLM_MODEL="old")
        assert has_failure(get_findings(), "Language model", "2020-01-02")


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_html_response_fails(configure, provider):
    async def get_page(_):
        return web.Response(text="<html>Sign in</html>", content_type="text/html")

    with closing(ServerThread()) as server:
        host = server.serve([web.route("*", "/{path:.*}", get_page)])
        configure({f"{provider.upper()}_BASE_URL": f"http://{host}"})
        assert has_failure(get_findings(), "Language model", f"{provider.upper()}_BASE_URL")
