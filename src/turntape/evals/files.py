"""Parses a YAML file of checks, with a line number in each error."""

import difflib
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from turntape.core.errors import TurntapeError
from turntape.evals.checks import Check

_MAX_FILE_BYTES = 1 << 18
_STRUCTURE_HINT = "Write `checks:`, and under it a list whose items each have a `name` and one test."


def load_checks(path: Path) -> list[Check]:
    """Parse the checks in `path`. Scalars are read as strings, so `exact: no` is not a Boolean."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TurntapeError(f"Cannot read {path} ({error.strerror}).") from None
    if len(data) > _MAX_FILE_BYTES:
        raise TurntapeError(
            f"{path} is too large for a checks file. The limit is {_MAX_FILE_BYTES >> 10} KiB."
        )
    try:
        return _parse_checks(yaml.compose(data, yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        raise TurntapeError(f"{path}, {_describe_yaml_error(error)}") from None
    except yaml.YAMLError:
        raise TurntapeError(f"{path} is not plain text. Save it as UTF-8.") from None
    except RecursionError:
        raise TurntapeError(f"{path} is nested too deeply. {_STRUCTURE_HINT}") from None


def _describe_yaml_error(error: yaml.MarkedYAMLError) -> str:
    line_number = error.problem_mark.line + 1 if error.problem_mark else 1
    message = re.sub(r"found character '\\t'.*", "YAML is indented with spaces, not tabs", str(error.problem))
    description = f"line {line_number}: {message.rstrip('.')}."
    if re.search("escape|mapping values|alphabetic", message):
        description += " Put text that has a colon or a backslash in single quotes."
    return description


def _create_error(node: yaml.Node | None, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark if node else None)


def _parse_mapping(node: yaml.Node | None, allowed_keys: list[str]) -> dict[str, yaml.Node]:
    """Return the values of a mapping by normalized key. Rejects unknown and duplicate keys."""
    if not isinstance(node, yaml.MappingNode):
        raise _create_error(node, _STRUCTURE_HINT)
    value_nodes = {}
    for key_node, value_node in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            raise _create_error(key_node, _STRUCTURE_HINT)
        key = re.sub("[- ]", "_", key_node.value.strip().lower())
        if key not in allowed_keys:
            suggestions = difflib.get_close_matches(key[:40], allowed_keys, n=1)
            hint = f"Perhaps you mean {suggestions[0]}" if suggestions else f"Use {', '.join(allowed_keys)}"
            raise _create_error(key_node, f"unknown key {key_node.value[:40]!r}. {hint}")
        if key in value_nodes:
            raise _create_error(key_node, f"duplicate key {key}. Begin each check with a dash")
        value_nodes[key] = value_node
    return value_nodes


def _parse_checks(root: yaml.Node | None) -> list[Check]:
    sequence = root if isinstance(root, yaml.SequenceNode) else _parse_mapping(root, ["checks"]).get("checks")
    if not isinstance(sequence, yaml.SequenceNode) or not sequence.value:
        raise _create_error(sequence, _STRUCTURE_HINT)
    checks_by_name: dict[str, Check] = {}
    for node in sequence.value:
        check = _parse_check(node)
        if check.name in checks_by_name:
            raise _create_error(node, f"two checks are named {check.name!r}")
        checks_by_name[check.name] = check
    return list(checks_by_name.values())


def _parse_check(node: yaml.Node) -> Check:
    value_nodes = _parse_mapping(node, list(Check.model_fields))
    values: dict[str, Any] = {}
    for key, value_node in value_nodes.items():
        if not isinstance(value_node, yaml.ScalarNode):
            message = f"{key} takes one value. Put text that begins with [ or {{ in single quotes"
            raise _create_error(value_node, message)
        if not value_node.value.strip():
            message = f"{key} is empty. Put text that begins with # or ! in single quotes"
            raise _create_error(value_node, message)
        values[key] = value_node.value.replace("\xa0", " ")
    try:
        return Check(**values)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = str(first_error["loc"][0]) if first_error["loc"] else "this check"
        message = f"{field}: {first_error['msg'].removeprefix('Value error, ')}"
        raise _create_error(value_nodes.get(field, node), message) from None
