"""Runs the dashboard process: binds a port, or stands by while another process serves the same store."""

import gc
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from pydantic import Field

from turntape.core.errors import TurntapeError
from turntape.core.process import exit_with_parent
from turntape.core.settings import Settings, SettingsSection
from turntape.dashboard.health import is_serving
from turntape.serving import AccessPolicy, bind_listener, build_local_url, get_listener_url
from turntape.store import Store

_TAKEOVER_POLL_INTERVAL_S = 1
_NICENESS = 10


class DashboardSettings(SettingsSection):
    dashboard_port: int = Field(default=8888, ge=0, le=65535)


def serve_dashboard(
    settings: Settings,
    store: Store,
    host: str,
    port: int,
    on_ready: Callable[[str, bool], None],
    *,
    attached: bool,
) -> None:
    """Call `on_ready(url, is_this_process)`, then serve until stopped.

    An `attached` dashboard is a child process. It exits when its stdin closes, falls back to a free port,
    and stands by to take over from a dashboard that already serves `store`.
    """
    access_policy = AccessPolicy.for_host(host, settings)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)  # Calls on this machine have priority.
    parent_exited = None
    if attached:
        parent_exited = threading.Event()
        exit_with_parent(parent_exited.set)
    try:
        listener = bind_listener(host, port)
    except TurntapeError:
        if is_serving(build_local_url(host, port), store):
            on_ready(build_local_url(host, port), False)
            if parent_exited and (standby_listener := _wait_for_port(host, port, parent_exited)):
                _run_server(settings, store, access_policy, standby_listener, parent_exited)
            return
        if not attached:
            raise
        listener = bind_listener(host, 0)
    with store.read():  # If the store cannot be opened, fail at start-up rather than on every request.
        on_ready(get_listener_url(listener), True)
    _run_server(settings, store, access_policy, listener, parent_exited)


def _wait_for_port(host: str, port: int, parent_exited: threading.Event) -> socket.socket | None:
    """Bind `port` once it is free. Returns None if the parent exits first."""
    while not parent_exited.wait(_TAKEOVER_POLL_INTERVAL_S):
        with suppress(TurntapeError):
            return bind_listener(host, port)
    return None


def _run_server(
    settings: Settings,
    store: Store,
    access_policy: AccessPolicy,
    listener: socket.socket,
    parent_exited: threading.Event | None,
) -> None:
    # Imported late, so that the URL is printed immediately and a standby process uses little memory.
    from turntape.dashboard.app import DashboardServer

    server = DashboardServer(store, access_policy, settings)
    gc.freeze()  # Otherwise each full collection traverses all imported code, and delays a request.

    def stop_when_set(event: threading.Event) -> None:
        event.wait()
        server.should_exit = True

    if parent_exited:
        threading.Thread(target=stop_when_set, args=[parent_exited], daemon=True).start()
    with suppress(KeyboardInterrupt):
        server.run([listener])
