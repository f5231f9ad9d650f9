"""bootstrap.py over stale environments, in a project with no dependencies so that each case is quick."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import run_command

pytestmark = pytest.mark.installs

PYPROJECT = """
[project]
name = "empty"
version = "0"
requires-python = ">=3.14"
optional-dependencies = { bot = [], local = [] }
"""
PRINT_ENVIRONMENT = "import sys; print('Python %d.%d in' % sys.version_info[:2], sys.prefix)"
PROJECT_PYTHON = Path(sys.executable).resolve()


@pytest.fixture
def checkout(project, repo, uv):
    directory = project / "a checkout"
    directory.mkdir()
    for name in ("bootstrap.py", ".python-version"):
        shutil.copy(repo / name, directory)
    (directory / "pyproject.toml").write_text(PYPROJECT)
    for name in ("003-bot-sqlite.py", "pytest.py"):
        (directory / name).write_text(PRINT_ENVIRONMENT)
    run_command(uv, "lock", "--python", PROJECT_PYTHON, cwd=directory)
    return directory


@pytest.fixture
def newer_python(find_python):
    return find_python(">=3.15")


def assert_commands_use_project_python(python, checkout, **env):
    expected = f"Python {(checkout / '.python-version').read_text().strip()} in {checkout / '.venv'}"
    for arguments in ([], ["test"]):
        output = run_command(python, "bootstrap.py", *arguments, cwd=checkout, env=os.environ | env)
        assert output.splitlines()[-1] == expected


def damage_environment(directory, damage):
    python = directory / "bin" / "python"
    match damage:
        case "no_config":
            (directory / "pyvenv.cfg").unlink()
        case "no_interpreter":
            (directory / "pyvenv.cfg").unlink()
            shutil.rmtree(directory / "bin")
        case "dangling_interpreter":
            python.unlink()
            python.symlink_to(directory / "uninstalled")
        case "dangling_directory":
            shutil.rmtree(directory)
            directory.symlink_to(directory.with_name("deleted"))


@pytest.mark.parametrize(
    ("version", "damage"),
    [
        (">=3.15", None),
        ("<3.14", None),
        ("3.14", "no_config"),
        ("3.14", "no_interpreter"),
        ("3.14", "dangling_interpreter"),
        ("3.14", "dangling_directory"),
    ],
)
def test_stale_venv_is_replaced(checkout, uv, newer_python, find_python, create_path, version, damage):
    run_command(find_python(version), "-m", "venv", "--without-pip", checkout / ".venv")
    damage_environment(checkout / ".venv", damage)
    path = create_path(uv=uv, **{"python3.14": PROJECT_PYTHON})
    assert_commands_use_project_python(newer_python, checkout, PATH=path)
    assert not (checkout / ".uv").exists()


def test_activated_stale_venv_is_replaced(checkout, uv, newer_python, create_path):
    venv = checkout / ".venv"
    run_command(newer_python, "-m", "venv", "--without-pip", venv)
    path = f"{venv / 'bin'}:{create_path(uv=uv, **{'python3.14': PROJECT_PYTHON})}"
    assert_commands_use_project_python("python3", checkout, PATH=path, VIRTUAL_ENV=venv, UV_PYTHON="3.15")


def test_working_venv_is_preserved(checkout, uv, newer_python, create_path):
    run_command(PROJECT_PYTHON, "-m", "venv", "--without-pip", checkout / ".venv")
    (marker := checkout / ".venv" / "marker").touch()
    assert_commands_use_project_python(newer_python, checkout, PATH=create_path(uv=uv))
    assert marker.exists()


def test_running_interpreter_need_not_be_on_path(checkout, uv, create_path):
    assert_commands_use_project_python(PROJECT_PYTHON, checkout, PATH=create_path(uv=uv))


@pytest.mark.parametrize("uv_content", ["\x7fELF truncated", "#!/bin/sh\necho uv 0.4.30"])
def test_stale_uv_is_replaced(checkout, newer_python, find_python, create_path, uv_content):
    run_command(find_python("<3.14"), "-m", "venv", "--without-pip", checkout / ".uv")
    damage_environment(checkout / ".uv", "dangling_interpreter")
    stale_uv = checkout / ".uv" / "bin" / "uv"
    stale_uv.write_text(uv_content)
    stale_uv.chmod(0o755)
    path = create_path(uv=stale_uv, **{"python3.14": PROJECT_PYTHON})
    assert_commands_use_project_python(newer_python, checkout, PATH=path)


def test_missing_python_error_names_the_fix(checkout, uv, newer_python, create_path, project):
    env = {"PATH": create_path(uv=uv).split(":")[0], "HOME": project, "UV_PYTHON_DOWNLOADS": "never"}
    command = [newer_python, "bootstrap.py"]
    result = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)
    message = result.stderr.splitlines()[-1]
    assert result.returncode == 1
    assert "needs Python 3.14, which is not installed" in message
    assert "UV_PYTHON_DOWNLOADS=automatic" in message
