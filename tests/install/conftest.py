import os
import shutil
import subprocess

import pytest


@pytest.fixture(autouse=True)
def uv(needs, repo):
    needs(
        os.environ.get("TEST_INSTALLS"),
        "set TEST_INSTALLS=true to test installs, which need the package index",
    )
    return shutil.which("uv") or shutil.which("uv", path=repo / ".uv" / "bin")


@pytest.fixture
def find_python(uv, needs, project):
    """Returns the real executable for a version request. A pyenv shim would obey .python-version instead."""

    def find_executable(request):
        command = [uv, "python", "find", "--system", "--no-project", request]
        launcher = subprocess.run(command, cwd=project, capture_output=True, text=True).stdout.strip()
        needs(launcher, f"install Python {request} to test installs")
        script = "import os, sys; print(os.path.realpath(sys.executable))"
        return subprocess.check_output([launcher, "-c", script], cwd=project, text=True).strip()

    return find_executable


@pytest.fixture
def create_path(project):
    """Returns a PATH with the given programs and the system's, so it has uv only if that is given."""

    def link_programs(**programs):
        directory = project / "bin"
        directory.mkdir()
        for name, target in programs.items():
            (directory / name).symlink_to(target)
        return f"{directory}:/usr/bin:/bin"

    return link_programs
