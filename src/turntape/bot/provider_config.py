"""Selects each stage's provider, without importing Pipecat or using the network."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from turntape.bot.settings import ProviderSettings
from turntape.core.errors import TurntapeError
from turntape.core.providers import BASE_URLS, DEFAULT_MODELS, DISPLAY_NAMES, Stage

LOCAL = "local"


class MissingKeyError(TurntapeError):
    """The settings name a provider that has neither an API key nor a custom endpoint."""


@dataclass(frozen=True)
class ProviderConfig:
    stage: Stage
    provider: str
    model: str = ""
    base_url: str = ""
    key: str | None = field(default=None, repr=False)
    allows_training: bool = False

    @property
    def is_local(self) -> bool:
        return self.provider == LOCAL

    @property
    def is_flux_stt(self) -> bool:
        """Deepgram serves its Flux speech-to-text models only at /v2/listen."""
        return (self.stage, self.provider) == ("stt", "deepgram") and self.model.startswith("flux")

    @property
    def has_custom_endpoint(self) -> bool:
        return urlsplit(self.base_url).hostname != urlsplit(BASE_URLS[self.provider]).hostname

    @property
    def vendor(self) -> str:
        return "Local" if self.is_local else DISPLAY_NAMES[self.provider]

    @property
    def key_name(self) -> str:
        return f"{self.provider.upper()}_API_KEY"

    @property
    def socket_url(self) -> str:
        if self.base_url.startswith("http"):
            return "ws" + self.base_url.removeprefix("http")
        return self.base_url


def select_provider(stage: Stage, settings: ProviderSettings, preferred: str | None = None) -> ProviderConfig:
    """Return the provider that `settings` names, or the first with a key or an endpoint, or local."""
    requested: str | None = getattr(settings, stage)
    candidates = (
        [requested] if requested else sorted(DEFAULT_MODELS[stage], key=lambda name: name != preferred)
    )
    for provider in candidates:
        if provider == LOCAL:
            break
        key = getattr(settings, f"{provider}_api_key")
        model = getattr(settings, f"{stage}_model")
        if (stage, provider) == ("tts", "deepgram"):  # An Aura voice is a model.
            model = settings.voice or model
        config = ProviderConfig(
            stage,
            provider,
            model or DEFAULT_MODELS[stage][provider],
            getattr(settings, f"{provider}_base_url") or BASE_URLS[provider],
            key.get_secret_value() if key else None,
            allows_training=provider == "deepgram" and settings.deepgram_training,
        )
        if config.key or config.has_custom_endpoint:
            return config
        if requested:
            raise MissingKeyError(
                f"TURNTAPE_{stage.upper()} asks for {config.vendor}, but {config.key_name} is not set. "
                f"Add the key to .env, or remove TURNTAPE_{stage.upper()}, and start the bot again."
            )
    return ProviderConfig(stage, LOCAL)
