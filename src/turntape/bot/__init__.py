"""The building blocks of the numbered bots: providers, `Call`, and the call server."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turntape.bot.call import Call
    from turntape.bot.launch import main
    from turntape.bot.metrics import prometheus
    from turntape.bot.providers import Providers
    from turntape.bot.tools import roll_dice

__all__ = ["Call", "Providers", "main", "prometheus", "roll_dice"]
_MODULES_BY_NAME = {
    "Call": "call",
    "Providers": "providers",
    "main": "launch",
    "prometheus": "metrics",
    "roll_dice": "tools",
}


def __getattr__(name: str) -> object:
    # Lazy, so that reading the bots' settings loads no Pipecat.
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
