"""Runs a server in a child process of the bot, so that its work never delays audio."""

import re
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Self

STOP_TIMEOUT_S = 15


class ChildServer:
    """Runs `turntape ARGUMENTS --attached`. It binds loopback regardless of the bot's host."""

    def __init__(self, *arguments: str) -> None:
        self.url: str | None = None
        self._command = [sys.executable, "-m", "turntape", *arguments, "--attached"]
        self._process: subprocess.Popen[bytes] | None = None
        self._startup_finished = threading.Event()

    def __enter__(self) -> Self:
        with suppress(OSError):  # `url` stays None, as after any other start-up failure.
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,  # The child exits on EOF, so also if the bot is killed.
                stdout=subprocess.PIPE,
                start_new_session=True,  # Not SIGINT's target: the bot needs the proxy until it exits.
            )
        threading.Thread(target=self._read_url, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            try:
                self._process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Return True if the server has printed its URL or exited within `timeout_s`."""
        return self._startup_finished.wait(timeout_s)

    def _read_url(self) -> None:
        if self._process and self._process.stdout:
            with self._process.stdout as lines:
                for line in lines:
                    if self.url is None and (match := re.search(rb"http://[\w.]+:\d+", line)):
                        self.url = match[0].decode()
                        self._startup_finished.set()
        self._startup_finished.set()
