"""The bots as processes: start-up, start-up errors, and shutdown."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import psutil
import pytest
from support.waiting import wait_until

from turntape.cli.up import find_bot
from turntape.core.errors import TurntapeError
from turntape.serving import bind_listener
from turntape.testing import BotProcess, Caller, Rig

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM")


def http_get(url):
    return httpx.get(url, trust_env=False, timeout=60)


def query_rows(project, sql):
    with closing(sqlite3.connect(project / "db-and-recordings" / "conversation_turns.db")) as database:
        return database.execute(sql).fetchall()


@pytest.mark.parametrize("cause", ["busy port", "data directory", "no token"])
def test_startup_error_is_one_line(repo, project, cause):
    (project / "file").touch()
    with bind_listener("127.0.0.1", 0) as busy_listener:
        arguments, env, expected_text = {
            "busy port": (["--port", str(busy_listener.getsockname()[1])], {}, "is in use"),
            "data directory": (["--port", "0"], {"TURNTAPE_DATA_DIR": "file/data"}, "TURNTAPE_DATA_DIR"),
            "no token": (["--port", "0"], {"TURNTAPE_ALLOWED_HOSTS": "bot.test"}, "TURNTAPE_TOKEN"),
        }[cause]
        command = [sys.executable, repo / "003-bot-sqlite.py", *arguments]
        result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)
    [line] = result.stderr.splitlines()
    assert (result.returncode, line.startswith("Error: "), expected_text in line) == (2, True, True)


def test_missing_api_key_is_reported_on_terminal_page_and_health(repo):
    with BotProcess(repo / "bots" / "001-bot-simple.py", env={"TURNTAPE_LLM": "anthropic"}) as bot:
        bot.wait_for_output("Error: TURNTAPE_LLM asks for Anthropic, but ANTHROPIC_API_KEY is not set")
        assert "ANTHROPIC_API_KEY" in http_get(f"{bot.url}/api/config").json()["fault"]
        assert http_get(f"{bot.url}/health").status_code == 503


@posix_only
@pytest.mark.realtime
async def test_sigterm_drains_live_call_without_log_noise(repo, project):
    with Rig(seconds_per_character=0.02) as rig, BotProcess(repo / "003-bot-sqlite.py", env=rig.env) as bot:
        rig.fail("llm", "refuse", times=1)
        async with Caller(bot.url):
            await wait_until(lambda: "refused the key" in bot.output)
            await wait_until(lambda: http_get(f"{bot.url}/health").json()["calls"] == 0)

        async with Caller(bot.url) as caller:
            await caller.listen()
            os.kill(bot.pid, signal.SIGTERM)
            await wait_until(lambda: http_get(f"{bot.url}/health").json()["status"] == "draining")
            with pytest.raises(TurntapeError, match="shutting down"):
                await Caller(bot.url).connect()
            assert (await caller.ask("What is your name?")).latency_s is not None
            await caller.ask("How much does it cost?")
            await wait_until(
                lambda: "turntape_voice_to_voice_seconds_count" in http_get(f"{bot.url}/metrics").text
            )
            assert 'turntape_sink_queue_depth{sink="store"}' in http_get(f"{bot.url}/metrics").text
        await wait_until(lambda: bot.returncode is not None)

    assert bot.returncode == 0
    assert query_rows(project, "SELECT end_reason FROM conversation ORDER BY started_at") == [
        ("error",),
        ("hangup",),
    ]
    assert query_rows(project, "SELECT max(turn_number) FROM conversation_turn") == [(3,)]
    assert all(
        expected_text in bot.output
        for expected_text in ("Deepgram nova-3", "OpenAI gpt-6-luna", "conversation_turns.db")
    )
    assert re.findall(r"DEBUG|INFO|WARNING|ERROR|Traceback", bot.output) == ["ERROR"]
    assert rig.env["OPENAI_API_KEY"] not in bot.output


def test_up_finds_bot_by_number_name_or_path(repo, project):
    assert (
        find_bot("2") == find_bot("002") == find_bot("002-bot-otel.py") == repo / "bots" / "002-bot-otel.py"
    )
    (project / "mine.py").touch()
    assert find_bot("mine.py") == (project / "mine.py").resolve()
    with pytest.raises(TurntapeError, match="001, 002, 003"):
        find_bot("missing.py")


@pytest.mark.realtime
async def test_up_runs_bot_proxy_and_dashboard_until_sigint(repo, project):
    (project / "cli.py").write_text("from turntape.cli import main\n\nmain()\n")
    arguments = ["up", "--proxy-port", "0", "--dashboard-port", "0"]
    with Rig(seconds_per_character=0.02) as rig, BotProcess("cli.py", *arguments, env=rig.env) as up:
        children = psutil.Process(up.pid).children()
        dashboard = http_get(f"{up.url}/api/config").json()["dashboard_url"]
        async with Caller(up.url) as caller:
            await caller.listen()
            await caller.ask("What is your name?")
            assert caller.answer["session_id"] in http_get(f"{dashboard}/api/sessions").text
            assert up.interrupt() == 0
    assert len(children) == 2
    assert not any(child.is_running() for child in children)
    assert query_rows(project, "SELECT end_reason, turn_count FROM conversation") == [("shutdown", 2)]
    assert query_rows(project, "SELECT count(*) FROM raw_call")[0][0] >= 2
