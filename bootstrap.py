"""Sets up .venv from the lock file, with nothing but Python, and then:

python3 bootstrap.py [--port 7860]   runs bot 003
python3 bootstrap.py test [PYTEST ARGUMENTS]   runs the tests
python3 bootstrap.py install   stops there, with the development tools installed

Any Python from 3.9 can run this file. .venv gets the version in .python-version, which uv finds or downloads.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
MIN_UV_VERSION = (0, 9)  # The first that can download a final release of Python 3.14.


def find_program(environment, name):
    return shutil.which(name, path=str(ROOT / environment / ("Scripts" if os.name == "nt" else "bin")))


def read_output(program, *arguments, **options):
    """Return the standard output of `program`, or "" if it is None, cannot start or fails."""
    if program is None:
        return ""
    try:
        return subprocess.check_output([program, *arguments], stderr=subprocess.DEVNULL, text=True, **options)
    except (OSError, subprocess.CalledProcessError):
        return ""


def remove_environment(name):
    path = ROOT / name
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)


def find_uv():
    """Return the uv on PATH or in .uv, after installing it there if neither runs and is new enough."""
    for uv in (shutil.which("uv"), find_program(".uv", "uv")):
        version = re.match(r"uv (\d+)\.(\d+)", read_output(uv, "--version"))
        if version and tuple(map(int, version.groups())) >= MIN_UV_VERSION:
            return uv
    print("Installing uv into .uv", flush=True)
    remove_environment(".uv")
    subprocess.run([sys.executable, "-m", "venv", ROOT / ".uv"], check=True)
    subprocess.run([find_program(".uv", "python"), "-m", "pip", "install", "--quiet", "uv"], check=True)
    return find_program(".uv", "uv")


def install(*options):
    """Bring .venv up to date, and return its interpreter."""
    uv = find_uv()
    # uv replaces an environment that has another Python version, but stops at some incomplete ones.
    venv_check = "import sys; print(sys.prefix != sys.base_prefix)"
    if read_output(find_program(".venv", "python"), "-c", venv_check).strip() != "True":
        remove_environment(".venv")
    # The running interpreter is a candidate too, even if it is not on PATH.
    search_path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).resolve().parent)])
    env = {**os.environ, "PATH": search_path, "UV_PROJECT_ENVIRONMENT": ".venv", "UV_PYTHON": PYTHON_VERSION}
    command = [uv, "sync", "--frozen", "--inexact", "--compile-bytecode", *options]
    result = subprocess.run(command, cwd=ROOT, env=env)
    if result.returncode and not read_output(uv, "python", "find", PYTHON_VERSION, cwd=ROOT, env=env):
        sys.exit(
            f"turntape needs Python {PYTHON_VERSION}, which is not installed, and uv did not download it. "
            f"Install Python {PYTHON_VERSION} and put it on PATH, or allow the download with "
            "UV_PYTHON_DOWNLOADS=automatic. Then run this command again."
        )
    result.check_returncode()
    return find_program(".venv", "python")


def run_bot(arguments):
    command = [
        install("--no-dev", "--extra", "bot", "--extra", "local"),
        str(ROOT / "003-bot-sqlite.py"),
        *arguments,
    ]
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the bot's, which must flush its sinks.
    return subprocess.call(command)


def run_tests(arguments):
    pytest = [install(), "-m", "pytest", "-q"]
    if arguments:
        return subprocess.call([*pytest, *arguments], cwd=ROOT)
    # Real-time tests run separately, so that they do not share the cores with CPU-bound tests.
    parallel = ["-n", "3", "--dist", "worksteal"]
    exit_codes = [
        subprocess.call([*pytest, "-m", marker, *parallel], cwd=ROOT)
        for marker in ("not realtime", "realtime")
    ]
    return exit_codes[0] or exit_codes[1]


def main(arguments):
    try:
        if arguments[:1] == ["install"]:
            install()
            return 0
        return run_tests(arguments[1:]) if arguments[:1] == ["test"] else run_bot(arguments)
    except subprocess.CalledProcessError as error:
        return f"Setup failed at this command: {' '.join(map(str, error.cmd))}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
