"""Builds each call's STT, LLM and TTS services. Only the SDKs in use are imported."""

import asyncio
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from pipecat.frames.frames import Frame, LLMMessagesAppendFrame, TTSSpeakFrame
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.services.stt_service import STTService
from pipecat.services.tts_service import TTSService

from turntape import client
from turntape.bot.llm_services import build_llm, build_opening_message, build_system_prompt
from turntape.bot.provider_config import ProviderConfig, select_provider
from turntape.bot.settings import ProviderSettings
from turntape.bot.speech_services import build_cartesia_tts, build_deepgram_stt, build_deepgram_tts
from turntape.core.providers import DEFAULT_CARTESIA_VOICE, DEFAULT_MODELS, NO_KEY, Stage
from turntape.core.settings import Settings

Services = tuple[STTService, LLMService[Any], TTSService]
_configs_by_service: WeakKeyDictionary[FrameProcessor, ProviderConfig] = WeakKeyDictionary()


def get_provider_config(service: FrameProcessor) -> ProviderConfig | None:
    """Return the configuration that `Providers` built `service` from, or None if it did not."""
    return _configs_by_service.get(service)


def _import_local() -> Any:
    return import_module("turntape.bot.local")


class Providers:
    """Builds the services that the settings select. `llm` and `tts` name the providers to try first."""

    def __init__(self, *, llm: str | None = None, tts: str | None = None) -> None:
        self._preferred: dict[Stage, str | None] = {"stt": None, "llm": llm, "tts": tts}

    @cached_property
    def settings(self) -> Settings:
        """Loaded on first use, so that `main` reports an invalid setting instead of an import failing."""
        return Settings.load()

    @property
    def provider_settings(self) -> ProviderSettings:
        return self.settings.get_section(ProviderSettings)

    @cached_property
    def proxy_url(self) -> str | None:
        return self.provider_settings.proxy_url

    @cached_property
    def configs(self) -> dict[Stage, ProviderConfig]:
        """Each stage's provider. The first access blocks while local models are downloaded and loaded."""
        configs = {
            stage: select_provider(stage, self.provider_settings, self._preferred[stage])
            for stage in DEFAULT_MODELS
        }
        for stage, config in configs.items():
            if config.is_local:
                prepare_model = getattr(_import_local(), f"prepare_{stage}")
                configs[stage] = replace(config, model=prepare_model(self.settings))
        return configs

    @cached_property
    def prompt(self) -> str:
        if self.configs["llm"].is_local:
            return self.provider_settings.read_custom_prompt() or str(_import_local().SYSTEM_PROMPT)
        return build_system_prompt(self.provider_settings)

    def opening(self) -> Frame:
        """Return the frame that makes the bot greet the caller."""
        if self.configs["llm"].is_local:  # The local model cannot follow an instruction to greet.
            return TTSSpeakFrame(self.provider_settings.greeting)
        return LLMMessagesAppendFrame([build_opening_message()], run_llm=True)

    async def services(self, session_id: str | None = None) -> Services:
        """Build one call's STT, LLM and TTS on a thread, since an SDK's set-up would block live calls."""
        return await asyncio.to_thread(self.build, session_id)

    def build(self, session_id: str | None = None) -> Services:
        return self.build_stt(), self.build_llm(session_id), self.build_tts()

    def build_stt(self) -> STTService:
        config = self.configs["stt"]
        service: STTService
        if config.is_local:
            service = _import_local().LocalSTTService(turntape_settings=self.settings)
        else:
            service = build_deepgram_stt(config)
        return _register_service(service, config)

    def build_llm(self, session_id: str | None = None) -> LLMService[Any]:
        """Build the LLM service. A proxy attributes its requests to `session_id`."""
        config = self.configs["llm"]
        service: LLMService[Any]
        if config.is_local:
            service_class = _import_local().LocalLLMService
            llm_settings = service_class.Settings(system_instruction=self.prompt)
            service = service_class(settings=llm_settings, turntape_settings=self.settings)
        else:
            service = build_llm(config, self.prompt, self._create_proxied_client(config, session_id))
        return _register_service(service, config)

    def build_tts(self, **options: Any) -> TTSService:
        """Build the TTS service. `options` go to its constructor."""
        config = self.configs["tts"]
        service: TTSService
        if config.is_local:
            service = _import_local().LocalTTSService(turntape_settings=self.settings, **options)
        elif config.provider == "deepgram":
            service = build_deepgram_tts(config, options)
        else:
            service = build_cartesia_tts(
                config, self.provider_settings.voice or DEFAULT_CARTESIA_VOICE, options
            )
        return _register_service(service, config)

    def _create_proxied_client(self, config: ProviderConfig, session_id: str | None) -> Any:
        if self.proxy_url is None:
            return None
        provider: Any = config.provider
        key = config.key or NO_KEY
        return client.for_voice(
            provider,
            api_key=key,
            proxy_url=self.proxy_url,
            provider_url=config.base_url,
            session=session_id,
            settings=self.settings,
        )


def _register_service[Service: FrameProcessor](service: Service, config: ProviderConfig) -> Service:
    _configs_by_service[service] = config
    return service
