"""Builds Pipecat's Deepgram and Cartesia services."""

from collections.abc import Callable
from functools import partial
from typing import Any

from loguru import logger
from pipecat.services.stt_service import STTService
from pipecat.services.tts_service import TTSService

from turntape.bot.fast import compat
from turntape.bot.provider_config import ProviderConfig
from turntape.core.providers import NO_KEY


def build_deepgram_stt(config: ProviderConfig) -> STTService:
    build: Callable[..., STTService]
    if config.is_flux_stt:
        from pipecat.services.deepgram.flux.stt import DeepgramFluxSTTService

        build = partial(
            DeepgramFluxSTTService,
            url=f"{config.socket_url}/v2/listen",
            settings=DeepgramFluxSTTService.Settings(model=config.model),
        )
    else:
        from pipecat.services.deepgram.stt import DeepgramSTTService

        build = partial(
            DeepgramSTTService,
            base_url=config.base_url,
            settings=DeepgramSTTService.Settings(model=config.model),
        )
    return _build_deepgram_service(build, config)


def build_cartesia_tts(config: ProviderConfig, voice: str, options: dict[str, Any]) -> TTSService:
    from turntape.bot.tts.cartesia import CartesiaTTSService

    return CartesiaTTSService(
        api_key=config.key or NO_KEY,
        url=f"{config.socket_url}/tts/websocket",
        settings=CartesiaTTSService.Settings(model=config.model, voice=voice),
        **options,
    )


def build_deepgram_tts(config: ProviderConfig, options: dict[str, Any]) -> TTSService:
    from turntape.bot.tts.aura import DeepgramTTSService

    def build(**defaults: Any) -> TTSService:
        settings = DeepgramTTSService.Settings(model=config.model, voice=config.model)
        return DeepgramTTSService(base_url=config.socket_url, settings=settings, **defaults | options)

    return _build_deepgram_service(build, config)


def _build_deepgram_service[Service](build: Callable[..., Service], config: ProviderConfig) -> Service:
    """Call `build` with the API key and the training opt-out.

    Training is allowed only if `Call.run` can revoke it for a caller who declines recording.
    """
    api_key = config.key or NO_KEY
    if config.allows_training:
        service = build(api_key=api_key, mip_opt_out=False)
        if compat.can_opt_out_of_training(service):
            return service
        logger.warning(
            "TURNTAPE_DEEPGRAM_TRAINING is ignored: this Pipecat has no opt-out for a single call."
        )
    return build(api_key=api_key, mip_opt_out=True)
