"""Lists a release's public names and stored formats, for the compatibility tests."""

import json
import pkgutil
import sqlite3
from contextlib import closing
from importlib import import_module

import typer.main
from pydantic_settings import BaseSettings
from typer.testing import CliRunner

import turntape
from turntape.cli import COMMANDS, build_app


def list_flags():
    """Return every command and flag, such as "memory add --new"."""

    def walk(prefix, command):
        yield prefix
        for parameter in command.params:
            flags = [*parameter.opts, *parameter.secondary_opts]
            yield from (f"{prefix} {flag}" for flag in flags if flag.startswith("-"))
        for name, subcommand in getattr(command, "commands", {}).items():
            yield from walk(f"{prefix} {name}", subcommand)

    names = [name for commands in COMMANDS.values() for name in commands]
    return sorted(
        flag
        for name in names
        for flag in walk(name, typer.main.get_command(build_app([name])).commands[name])
    )


def list_setting_variables():
    """Return the environment variable of every field of every settings class."""
    for module in pkgutil.walk_packages(turntape.__path__, "turntape."):
        if not module.name.endswith("__main__") and ".migrations" not in module.name:
            import_module(module.name)

    def walk(settings_class):
        if settings_class.__module__.startswith("turntape."):
            for name, field in settings_class.model_fields.items():
                aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
                yield from ((alias or f"TURNTAPE_{name}").upper() for alias in aliases)
        for subclass in settings_class.__subclasses__():
            yield from walk(subclass)

    return sorted(set(walk(BaseSettings)))


def list_key_paths(value, prefix=""):
    """Return the path of every key in a JSON value, such as ".turns[].cost_usd"."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, f"{prefix}[]")}
    if isinstance(value, dict):
        nested = (list_key_paths(item, f"{prefix}.{key}") for key, item in value.items())
        return {f"{prefix}.{key}" for key in value}.union(*nested)
    return set()


def run_json_command(command_line):
    arguments = command_line.split()
    result = CliRunner().invoke(build_app(arguments), [*arguments, "--json"], catch_exceptions=False)
    if arguments[0] == "export":
        return [json.loads(line) for line in result.stdout.splitlines()]
    return json.loads(result.stdout)


def read_table(database_path, table):
    with closing(sqlite3.connect(database_path)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(f'SELECT * FROM "{table}" ORDER BY 1, 2')]
