"""Describes a bot's providers and data destinations, for the terminal and for the call page."""

from collections.abc import Sequence
from typing import Any

from turntape.bot.child_server import ChildServer
from turntape.bot.provider_config import ProviderConfig
from turntape.bot.providers import Providers
from turntape.core.providers import Stage
from turntape.core.settings import Settings

LOCAL_LLM_NOTICE = (
    "The local language model is only a demonstration: it is tiny, often wrong, and has no tools."
)
_STAGE_LABELS: dict[Stage, str] = {"stt": "STT", "llm": "LLM", "tts": "TTS"}
_KEY_NAMES: dict[Stage, str] = {
    "stt": "DEEPGRAM_API_KEY",
    "llm": "OPENAI_API_KEY or ANTHROPIC_API_KEY",
    "tts": "CARTESIA_API_KEY or DEEPGRAM_API_KEY",
}


def _describe_provider(config: ProviderConfig, providers: Providers) -> str:
    if config.is_local:
        if getattr(providers.provider_settings, config.stage):
            return f"{config.model}, local"
        return f"{config.model}, local (no {_KEY_NAMES[config.stage]})"
    name = f"{config.vendor} {config.model}"
    if config.stage == "llm" and providers.proxy_url:
        return f"{name}, through the proxy at {providers.proxy_url}"
    return f"{name}, at {config.base_url}" if config.has_custom_endpoint else name


class Banner:
    def __init__(
        self, name: str, sinks: Sequence[Any] | None, settings: Settings, dashboard_url: str | None
    ) -> None:
        self.name = name
        self.providers: Providers | None = None
        self.destinations: Sequence[str] = ()
        self.dashboard: ChildServer | None = None
        self._dashboard_url = dashboard_url
        self._sinks = None if sinks is None else [*sinks, *settings.sinks]

    @property
    def dashboard_url(self) -> str | None:
        return self.dashboard.url if self.dashboard else self._dashboard_url

    def may_use_sink(self, sink: str) -> bool:
        return self._sinks is None or sink in self._sinks

    def format_for_terminal(self, url: str, needs_token: bool) -> str:
        lines = [f"turntape: {self.name}", "", *self._format_stage_lines(), *self.destinations]
        if self.dashboard_url:
            lines.append(f"Dashboard: {self.dashboard_url}")
        elif self.dashboard:
            state = "did not start" if self.dashboard.wait(0) else "starting; the call page will link to it"
            lines.append(f"Dashboard: {state}")
        hint = " (add /?token= and your TURNTAPE_TOKEN)" if needs_token else ""
        lines += ["", f"Open {url} to talk{hint}. Ctrl-C stops."]
        return "\n".join(f"  {line}".rstrip() for line in ["", *lines, ""])

    def get_page_config(self) -> dict[str, object]:
        configs = self.providers.configs.values() if self.providers else ()
        return {
            "name": self.name,
            "keeps": "audio" if self.may_use_sink("wav") else "transcript",
            "dashboard_url": self.dashboard_url,
            # Only a bot that uses `Call` supports /api/socket and `record`.
            "uses_call": self.providers is not None,
            "stages": [
                {
                    "label": _STAGE_LABELS[config.stage],
                    "vendor": config.vendor,
                    "model": config.model,
                    "local": config.is_local,
                }
                for config in configs
            ],
        }

    def _format_stage_lines(self) -> list[str]:
        if self.providers is None:
            return []
        configs = self.providers.configs
        lines = [
            f"{_STAGE_LABELS[stage]}: {_describe_provider(config, self.providers)}"
            for stage, config in configs.items()
        ]
        if configs["llm"].is_local:
            lines.append(LOCAL_LLM_NOTICE)
        if configs["tts"].is_local:
            from turntape.bot.local import PIPER_NOTICE

            lines.append(PIPER_NOTICE)
        return lines
