"""Loads settings from the environment, which overrides the project's `.env`."""

import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from dotenv.parser import parse_stream
from pydantic import Field, PrivateAttr, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from turntape.core.errors import TurntapeError

DATA_DIRECTORY_NAME = "db-and-recordings"
_PROJECT_MARKERS = (".env", DATA_DIRECTORY_NAME, "pyproject.toml", ".git")
_PLACEHOLDER = re.compile(
    r"(\S*[-_])?your[-_ ](\S+[-_ ])*(key|id|token|secret|here)|<[^<>]*>|\S*\.\.\.", re.I
)
_SECRET_NAME = re.compile(r"(KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|HEADERS)$")
_MIN_SECRET_LENGTH = 8


def find_project_directory() -> Path:
    """Return the nearest directory, from the working directory upwards, that has a project marker."""
    working_directory = Path.cwd()
    # A dotfiles repository in the home directory is not the user's project.
    excluded_directories = {Path.home(), Path(working_directory.anchor)}
    parents = (parent for parent in working_directory.parents if parent not in excluded_directories)
    for directory in (working_directory, *parents):
        if any((directory / marker).exists() for marker in _PROJECT_MARKERS):
            return directory
    return working_directory


def read_variables() -> dict[str, str]:
    """Return every variable by upper-case name. Blank and placeholder values count as unset."""
    merged: dict[str, str] = {}
    for source in (_read_env_file(find_project_directory() / ".env"), os.environ):
        for name, value in source.items():
            if not value.strip():
                merged.pop(name.upper(), None)
            elif not _is_placeholder(name, value):
                merged[name.upper()] = value.strip()
    return merged


@lru_cache(maxsize=1024)
def _is_placeholder(name: str, value: str) -> bool:
    # A real prompt or greeting can end in "..." or be enclosed in angle brackets.
    is_prose = name.upper().endswith(("PROMPT", "GREETING"))
    return not is_prose and bool(_PLACEHOLDER.fullmatch(value.strip()))


def _read_env_file(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(parse_stream(file))
    except (OSError, UnicodeDecodeError) as error:
        raise TurntapeError(f"Cannot read {path} ({error}). Save it as readable UTF-8 text.") from None
    for line in lines:
        if line.error or (line.key and line.value is None):
            text = line.original.string
            line_number = line.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise TurntapeError(f"{path}, line {line_number}: expected NAME=value, with any quotes closed.")
    return {line.key: line.value for line in lines if line.key and line.value is not None}


def get_secret_values() -> list[str]:
    """Return the configured secrets for `mask_secrets`, in descending order of length."""
    try:
        variables: Mapping[str, str] = read_variables()
    except TurntapeError:  # Reporting an invalid .env must not raise the same error again.
        variables = os.environ
    values = (value for name, value in variables.items() if _SECRET_NAME.search(name))
    return sorted((value for value in values if len(value) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def mask_secrets(text: str, secrets: list[str] | None = None) -> str:
    """Replace each configured secret in `text` with "[key]". Providers quote a key that they reject."""
    for secret in get_secret_values() if secrets is None else secrets:
        text = text.replace(secret, "[key]")
    return text


_parsed_variables: ContextVar[Mapping[str, str] | None] = ContextVar("parsed_variables", default=None)


class _VariablesSource(EnvSettingsSource):
    def _load_env_vars(self) -> dict[str, str | None]:
        variables = _parsed_variables.get()
        if variables is None:
            variables = read_variables()
        return {name.lower(): value for name, value in variables.items()}


class SettingsSection(BaseSettings):
    """Base of each package's settings. A field `x` is `TURNTAPE_X` unless it has a `validation_alias`."""

    model_config = SettingsConfigDict(env_prefix="TURNTAPE_", frozen=True, enable_decoding=False)

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, **_: object
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _VariablesSource(settings_cls)

    @classmethod
    def parse(cls, variables: Mapping[str, str]) -> Self:
        """Validate `variables`. Raises `TurntapeError` with the name of the first invalid one."""
        with _parsed_variables.set(variables):
            try:
                return cls()
            except ValidationError as error:
                first_error = error.errors()[0]
        # The message omits the value, which may be a key.
        reason = first_error["msg"].removeprefix("Value error, ")
        if not first_error["loc"]:
            raise TurntapeError(reason)
        field = str(first_error["loc"][0])
        name = f"TURNTAPE_{field}" if field in cls.model_fields else field
        raise TurntapeError(f"{name.upper()}: {reason}. Correct it in the environment or .env.")


def split_commas(value: object) -> object:
    """Split a comma-separated string. Use it as a `before` validator."""
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


class Settings(SettingsSection):
    """All settings as they were when an entry point loaded them. Pass it to whatever needs a setting.

    Its own fields are those that every package shares. `get_section` gives a package's own.
    """

    data_dir: Path = Field(default=Path(DATA_DIRECTORY_NAME), validate_default=True)
    database_url: SecretStr | None = None
    release: str | None = None
    environment: str | None = None
    tags: tuple[str, ...] = ()
    sinks: tuple[str, ...] = ()
    prices: Path | None = None

    _variables: Mapping[str, str] = PrivateAttr(default_factory=dict)
    _sections: dict[type[SettingsSection], Any] = PrivateAttr(default_factory=dict)

    _split_lists = field_validator("tags", "sinks", mode="before")(split_commas)

    @field_validator("data_dir", "prices")
    @classmethod
    def _resolve_project_path(cls, path: Path | None) -> Path | None:
        return path and find_project_directory() / path.expanduser()

    @classmethod
    def load(cls) -> Settings:
        """Read the environment and `.env`. Equal variables give the same object."""
        return _parse_settings(Path.cwd(), find_project_directory(), tuple(read_variables().items()))

    @property
    def variables(self) -> Mapping[str, str]:
        """Every variable that is set, by upper-case name."""
        return self._variables

    def get_section[S: SettingsSection](self, section_class: type[S]) -> S:
        """Validate a section on first use, so that an invalid setting stops only the code that needs it."""
        if section_class not in self._sections:
            self._sections[section_class] = section_class.parse(self._variables)
        section: S = self._sections[section_class]
        return section


@lru_cache(maxsize=16)
def _parse_settings(_cwd: Path, _project_directory: Path, variables: tuple[tuple[str, str], ...]) -> Settings:
    settings = Settings.parse(dict(variables))
    settings._variables = MappingProxyType(dict(variables))
    return settings
