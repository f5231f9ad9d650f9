"""Finds sinks by name: built in, in the `turntape.sinks` entry-point group, or given as `module:Class`."""

from collections.abc import Callable, Collection, Container
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import override

from turntape.core.errors import TurntapeError, describe_error
from turntape.core.settings import Settings
from turntape.sinks.base import Sink, SinkContext, SinkFactory

ENTRY_POINT_GROUP = "turntape.sinks"
DEFAULT_SINK_NAMES = ("console", "otel", "store", "wav")

# Import paths, so that a sink's dependencies are loaded only if it is used.
_BUILT_IN_FACTORIES = {
    "console": "turntape.sinks.console:ConsoleSinkFactory",
    "otel": "turntape.sinks.otel.factory:TraceSinkFactory",
    "store": "turntape.sinks.store:StoreSinkFactory",
    "wav": "turntape.sinks.recordings:RecordingSinkFactory",
    "jsonl": "turntape.sinks.jsonl:JsonlSinkFactory",
}


def prepare_sink(name: str, settings: Settings) -> list[str]:
    """Validate a sink's configuration and initialize it. Return status lines that name its destination."""
    return _load_factory(name).prepare(settings)


def create_sinks(
    name: str, settings: Settings, enabled_sinks: Container[object] = (), pipecat_tracing: bool = False
) -> list[Sink]:
    """Create the sinks of `name` for one call, which also uses `enabled_sinks`."""
    return _load_factory(name).create_sinks(SinkContext(settings, enabled_sinks, pipecat_tracing))


def is_session_id_used(session_id: str, enabled_sinks: Collection[object], settings: Settings) -> bool:
    """Return whether a built-in sink among `enabled_sinks` already has a call with `session_id`."""
    context = SinkContext(settings, enabled_sinks)
    # The store is queried last: if the database is unavailable, the files have been checked already.
    names = [name for name in ("jsonl", "wav", "store") if name in enabled_sinks]
    return any(_load_factory(name).has_session(context, session_id) for name in names)


class _CallableFactory(SinkFactory):
    """Adapts a sink class, or a function without parameters that returns a sink."""

    def __init__(self, name: str, create_sink: Callable[[], Sink]) -> None:
        self._name = name
        self._create_sink = create_sink

    @override
    def prepare(self, settings: Settings) -> list[str]:
        return [f"Sink: {self._name}"]

    @override
    def create_sinks(self, context: SinkContext) -> list[Sink]:
        return [self._create_sink()]


@cache
def _load_factory(name: str) -> SinkFactory:
    entry_point = _find_entry_point(name)
    try:
        target = entry_point.load()
    except Exception as error:
        raise TurntapeError(f"The sink {name!r} cannot be loaded: {describe_error(error)}") from error
    if isinstance(target, type) and issubclass(target, SinkFactory):
        return target()
    return _CallableFactory(name, target)


def _find_entry_point(name: str) -> EntryPoint:
    import_path = _BUILT_IN_FACTORIES.get(name.lower(), name)
    if ":" in import_path:
        return EntryPoint(name, import_path, ENTRY_POINT_GROUP)
    installed = {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name.lower() not in installed:
        names = ", ".join([*_BUILT_IN_FACTORIES, *installed])
        raise TurntapeError(f"There is no sink named {name!r}. Use one of {names}, or write module:Class.")
    return installed[name.lower()]
