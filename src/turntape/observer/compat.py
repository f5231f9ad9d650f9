"""Every private attribute of Pipecat or aiortc that the recorder uses, and its method patching.

Tests fail if any of it changes. Pipecat is imported for type checking only, so this module loads beside
any release.
"""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipecat.observers.base_observer import BaseObserver
    from pipecat.pipeline.worker import PipelineWorker
    from pipecat.processors.frame_processor import FrameProcessor
    from pipecat.services.tts_service import TTSService
    from pipecat.transports.base_input import BaseInputTransport
    from pipecat.transports.base_output import BaseOutputTransport
    from pipecat.transports.base_transport import BaseTransport

    from turntape.recording.recorder import Recorder

_OPUS_PACKET_S = 0.02


def replace_method(target: object, method_name: str, replacement: Callable[..., Any]) -> None:
    """Replace a method on the instance `target`, leaving its class unchanged."""
    setattr(target, method_name, replacement)


def call_before(recorder: Recorder, target: object, method_name: str, listener: Callable[..., None]) -> None:
    """Call `listener` with the arguments of each call of a method that has no equivalent Pipecat event.

    An error in `listener` goes to `recorder`, and the method is still called.
    """
    original = getattr(target, method_name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            listener(*args, **kwargs)
        except Exception as error:
            recorder.report_error(error)
        return original(*args, **kwargs)

    replace_method(target, method_name, wrapper)


def get_observers(worker: PipelineWorker) -> list[BaseObserver]:
    return list(worker._observer._observers)


def get_input_sample_rate(transport: BaseInputTransport) -> int | None:
    """Return the configured rate, which unlike `sample_rate` is known before the transport is set up."""
    return transport._params.audio_in_sample_rate


def get_output_sample_rate(transport: BaseOutputTransport) -> int | None:
    return transport._params.audio_out_sample_rate


def has_mixer(transport: BaseOutputTransport) -> bool:
    return bool(transport._params.audio_out_mixer)


def get_response_model(llm: object) -> str | None:
    """Return the model that the last response named. The Responses API services have no accessor for it."""
    if hasattr(llm, "get_full_model_name"):
        return llm.get_full_model_name() or None
    return getattr(llm, "_full_model_name", None) or None


def is_streaming_tokens(tts: TTSService) -> bool:
    return tts._is_streaming_tokens


def get_llm_output_method_name(llm: FrameProcessor) -> str:
    """Return the method that frames pass after any LLM extensions and before the speculation gate.

    Extensions remove control text, such as a turn-completion marker, that `push_frame` still sees.
    """
    return "_push_past_extensions" if hasattr(llm, "_push_past_extensions") else "push_frame"


def get_client_transport(input_transport: BaseInputTransport) -> BaseTransport | None:
    """Return the transport that owns `input_transport`, if it has events for its client's connection."""
    transport = getattr(input_transport, "_transport", None)
    event_names = getattr(transport, "_event_handlers", ())
    if "on_client_connected" in event_names and "on_client_disconnected" in event_names:
        return transport
    return None


def get_peer_connection(input_transport: BaseInputTransport) -> Any:
    """Return the `RTCPeerConnection` of a `SmallWebRTCTransport`, or None for any other transport."""
    client = getattr(input_transport, "_client", None)
    connection = getattr(client, "_webrtc_connection", None)
    return connection and connection.pc


def get_jitter_buffer_delay_s(peer_connection: Any) -> float | None:
    """Return how long received audio is buffered before the pipeline gets it."""
    transceivers = peer_connection.getTransceivers()
    receiver = next((item.receiver for item in transceivers if item.kind == "audio"), None)
    if receiver is None:
        return None
    buffer = receiver._RTCRtpReceiver__jitter_buffer
    packet_count: int = buffer._prefetch if hasattr(buffer, "_prefetch") else buffer._keep + 1
    return packet_count * _OPUS_PACKET_S
