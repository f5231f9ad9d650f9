"""Sends the stored turns that a trace back end has not received, with their original times and ids."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.jobs.common import ProgressCallback, format_count, ignore_progress
from turntape.jobs.recovery import recover_calls
from turntape.sinks.otel.audio import AudioDestination, get_clip_range
from turntape.sinks.otel.backends import Backend, BackendFactory
from turntape.sinks.otel.deliveries import DeliveryLog
from turntape.sinks.otel.destinations import Destination
from turntape.store import Store
from turntape.store.calls import load_events
from turntape.store.deliveries import list_stored_calls
from turntape.tracing.endpoint import RequestRejectedError, send_with_retry
from turntape.turns import derive
from turntape.turns.prices import PriceTable
from turntape.turns.records import Turn

# Returns part of a recording as a WAV file, given the session id, start_s and end_s.
type WavReader = Callable[[str, float, float], bytes]

_TURNS_PER_BATCH = 200


@dataclass
class BackfillResult:
    """The outcome of a backfill. The field names are the keys of `turntape export --json`."""

    name: str
    where: str
    sent: Counter[str] = field(default_factory=Counter)  # Turn counts by destination name.
    already_there: int = 0  # A turn count.
    live_calls: int = 0
    old_calls: int = 0
    calls_without_events: int = 0
    problems: list[str] = field(default_factory=list)

    def summary(self) -> str:
        """Format the result as lines of text."""
        lines = [f"Sent {format_count(self.sent[self.name], 'turn')} to {self.where}."]
        for suffix in ("scores", "audio"):
            if turn_count := self.sent[f"{self.name}-{suffix}"]:
                lines.append(f"Sent the {suffix} of {format_count(turn_count, 'turn')}.")
        if self.already_there:
            lines.append(f"{format_count(self.already_there, 'turn')} had arrived before.")
        skipped_counts = {
            "still in progress": self.live_calls,
            "older than this back end accepts": self.old_calls,
            "without stored events": self.calls_without_events,
        }
        for reason, call_count in skipped_counts.items():
            if call_count:
                lines.append(f"Skipped {format_count(call_count, 'call')} {reason}.")
        if self.problems:
            lines += [*self.problems, "Run this again to send the remaining turns."]
        return "\n".join(lines)


def backfill_traces(
    store: Store,
    settings: Settings,
    name: str,
    session_ids: Iterable[str] | None = None,
    *,
    again: bool = False,
    progress: ProgressCallback = ignore_progress,
    read_wav: WavReader | None = None,
) -> BackfillResult:
    """Send stored calls to the back end `name`.

    Args:
        session_ids: The calls to send, or None for all.
        again: Also send the turns that were delivered before.
        progress: Receives call counts.
        read_wav: The source of audio, which is sent only if TURNTAPE_TRACE_AUDIO is on.
    """
    backend = BackendFactory(settings).create_backend(name)
    result = BackfillResult(backend.name, backend.exporter.endpoint.where)
    destinations = _select_destinations(backend, read_wav)
    span_destination = destinations[0]
    prices = PriceTable.from_settings(settings)
    recover_calls(store, prices)  # Otherwise a crashed call would count as live.
    turn_counts = _select_calls(store, backend, session_ids, result)

    completed_count = 0
    for batch in _batch_by_turn_count(turn_counts):
        logs = {destination: DeliveryLog(destination.name, store) for destination in destinations}
        if not again:
            for delivery_log in logs.values():
                delivery_log.load(batch)
        calls = []
        for session_id in batch:
            keys = [(session_id, turn_number) for turn_number in range(1, turn_counts[session_id] + 1)]
            result.already_there += sum(key in logs[span_destination] for key in keys)
            if any(key not in delivery_log for key in keys for delivery_log in logs.values()):
                calls.append(_derive_turns(store, session_id, prices, result))
        for destination, delivery_log in logs.items():
            try:
                _send_calls(destination, calls, delivery_log, result)
            except TurntapeError as error:
                result.problems.append(str(error))
                if destination is span_destination:
                    return result
                destinations.remove(destination)  # A failure of scores or audio must not stop the spans.
        completed_count += len(batch)
        progress(completed_count, len(turn_counts))
    return result


def _select_destinations(backend: Backend, read_wav: WavReader | None) -> list[Destination]:
    destinations = []
    for destination in backend.destinations:
        if not isinstance(destination, AudioDestination):
            destinations.append(destination)
        elif read_wav:
            destinations.append(destination.with_audio_source(partial(_read_turn_audio, read_wav)))
    return destinations


def _select_calls(
    store: Store, backend: Backend, session_ids: Iterable[str] | None, result: BackfillResult
) -> dict[str, int]:
    """Return the turn count of each call that `backend` accepts, and count the others in `result`."""
    with store.read() as connection:
        calls = list_stored_calls(connection, session_ids)
    min_started_at = backend.min_call_started_at
    turn_counts = {}
    for call in calls:
        if call.ended_at is None:
            result.live_calls += 1
        elif call.started_at < min_started_at:
            result.old_calls += 1
        else:
            turn_counts[call.session_id] = call.turn_count
    return turn_counts


def _batch_by_turn_count(turn_counts: dict[str, int]) -> Iterator[list[str]]:
    batch = []
    batch_turn_count = 0
    for session_id, turn_count in turn_counts.items():
        batch.append(session_id)
        batch_turn_count += max(turn_count, 1)
        if batch_turn_count >= _TURNS_PER_BATCH:
            yield batch
            batch = []
            batch_turn_count = 0
    if batch:
        yield batch


def _derive_turns(store: Store, session_id: str, prices: PriceTable, result: BackfillResult) -> list[Turn]:
    with store.read() as connection:
        events = load_events(connection, session_id)
    try:
        _, turns = derive(events, prices)
    except TurntapeError:
        result.calls_without_events += 1
        return []
    return turns


def _send_calls(
    destination: Destination, calls: Sequence[list[Turn]], delivery_log: DeliveryLog, result: BackfillResult
) -> None:
    turns = [turn for call_turns in calls for turn in call_turns]
    undelivered_count = len(delivery_log.filter_undelivered(turns))
    rejection = None
    try:
        send_with_retry(partial(destination.send, turns, delivery_log))
    except RequestRejectedError as error:
        rejection = str(error)
    finally:
        result.sent[destination.name] += undelivered_count - len(delivery_log.filter_undelivered(turns))
        delivery_log.save()
    if rejection and len(calls) > 1:
        # Send them separately, so that one rejected call does not block the others permanently.
        for call_turns in calls:
            _send_calls(destination, [call_turns], delivery_log, result)
    elif rejection and rejection not in result.problems:
        result.problems.append(rejection)


def _read_turn_audio(read_wav: WavReader, turn: Turn) -> bytes | None:
    start_ms, end_ms = get_clip_range(turn, sample_rate=1000)
    try:
        return read_wav(turn.session_id, start_ms / 1000, end_ms / 1000)
    except TurntapeError:
        return None  # The call has no recording.
