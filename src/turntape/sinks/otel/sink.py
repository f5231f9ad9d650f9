"""The sink that sends one live call to one trace destination."""

from contextlib import suppress

from turntape.core.errors import TurntapeError, UnavailableError
from turntape.core.retry import call_with_retry
from turntape.core.settings import Settings
from turntape.sinks.otel.audio import AudioBuffer, AudioDestination
from turntape.sinks.otel.coval import CovalDestination
from turntape.sinks.otel.deliveries import DeliveryLog, open_existing_store
from turntape.sinks.otel.destinations import Destination
from turntape.turns.records import Audio, Call, Record, Turn

_STORE_TIMEOUT_S = 60


class TraceSink:
    """Sends turns to `destination`, and logs deliveries in the store of `store_settings`, if given."""

    def __init__(self, destination: Destination, store_settings: Settings | None) -> None:
        self.name = destination.name
        self.accepts: tuple[type[Record], ...] = (Turn,)
        self._audio_buffer = AudioBuffer()
        if isinstance(destination, CovalDestination):
            self.accepts = (Turn, Call)
        elif isinstance(destination, AudioDestination):
            self.accepts = (Turn, Audio)
            destination = destination.with_audio_source(self._audio_buffer.read_turn_audio)
        self._destination = destination
        self._store_settings = store_settings
        self._delivery_log = DeliveryLog(self.name)
        self._deferred_turns: list[Turn] = []
        self._has_failed = False

    def write(self, record: Record) -> None:
        match record:
            case Audio():
                self._audio_buffer.add(record)
            case Turn() if self._destination.requires_complete_call(record):
                self._deferred_turns.append(record)
            case Turn():
                self._send_turns([record])
            case Call(ended_at=float()) if self._deferred_turns:
                self._send_turns(self._deferred_turns)

    def close(self) -> None:
        call_with_retry(lambda: self._get_delivery_log().save(), UnavailableError, _STORE_TIMEOUT_S)

    def _send_turns(self, turns: list[Turn]) -> None:
        # A database error must not delay a trace. Unsaved deliveries are saved with the next turn.
        if self._has_failed:
            with suppress(TurntapeError):
                self._get_delivery_log().load([turns[0].session_id])  # A backfill may have sent them.
        try:
            self._destination.send(turns, self._delivery_log)
        except UnavailableError as error:
            self._has_failed = True
            if self._store_settings is None:
                raise
            backend_name = self.name.partition("-")[0]
            hint = f"`turntape export --to {backend_name}` sends stored turns later."
            raise UnavailableError(f"{error} {hint}") from None
        finally:
            with suppress(TurntapeError):
                self._get_delivery_log().save()

    def _get_delivery_log(self) -> DeliveryLog:
        """Return the log, connected to the store once that exists."""
        if self._store_settings and self._delivery_log.store is None:
            self._delivery_log.store = open_existing_store(self._store_settings)
        return self._delivery_log
