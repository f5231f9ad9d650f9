"""The settings of the access policy."""

from pydantic import SecretStr, field_validator

from turntape.core.settings import SettingsSection, split_commas
from turntape.serving.hosts import parse_host_name

MIN_TOKEN_LENGTH = 8
GENERATE_TOKEN_HINT = 'python -c "import secrets; print(secrets.token_urlsafe())" generates one'


class ServingSettings(SettingsSection):
    token: SecretStr | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()

    _split_lists = field_validator("allowed_hosts", "allowed_origins", mode="before")(split_commas)

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        text = token.get_secret_value() if token else None
        if text and not (len(text) >= MIN_TOKEN_LENGTH and text.isascii() and text.isprintable()):
            raise ValueError(f"expected {MIN_TOKEN_LENGTH} or more ASCII characters ({GENERATE_TOKEN_HINT})")
        return token

    @field_validator("allowed_hosts")
    @classmethod
    def _normalize_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(parse_host_name(host.split("://")[-1].rstrip("/")) for host in hosts)
        if not all(names) or any("*" in name for name in names):
            raise ValueError("expected host names without wildcards, such as bot.example.com")
        return names

    @field_validator("allowed_origins")
    @classmethod
    def _normalize_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.lower().rstrip("/") for origin in origins)
        if not all(parse_host_name(origin.partition("://")[2]) and "*" not in origin for origin in origins):
            raise ValueError("expected origins without wildcards, such as http://localhost:5173")
        return origins
