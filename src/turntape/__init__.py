"""Telemetry for Pipecat voice bots. Names are imported on first use, so `import turntape` is fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turntape.core.errors import TurntapeError
    from turntape.observer.attach import attach, get_recording
    from turntape.observer.frame_observer import TurntapeObserver
    from turntape.observer.startup import prepare
    from turntape.recording.handle import Recording
    from turntape.recording.lifecycle import drain
    from turntape.sinks.base import Sink
    from turntape.turns.records import Audio, Call, Events, Turn

__all__ = [
    "Audio",
    "Call",
    "Events",
    "Recording",
    "Sink",
    "Turn",
    "TurntapeError",
    "TurntapeObserver",
    "attach",
    "drain",
    "get_recording",
    "prepare",
]

_MODULE_BY_NAME = {
    "Audio": "turns.records",
    "Call": "turns.records",
    "Events": "turns.records",
    "Recording": "recording.handle",
    "Sink": "sinks.base",
    "Turn": "turns.records",
    "TurntapeError": "core.errors",
    "TurntapeObserver": "observer.frame_observer",
    "attach": "observer.attach",
    "drain": "recording.lifecycle",
    "get_recording": "observer.attach",
    "prepare": "observer.startup",
}


def __getattr__(name: str) -> Any:
    if name in ("client", "testing"):
        return import_module(f"turntape.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"turntape.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'turntape' has no attribute {name!r}")
