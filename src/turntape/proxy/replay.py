"""Serves recorded responses, with no upstream."""

import asyncio
import time

from aiohttp import web
from sqlalchemy import select

from turntape.core.errors import TurntapeError
from turntape.llm import parse_response_body
from turntape.proxy.masking import WITHHELD
from turntape.proxy.relay import VerbatimResponse
from turntape.proxy.requests import ProxyHttpError
from turntape.proxy.sanitize import compute_request_key, split_body
from turntape.store import Store
from turntape.store.raw import RawCall
from turntape.store.schema import raw_call

_MAX_CANDIDATES = 20


class Replayer:
    def __init__(self, store: Store, max_body_bytes: int, *, paced: bool, redact: bool) -> None:
        """With `paced`, chunks keep their recorded timing. `redact` must be as when recording."""
        self._store = store
        self._max_body_bytes = max_body_bytes
        self._paced = paced
        self._redact = redact

    async def handle_request(self, request: web.BaseRequest, call: RawCall) -> web.StreamResponse:
        started_at = time.monotonic()
        try:
            recorded = await asyncio.to_thread(self._find_recording, call) if call.api else None
        except TurntapeError as error:
            raise ProxyHttpError(503, str(error)) from None
        if recorded is None or recorded.status is None:
            raise ProxyHttpError(
                404,
                "This proxy only replays, and has no complete recording of this request. "
                "Record it first, by sending the same body to `turntape proxy` without --replay.",
            )
        call.status = recorded.status
        headers = [
            (name, value)
            for name, value in recorded.response_headers
            if value != WITHHELD and name.lower() not in ("content-length", "date")
        ]
        response = VerbatimResponse(
            status=recorded.status, headers=[*headers, ("X-Turntape-Replay", recorded.id)]
        )
        chunks = recorded.chunks if self._paced and recorded.chunks else [(0.0, 0)]
        for (time_s, _), piece in zip(chunks, split_body(recorded.response_body, chunks), strict=True):
            await asyncio.sleep(started_at + time_s - time.monotonic())
            await response.prepare(request)
            await response.write(piece)
        return response

    def _find_recording(self, call: RawCall) -> RawCall | None:
        """Return the newest complete response to the same request, preferring a success to an error."""
        request_key = compute_request_key(call, self._max_body_bytes, redact=self._redact)
        if request_key is None:
            return None
        query = (
            select(raw_call)
            .where(raw_call.c.request_key == request_key)
            .where(raw_call.c.ending != "refused", raw_call.c.status.is_not(None))
            .order_by(raw_call.c.status >= 300, raw_call.c.started_at.desc())
            .limit(_MAX_CANDIDATES)
        )
        with self._store.read() as connection, connection.execute(query) as rows:
            return next(filter(_is_complete, map(RawCall.from_row, rows)), None)

    async def close(self) -> None:
        self._store.close()


def _is_complete(call: RawCall) -> bool:
    if call.status is not None and call.status >= 300:
        return call.ending == "complete"
    try:
        return parse_response_body(call.api or "", call.response_body).is_complete
    except Exception:  # The format is unknown to the parser, but the client accepted it.
        return call.ending == "complete"
