"""`turntape proxy`"""

import asyncio
import logging
import signal
import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from turntape.core import redaction
from turntape.core.errors import TurntapeError
from turntape.core.process import exit_with_parent
from turntape.core.settings import Settings
from turntape.jobs.startup import start_jobs
from turntape.llm.routes import DEFAULT_PROXY_PORT, RouteSettings
from turntape.proxy.recorder import RecorderConfig
from turntape.proxy.server import ReplayPace, resolve_upstreams, serve_proxy
from turntape.proxy.settings import ProxySettings
from turntape.serving import AccessPolicy, bind_listener, get_listener_url
from turntape.store import Store
from turntape.store.files import make_private_directory
from turntape.store.spool import Spool
from turntape.turns.prices import PriceTable

_MIN_OPEN_FILE_LIMIT = 10_240  # Each stream uses two sockets, and the default limit on macOS is 256.


def command(
    host: Annotated[
        str, typer.Option(help="The address to bind. A non-loopback address requires TURNTAPE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to bind; 0 for any free port.")] = DEFAULT_PROXY_PORT,
    use_temporary_store: Annotated[
        bool, typer.Option("--throwaway", help="Record to a temporary store that is deleted at exit.")
    ] = False,
    replay: Annotated[
        bool, typer.Option("--replay", help="Serve recorded responses, and contact no upstream.")
    ] = False,
    pace: Annotated[ReplayPace, typer.Option(help="The timing of responses with --replay.")] = "original",
    attached: Annotated[
        bool, typer.Option("--attached", hidden=True, help="Run as a child process: exit when stdin closes.")
    ] = False,
) -> None:
    """Relay and record OpenAI and Anthropic requests."""
    if replay and use_temporary_store:
        raise TurntapeError("A --throwaway store has nothing to replay. Omit --throwaway or --replay.")
    logging.basicConfig(format="%(message)s")
    settings = Settings.load()
    access_policy = AccessPolicy.for_host(host, settings)
    routes = settings.get_section(RouteSettings)
    PriceTable.from_settings(settings).raise_for_error()  # Fail at start-up, not at the first request.
    records_permanently = not (replay or use_temporary_store)
    with ExitStack() as stack:
        if use_temporary_store:
            database_url = None
            data_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="turntape-")))
        else:
            database_url = settings.database_url.get_secret_value() if settings.database_url else None
            data_directory = settings.data_dir
        store = Store.open(database_url, data_directory)
        spool = Spool(data_directory)
        listener = stack.enter_context(bind_listener(host, port))
        upstreams = resolve_upstreams(routes, listener)
        banner = _format_routes(get_listener_url(listener), upstreams, replay)
        banner.append(f"{'Replaying from' if replay else 'Recording to'} {store.location}")
        if redaction.is_enabled(settings):
            banner.append("Redaction: on")
        if records_permanently:
            banner += start_jobs("proxy", settings)
        if use_temporary_store:
            banner.append(
                f"It is deleted at exit. Until then, read it with TURNTAPE_DATA_DIR={data_directory}"
            )
        if not replay:
            make_private_directory(data_directory)
            make_private_directory(spool.folder)
        destination = RecorderConfig(
            database_url, data_directory, settings.get_section(ProxySettings).max_body_bytes
        )
        server = serve_proxy(
            settings, listener, access_policy, upstreams, destination, pace if replay else None
        )
        _run_server(server, "\n".join(banner), attached)
        if records_permanently and (pending_count := spool.count()):
            typer.echo(
                f"{pending_count} requests wait in {spool.folder}. The next start stores them.", err=True
            )


def _format_routes(proxy_url: str, upstreams: Mapping[str, str], replay: bool) -> list[str]:
    lines = [f"turntape proxy is at {proxy_url}"]
    for name, upstream_url in upstreams.items():
        base_url = f"{proxy_url}/{name}" if name == "anthropic" else f"{proxy_url}/{name}/v1"
        lines.append(f"  {base_url} -> {'recorded responses' if replay else upstream_url}")
    return lines


def _run_server(server: AbstractAsyncContextManager[None], banner: str, attached: bool) -> None:
    if sys.platform == "win32":
        asyncio.run(_serve_until_stopped(server, banner, attached))
        return
    import resource

    import uvloop

    with suppress(ValueError, OSError):
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        soft_limit = max(soft_limit, min(hard_limit, _MIN_OPEN_FILE_LIMIT))
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    uvloop.run(_serve_until_stopped(server, banner, attached))


async def _serve_until_stopped(
    server: AbstractAsyncContextManager[None], banner: str, attached: bool
) -> None:
    loop = asyncio.get_running_loop()
    stop_requested = asyncio.Event()

    def on_signal(*_: object) -> None:
        signal.signal(
            signal.SIGINT, signal.default_int_handler
        )  # A second Ctrl-C skips the graceful shutdown.
        loop.call_soon_threadsafe(stop_requested.set)

    def on_parent_exit() -> None:
        with suppress(RuntimeError):  # A signal has already closed the loop.
            loop.call_soon_threadsafe(stop_requested.set)

    if attached:
        exit_with_parent(on_parent_exit)
    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    async with server:
        typer.echo(banner)
        await stop_requested.wait()
