"""Ties a child process's lifetime to its parent's."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable


def exit_with_parent(stop: Callable[[], object] | None = None) -> None:
    """Start a daemon thread that calls `stop` when the parent process ends. By default it exits at once.

    A child that `multiprocessing` did not start needs a pipe from its parent as stdin.
    """

    def watch_parent() -> None:
        _wait_for_parent_exit()
        if stop is None:
            os._exit(0)
        stop()

    threading.Thread(target=watch_parent, name="turntape-parent-watcher", daemon=True).start()


def _wait_for_parent_exit() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        return
    # Read the descriptor: a thread that holds the lock of sys.stdin blocks interpreter shutdown.
    while os.read(sys.stdin.fileno(), 1024):
        pass
