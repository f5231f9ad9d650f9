"""Recordings: byte ranges for the player, peaks for the waveform, and single turns."""

import io
import re
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Query, Response
from fastapi.responses import StreamingResponse

from turntape.analysis import Analysis
from turntape.analysis.recordings import MAX_WAVEFORM_POINTS, open_recording
from turntape.analysis.results import Waveform
from turntape.core.errors import TurntapeError
from turntape.dashboard.api.inputs import AnalysisDependency, Seconds, ShortText, TurnNumber

_CHUNK_BYTES = 1 << 18
_WAV_MEDIA_TYPE = "audio/wav"
_SINGLE_RANGE = re.compile(r"bytes=(\d{1,18})-(\d{1,18})?|bytes=-(\d{1,18})", re.ASCII | re.IGNORECASE)
router = APIRouter(prefix="/sessions/{session_id}", tags=["audio"])


def get_recording_duration_s(analysis: Analysis, session_id: str) -> float | None:
    """Return None if the recording is unreadable, so that the rest of the call can still be displayed."""
    try:
        return analysis.read_waveform(session_id, points=1, end_s=0).duration_s
    except TurntapeError:
        return None


@router.get("/audio", response_class=Response)
def get_recording(
    analysis: AnalysisDependency,
    session_id: ShortText,
    range_header: Annotated[str, Header(alias="Range")] = "",
) -> StreamingResponse:
    """Get a call's WAV file, or one byte range of it."""
    with open_recording(analysis.store, session_id, analysis.settings) as file:
        file_size = file.seek(0, io.SEEK_END)
    requested_range = _parse_range_header(range_header, file_size)
    byte_range = requested_range or range(file_size)
    headers = {"Accept-Ranges": "bytes", "Content-Length": str(len(byte_range))}
    headers |= _build_filename_header(f"conversation-{session_id}")
    status = 200
    if requested_range:
        status = 206
        headers["Content-Range"] = f"bytes {byte_range.start}-{byte_range.stop - 1}/{file_size}"
    return StreamingResponse(_read_chunks(analysis, session_id, byte_range), status, headers, _WAV_MEDIA_TYPE)


@router.get("/turns/{turn_number}/audio", response_class=Response)
def get_turn_audio(analysis: AnalysisDependency, session_id: ShortText, turn_number: TurnNumber) -> Response:
    """Get one turn as a WAV file, with one second of padding at each end."""
    clip = analysis.read_turn_audio(session_id, turn_number)
    headers = _build_filename_header(f"{session_id}-turn-{turn_number}")
    return Response(clip.wav(), media_type=_WAV_MEDIA_TYPE, headers=headers)


@router.get("/waveform")
def get_waveform(
    analysis: AnalysisDependency,
    session_id: ShortText,
    points: Annotated[int, Query(ge=1, le=MAX_WAVEFORM_POINTS)] = 2000,
    start_s: Seconds = 0,
    end_s: Seconds | None = None,
) -> Waveform:
    """Get the peak amplitudes of an interval, from 0 to 1: the caller's channel, then the bot's."""
    return analysis.read_waveform(session_id, points, start_s, end_s)


def _build_filename_header(stem: str) -> dict[str, str]:
    return {"Content-Disposition": f'inline; filename="{stem}.wav"'}


def _parse_range_header(header: str, file_size: int) -> range | None:
    """Return None unless `header` specifies exactly one range. HTTP allows a server to ignore it."""
    if not (match := _SINGLE_RANGE.fullmatch(header)):
        return None
    first_byte, last_byte, suffix_length = match.groups()
    if suffix_length:
        byte_range = range(max(file_size - int(suffix_length), 0), file_size)
    else:
        stop = min(int(last_byte) + 1, file_size) if last_byte else file_size
        byte_range = range(int(first_byte), stop)
    if not byte_range:
        message = f"Range {header!r} is not satisfiable: the recording has {file_size:,} bytes."
        raise HTTPException(416, message, {"Content-Range": f"bytes */{file_size}"})
    return byte_range


def _read_chunks(analysis: Analysis, session_id: str, byte_range: range) -> Iterator[bytes]:
    with open_recording(analysis.store, session_id, analysis.settings) as file:
        file.seek(byte_range.start)
        for offset in byte_range[::_CHUNK_BYTES]:
            yield file.read(min(_CHUNK_BYTES, byte_range.stop - offset))
