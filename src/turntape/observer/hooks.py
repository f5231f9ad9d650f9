"""Helpers that the listeners share. They use only Pipecat's public API."""

from collections.abc import Callable
from typing import Any

from pipecat.frames.frames import Frame
from pipecat.processors.frame_processor import FrameProcessor

from turntape.core.events import Service
from turntape.core.messages import sanitize_json
from turntape.recording.recorder import Recorder

_SERVICES_PACKAGE = "pipecat.services."


def listen_before_processing(
    recorder: Recorder, processor: FrameProcessor, listener: Callable[[Frame], None]
) -> None:
    """Call `listener` with each frame just before `processor` processes it. Errors go to `recorder`."""

    def on_before_process_frame(_: FrameProcessor, frame: Frame) -> None:
        try:
            listener(frame)
        except Exception as error:
            recorder.report_error(error)

    processor.add_event_handler("on_before_process_frame", on_before_process_frame)


def get_service_setting(service: FrameProcessor, name: str) -> Any:
    """Return the setting `name` of `service` if it is a string or a number, and otherwise None."""
    value = getattr(getattr(service, "settings", None), name, None)
    return sanitize_json(value) if isinstance(value, str | int | float) else None


def describe_service(service: FrameProcessor) -> Service:
    """Return the provider, model and voice of `service`."""
    voice = get_service_setting(service, "voice")
    return Service(_get_provider_name(service), get_service_setting(service, "model") or voice, voice)


def _get_provider_name(service: FrameProcessor) -> str:
    """Return `service.turntape_provider`, or its package in `pipecat.services`, or its class name."""
    provider: str | None = getattr(service, "turntape_provider", None)
    if provider:
        return provider
    for base in type(service).__mro__:
        if base.__module__.startswith(_SERVICES_PACKAGE) and base.__module__.count(".") > 2:
            return base.__module__.split(".")[2]
    return type(service).__name__
