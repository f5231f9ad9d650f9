"""The manual's examples run, its links resolve, and its reference pages are current."""

import ast
import doctest
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from turntape.testing import BotProcess, OtlpReceiver

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
EXAMPLE_TIMEOUT_S = 60


def find_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


CONSOLE_EXAMPLES = [
    pytest.param(block, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, block in enumerate(find_blocks(page, "console"))
]


@pytest.fixture
def example_project(project):
    """A project with the stored calls that the examples show."""
    shutil.unpack_archive(ROOT / "tests/compatibility/data/store-0.1.0.tar.xz", project / "db-and-recordings")
    for name in ("003-bot-sqlite.py", "benchmarks", "bots", "examples", "tests"):
        (project / name).symlink_to(ROOT / name)
    return project


def matches(expected, output):
    """`...` in the manual stands for text that varies, such as a port."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(expected, output, flags)


def run_example(command_line, expected, env):
    """Return the command's output once it exits or, for a server, once it matches `expected`."""
    program, *arguments = shlex.split(command_line)
    prefix = {"python": [sys.executable], "turntape": [sys.executable, "-m", "turntape"]}[program]
    env = os.environ | env | {"TZ": "UTC", "PYTHONUNBUFFERED": "1", "TURNTAPE_DASHBOARD_PORT": "0"}
    log_path = Path("example.log")
    deadline = time.monotonic() + EXAMPLE_TIMEOUT_S
    with (
        log_path.open("wb") as log,
        subprocess.Popen(
            [*prefix, *arguments], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        while True:
            has_exited = process.poll() is not None
            output = log_path.read_text("utf-8")
            is_serving = "--port" in arguments and matches(expected, output)
            if has_exited or is_serving or time.monotonic() > deadline:
                process.terminate()
                return output
            time.sleep(0.05)


@pytest.mark.parametrize("block", CONSOLE_EXAMPLES)
def test_console_example_prints_the_documented_output(block, example_project, rig):
    command_line, _, expected = block.removeprefix("$ ").partition("\n")
    with ExitStack() as stack:
        env = rig.env | stack.enter_context(OtlpReceiver()).langfuse_env
        if command_line.startswith("turntape call"):
            bot = stack.enter_context(BotProcess(ROOT / "bots/001-bot-simple.py", env=rig.env))
            command_line = command_line.replace("http://127.0.0.1:7860", bot.url)
        output = run_example(command_line, expected, env)
    assert matches(expected, output), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_python_examples_compile_and_their_imports_resolve(page, project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    for block in find_blocks(page, "python"):
        if "class CallLog" in block:
            (project / "call_log.py").write_text(block)
        tree = compile(block, page.name, "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        exec(compile(ast.Module(imports, []), page.name, "exec"), {})
    sys.modules.pop("call_log", None)


def test_analysis_example_prints_a_latency(example_project, capsys):
    (block,) = find_blocks(ROOT / "docs/analysis.md", "python")
    exec(block, {})
    assert 0 < float(capsys.readouterr().out) < 10


def test_evals_page_shows_the_example_file():
    assert find_blocks(ROOT / "docs/evals.md", "yaml") == [(ROOT / "examples/checks.yaml").read_text()]


def test_links_and_anchors_resolve():
    broken = []
    for page in [*PAGES, *ROOT.glob("docs/reference/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists():
                broken.append(f"{page.name}: {path}")
            elif anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                if anchor not in (
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ):
                    broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_reference_pages_are_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_reference.py"))
    for file_name in generator["PAGES"]:
        stored = (ROOT / "docs/reference" / file_name).read_text("utf-8")
        assert stored == generator["render_page"](file_name), "Run: python docs/generate_reference.py"
