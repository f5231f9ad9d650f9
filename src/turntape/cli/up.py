"""`turntape up`: a bot in this process, with the proxy and the dashboard as child processes."""

import os
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer
from loguru import logger

import turntape.bot
from turntape.bot.child_server import ChildServer
from turntape.core.errors import TurntapeError, require_extra
from turntape.core.settings import Settings
from turntape.serving import AccessPolicy, bind_listener, build_local_url


def command(
    bot: Annotated[str, typer.Argument(help="A bot's Python file, or the number of a bundled bot.")] = "003",
    host: Annotated[
        str, typer.Option(help="The bot's address. The proxy and the dashboard always bind loopback.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The bot's port; 0 for any free port.")] = 7860,
    proxy_port: Annotated[int, typer.Option(help="The proxy's port; 0 for any free port.")] = 8090,
    dashboard_port: Annotated[
        int | None,
        typer.Option(help="The dashboard's port. Defaults to 8888, or a free port if that is in use."),
    ] = None,
) -> None:
    """Start a bot, the proxy and the dashboard together, and stop them together."""
    require_extra("bot", "aiortc", "deepgram", "prometheus_client")
    bot_path = find_bot(bot)
    # Validate the host and the ports before starting any process.
    AccessPolicy.for_host(host, Settings.load())
    bind_listener(host, port).close()
    bind_listener("127.0.0.1", proxy_port, option="--proxy-port").close()

    with ChildServer("proxy", "--port", str(proxy_port)) as proxy:
        # With a fixed port, the dashboard starts without waiting for the proxy.
        proxy_url = build_local_url("127.0.0.1", proxy_port) if proxy_port else _wait_for_url("proxy", proxy)
        os.environ["TURNTAPE_PROXY_URL"] = proxy_url
        port_arguments = () if dashboard_port is None else ("--port", str(dashboard_port))
        with ChildServer("dashboard", *port_arguments) as dashboard:
            _wait_for_url("proxy", proxy)
            os.environ["TURNTAPE_DASHBOARD_URL"] = _wait_for_url("dashboard", dashboard)
            typer.echo(f"Proxy on {proxy.url}, dashboard on {dashboard.url}. Starting {bot_path.name}.")
            _run_script(bot_path, "--host", host, "--port", str(port))


def find_bot(name: str) -> Path:
    """Resolve `name`, which is a path, or the number or file name of a bundled bot."""
    if (path := Path(name).expanduser()).is_file():
        return path.resolve()
    bot_paths = _list_numbered_bots()
    for path in bot_paths:
        if name.zfill(3) == path.name[:3] or name.removeprefix("bots/") in (path.name, path.stem):
            return path
    numbers = ", ".join(path.name[:3] for path in bot_paths)
    raise TurntapeError(f"There is no bot {name!r}. Pass the path of a Python file, or one of {numbers}.")


def _list_numbered_bots() -> list[Path]:
    package_directory = Path(turntape.bot.__file__).parent
    bots_directory = package_directory / "numbered"
    if not bots_directory.is_dir():  # A source checkout.
        bots_directory = package_directory.parents[2] / "bots"
    return sorted(bots_directory.glob("[0-9][0-9][0-9]-*.py"))


def _wait_for_url(name: str, server: ChildServer) -> str:
    server.wait()
    if server.url is None:
        raise TurntapeError(f"The {name} did not start, for the reason above, so nothing was left running.")
    return server.url


def _run_script(path: Path, *arguments: str) -> None:
    """Run `python PATH ARGUMENTS` in this process, so that the bot receives signals directly."""
    logger.disable("pipecat")
    import pipecat  # noqa: F401  Imported early to suppress the banner that it logs.

    logger.enable("pipecat")
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")
