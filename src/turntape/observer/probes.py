"""Measures what no frame reports: event loop stalls and the network delay to the caller."""

import asyncio
import time
from typing import Any

from turntape.core import events as ev
from turntape.observer import compat
from turntape.recording.recorder import Recorder

_STALL_CHECK_INTERVAL_S = 0.025
_MIN_STALL_S = 0.005
_NETWORK_CHECK_INTERVAL_S = 3.0
_MIN_NETWORK_CHANGE_S = 0.002

_recorders_by_loop: dict[asyncio.AbstractEventLoop, list[Recorder]] = {}


def monitor_loop_stalls(recorder: Recorder) -> None:
    """Emit `LoopStalled` whenever the running loop's one shared timer fires late.

    A stall is underestimated by up to `_STALL_CHECK_INTERVAL_S`.
    """
    for known_loop in list(_recorders_by_loop):
        if known_loop.is_closed():
            _recorders_by_loop.pop(known_loop, None)
    loop = asyncio.get_running_loop()
    if loop not in _recorders_by_loop:
        _recorders_by_loop[loop] = []
        _schedule_stall_check(loop, time.monotonic())
    _recorders_by_loop[loop].append(recorder)


def _schedule_stall_check(loop: asyncio.AbstractEventLoop, now: float) -> None:
    loop.call_later(_STALL_CHECK_INTERVAL_S, _check_for_stall, loop, now + _STALL_CHECK_INTERVAL_S)


def _check_for_stall(loop: asyncio.AbstractEventLoop, due_at: float) -> None:
    now = time.monotonic()
    recorders = [recorder for recorder in _recorders_by_loop[loop] if not recorder.has_ended]
    if now - due_at > _MIN_STALL_S:
        for recorder in recorders:
            recorder.emit(ev.LoopStalled, duration_s=now - due_at)
    if recorders:
        _recorders_by_loop[loop] = recorders
        _schedule_stall_check(loop, now)
    else:
        del _recorders_by_loop[loop]


async def monitor_network_delay(recorder: Recorder, peer_connection: Any) -> None:
    """Emit `LinkMeasured` whenever the round-trip time plus the jitter buffer's delay changes."""
    reported_delay_s = None
    try:
        while not recorder.has_ended:
            round_trip_s = await _get_round_trip_s(peer_connection)
            buffer_s = compat.get_jitter_buffer_delay_s(peer_connection)
            delay_s = (round_trip_s or 0.0) + (buffer_s or 0.0)
            if reported_delay_s is None or abs(delay_s - reported_delay_s) > _MIN_NETWORK_CHANGE_S:
                reported_delay_s = delay_s
                recorder.emit(ev.LinkMeasured, round_trip_s=round_trip_s, buffer_s=buffer_s)
            await asyncio.sleep(_NETWORK_CHECK_INTERVAL_S)
    except Exception as error:
        recorder.report_error(error)


async def _get_round_trip_s(peer_connection: Any) -> float | None:
    for report in (await peer_connection.getStats()).values():
        if report.type == "remote-inbound-rtp" and report.kind == "audio":
            round_trip_s: float | None = report.roundTripTime
            return round_trip_s
    return None
