"""The interface of a sink, and of the factory that the registry creates it with."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from turntape.core.settings import Settings


class Sink(Protocol):
    """A destination of records. `write` runs on a dedicated thread for each call, so it may block.

    It receives each `Turn`, or the record types in its `accepts` tuple. If it raises `OSError`, the write is
    retried; any other exception drops the record, and the drop is counted under the sink's `name`. An
    optional `close` method is called at the end of each call.
    """

    def write(self, record: Any, /) -> None: ...


@dataclass(frozen=True)
class SinkContext:
    """What a factory knows about the call that it creates sinks for."""

    settings: Settings
    enabled_sinks: Container[object] = ()
    pipecat_tracing: bool = False


class SinkFactory(ABC):
    """Prepares and creates the sinks of one name."""

    @abstractmethod
    def prepare(self, settings: Settings) -> list[str]:
        """Validate the configuration and do slow initialization. Return status lines for start-up."""

    @abstractmethod
    def create_sinks(self, context: SinkContext) -> list[Sink]:
        """Create new sinks for one call. This must not block."""

    def has_session(self, context: SinkContext, session_id: str) -> bool:
        """Return whether the destination already has a call with `session_id`."""
        return False


def check_writable(directory: Path) -> None:
    """Create `directory` if necessary. Raises `Unavailable` if no file can be created in it."""
    from turntape.store.files import create_write_error, make_private_directory

    make_private_directory(directory)
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise create_write_error(directory, error) from error
