"""Queues finished calls in the relay process, and sends them to the worker process."""

import asyncio
import logging
import pickle
import struct
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turntape.store.raw import RawCall

FRAME_HEADER = struct.Struct("!Q")
_BATCH_WINDOW_S = 0.05  # Calls that end within this interval share a file and a transaction.
_MAX_BATCH_BYTES = 8_000_000
_CALL_OVERHEAD_BYTES = 4_000  # The approximate memory use of a call, without its bodies.
_CHUNK_OVERHEAD_BYTES = 100
_HEARTBEAT_INTERVAL_S = 1
_RETRY_DELAY_S = 0.5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecorderConfig:
    """Where the worker stores calls, and its limit on a decompressed body."""

    database_url: str | None
    data_dir: Path
    max_body_bytes: int


@dataclass(frozen=True)
class BatchAck:
    """The worker's acknowledgement of a batch."""

    is_written: bool = True
    spooled_count: int = 0
    error: str | None = None


def encode_frame(value: Any) -> bytes:
    """Pickle `value` with a length prefix, for the pipes to and from the worker."""
    data = pickle.dumps(value)
    return FRAME_HEADER.pack(len(data)) + data


class ProxyRecorder:
    """Keeps each call queued until the worker has written it to disk, so a worker crash loses nothing."""

    def __init__(self, destination: RecorderConfig, max_queue_bytes: int) -> None:
        self.last_ack = BatchAck()
        self.recorded_count = 0
        self.bodies_dropped_count = 0
        self.dropped_count = 0
        self._destination = destination
        self._queue: deque[RawCall] = deque()
        self._max_queue_bytes = max_queue_bytes
        self._free_bytes = max_queue_bytes
        self._wakeup = asyncio.Event()
        self._is_closing = False
        self._worker: asyncio.subprocess.Process | None = None

    @property
    def queued_count(self) -> int:
        return len(self._queue)

    async def start(self) -> None:
        self._handle_ack(await self._send_batch([]))
        self._sender_task = asyncio.create_task(self._send_batches())

    def record_call(self, call: RawCall) -> None:
        """Enqueue `call`. Above `max_queue_bytes` its bodies are dropped, and above twice that, the call."""
        if _estimate_memory_bytes(call) > self._free_bytes:
            if self._free_bytes < -self._max_queue_bytes:
                self.dropped_count += 1
                return
            self.bodies_dropped_count += 1
            call = call.without_bodies("The recorder's queue was full, so the bodies were not kept.")
        self._free_bytes -= _estimate_memory_bytes(call)
        self._queue.append(call)
        self._wakeup.set()

    async def close(self, timeout_s: float) -> None:
        """Flush the queue, and wait up to `timeout_s` for the worker to store it and exit."""
        self._is_closing = True
        self._wakeup.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._sender_task
                if self._worker and self._worker.stdin:
                    self._worker.stdin.close()
                    await self._worker.wait()
        await self._kill_worker()
        if lost_count := self.dropped_count + self.queued_count:
            logger.error("%d requests could not be recorded.", lost_count)

    async def _send_batches(self) -> None:
        while self._queue or not self._is_closing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_INTERVAL_S):  # An empty batch refreshes `last_ack`.
                    await self._wakeup.wait()
            if self._max_queue_bytes - self._free_bytes < _MAX_BATCH_BYTES:
                await asyncio.sleep(_BATCH_WINDOW_S)
            self._wakeup.clear()
            batch = self._peek_batch()
            self._handle_ack(await self._send_batch(batch))
            if self.last_ack.is_written:
                self._free_bytes += sum(_estimate_memory_bytes(self._queue.popleft()) for _ in batch)
                self.recorded_count += len(batch)
            else:
                await asyncio.sleep(_RETRY_DELAY_S)
            if self._queue or self._is_closing:
                self._wakeup.set()

    def _peek_batch(self) -> list[RawCall]:
        batch = []
        batch_bytes = 0
        for call in self._queue:
            batch.append(call)
            batch_bytes += _estimate_memory_bytes(call)
            if batch_bytes >= _MAX_BATCH_BYTES:
                break
        return batch

    def _handle_ack(self, ack: BatchAck) -> None:
        if ack.error and not self.last_ack.error:
            logger.warning("%s Requests are still relayed, and wait to be stored.", ack.error)
        elif self.last_ack.error and not ack.error:
            logger.warning("Recording has caught up.")
        self.last_ack = ack

    async def _send_batch(self, batch: list[RawCall]) -> BatchAck:
        try:
            worker = self._worker or await self._start_worker()
            assert worker.stdin is not None
            assert worker.stdout is not None
            worker.stdin.write(encode_frame(batch))
            (size,) = FRAME_HEADER.unpack(await worker.stdout.readexactly(FRAME_HEADER.size))
            ack: BatchAck = pickle.loads(await worker.stdout.readexactly(size))
        except OSError, EOFError, RuntimeError:  # uvloop raises RuntimeError for a closed pipe.
            await self._kill_worker()
            return BatchAck(
                False, self.last_ack.spooled_count, "The recording process stopped, and is restarting."
            )
        return ack

    async def _start_worker(self) -> asyncio.subprocess.Process:
        pipe = asyncio.subprocess.PIPE
        self._worker = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",
            "-m",
            "turntape.proxy.worker",
            stdin=pipe,
            stdout=pipe,
            start_new_session=True,
        )
        assert self._worker.stdin is not None
        self._worker.stdin.write(encode_frame(self._destination))  # Not in argv: the URL has a password.
        return self._worker

    async def _kill_worker(self) -> None:
        if self._worker and self._worker.returncode is None:
            with suppress(ProcessLookupError):
                self._worker.kill()
            await self._worker.wait()
        self._worker = None


def _estimate_memory_bytes(call: RawCall) -> int:
    return (
        _CALL_OVERHEAD_BYTES
        + len(call.request_body)
        + len(call.response_body)
        + _CHUNK_OVERHEAD_BYTES * len(call.chunks)
    )
