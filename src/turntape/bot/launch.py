"""Runs a bot as a program: start-up, the banner, serving, and shutdown."""

import asyncio
import gc
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import typer
import uvicorn
from fastapi import FastAPI
from loguru import logger
from pipecat.runner.types import DailyRunnerArguments

import turntape
from turntape.bot import fast
from turntape.bot.banner import Banner
from turntape.bot.call_manager import Bot, CallManager
from turntape.bot.child_server import ChildServer
from turntape.bot.logs import configure_logs
from turntape.bot.provider_config import MissingKeyError
from turntape.bot.providers import Providers
from turntape.bot.settings import ServerSettings
from turntape.bot.transports.channel import MAX_MESSAGE_BYTES
from turntape.core.errors import TurntapeError, require_extra
from turntape.core.settings import Settings
from turntape.serving import AccessPolicy, bind_listener, get_listener_url

DRAIN_TIMEOUT_S = 30
DASHBOARD_START_TIMEOUT_S = 3
_Host = Annotated[str, typer.Option(help="Any address but loopback needs TURNTAPE_TOKEN.")]
_Port = Annotated[int, typer.Option(help="0 takes any free port.")]
_Room = Annotated[str | None, typer.Option(help="Join this Daily room, and stop when its call ends.")]


def main(
    bot: Bot, providers: Providers | None = None, sinks: Sequence[Any] | None = None, *, proxy: bool = False
) -> None:
    """Serve `bot` until a signal stops it. `providers` and `sinks` are prepared before the port opens.

    With `proxy`, a hosted LLM is reached through a recording proxy even if the settings name none.
    """
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

    @app.command(context_settings={"help_option_names": ["-h", "--help"]})
    def serve_calls(host: _Host = "127.0.0.1", port: _Port = 7860, room: _Room = None) -> None:
        """Take voice calls."""
        with ExitStack() as stack:
            _Launcher(bot, providers, sinks, stack).run(host, port, room, proxy)

    try:
        app()
    except TurntapeError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)


class _Launcher:
    def __init__(
        self, bot: Bot, providers: Providers | None, sinks: Sequence[Any] | None, stack: ExitStack
    ) -> None:
        self._bot = bot
        self._providers = providers
        self._sinks = sinks
        self._stack = stack
        self._settings = providers.settings if providers else Settings.load()
        self._server_settings = self._settings.get_section(ServerSettings)
        bot_name = Path(sys.argv[0]).stem
        self._banner = Banner(bot_name, sinks, self._settings, self._server_settings.dashboard_url)

    def run(self, host: str, port: int, room: str | None, proxy: bool) -> None:
        settings = self._server_settings
        banner = self._banner
        configure_logs(settings.log_level, self._settings)
        access_policy = AccessPolicy.for_host(host, self._settings)
        if room:
            require_extra("daily", "daily")
        bind_listener(
            host, port
        ).close()  # Detect a busy port before any download, but listen only when ready.
        gc.disable()  # Imports create little garbage, and many objects for the collector to scan.
        config_error = None
        try:
            self._prepare_services(proxy)
        except MissingKeyError as error:
            if room:
                raise
            config_error = str(error)  # Keep serving, so that the call page can show the error.
        # Imported after `configure_logs`, since Pipecat's WebRTC module logs on import.
        from turntape.bot.server import create_app

        call_manager = CallManager(self._bot, settings.max_calls, config_error)
        app = create_app(call_manager, access_policy, settings, banner.get_page_config)
        server = _Server(app, call_manager, settings.drain_s)
        if self._providers and not config_error:
            fast.prepare(self._settings)
        gc.enable()
        if banner.dashboard:
            banner.dashboard.wait(DASHBOARD_START_TIMEOUT_S)
        if room:
            token = settings.daily_token.get_secret_value() if settings.daily_token else None
            server.room_call = DailyRunnerArguments(room, token)
        with bind_listener(host, port) as listener:
            server.banner = banner.format_for_terminal(get_listener_url(listener), access_policy.needs_token)
            server.run([listener])
        turntape.drain(DRAIN_TIMEOUT_S)
        if server.has_failed:
            raise typer.Exit(1)

    def _prepare_services(self, proxy: bool) -> None:
        settings = self._server_settings
        banner = self._banner
        providers = self._providers
        if self._sinks is not None:
            banner.destinations = turntape.prepare(self._sinks)
        if settings.dashboard and not settings.dashboard_url and banner.may_use_sink("store"):
            banner.dashboard = self._stack.enter_context(ChildServer("dashboard"))
        if providers is None:
            return
        if proxy and providers.proxy_url is None and not providers.configs["llm"].is_local:
            proxy_server = self._stack.enter_context(ChildServer("proxy", "--port", "0"))
            providers.build()  # The SDKs load while the proxy starts.
            proxy_server.wait()
            providers.proxy_url = proxy_server.url
            if proxy_server.url is None:
                logger.warning("The proxy did not start, so the LLM is reached directly.")
        providers.build()
        banner.providers = providers


class _Server(uvicorn.Server):
    """SIGINT hangs up immediately. SIGTERM first drains live calls. A second signal hangs up."""

    def __init__(self, app: FastAPI, call_manager: CallManager, drain_s: float) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                server_header=False,
                lifespan="off",
                ws_max_size=MAX_MESSAGE_BYTES,
                timeout_graceful_shutdown=2,
            )
        )
        self.banner = ""
        self.room_call: DailyRunnerArguments | None = None
        self.has_failed = False
        self._call_manager = call_manager
        self._drain_s = drain_s
        self._drain_deadline: float | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if (sighup := getattr(signal, "SIGHUP", None)) and signal.getsignal(sighup) == signal.SIG_DFL:
            signal.signal(sighup, self.handle_exit)  # The terminal was closed, and not under nohup.
        await super().startup(sockets)
        typer.echo(self.banner)
        if self._call_manager.config_error:
            typer.echo(f"Error: {self._call_manager.config_error}", err=True)
        if self.room_call:
            self._call_manager.start_call(self.room_call).add_done_callback(self._stop_after_call)

    def _stop_after_call(self, call: asyncio.Task[bool]) -> None:
        self.has_failed = not call.cancelled() and not call.result()
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and self._drain_deadline is None:
            self._drain_deadline = time.monotonic() + self._drain_s
        else:
            self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        call_manager = self._call_manager
        if self._drain_deadline is not None:
            if call_manager.live_call_count and not call_manager.is_draining:
                _print_status(
                    f"No new calls. Waiting up to {self._drain_s:g} s "
                    f"for {call_manager.live_call_count} to finish."
                )
            call_manager.is_draining = True
            if not call_manager.live_call_count or time.monotonic() > self._drain_deadline:
                return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _print_status("Stopping: finishing what is being written.")
        await self._call_manager.hang_up_all()
        await super().shutdown(sockets)


def _print_status(line: str) -> None:
    with suppress(OSError):  # A closed terminal must not prevent the calls from being stored.
        typer.echo(line, err=True)
