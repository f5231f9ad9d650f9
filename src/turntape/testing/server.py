"""Loopback HTTP servers on a dedicated thread, so that sync and async tests can both use them."""

import asyncio
import socket
import threading
from collections.abc import Coroutine
from typing import Any

from aiohttp import web

SERVER_THREAD_NAME = "turntape-rig"
_MAX_BODY_BYTES = 256 * 2**20


def free_port() -> int:
    """Return a loopback TCP port that is currently unused."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


async def create_app_runner(routes: list[web.RouteDef]) -> web.AppRunner:
    """Return a runner for `routes` that is set up and has no site yet."""
    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    return runner


class ServerThread:
    """Runs any number of aiohttp servers on one background event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._runners: list[web.AppRunner] = []
        self._thread = threading.Thread(target=self._loop.run_forever, name=SERVER_THREAD_NAME, daemon=True)
        self._thread.start()

    def serve(self, routes: list[web.RouteDef], port: int = 0) -> str:
        """Start a server, and return its address as "host:port"."""
        return self._run_coroutine(self._start_server(routes, port))

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self._run_coroutine(self._stop_servers())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start_server(self, routes: list[web.RouteDef], port: int) -> str:
        runner = await create_app_runner(routes)
        self._runners.append(runner)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        return f"127.0.0.1:{runner.addresses[0][1]}"

    async def _stop_servers(self) -> None:
        await asyncio.gather(*(runner.cleanup() for runner in self._runners))
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in other_tasks:
            task.cancel()
        await asyncio.gather(*other_tasks, return_exceptions=True)
