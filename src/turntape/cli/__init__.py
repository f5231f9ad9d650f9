"""The `turntape` command. Only the requested subcommand is imported, to keep start-up fast."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from turntape.core.errors import TurntapeError

# Summaries by help panel. The module of each name defines `command`, as a function or a Typer app.
COMMANDS = {
    "Run": {
        "up": "Start a bot, the proxy and the dashboard together.",
        "run": "Record any Pipecat bot, with no change to its code.",
        "call": "Call a WebRTC bot and measure its response latency.",
        "doctor": "Check API keys, voices, models, the store and trace endpoints.",
    },
    "Inspect": {
        "dashboard": "Browse and play calls in the browser.",
        "deck": "Monitor sessions, latency and cost in the terminal.",
        "sessions": "List calls.",
        "show": "Show a call's turns, each with its latency waterfall.",
        "play": "Play the audio of a turn or a call.",
        "stats": "Show latency percentiles, interruptions and cost.",
        "search": "Find turns and messages by keyword or semantic search.",
    },
    "Evaluate": {
        "compare": "Test a new prompt, model or release for regressions.",
        "anomalies": "List anomalous turns, each with the responsible stage.",
        "eval": "Run checks from a YAML file over stored calls.",
    },
    "LLM traffic": {
        "proxy": "Relay and record OpenAI and Anthropic requests.",
        "log": "Show recent LLM requests, or a conversation's branches.",
        "checkout": "Select the message that the next chat continues from.",
        "replay": "Replay a conversation, optionally against another model.",
        "chat": "Chat in the terminal, through the proxy.",
    },
    "Data": {
        "export": "Write turns to a file, or send calls to a trace back end.",
        "memory": "List, add and delete the facts stored about callers.",
        "rederive": "Derive stored calls' turns again from their events.",
        "copy": "Copy a SQLite store into PostgreSQL, and verify it.",
        "forget": "Delete calls or a caller from every destination.",
    },
}


def build_app(arguments: Sequence[str]) -> typer.Typer:
    """Build the app. Every command but `arguments[0]` is a placeholder that only appears in the help."""
    app = typer.Typer(
        help="Telemetry for Pipecat voice bots.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # Its tracebacks can show local variables, including API keys.
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for panel, commands in COMMANDS.items():
        for name, summary in commands.items():
            if name not in arguments[:1]:
                app.command(name, help=summary, rich_help_panel=panel)(lambda: None)
                continue
            module = import_module(f"turntape.cli.{name}")
            if isinstance(module.command, typer.Typer):
                app.add_typer(module.command, name=name)
            else:
                app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def run_app(app: typer.Typer, arguments: Sequence[str] | None = None, name: str | None = None) -> None:
    """Run `app`. A `TurntapeError` is printed as one line, with exit status 2."""
    try:
        app(args=arguments, prog_name=name)
    except TurntapeError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)


def main() -> None:
    gc.disable()  # Imports allocate many objects and leave no garbage.
    app = build_app(sys.argv[1:])
    gc.freeze()
    gc.enable()
    run_app(app, sys.argv[1:], "turntape")
