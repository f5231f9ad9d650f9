"""The public handle of a call's recording."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from turntape.core.ids import create_session_id
from turntape.recording.errors import call_and_log_error
from turntape.sinks.base import Sink

if TYPE_CHECKING:
    from turntape.recording.lifecycle import RecordingLifecycle


class Recording:
    """The recording of a call. `lifecycle` is None if it could not be set up; nothing is recorded then."""

    def __init__(self, lifecycle: RecordingLifecycle | None = None) -> None:
        self.lifecycle = lifecycle
        self._fallback_session_id = create_session_id()

    @property
    def session_id(self) -> str:
        """The id that the call is stored under."""
        return self.lifecycle.session_id if self.lifecycle else self._fallback_session_id

    def pause(self) -> None:
        """Stop recording text and audio, from now or from the start. Timings and costs are still recorded."""
        if self.lifecycle:
            self.lifecycle.pause()

    def resume(self) -> None:
        """Record audio again immediately, and text from the caller's next turn."""
        if self.lifecycle:
            self.lifecycle.resume()

    async def wait_closed(self) -> None:
        """Wait until the call has ended and every sink has written it."""
        if self.lifecycle:
            await self.lifecycle.wait_closed()


def configure_recording(
    recording: Recording,
    sinks: Iterable[Sink | str] | None,
    session_id: str | None,
    caller_id: str | None,
    tags: Iterable[str],
) -> None:
    """Add sinks and labels to `recording`. Errors are logged, not raised."""
    if recording.lifecycle:
        call_and_log_error(partial(recording.lifecycle.set_labels, session_id, caller_id, tags))
        call_and_log_error(partial(recording.lifecycle.add_sinks, sinks))
    elif session_id:
        recording._fallback_session_id = str(session_id)


def redirect_recording(unused: Recording, target: Recording) -> None:
    """Make `unused`, which has no call, a second handle of `target`. A pause carries over."""
    if unused.lifecycle and unused.lifecycle.is_paused:
        target.pause()
    unused.lifecycle = target.lifecycle


def to_list(values: Iterable[Any]) -> list[Any]:
    """Return `values` as a new list. A string or a non-iterable counts as one value."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    return list(values)
