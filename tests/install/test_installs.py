"""turntape as users install it: from a clone, a wheel and a git URL."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from zipfile import ZipFile

import httpx2
import pytest
import soundfile
from sqlalchemy import select
from support.commands import run_command
from support.waiting import wait_until

from turntape.caller.speech import find_audible_indices
from turntape.store import Store
from turntape.store.files import get_wav_path
from turntape.store.schema import conversation_turn
from turntape.testing import Caller, OtlpReceiver, Rig, speak
from turntape.testing.server import free_port

pytestmark = [pytest.mark.installs, pytest.mark.timeout(600)]

NAME = "What is your name?"


def install(uv, venv, requirement, repo):
    """Install `requirement` with the locked versions, so that a new release cannot change the result."""
    constraints = venv.with_suffix(".txt")
    export_options = ("--frozen", "--no-hashes", "--no-emit-project", "--all-extras")
    run_command(uv, "export", *export_options, "-o", constraints, cwd=repo)
    run_command(uv, "venv", "--allow-existing", "--python", sys.executable, venv)
    run_command(uv, "pip", "install", "--python", venv, "--constraints", constraints, requirement)
    return venv / "bin" / "turntape"


def assert_call_is_recorded(data_dir, spans):
    with Store.open(data_dir=data_dir).read() as connection:
        greeting, turn = connection.execute(select(conversation_turn).order_by("turn_number"))
    assert turn.user_speech_text == NAME
    assert turn.voice_to_voice_response_time > 0
    audio, _ = soundfile.read(get_wav_path(data_dir, turn.session_id), dtype="int16")
    assert [len(find_audible_indices(channel)) > 0 for channel in audio.T] == [True, True]
    assert {span.trace_id for span in spans} == {greeting.trace_id, turn.trace_id}


@asynccontextmanager
async def run_bot_with_call(command, cwd, **env):
    """Start a bot, ask it a question, and yield its URL. It must stop cleanly, with the call recorded."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    log = cwd / "output.log"
    with Rig() as rig, OtlpReceiver() as otlp, log.open("wb") as output:
        env |= {"TURNTAPE_ICE_ADDRESSES": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
        env = os.environ | rig.env | otlp.langfuse_env | env
        bot = subprocess.Popen(
            [*command, "--port", str(port)], cwd=cwd, env=env, stdout=output, stderr=output
        )
        try:
            await wait_until(lambda: url in log.read_text() or bot.poll() is not None, 500)
            assert bot.poll() is None, log.read_text()
            async with Caller(url, timeout_s=90) as caller:
                await caller.listen()
                await caller.ask(speak(NAME))
            await wait_until(lambda: "ended (hangup)" in log.read_text(), 60)
            yield url
            bot.send_signal(signal.SIGINT)
            assert await asyncio.to_thread(bot.wait, 60) == 0, log.read_text()
        finally:
            bot.terminate()
        assert_call_is_recorded(cwd / "db-and-recordings", otlp.spans)


async def test_readme_commands_in_fresh_clone_on_newer_python_without_uv(
    project, repo, find_python, create_path
):
    run_command("git", "clone", repo, clone := project / "clone")
    shutil.copy(clone / "env.example", clone / ".env")
    path = create_path(python3=find_python(">=3.15"), **{"python3.14": find_python("3.14")})
    commands = re.findall(r"^(python3 bootstrap\.py[ a-z]*)", (clone / "README.md").read_text(), re.M)
    bot_command, test_command = (command.split() for command in commands[:2])
    async with run_bot_with_call(bot_command, clone, PATH=path, TURNTAPE_DASHBOARD="false"):
        pass
    env = os.environ | {"PATH": path}
    assert " passed" in run_command(*test_command, "tests/turns/test_prices.py", cwd=clone, env=env)


def test_wheel_contains_every_source_file(project, repo, uv):
    """The git install below runs a call with the same build, so the wheel needs no environment here."""
    run_command(uv, "build", "--wheel", "--out-dir", project / "dist", cwd=repo)
    with ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        packaged_paths = set(wheel.namelist())
    source_paths = set(run_command("git", "ls-files", "turntape", cwd=repo / "src").splitlines())
    assert "turntape/__init__.py" in source_paths
    assert source_paths - packaged_paths == set()


async def test_git_install_needs_the_bot_extra_only_for_a_call(project, repo, uv):
    turntape = install(uv, project / "venv", f"turntape @ git+{repo.as_uri()}", repo)
    installed = run_command(uv, "pip", "list", "--python", project / "venv")
    assert not re.findall(r"^(aiortc|ctranslate2|piper-tts|psycopg|obstore|torch)\b", installed, re.M)
    (project / "mine.py").write_text("import sys, turntape; turntape.attach; print('ran', sys.argv[1:])")
    assert "ran ['--help']" in run_command(turntape, "run", "mine.py", "--help")
    for command, env, extra in (
        ("up", {}, "bot"),
        ("sessions", {"TURNTAPE_DATABASE_URL": "postgresql://127.0.0.1:1/none"}, "postgres"),
    ):
        result = subprocess.run([turntape, command], env=os.environ | env, capture_output=True, text=True)
        assert f'pip install ".[{extra}]"' in result.stderr

    install(uv, project / "venv", f"turntape[bot] @ git+{repo.as_uri()}", repo)
    up_command = [turntape, "up", "--proxy-port", "0", "--dashboard-port", str(dashboard_port := free_port())]
    async with run_bot_with_call(up_command, project) as url, httpx2.AsyncClient() as client:
        assert "<button" in (await client.get(url)).text
        assert "<html" in (await client.get(f"http://127.0.0.1:{dashboard_port}/")).text
        session_id = next(project.glob("db-and-recordings/*.wav")).stem.removeprefix("conversation-")
        assert NAME in (await client.get(f"http://127.0.0.1:{dashboard_port}/api/sessions/{session_id}")).text
    assert not list((project / "venv").rglob("conversation*.db"))
