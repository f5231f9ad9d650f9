"""Opens one connection to the configured speech provider."""

from typing import Any

from turntape.bot.provider_config import ProviderConfig
from turntape.core.providers import NO_KEY
from turntape.doctor.results import REQUEST_TIMEOUT_S


def check_deepgram(config: ProviderConfig) -> None:
    """Open a WebSocket. The handshake validates the key and the model, and an idle socket is not billed."""
    from deepgram import DeepgramClient, DeepgramClientEnvironment

    socket_url = config.socket_url
    http_url = _get_http_url(config)
    environment = DeepgramClientEnvironment(
        base=http_url, production=socket_url, agent=socket_url, agent_rest=http_url
    )
    sdk = DeepgramClient(api_key=config.key or NO_KEY, environment=environment, timeout=REQUEST_TIMEOUT_S)
    listen: Any = sdk.listen.v2 if config.is_flux_stt else sdk.listen.v1
    endpoint = listen if config.stage == "stt" else sdk.speak.v1
    with endpoint.connect(model=config.model, mip_opt_out=str(not config.allows_training).lower()):
        pass


class _CartesiaError(Exception):
    """An error event, with the attributes that `classify_exception` reads."""

    def __init__(self, event: Any) -> None:
        self.status_code = getattr(event, "status_code", None) or 400
        self.body = getattr(event, "message", None) or getattr(event, "error", None)


def check_cartesia(config: ProviderConfig, voice: str | None) -> None:
    """Synthesize one word, since only synthesis validates the combination of model and `voice`."""
    from cartesia import Cartesia

    request: Any = {
        "context_id": "turntape-doctor",
        "model_id": config.model,
        "voice": {"mode": "id", "id": voice},
        "transcript": "Hi.",
        "output_format": {"container": "raw", "encoding": "pcm_s16le", "sample_rate": 16000},
    }
    with (
        Cartesia(
            api_key=config.key or NO_KEY, base_url=_get_http_url(config), websocket_base_url=config.socket_url
        ) as sdk,
        sdk.tts.websocket_connect() as socket,
    ):
        socket.send(request)
        while (event := socket.parse_event(socket.recv_bytes(REQUEST_TIMEOUT_S))).type != "done":
            if event.type == "error":
                raise _CartesiaError(event)


def _get_http_url(config: ProviderConfig) -> str:
    return "http" + config.socket_url.removeprefix("ws")
