"""Tools to test a voice bot without providers or a microphone: loopback servers, a caller and a browser."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turntape.caller.speech import LINES, RATE, Speech, Word, speak
from turntape.caller.tape import Exchange, Tape
from turntape.core.errors import require_extra
from turntape.testing.browser import CHROMIUM_FLAGS, Browser, find_chromium
from turntape.testing.loopback import loopback_only
from turntape.testing.otlp import OtlpReceiver
from turntape.testing.process import BotProcess
from turntape.testing.rig import Rig
from turntape.testing.script import Reply, Request, Timing, ToolCall
from turntape.testing.server import free_port

if TYPE_CHECKING:
    from turntape.caller.client import Caller
    from turntape.caller.media import Network

__all__ = [
    "CHROMIUM_FLAGS",
    "LINES",
    "RATE",
    "BotProcess",
    "Browser",
    "Caller",
    "Exchange",
    "Network",
    "OtlpReceiver",
    "Reply",
    "Request",
    "Rig",
    "Speech",
    "Tape",
    "Timing",
    "ToolCall",
    "Word",
    "find_chromium",
    "free_port",
    "loopback_only",
    "speak",
]


def __getattr__(name: str) -> Any:
    # Only these need aiortc, which the base install lacks.
    if name not in ("Caller", "Network"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("bot", "aiortc")
    return getattr(import_module("turntape.caller.client"), name)
