"""The recording process. It exits when stdin closes, which includes the relay being killed."""

import gc
import logging
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from turntape.core import redaction
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings, get_secret_values
from turntape.proxy import ingest
from turntape.proxy.recorder import FRAME_HEADER, BatchAck, RecorderConfig, encode_frame
from turntape.proxy.sanitize import sanitize_call
from turntape.store import Store
from turntape.store.raw import RawCall
from turntape.store.spool import Spool
from turntape.turns.prices import PriceTable

_RETRY_INTERVAL_S = 1.0
# A bot that has not stored its `conversation` row after this time is assumed to use another store.
_CONVERSATION_TIMEOUT_S = 15


class SpoolWriter(threading.Thread):
    """Ingests the spool into the database, and retries while the database is unavailable."""

    def __init__(self, store: Store, prices: PriceTable) -> None:
        super().__init__()
        self.error: str | None = None
        self.wakeup = threading.Event()
        self.is_stopping = False
        self._store = store
        self._prices = prices
        self._last_error_at = 0.0

    def run(self) -> None:
        while True:
            is_final_pass = self.is_stopping
            self.wakeup.clear()
            try:
                while ingest.ingest_batch(
                    self._store, self._prices, math.inf if is_final_pass else self._get_settled_time()
                ):
                    self.error = None
                self.error = None
            except (TurntapeError, OSError) as error:
                self.error = str(error)
            except Exception as error:  # Its message could quote a conversation.
                self.error = f"Could not write to {self._store.location} ({type(error).__name__})."
            if is_final_pass:
                return
            if self.error:
                self._last_error_at = time.time()
            if self.is_stopping:
                continue
            if self.error:
                time.sleep(_RETRY_INTERVAL_S)
            else:
                self.wakeup.wait(_RETRY_INTERVAL_S)

    def _get_settled_time(self) -> float:
        """Return `settled_at` for ingestion. After an outage, the bots also get time to store their rows."""
        settled_at = time.time() - _CONVERSATION_TIMEOUT_S
        return settled_at if settled_at > self._last_error_at else 0


def _sanitize_or_drop_bodies(call: RawCall, sanitize: Callable[[RawCall], RawCall]) -> RawCall:
    try:
        return sanitize(call)
    except Exception as error:  # After a crash, the relay would resend this call and block all later ones.
        reason = f"Could not mask it ({type(error).__name__}), so its bodies were not kept."
        return sanitize(call.without_bodies(reason))


def _read_frames() -> Iterator[Any]:
    read = sys.stdin.buffer.read
    with suppress(EOFError, pickle.UnpicklingError):  # The relay was killed mid-write.
        while len(header := read(FRAME_HEADER.size)) == FRAME_HEADER.size:
            yield pickle.loads(read(*FRAME_HEADER.unpack(header)))


def main() -> None:
    """Read a `RecorderConfig` from stdin, then spool and acknowledge each batch until stdin closes."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)  # The relay must flush its queue first.
    if sys.platform != "win32":
        os.nice(5)
    logging.basicConfig(format="%(message)s")
    ack_pipe = sys.stdout.buffer
    sys.stdout = sys.stderr  # A stray print must not corrupt the pipe.
    frames = _read_frames()
    destination: RecorderConfig = next(frames)
    settings = Settings.load()
    sanitize = partial(
        sanitize_call,
        configured_secrets=get_secret_values(),
        max_body_bytes=destination.max_body_bytes,
        redact=redaction.is_enabled(settings),
    )
    spool = Spool(destination.data_dir)
    spool.remove_partial_files()
    store = Store.open(destination.database_url, destination.data_dir)
    writer = SpoolWriter(store, PriceTable.from_settings(settings))
    gc.freeze()
    writer.start()
    try:
        for batch in frames:
            try:
                if batch:
                    spool.write([_sanitize_or_drop_bodies(call, sanitize) for call in batch])
                    writer.wakeup.set()
                ack = BatchAck(True, spool.count(), writer.error)
            except OSError as error:
                ack = BatchAck(False, spool.count(), f"Cannot write to {spool.folder} ({error}).")
            ack_pipe.write(encode_frame(ack))
            ack_pipe.flush()
    except BrokenPipeError:
        pass
    finally:
        writer.is_stopping = True
        writer.wakeup.set()
        writer.join()


if __name__ == "__main__":
    main()
