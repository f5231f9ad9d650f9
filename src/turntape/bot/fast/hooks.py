"""Helpers that inspect and wrap another library's objects."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def wrap_method(target: object, method: str) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that replaces `method` of `target`. The wrapper first receives the original."""

    def install_wrapper(wrapper: Callable[..., Any]) -> None:
        setattr(target, method, functools.partial(wrapper, getattr(target, method)))

    return install_wrapper


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class whose module may be slow to import, or not installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def require_attributes(target: object, *names: str) -> None:
    """Raise AttributeError unless `target`, an instance or a class, has each name or assigns it later."""
    owner = target if isinstance(target, type) else type(target)
    assigned = {name for base in owner.__mro__ for name in vars(base).get("__static_attributes__", ())}
    for name in names:
        if name not in assigned and not hasattr(target, name):
            raise AttributeError(f"{getattr(target, '__name__', owner.__name__)} has no attribute {name!r}")
