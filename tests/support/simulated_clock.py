"""A simulated clock for a test's event loop, so that no timing depends on the machine's load.

Use it with `pytest.mark.usefixtures("simulated_clock")`. Computation takes no simulated time. When no
callback, socket, executor job or turntape thread is ready, the clock jumps to the next timer.

The clock cannot see work in other processes, so a test with `BotProcess` or `Browser` needs the real clock.
"""

import asyncio
import math
import socket
import threading
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partialmethod

import pytest
from aiohttp import web
from pipecat.frames import frames

from turntape.recording.recorder import Recorder
from turntape.testing import rig
from turntape.testing.server import SERVER_THREAD_NAME, create_app_runner

_LOOP_ITERATION_S = 2e-6  # Gives consecutive callbacks distinct timestamps.
_POLL_INTERVAL_S = 0.001
_BUSY_TIMEOUT_S = 120

_real_monotonic = time.monotonic
_real_time = time.time
_real_sleep = time.sleep
_real_condition_wait = threading.Condition.wait
_real_thread_start = threading.Thread.start
_real_thread_join = threading.Thread.join


class _Waiter:
    """A thread's wait for a simulated deadline. `Condition.notify` calls `release`, as on a lock."""

    def __init__(self, deadline):
        self.deadline = deadline
        self.is_waiting = True
        self.is_notified = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def release(self):
        self.is_notified = True
        self.wake()

    def wake(self):
        self.is_waiting = False
        with suppress(RuntimeError):  # A notification and the deadline can coincide.
            self._lock.release()

    def block(self):
        self._lock.acquire()


@dataclass(eq=False)
class _Job:
    """A thread or an executor job. The clock stands still while one is busy."""

    name: str
    executor: object = None
    is_started: bool = False
    is_abandoned: bool = False  # Its future is done or cancelled.
    waiter: _Waiter | None = None

    @property
    def is_waiting(self):
        waiter = self.waiter
        return waiter is not None and waiter.is_waiting


class SimulatedClock:
    """Drives `loop`, the `time` module, and the timed waits of executor jobs and turntape's threads."""

    def __init__(self, loop):
        self._loop = loop
        self._now = _real_monotonic()
        self._epoch_offset = _real_time() - self._now
        self._jobs = set()
        self._waiters = set()
        self._thread_state = threading.local()
        self._activity_count = 0
        self._busy_since = None
        self._is_stopped = False
        self._real_select = loop._selector.select
        self._real_run_in_executor = loop.run_in_executor

    def get_monotonic_time(self):
        return _real_monotonic() if self._is_stopped else self._now

    def get_unix_time(self):
        return self.get_monotonic_time() + self._epoch_offset

    def install(self, monkeypatch):
        monkeypatch.setattr(time, "monotonic", self.get_monotonic_time)
        monkeypatch.setattr(time, "monotonic_ns", lambda: round(self.get_monotonic_time() * 1e9))
        monkeypatch.setattr(time, "time", self.get_unix_time)
        monkeypatch.setattr(time, "time_ns", lambda: round(self.get_unix_time() * 1e9))
        monkeypatch.setattr(time, "sleep", self._sleep)
        monkeypatch.setattr(self._loop._selector, "select", self._select)
        monkeypatch.setattr(self._loop, "run_in_executor", self._run_in_executor)
        # Lambdas, because a bound method would not receive the instance.
        monkeypatch.setattr(threading.Condition, "wait", lambda lock, timeout=None: self._wait(lock, timeout))
        monkeypatch.setattr(
            threading.Thread, "join", lambda thread, timeout=None: self._join(thread, timeout)
        )
        monkeypatch.setattr(threading.Thread, "start", lambda thread: self._start_thread(thread))
        # These two bound the real clock as a default value when they were imported.
        monkeypatch.setattr(
            Recorder, "__init__", partialmethod(Recorder.__init__, clock=self.get_monotonic_time)
        )
        for frame_type in (frames.VADUserStartedSpeakingFrame, frames.VADUserStoppedSpeakingFrame):
            for cell in frame_type.__init__.__closure__:
                if cell.cell_contents is _real_time:
                    monkeypatch.setattr(cell, "cell_contents", self.get_unix_time)

    def stop(self):
        """Return the threads that outlive the test to the real clock."""
        self._is_stopped = True
        for waiter in list(self._waiters):
            waiter.wake()

    def _select(self, timeout_s):
        if self._is_stopped:
            return self._real_select(timeout_s)
        self._now += _LOOP_ITERATION_S
        if timeout_s == 0:
            return self._real_select(0)
        # The order matters: a job that finishes after this check has already written to the wakeup socket.
        activity_count = self._activity_count
        if busy_job := self._find_busy_job():
            self._check_busy_timeout(busy_job)
            return self._real_select(_POLL_INTERVAL_S)
        self._busy_since = None
        if (events := self._real_select(0)) or activity_count != self._activity_count:
            return events
        waiters = [waiter for waiter in list(self._waiters) if waiter.is_waiting]
        timer_deadline = math.inf if timeout_s is None else self._now + timeout_s
        deadline = min([timer_deadline, *(waiter.deadline for waiter in waiters)])
        if deadline == math.inf:
            return self._real_select(_POLL_INTERVAL_S)
        self._now = max(self._now, deadline)
        for waiter in waiters:
            if waiter.deadline <= self._now:
                waiter.wake()
        return []

    def _find_busy_job(self):
        jobs = list(self._jobs)
        # A job that is queued behind a waiting one cannot start until the clock advances.
        blocked_executors = [job.executor for job in jobs if job.executor and job.is_waiting]
        for job in jobs:
            if not job.is_waiting and (job.is_started or job.executor not in blocked_executors):
                return job
        return None

    def _check_busy_timeout(self, job):
        self._busy_since = self._busy_since or _real_monotonic()
        if _real_monotonic() - self._busy_since > _BUSY_TIMEOUT_S:
            self._jobs.discard(job)
            pytest.fail(f"{job.name} has blocked the simulated clock for {_BUSY_TIMEOUT_S} s.")

    def _get_current_job(self):
        return None if self._is_stopped else getattr(self._thread_state, "job", None)

    def _run_job(self, job, function, *arguments):
        self._thread_state.job = job
        job.is_started = True
        try:
            return function(*arguments)
        finally:
            self._thread_state.job = None

    def _run_in_executor(self, executor, function, *arguments):
        job = _Job(repr(function), executor)
        self._jobs.add(job)

        def remove_job(_):
            job.is_abandoned = True
            if not job.is_waiting:
                self._jobs.discard(job)

        def run():
            try:
                return self._run_job(job, function, *arguments)
            finally:
                if job.is_abandoned:
                    self._jobs.discard(job)

        future = self._real_run_in_executor(executor, run)
        # Removed on the loop, so that the clock cannot advance before the result is delivered.
        future.add_done_callback(remove_job)
        return future

    def _start_thread(self, thread):
        if thread.name.startswith("turntape-") and thread.name != SERVER_THREAD_NAME:
            job = _Job(f"The thread {thread.name}")
            real_run = thread.run

            def run():
                try:
                    self._run_job(job, real_run)
                finally:
                    self._activity_count += 1
                    self._jobs.discard(job)

            thread.run = run
            self._jobs.add(job)
        # `start` waits for the new thread, which is not a wait for simulated time.
        current_job = self._get_current_job()
        self._thread_state.job = None
        try:
            _real_thread_start(thread)
        finally:
            self._thread_state.job = current_job

    def _block(self, job, waiter):
        self._waiters.add(waiter)
        self._activity_count += 1
        job.waiter = waiter
        if not self._is_stopped:
            waiter.block()
        job.waiter = None
        self._waiters.discard(waiter)

    def _sleep(self, duration_s):
        if job := self._get_current_job():
            waiter = _Waiter(self._now + duration_s)
            self._block(job, waiter)
            duration_s = max(0, waiter.deadline - self._now)
        _real_sleep(duration_s)

    def _wait(self, condition, timeout_s):
        job = self._get_current_job()
        if job is None:
            return _real_condition_wait(condition, timeout_s)
        waiter = _Waiter(math.inf if timeout_s is None else self._now + timeout_s)
        condition._waiters.append(waiter)
        lock_state = condition._release_save()
        self._block(job, waiter)
        condition._acquire_restore(lock_state)
        if waiter.is_notified:
            return True
        condition._waiters.remove(waiter)
        return self._is_stopped and _real_condition_wait(condition, timeout_s)

    def _join(self, thread, timeout_s):
        deadline = math.inf if timeout_s is None else self._now + timeout_s
        while self._get_current_job():
            _real_thread_join(thread, _POLL_INTERVAL_S)
            if not thread.is_alive() or self._now >= deadline:
                return
            self._sleep(0.01)
        _real_thread_join(thread, timeout_s)


class LoopServers:
    """Has the interface of `ServerThread`, and serves on `loop`, where the clock sees the servers' work."""

    def __init__(self, loop):
        self._loop = loop
        self._start_tasks = []
        self._close_task = None

    def serve(self, routes, port=0):
        listener = socket.create_server(("127.0.0.1", port))
        self._start_tasks.append(self._loop.create_task(self._start_server(routes, listener)))
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def close(self):
        self._close_task = self._close_task or self._loop.create_task(self._stop_servers())

    async def wait_closed(self):
        self.close()
        await self._close_task

    async def _start_server(self, routes, listener):
        runner = await create_app_runner(routes)
        await web.SockSite(runner, listener).start()
        return runner

    async def _stop_servers(self):
        for runner in await asyncio.gather(*self._start_tasks):
            await runner.cleanup()


@asynccontextmanager
async def simulate_clock(monkeypatch):
    """Run the current loop on a simulated clock. A `Rig` that is created meanwhile serves on that loop."""
    loop = asyncio.get_running_loop()
    clock = SimulatedClock(loop)
    all_servers = []

    def create_servers():
        all_servers.append(LoopServers(loop))
        return all_servers[-1]

    clock.install(monkeypatch)
    monkeypatch.setattr(rig, "ServerThread", create_servers)
    try:
        yield clock
        for servers in all_servers:
            await servers.wait_closed()
    finally:
        clock.stop()
