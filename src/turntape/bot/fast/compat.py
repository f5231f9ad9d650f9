"""Every use of a private part of Pipecat, aiortc or a provider's SDK.

A function raises AttributeError or ImportError, before it modifies anything, if a part that it needs is
missing. tests/bot/fast/test_compat.py checks that, and the behavior that these functions rely on.
"""

import asyncio
import contextlib
import functools
import json
import ssl
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from pipecat.frames.frames import AudioRawFrame, InputAudioRawFrame

from turntape.bot.fast.hooks import is_instance, require_attributes, wrap_method
from turntape.bot.fast.optimizations import Optimization, try_enable

if TYPE_CHECKING:
    from pipecat.audio.turn.smart_turn.base_smart_turn import BaseSmartTurn
    from pipecat.audio.vad.vad_analyzer import VADAnalyzer, VADState
    from pipecat.observers.base_observer import FrameProcessed, FramePushed
    from pipecat.pipeline.worker import PipelineWorker
    from pipecat.processors.aggregators.llm_response_universal import LLMUserAggregator
    from pipecat.services.llm_service import LLMService
    from pipecat.services.tts_service import TTSService
    from pipecat.transports.base_input import BaseInputTransport
    from pipecat.utils.text.base_text_aggregator import BaseTextAggregator

# The models


def get_blocking_analyzer(vad: VADAnalyzer) -> Callable[[bytes], VADState]:
    return vad._run_analyzer


def set_model_executor(analyzer: Any, executor: Executor) -> None:
    require_attributes(analyzer, "_executor")
    analyzer._executor = executor


def warm_up_model(analyzer: BaseSmartTurn) -> None:
    analyzer._predict_endpoint(np.zeros(1, np.float32))


# Deepgram


def can_opt_out_of_training(service: object) -> bool:
    return hasattr(service, "_mip_opt_out")


def opt_out_of_training(service: Any) -> None:
    """Make a Deepgram service send mip_opt_out=true when it connects. Other processors are unchanged."""
    if can_opt_out_of_training(service):
        service._mip_opt_out = True


def _get_socket_attribute(stt: object) -> str:
    """Up to 1.17, Pipecat holds a connection of Deepgram's SDK. Later releases hold a WebSocket."""
    name = "_websocket"
    if not is_instance(stt, "pipecat.services.websocket_service", "WebsocketService"):
        name = "_connection"
    require_attributes(stt, name)
    return name


class DeepgramStream:
    """Reports the audio sent to Nova, and the end offset of each final. Pipecat hides the empty finals."""

    def __init__(
        self, stt: Any, on_audio: Callable[[bytes], None], on_final: Callable[[float], None]
    ) -> None:
        require_attributes(stt, "run_stt", "_on_message", "_channels")
        socket_attribute = _get_socket_attribute(stt)
        self.sent_s = 0.0
        self.channel_count: int = stt._channels
        socket = None
        connected_s = 0.0

        @wrap_method(stt, "run_stt")
        def run_stt(send: Any, audio: bytes) -> Any:
            nonlocal socket, connected_s
            if getattr(stt, socket_attribute) is not socket:  # Deepgram's offsets restart at 0.
                socket = getattr(stt, socket_attribute)
                connected_s = self.sent_s
            self.sent_s += len(audio) / (2 * self.channel_count * stt.sample_rate)
            on_audio(audio)
            return send(audio)

        @wrap_method(stt, "_on_message")
        async def on_message(handle: Any, message: object) -> None:
            await handle(message)
            fields = message if isinstance(message, dict) else getattr(message, "__dict__", {})
            match fields:
                case {"type": "Results", "is_final": True, "start": start_s, "duration": duration_s}:
                    on_final(connected_s + start_s + duration_s)


def create_finalize_sender(stt: Any) -> Callable[[], Awaitable[None]]:
    """Return a function that sends Finalize on Nova's current connection."""
    require_attributes(stt, "request_finalize")
    socket_attribute = _get_socket_attribute(stt)
    method = "send"
    message: object = json.dumps({"type": "Finalize"})
    if socket_attribute == "_connection":
        from deepgram.listen.v1.socket_client import AsyncV1SocketClient
        from deepgram.listen.v1.types import ListenV1Finalize

        method = "send_finalize"
        message = ListenV1Finalize(type="Finalize")
        require_attributes(AsyncV1SocketClient, method)

    async def send_finalize() -> None:
        if socket := getattr(stt, socket_attribute):
            stt.request_finalize()
            with contextlib.suppress(Exception):  # Pipecat detects a broken connection, and reconnects.
                await getattr(socket, method)(message)

    return send_finalize


# The other services


def get_stop_strategies(aggregator: LLMUserAggregator) -> list[Any]:
    return list(aggregator._user_turn_controller.user_turn_strategies.stop or [])


@functools.cache
def share_certificates() -> None:
    """Each secure WebSocket and HTTP client would otherwise load the CA certificates again, for 16 ms."""
    context = ssl.create_default_context()

    def connect_with_context(original: Any, url: str, **options: Any) -> Any:
        return original(url, **({"ssl": context} if url.startswith("wss:") else {}) | options)

    def get_context(default: ssl.SSLContext, original: Any, **options: Any) -> Any:
        return (
            default if options == {"verify": True, "cert": None, "trust_env": True} else original(**options)
        )

    wrappers: dict[tuple[Any, str], Callable[..., Any]] = {
        (import_module("pipecat.services.websocket_service"), "websocket_connect"): connect_with_context
    }
    if "deepgram" in sys.modules:  # Its SDK would load this part only at the first call.
        wrappers[import_module("deepgram.listen.v1.client"), "websockets_client_connect"] = (
            connect_with_context
        )
    for library in sys.modules.keys() & {"httpx", "httpx2"}:
        module = import_module(f"{library}._transports.default")
        wrappers[module, "create_ssl_context"] = functools.partial(get_context, module.create_ssl_context())
    for module, name in wrappers:
        require_attributes(module, name)
    for (module, name), wrapper in wrappers.items():
        wrap_method(module, name)(wrapper)


def get_speculation_gate(llm: LLMService[Any]) -> Any:
    """The gate's `is_speculating` is True until a speculation is confirmed or cancelled."""
    require_attributes(llm._speculation_gate, "is_speculating")
    return llm._speculation_gate


def has_http_sdk(llm: LLMService[Any]) -> bool:
    """True for a service that is, or should be, built on the OpenAI or Anthropic SDK."""
    return (
        hasattr(getattr(llm, "_client", None), "base_url")
        or is_instance(llm, "pipecat.services.openai.base_llm", "BaseOpenAILLMService")
        or is_instance(llm, "pipecat.services.anthropic.llm", "AnthropicLLMService")
    )


def set_sdk_client(llm: Any, sdk_client: object) -> None:
    """Replace the client of an OpenAI service, whose constructor has no parameter for one."""
    llm._client = sdk_client


def get_unconnected_http_client(llm: Any) -> tuple[Any, str] | None:
    """Return the HTTP client and URL of the service's SDK, unless it has an open connection or a proxy."""
    client = llm._client._client
    connections = client._transport._pool.connections
    is_ready = any(connection.is_available() and not connection.has_expired() for connection in connections)
    if any(client._mounts.values()) or is_ready:
        return None
    return client, str(llm._client.base_url)


def wrap_sentence_aggregator(
    tts: TTSService, wrap: Callable[[BaseTextAggregator, bool], BaseTextAggregator], is_slow_llm: bool
) -> None:
    """Replace the sentence aggregator with `wrap(aggregator, splits_at_words)`.

    Only `is_slow_llm` allows a split at any word: Cartesia, with max_buffer_delay_ms=0, needs complete
    phrases.
    """
    if tts._text_aggregator.aggregation_type != "sentence":
        return
    splits_at_words = (
        is_slow_llm and not tts._text_transforms and not tts._text_filters
    )  # They may match a phrase.
    aggregator = wrap(tts._text_aggregator, splits_at_words)
    if is_instance(tts, "pipecat.services.cartesia.tts", "CartesiaTTSService"):
        # Cartesia concatenates the pieces of a context with no separator.
        tts._append_trailing_space |= tts._reuse_context_id_within_turn
    tts._text_aggregator = aggregator  # type: ignore[assignment]


def get_service_settings(service: Any) -> Any:
    """Return the current model settings of a Pipecat service, including runtime updates."""
    return service._settings


def get_buffered_audio(stt: Any) -> bytearray:
    """Return the audio that a SegmentedSTTService has buffered for the current segment."""
    audio: bytearray = stt._audio_buffer
    return audio


def get_user_id(stt: Any) -> str:
    return str(stt._user_id)


def refresh_audio_context(tts: TTSService, context_id: str) -> None:
    tts._refresh_audio_context(context_id)


def delay_word_timestamps(tts: TTSService, start_pts: int) -> None:
    """Make the next context's words start no earlier than `start_pts`."""
    tracker = tts._word_timestamp_tracker
    tracker.last_pts = max(tracker.last_pts, start_pts)


class TTSServiceHooks:
    """A mixin, listed before TTSService, that exposes a private method as an overridable hook."""

    def wrap_untimed_text(self, context_id: str) -> contextlib.AbstractContextManager[None]:
        """Return a context in which Pipecat pushes the untimed text of `context_id` as if it was spoken."""
        return contextlib.nullcontext()

    async def _apply_force_complete(self, context_id: str, *args: Any, **kwargs: Any) -> None:
        with self.wrap_untimed_text(context_id):
            await super()._apply_force_complete(context_id, *args, **kwargs)  # type: ignore[misc]


# The observers


def spare_observers(worker: PipelineWorker) -> None:
    """Stop queueing, at every hop of every frame, reports that their observer would only throw away."""
    from pipecat.observers.base_observer import BaseObserver
    from pipecat.observers.turn_tracking_observer import TurnTrackingObserver
    from pipecat.pipeline.worker import IdleFrameObserver
    from pipecat.processors.frameworks.rtvi import RTVIObserver, RTVIObserverParams

    hub: Any = worker._observer
    require_attributes(hub, "_observers", "on_push_frame", "on_process_frame")
    require_attributes(RTVIObserver, "_params")
    require_attributes(RTVIObserverParams(), "user_audio_level_enabled", "bot_audio_level_enabled")
    require_attributes(IdleFrameObserver, "_idle_timeout_frames")

    def ignores_audio(observer: BaseObserver) -> bool:
        if type(observer) is RTVIObserver:
            return not (observer._params.user_audio_level_enabled or observer._params.bot_audio_level_enabled)
        if type(observer) is IdleFrameObserver:
            return not any(issubclass(kind, AudioRawFrame) for kind in observer._idle_timeout_frames)
        if is_instance(observer, "turntape.observer.frame_observer", "TurntapeObserver"):
            return True  # It receives audio through the processors' own events.
        return type(observer) is TurnTrackingObserver

    @wrap_method(hub, "on_push_frame")
    async def _(report: Any, data: FramePushed) -> None:
        if not (isinstance(data.frame, AudioRawFrame) and all(map(ignores_audio, hub._observers))):
            await report(data)

    @wrap_method(hub, "on_process_frame")
    async def _(report: Any, data: FrameProcessed) -> None:
        if any(type(each).on_process_frame is not BaseObserver.on_process_frame for each in hub._observers):
            await report(data)


# The transports


class WebRTCConnectionHooks:
    """A mixin, listed before SmallWebRTCConnection, that exposes private methods as overridable hooks."""

    async def answer_offer(self, sdp: str, create_answer: Callable[[str], Awaitable[None]]) -> None:
        """Called for each offer. `create_answer(sdp)` gathers the candidates and sets the answer."""
        await create_answer(sdp)

    def add_peer_listeners(self) -> None:
        """Called for each new RTCPeerConnection, after Pipecat has added its listeners."""

    async def _create_answer(self, sdp: str, type: str) -> None:
        create_answer = super()._create_answer  # type: ignore[misc]
        await self.answer_offer(sdp, lambda filtered_sdp: create_answer(filtered_sdp, type))

    def _setup_listeners(self) -> None:
        super()._setup_listeners()  # type: ignore[misc]
        self.add_peer_listeners()

    async def _close(self) -> None:
        # Closing cancels the timeout task, which may be the caller, and aiortc would then never finish.
        await asyncio.shield(super()._close())  # type: ignore[misc]


def has_unsent_messages(connection: Any) -> bool:
    """True until the data channel has opened, or Pipecat has timed out waiting for it."""
    return bool(connection._outgoing_messages_queue)


def count_unread_messages(connection: Any) -> int:
    return len(connection._pending_app_messages)


class _PacketInterceptor:
    """Replaces aiortc's jitter buffer, and forwards packets of other codecs to it."""

    _prefetch = 0  # The recorder reads the fixed buffer depth here.

    def __init__(self, original: Any, payload_type: int, add: Callable[[Any], None]) -> None:
        self._original = original
        self._payload_type = payload_type
        self._add = add

    def add(self, packet: Any, *args: Any, **kwargs: Any) -> Any:
        if packet.payload_type != self._payload_type:
            return self._original.add(packet, *args, **kwargs)
        self._add(packet)
        return False, []


class _FallbackTrack:
    """The input track for other codecs. It is disabled so that Pipecat does not warn of its silence."""

    def __init__(self, track: Any) -> None:
        self.recv = track.recv

    def is_enabled(self) -> bool:
        return False


def _on_opus_connected(transport: Any, handler: Callable[[Any, Any], None]) -> None:
    """Call `handler(connection, transceiver)` when a peer connects with Opus. It must be idempotent."""
    from aiortc import RTCRtpTransceiver

    client = transport._client
    require_attributes(RTCRtpTransceiver, "_codecs")
    require_attributes(client, "_handle_client_connected", "_webrtc_connection", "_callbacks")
    require_attributes(client._callbacks, "on_client_connected")

    def call_handler() -> None:
        connection = client._webrtc_connection
        for transceiver in connection.pc.getTransceivers()[:1]:
            if transceiver._codecs and transceiver._codecs[0].mimeType.lower() == "audio/opus":
                handler(connection, transceiver)

    @wrap_method(client._callbacks, "on_client_connected")
    async def on_client_connected(announce: Any, connection: Any) -> None:
        call_handler()  # Before the announcement starts the greeting.
        await announce(connection)

    @wrap_method(client, "_handle_client_connected")
    async def handle_client_connected(handle: Any) -> None:
        await handle()
        call_handler()  # Pipecat 1.19 resets the tracks at a renegotiation, and announces nothing.


def replace_webrtc_input(transport: Any, get_slack_s: Callable[[], float]) -> None:
    """Decode a SmallWebRTC peer's Opus packets directly, bypassing aiortc's jitter buffer and thread."""
    from aiortc import RTCRtpReceiver

    from turntape.bot.fast.opus import OpusDecoder, ReorderBuffer

    client = transport._client
    params = transport._params
    require_attributes(transport, "_audio_task", "_paused", "_audio_in_queue")
    require_attributes(client, "_in_sample_rate", "_audio_in_layout", "_audio_input_track")
    require_attributes(RTCRtpReceiver, "_enabled")

    def queue_audio(pcm: bytes) -> None:
        if transport._audio_task and not transport._paused:
            frame = InputAudioRawFrame(pcm, client._in_sample_rate, params.audio_in_channels)
            transport._audio_in_queue.put_nowait(frame)

    def replace_jitter_buffer(_: Any, transceiver: Any) -> None:
        receiver = transceiver.receiver
        if not (receiver.track and params.audio_in_enabled and client._audio_input_track):
            return
        with try_enable(Optimization.OPUS_INPUT):  # Only an instance shows a name-mangled attribute.
            original = receiver._RTCRtpReceiver__jitter_buffer
            if not isinstance(original, _PacketInterceptor):
                decoder = OpusDecoder(
                    client._in_sample_rate, client._audio_in_layout, queue_audio, get_slack_s
                )
                interceptor = _PacketInterceptor(
                    original, transceiver._codecs[0].payloadType, ReorderBuffer(decoder.add).add
                )
                receiver._RTCRtpReceiver__jitter_buffer = interceptor
            client._audio_input_track = _FallbackTrack(receiver.track)
            receiver._enabled = True

    _on_opus_connected(transport, replace_jitter_buffer)


def replace_webrtc_output(transport: Any) -> None:
    """Send a SmallWebRTC peer mono Opus that is encoded on the event loop."""
    from turntape.bot.fast.opus import SAMPLE_RATES, OpusTrack

    client = transport._client
    params = transport._params
    require_attributes(client, "_out_sample_rate", "_audio_output_track")

    def replace_track(connection: Any, _: Any) -> None:
        track = client._audio_output_track
        is_supported_format = params.audio_out_auto_silence and params.audio_out_channels == 1
        if (
            track
            and is_supported_format
            and client._out_sample_rate in SAMPLE_RATES
            and type(track) is not OpusTrack
        ):
            with try_enable(Optimization.OPUS_OUTPUT):
                opus_track = OpusTrack(client._out_sample_rate)
                connection.replace_audio_track(opus_track)
                client._audio_output_track = opus_track

    _on_opus_connected(transport, replace_track)


def enable_direct_input(transport: BaseInputTransport) -> None:
    """Replace Pipecat's input loop, which creates a task and a timer per frame for an unused timeout."""
    require_attributes(transport, "_params", "_audio_task_handler", "_audio_in_queue")

    @wrap_method(transport, "_audio_task_handler")
    async def handle_audio(run_original_handler: Any) -> None:
        # Read when the task starts, since a filter can be set after `tune`.
        if transport._params.audio_in_filter or not transport._params.audio_in_passthrough:
            await run_original_handler()
            return
        while True:
            frame = await transport._audio_in_queue.get()
            if frame.audio:
                await transport.push_frame(frame)
            transport._audio_in_queue.task_done()
