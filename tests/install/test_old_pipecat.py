"""Real wheels of Pipecat releases that are too old, ahead of the locked one on PYTHONPATH."""

import os
import subprocess
import sys

import pytest
from support.commands import run_command

from turntape.observer.version import get_min_pipecat_version

pytestmark = pytest.mark.installs

BOT = """
import asyncio, os, sys, warnings
from unittest.mock import MagicMock

# Pipecat 0.0.x imports these. With the real nltk it would download data.
sys.modules.update(dict.fromkeys(("nltk", "nltk.tokenize", "pyloudnorm"), MagicMock()))
warnings.showwarning = MagicMock()  # Only the deprecated names exist in every release.

from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.runner import PipelineRunner
from pipecat.pipeline.task import PipelineTask
from pipecat.processors.filters.identity_filter import IdentityFilter

import turntape


async def run_call(setup_file, uses_observer=False):
    os.environ["PIPECAT_SETUP_FILES"] = setup_file
    observers = [turntape.TurntapeObserver(tags=["a"])] if uses_observer else []
    task = PipelineTask(Pipeline([IdentityFilter()]), observers=observers)
    if not setup_file and not uses_observer:
        turntape.attach(task)
        recording = turntape.attach(task, session_id="room-1", tags=["a"])
        assert isinstance(recording, turntape.Recording) and recording.session_id == "room-1"
        recording.pause()
        recording.resume()
        await recording.wait_closed()
    await task.stop_when_done()
    await PipelineRunner(handle_sigint=False).run(task)
    print("CALL ENDED", file=sys.stderr)


for setup_file in ["", *sys.argv[1:]]:
    asyncio.run(run_call(setup_file))
asyncio.run(run_call("", uses_observer=True))
turntape.drain()
"""


@pytest.mark.parametrize("version", ["1.14.0", "1.12.0", "1.8.0", "0.0.108"])
def test_old_pipecat_gets_one_error_per_call(uv, project, repo, version):
    packages = project / "packages"
    options = ("--python", sys.executable, "--no-deps", "--target", packages)
    run_command(uv, "pip", "install", *options, f"pipecat-ai=={version}")
    (project / "bot.py").write_text(BOT)
    env = os.environ | {"PYTHONPATH": str(packages), "LOGURU_LEVEL": "ERROR"}
    expected = f"needs Pipecat {get_min_pipecat_version()} or later, but {version} is installed"

    def run_python(*arguments):
        return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)

    setup_files = sorted(repo.glob("observers/*.py"))
    bot = run_python("bot.py", *setup_files)
    assert bot.returncode == 0, bot.stderr
    lines = bot.stderr.splitlines()
    assert lines == [lines[0], "CALL ENDED"] * (2 + len(setup_files))
    assert expected in lines[0]

    command = run_python("-m", "turntape", "run", "bot.py")
    assert (command.returncode, len(command.stderr.splitlines())) == (2, 1)
    assert expected in command.stderr
    assert not (project / "db-and-recordings").exists()
