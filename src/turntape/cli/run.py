"""`turntape run`: records an unmodified Pipecat bot."""

import os
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

import turntape
from turntape.core.errors import TurntapeError

# Arguments after the bot's file, including `--help`, are passed to the bot.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
SETUP_FILE = Path(turntape.__file__).parent / "observer" / "setup_file.py"


def command(
    bot: Annotated[Path, typer.Argument(help="The bot's Python file.", show_default=False)],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Arguments for the bot.", show_default=False)
    ] = None,
) -> None:
    """Run a Pipecat bot as `python BOT` would, and record every call: rows, a WAV and any traces."""
    if not bot.is_file():
        raise TurntapeError(f"There is no file {bot}. Give the bot's Python file: turntape run bot.py")
    for status_line in turntape.prepare():
        typer.echo(status_line, err=True)
    setup_files = (os.environ.get("PIPECAT_SETUP_FILES"), str(SETUP_FILE))
    os.environ["PIPECAT_SETUP_FILES"] = os.pathsep.join(filter(None, setup_files))
    sys.argv = [str(bot), *(arguments or ())]
    sys.path[0] = str(bot.resolve().parent)
    runpy.run_path(str(bot), run_name="__main__")
