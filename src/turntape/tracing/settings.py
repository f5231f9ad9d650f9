"""The tracing settings, and parsers for OpenTelemetry's standard environment variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from pydantic import Field, field_validator

from turntape.core.errors import TurntapeError
from turntape.core.settings import SettingsSection, find_project_directory, split_commas
from turntape.core.urls import normalize_base_url

type Variables = Mapping[str, str]

DEFAULT_TIMEOUT_S = 10.0
_HEADER_PATTERN = re.compile(r"[\w.-]+=[ -~]*", re.ASCII)
_PLACEHOLDER_PATTERN = re.compile(r"<[^<>]*>")


class TraceSettings(SettingsSection):
    enable_tracing: bool | None = Field(None, validation_alias="ENABLE_TRACING")
    otel_disabled: bool = Field(False, validation_alias="OTEL_SDK_DISABLED")
    traces: tuple[str, ...] = ()
    trace_text: bool = True
    trace_audio: bool = False

    _split_lists = field_validator("traces", mode="before")(split_commas)

    @property
    def disabled_reason(self) -> str | None:
        """The setting that disables all tracing, if there is one."""
        if self.enable_tracing is False:
            return "ENABLE_TRACING is false"
        return "OTEL_SDK_DISABLED is true" if self.otel_disabled else None


@dataclass(frozen=True)
class ConnectionOptions:
    """The timeout, compression and TLS files of a connection."""

    timeout_s: float = DEFAULT_TIMEOUT_S
    gzip: bool = False
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None


def parse_url(variable_name: str, url: str) -> str:
    """Return `url` without a trailing slash. Credentials are rejected, because URLs are printed."""
    normalized_url = normalize_base_url(url)
    if normalized_url is None:
        raise TurntapeError(
            f"{variable_name}: write it like https://host:port/path, with no query or password."
        )
    return normalized_url


def require_credential(variables: Variables, name: str, backend_title: str) -> str:
    """Return the key or id in the variable `name`, which must be set and be valid in a header."""
    if name not in variables:
        raise TurntapeError(f"{backend_title} needs {name}, which is not set. Add it to .env.")
    if not re.fullmatch(r"[!-~]+", variables[name]):
        raise TurntapeError(f"{name} contains a space or a non-ASCII or control character. Copy it again.")
    return variables[name]


def parse_key_values(variables: Variables, name: str) -> dict[str, str]:
    """Parse a variable in OpenTelemetry's `a=1,b=2` format, whose values may be URL-encoded."""
    values = {}
    for item in filter(str.strip, variables.get(name, "").split(",")):
        key, separator, value = item.partition("=")
        if not (key.strip() and separator):
            raise TurntapeError(f"{name}: write it as name=value,name=value.")
        values[key.strip()] = unquote(value).strip()
    return values


def parse_headers(variables: Variables, name: str) -> dict[str, str]:
    """Parse a variable that lists HTTP headers. Those with a placeholder such as `<key>` are omitted."""
    headers = {key.lower(): value for key, value in parse_key_values(variables, name).items()}
    if not all(_HEADER_PATTERN.fullmatch(f"{key}={value}") for key, value in headers.items()):
        raise TurntapeError(f"{name} contains a character that a header cannot have. Copy it again.")
    return {key: value for key, value in headers.items() if not _PLACEHOLDER_PATTERN.search(value)}


def get_otlp_name(variables: Variables, suffix: str) -> str:
    """Return the name of the effective OTLP variable: the one for traces overrides the general one."""
    traces_name = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
    return traces_name if traces_name in variables else f"OTEL_EXPORTER_OTLP_{suffix}"


def get_otlp_value(variables: Variables, suffix: str, default: str = "") -> str:
    return variables.get(get_otlp_name(variables, suffix), default)


def parse_otlp_headers(variables: Variables) -> dict[str, str]:
    return parse_headers(variables, get_otlp_name(variables, "HEADERS"))


def parse_otlp_options(variables: Variables) -> ConnectionOptions:
    timeout = get_otlp_value(variables, "TIMEOUT", str(DEFAULT_TIMEOUT_S))
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", timeout, re.ASCII) or not float(timeout):
        raise TurntapeError(f"{get_otlp_name(variables, 'TIMEOUT')}: write it as a number of seconds.")
    return ConnectionOptions(
        timeout_s=float(timeout),
        gzip=get_otlp_value(variables, "COMPRESSION", "none").lower() != "none",
        ca_file=_resolve_otlp_file(variables, "CERTIFICATE"),
        certificate_file=_resolve_otlp_file(variables, "CLIENT_CERTIFICATE"),
        key_file=_resolve_otlp_file(variables, "CLIENT_KEY"),
    )


def _resolve_otlp_file(variables: Variables, suffix: str) -> str | None:
    value = get_otlp_value(variables, suffix)
    if not value:
        return None
    path = find_project_directory() / value
    if not path.is_file():
        raise TurntapeError(f"{get_otlp_name(variables, suffix)}: there is no file at {path}.")
    return str(path)
