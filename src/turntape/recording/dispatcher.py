"""Delivers records to sinks. Each sink has a queue and a thread, so it cannot delay the call or another."""

import threading
import time
import weakref
from collections import Counter, deque
from dataclasses import dataclass
from functools import lru_cache

from turntape.core.errors import TurntapeError, logger
from turntape.recording.errors import format_error
from turntape.sinks.base import Sink
from turntape.turns.records import Call, Record, Turn

# For each record type, so that audio never displaces turns. This is about eight minutes of audio.
MAX_QUEUE_SIZE = 1000
# How long to wait for a sink that makes no progress, once its call has ended.
FLUSH_TIMEOUT_S = 60.0
_MIN_RETRY_DELAY_S = 0.1
_MAX_RETRY_DELAY_S = 2.0
_FLUSH_POLL_INTERVAL_S = 0.01

_all_workers: weakref.WeakSet[_SinkWorker] = weakref.WeakSet()
_total_drop_counts: Counter[str] = Counter()
_stats_lock = threading.Lock()


@dataclass(frozen=True)
class SinkStats:
    """Record counts by sink name. `dropped` counts from the start of the process."""

    queued: dict[str, int]
    dropped: dict[str, int]


def get_sink_stats() -> SinkStats:
    """Return the queued and dropped records of every call in this process."""
    with _stats_lock:
        queue_sizes: Counter[str] = Counter()
        for worker in _all_workers:
            queue_sizes[worker.name] += worker.queue_size
        return SinkStats(dict(queue_sizes), dict(_total_drop_counts))


class _SinkWorker:
    """One sink's queue and thread."""

    def __init__(self, sink: Sink) -> None:
        self.name = str(getattr(sink, "name", type(sink).__name__))
        self.drop_count = 0
        self.last_progress_at = time.monotonic()
        self._sink = sink
        self._record_types: tuple[type, ...] = tuple(getattr(sink, "accepts", (Turn,)))
        self._queue: deque[Record] = deque()
        self._size_by_type: Counter[type] = Counter()
        self._queue_changed = threading.Condition()
        self._closed = threading.Event()
        self._has_logged_error = False
        self._thread = threading.Thread(target=self._run, name=f"turntape-{self.name}", daemon=True)
        self._thread.start()
        with _stats_lock:
            _all_workers.add(self)

    @property
    def queue_size(self) -> int:
        return len(self._queue)

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def put(self, record: Record) -> None:
        """Queue `record` if the sink accepts its type. It is dropped if the queue is full or closed."""
        if not isinstance(record, self._record_types):
            return
        with self._queue_changed:
            if self._closed.is_set() or self._size_by_type[type(record)] >= MAX_QUEUE_SIZE:
                self._count_drops(1)
                return
            if not self._queue:
                self.last_progress_at = time.monotonic()
            self._queue.append(record)
            self._size_by_type[type(record)] += 1
            self._queue_changed.notify()

    def close(self) -> None:
        """Drop the queued records, and let the thread exit."""
        with self._queue_changed:
            self._count_drops(len(self._queue))
            self._queue.clear()
            self._closed.set()
            self._queue_changed.notify()

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def _count_drops(self, count: int) -> None:
        if count:
            self.drop_count += count
            with _stats_lock:
                _total_drop_counts[self.name] += count

    def _run(self) -> None:
        while (record := self._wait_for_record()) is not None:
            is_written = self._write_with_retry(record)
            with self._queue_changed:
                if self._closed.is_set():
                    break
                if is_written:
                    self.last_progress_at = time.monotonic()
                else:
                    self._count_drops(1)  # Before the queue shrinks, which `flush` polls without the lock.
                self._queue.popleft()
                self._size_by_type[type(record)] -= 1
        try:
            getattr(self._sink, "close", lambda: None)()
        except Exception as error:
            self._log_first_error(error, "while closing")

    def _wait_for_record(self) -> Record | None:
        # The record stays queued while it is written, so that it counts as dropped if the sink hangs.
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: self._queue or self._closed.is_set())
            return self._queue[0] if self._queue else None

    def _write_with_retry(self, record: Record) -> bool:
        """Return whether `record` was written. This does not use stamina, since `close` must end a delay."""
        delay_s = _MIN_RETRY_DELAY_S
        while True:
            try:
                self._sink.write(record)
            except OSError as error:
                self._log_first_error(error, "and will be retried")
                if self._closed.wait(delay_s):
                    return False
                delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)
            except (Exception, SystemExit) as error:
                self._log_first_error(error, "and dropped a record")
                return False
            else:
                return True

    def _log_first_error(self, error: BaseException, consequence: str) -> None:
        if self._has_logged_error:
            return
        self._has_logged_error = True
        if isinstance(error, TurntapeError) and not isinstance(error, OSError):
            _log_error_once(format_error(error))  # Such as a rejected key, which every call would repeat.
        else:
            logger.warning("The %s sink failed %s: %s", self.name, consequence, format_error(error))


@lru_cache
def _log_error_once(message: str) -> None:
    logger.error("%s", message)


class Dispatcher:
    """Queues one call's records for its sinks. Only `flush` and `close` block."""

    def __init__(self) -> None:
        self._workers: list[_SinkWorker] = []
        self.flush_timeout_s = FLUSH_TIMEOUT_S

    def add(self, sink: Sink, *initial_records: Record) -> None:
        """Start a worker for `sink`, which receives `initial_records` first."""
        worker = _SinkWorker(sink)
        for record in initial_records:
            worker.put(record)
        self._workers.append(worker)

    def publish(self, record: Record) -> None:
        for worker in self._workers:
            worker.put(record)

    def publish_call(self, call: Call) -> None:
        """Publish `call` to the open workers only, so that reporting drops does not cause another drop."""
        for worker in self._workers:
            if not worker.is_closed:
                worker.put(call)

    @property
    def dropped(self) -> Counter[str]:
        """The number of dropped records for each sink that has any."""
        drop_counts: Counter[str] = Counter()
        for worker in self._workers:
            if worker.drop_count:
                drop_counts[worker.name] += worker.drop_count
        return drop_counts

    def flush(self) -> None:
        """Wait until every queue is empty. A worker that makes no progress within the timeout is closed."""
        started_at = time.monotonic()
        while busy_workers := [worker for worker in self._workers if worker.queue_size]:
            for worker in busy_workers:
                if time.monotonic() - max(started_at, worker.last_progress_at) > self.flush_timeout_s:
                    worker.close()
            time.sleep(_FLUSH_POLL_INTERVAL_S)

    def close(self) -> None:
        """Close every worker, and wait for the threads of those that dropped nothing."""
        for worker in self._workers:
            worker.close()
        for worker in self._workers:
            worker.join(0 if worker.drop_count else self.flush_timeout_s)
