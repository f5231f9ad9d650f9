"""Runs a bot in a child process."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from turntape.core.errors import TurntapeError
from turntape.testing import loopback
from turntape.testing.server import free_port

_DEFAULT_ENV = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
    # Pipecat's runner lets .env override the environment, which would replace the rig with real providers.
    "PYTHON_DOTENV_DISABLED": "1",
    "TURNTAPE_DASHBOARD": "false",
    "TURNTAPE_ICE_ADDRESSES": "127.0.0.1",
}


class BotProcess:
    """Runs `python FILE ARGUMENTS --host 127.0.0.1 --port FREE`, with WebRTC restricted to loopback.

    `env` is added to this process's environment. To run a module, pass "-m" and its name.
    """

    def __init__(
        self,
        file: str | Path,
        *arguments: str | Path,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        timeout_s: float = 120,
    ) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._timeout_s = timeout_s
        self._log_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log_path = Path(self._log_directory.name, "output")
        self._final_output: str | None = None
        if Path(file).is_file():
            file = Path(file).resolve()  # `cwd` may be another directory.
        command = [
            sys.executable,
            loopback.__file__,
            file,
            *arguments,
            "--host",
            "127.0.0.1",
            "--port",
            self.port,
        ]
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **_DEFAULT_ENV, **(env or {})},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self.pid = self._process.pid

    @property
    def output(self) -> str:
        """The bot's stdout and stderr so far."""
        if self._final_output is not None:
            return self._final_output
        return self._log_path.read_text("utf-8", "replace")

    @property
    def returncode(self) -> int | None:
        return self._process.poll()

    def wait_until_ready(self) -> None:
        self._wait_until(self._is_listening, "listened on its port")

    def wait_for_output(self, text: str) -> None:
        self._wait_until(lambda: text in self.output, f"printed {text!r}")

    def interrupt(self) -> int:
        """Send the Ctrl-C signal, wait for the exit, and return the exit status."""
        self._process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGINT))
        return self._process.wait(self._timeout_s)

    def kill(self) -> None:
        """Send SIGKILL, and wait for the exit."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        if self._final_output is not None:
            return
        try:
            self.interrupt()
        finally:
            self.kill()
            self._final_output = self.output
            self._log_directory.cleanup()

    def __enter__(self) -> Self:
        try:
            self.wait_until_ready()
        except BaseException:
            self.kill()
            self.close()
            raise
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if error:
            error.add_note(f"The bot's output ends:\n{self.output[-6000:]}")

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _wait_until(self, condition: Callable[[], bool], expected_event: str) -> None:
        deadline = time.monotonic() + self._timeout_s
        while True:
            status = self.returncode
            if condition():
                return
            if status is not None or time.monotonic() > deadline:
                reason = (
                    f"exceeded timeout_s={self._timeout_s}"
                    if status is None
                    else f"exited with status {status}"
                )
                raise TurntapeError(
                    f"The bot {reason} before it {expected_event}. Its output:\n{self.output}"
                )
            time.sleep(0.02)
