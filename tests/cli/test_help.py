import pytest
import typer.main

from turntape.cli import COMMANDS, build_app

COMMAND_NAMES = [name for commands in COMMANDS.values() for name in commands]


def find_undocumented(command):
    """Yield the name of each command and parameter under `command` that has no help text."""
    if not command.help:
        yield command.name
    for parameter in command.params:
        if not parameter.help:
            yield f"{command.name} {parameter.name}"
    for subcommand in getattr(command, "commands", {}).values():
        yield from find_undocumented(subcommand)


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_every_command_and_parameter_has_help(name):
    command = typer.main.get_command(build_app([name])).commands[name]
    assert list(find_undocumented(command)) == []
