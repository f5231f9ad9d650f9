"""`turntape dashboard`"""

import webbrowser
from typing import Annotated

import typer

from turntape.core.settings import Settings
from turntape.dashboard.server import DashboardSettings, serve_dashboard
from turntape.store import Store


def command(
    host: Annotated[
        str, typer.Option(help="The address to bind. A non-loopback address requires TURNTAPE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(
            help="The port to bind; 0 for any free port.", show_default="TURNTAPE_DASHBOARD_PORT, or 8888"
        ),
    ] = None,
    open_browser: Annotated[bool, typer.Option("--open", help="Open the dashboard in the browser.")] = False,
    attached: Annotated[
        bool,
        typer.Option(hidden=True, help="Run as a child process: print the URL, and exit when stdin closes."),
    ] = False,
) -> None:
    """Browse and play calls in the browser, with their latency, cost, memory, anomalies and traces."""
    settings = Settings.load()
    store = Store.from_settings(settings)

    def on_ready(url: str, is_this_process: bool) -> None:
        if attached:
            typer.echo(url)
        elif is_this_process:
            typer.echo(f"Dashboard: {url}\nStore:     {store.location}\nCtrl-C stops it.")
        else:
            typer.echo(f"A dashboard for this store is already running: {url}")
        if open_browser:
            webbrowser.open(url)

    if port is None:
        port = settings.get_section(DashboardSettings).dashboard_port
    serve_dashboard(settings, store, host, port, on_ready, attached=attached)
