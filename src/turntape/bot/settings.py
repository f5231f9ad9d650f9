"""The bots' settings: providers and the call server."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator

from turntape.core.settings import SettingsSection, find_project_directory, split_commas
from turntape.core.urls import normalize_base_url

DEFAULT_GREETING = "I am here and ready to help!"
DEFAULT_PROMPT = (
    "You are a friendly voice assistant on a live call. All that you write is read aloud, so answer in one "
    "or two short sentences of plain words, with no lists, markdown or emoji."
)
_ICE_SERVER_PATTERN = re.compile(
    r"stun:[\w.-]+(:\d+)?|turn:[\w.-]+(:\d+)?(\?transport=(udp|tcp))?|turns:[\w.-]+(:\d+)?"
)


def _create_url_validator(example: str, *schemes: str) -> AfterValidator:
    """Reject an invalid base URL, since some SDKs would silently fall back to the vendor's default."""

    def validate_url(url: str) -> str:
        normalized_url = normalize_base_url(url, schemes)
        if normalized_url is None:
            raise ValueError(f"write it like {example}, with no query or password")
        return normalized_url

    return AfterValidator(validate_url)


def _validate_api_key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("the key contains a space or a non-ASCII character; copy it again")
    return key


_lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Key = Annotated[SecretStr, AfterValidator(_validate_api_key)]
_WebUrl = Annotated[str, _create_url_validator("https://host:port/path", "http", "https")]
_SocketUrl = Annotated[str, _create_url_validator("wss://host:port", "ws", "wss", "http", "https")]


class ProviderSettings(SettingsSection):
    stt: Annotated[Literal["deepgram", "local"], _lowercase] | None = None
    llm: Annotated[Literal["openai", "anthropic", "local"], _lowercase] | None = None
    tts: Annotated[Literal["cartesia", "deepgram", "local"], _lowercase] | None = None
    stt_model: str | None = None
    llm_model: str | None = None
    tts_model: str | None = None
    voice: str | None = None
    prompt: str | None = None
    prompt_file: Path | None = None
    greeting: str = DEFAULT_GREETING
    proxy_url: _WebUrl | None = None
    deepgram_training: bool = False  # True lets Deepgram keep audio and text to train its models.

    deepgram_api_key: _Key | None = Field(None, validation_alias="DEEPGRAM_API_KEY")
    openai_api_key: _Key | None = Field(None, validation_alias="OPENAI_API_KEY")
    anthropic_api_key: _Key | None = Field(None, validation_alias="ANTHROPIC_API_KEY")
    cartesia_api_key: _Key | None = Field(None, validation_alias="CARTESIA_API_KEY")
    deepgram_base_url: _SocketUrl | None = Field(None, validation_alias="DEEPGRAM_BASE_URL")
    openai_base_url: _WebUrl | None = Field(None, validation_alias="OPENAI_BASE_URL")
    anthropic_base_url: _WebUrl | None = Field(None, validation_alias="ANTHROPIC_BASE_URL")
    cartesia_base_url: _SocketUrl | None = Field(None, validation_alias="CARTESIA_BASE_URL")

    def read_custom_prompt(self) -> str | None:
        """Return the user's system prompt. Raises ValueError if `prompt_file` is unreadable or empty."""
        if self.prompt_file is None:
            return self.prompt
        path = find_project_directory() / self.prompt_file.expanduser()
        try:
            prompt = path.read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeDecodeError) as error:
            raise ValueError(f"TURNTAPE_PROMPT_FILE: cannot read {path} as UTF-8 text ({error}).") from None
        if not prompt or "\0" in prompt:
            raise ValueError(f"TURNTAPE_PROMPT_FILE: {path} is empty or is not UTF-8 text.")
        return prompt

    @model_validator(mode="after")
    def _validate_prompt(self) -> Self:
        if self.prompt and self.prompt_file:
            raise ValueError("Set TURNTAPE_PROMPT or TURNTAPE_PROMPT_FILE, not both.")
        self.read_custom_prompt()
        return self


class ServerSettings(SettingsSection):
    max_calls: int = Field(32, ge=1)
    drain_s: float = Field(600, ge=0, allow_inf_nan=False)
    dashboard: bool = True
    dashboard_url: _WebUrl | None = None
    log_level: Annotated[Literal["trace", "debug", "info", "warning", "error"], _lowercase] = "warning"
    ice_servers: tuple[str, ...] = ()
    ice_addresses: tuple[str, ...] = ()
    turn_username: str | None = None
    turn_password: SecretStr | None = None
    public_url: _WebUrl | None = None
    twilio_auth_token: SecretStr | None = Field(None, validation_alias="TWILIO_AUTH_TOKEN")
    daily_token: SecretStr | None = Field(None, validation_alias="DAILY_ROOM_TOKEN")

    _split_lists = field_validator("ice_servers", "ice_addresses", mode="before")(split_commas)

    @field_validator("ice_servers")
    @classmethod
    def _validate_ice_servers(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        if not all(_ICE_SERVER_PATTERN.fullmatch(url) for url in urls):
            raise ValueError("list addresses such as stun:host:3478,turn:host:3478?transport=tcp")
        return urls

    @field_validator("ice_addresses")
    @classmethod
    def _normalize_ice_addresses(cls, addresses: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(ipaddress.ip_address(address)) for address in addresses)

    @model_validator(mode="after")
    def _validate_turn_credentials(self) -> Self:
        uses_turn = any(url.startswith("turn") for url in self.ice_servers)
        if uses_turn and not (self.turn_username and self.turn_password):
            raise ValueError("A TURN server needs TURNTAPE_TURN_USERNAME and TURNTAPE_TURN_PASSWORD.")
        return self

    def get_ice_config(self) -> list[dict[str, str | None]]:
        """Return the STUN and TURN servers, in the format that browsers and aiortc accept."""
        password = self.turn_password.get_secret_value() if self.turn_password else None
        credentials = {"username": self.turn_username, "credential": password}
        return [{"urls": url, **(credentials if url.startswith("turn") else {})} for url in self.ice_servers]
