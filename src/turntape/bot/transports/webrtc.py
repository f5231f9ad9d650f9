"""`/api/offer`, as Pipecat's clients use it: POST to call or renegotiate, PATCH to add ICE candidates."""

import asyncio
import re
from typing import Any, Literal

from aiortc import RTCIceServer
from aiortc.sdp import candidate_from_sdp
from fastapi import APIRouter, HTTPException, Request
from loguru import logger
from pipecat.runner.types import SmallWebRTCRunnerArguments
from pydantic import AliasChoices, BaseModel, Field, ValidationError, field_validator

from turntape.bot.call_manager import BOT_FAILED_MESSAGE, HANGUP_TIMEOUT_S, CallManager
from turntape.bot.settings import ServerSettings
from turntape.bot.transports import ice
from turntape.bot.transports.connection import WebRTCConnection

MAX_SDP_CHARACTERS = 64 * 1024
MAX_MEDIA_SECTIONS = 8
MAX_CANDIDATES = 200


class Offer(BaseModel):
    sdp: str = Field(max_length=MAX_SDP_CHARACTERS)
    type: Literal["offer"]
    pc_id: str | None = None
    restart_pc: bool | None = None
    request_data: Any = Field(None, validation_alias=AliasChoices("request_data", "requestData"))

    @field_validator("sdp")
    @classmethod
    def _validate_sdp(cls, sdp: str) -> str:
        media = re.findall(r"^m=(\w*)", sdp, re.MULTILINE)
        if media[:1] != ["audio"]:
            raise ValueError("its first media section must be audio")
        if len(media) > MAX_MEDIA_SECTIONS or len(ice.parse_candidates(sdp)) > MAX_CANDIDATES:
            raise ValueError(
                f"the limits are {MAX_MEDIA_SECTIONS} media sections and {MAX_CANDIDATES} candidates"
            )
        return sdp


class Candidate(BaseModel):
    candidate: str = Field(max_length=1024)
    sdp_mid: str | None = None
    sdp_mline_index: int | None = None


class TrickleRequest(BaseModel):
    pc_id: str
    candidates: list[Candidate] = Field(max_length=MAX_CANDIDATES)


async def _parse_body[Model: BaseModel](request: Request, model: type[Model]) -> Model:
    try:
        return model.model_validate_json(await request.body())
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "body"
        raise HTTPException(
            400, f"Bad {location}: {first_error['msg'].removeprefix('Value error, ')}."
        ) from None


class WebRTCEndpoint:
    def __init__(self, call_manager: CallManager, settings: ServerSettings) -> None:
        self._call_manager = call_manager
        self._settings = settings
        self._connections: dict[WebRTCConnection, asyncio.Task[None]] = {}
        self.router = APIRouter()
        self.router.add_api_route("/api/offer", self.handle_offer, methods=["POST"])
        self.router.add_api_route("/api/offer", self.handle_trickle, methods=["PATCH"])

    async def handle_offer(self, request: Request) -> dict[str, str]:
        offer = await _parse_body(request, Offer)
        if existing_connection := self._find_connection(offer.pc_id):
            existing_connection.trickled_candidate_count = 0
            return await self._negotiate(existing_connection, offer, is_renegotiation=True)
        with self._call_manager.reserve_slot():
            caller_host = request.client.host if request.client else ""
            connection = WebRTCConnection(
                [RTCIceServer(**server) for server in self._settings.get_ice_config()],  # type: ignore[arg-type]
                self._settings.ice_addresses or ice.select_host_addresses(offer.sdp, caller_host),
            )
            answer = await self._negotiate(connection, offer, is_renegotiation=False)
            runner_args = SmallWebRTCRunnerArguments(connection, body=offer.request_data or {})
            # An offer that never connects must open no provider connection and store no empty session.
            call = self._call_manager.start_call(runner_args, connection.wait_until_connected)
        self._connections[connection] = asyncio.create_task(self._supervise_call(connection, call))
        return answer | {"session_id": str(runner_args.session_id)}

    async def handle_trickle(self, request: Request) -> dict[str, str]:
        trickle = await _parse_body(request, TrickleRequest)
        if (connection := self._find_connection(trickle.pc_id)) is None:
            raise HTTPException(404, "No call has that pc_id.")
        connection.trickled_candidate_count += len(trickle.candidates)
        if connection.trickled_candidate_count > MAX_CANDIDATES:
            raise HTTPException(400, f"A call may have {MAX_CANDIDATES} ICE candidates at most.")
        for item in trickle.candidates:
            if not item.candidate:
                continue  # End of candidates. Connectivity checks can still reveal more addresses.
            try:
                candidate = candidate_from_sdp(item.candidate.removeprefix("candidate:"))
                candidate.sdpMid = item.sdp_mid
                candidate.sdpMLineIndex = item.sdp_mline_index
                if ice.is_usable_candidate(item.candidate, connection.addresses):
                    await connection.add_ice_candidate(candidate)  # type: ignore[no-untyped-call]
            except AssertionError, IndexError, ValueError:
                raise HTTPException(400, "That is not an ICE candidate of this call.") from None
        return {"status": "success"}

    def _find_connection(self, pc_id: str | None) -> WebRTCConnection | None:
        return next((connection for connection in self._connections if connection.pc_id == pc_id), None)

    @staticmethod
    async def _negotiate(
        connection: WebRTCConnection, offer: Offer, *, is_renegotiation: bool
    ) -> dict[str, str]:
        try:
            if is_renegotiation:
                await connection.renegotiate(offer.sdp, offer.type, bool(offer.restart_pc))
            else:
                await connection.initialize(offer.sdp, offer.type)
        except Exception as error:  # aiortc's SDP parser raises arbitrary exception types.
            logger.debug(f"Refused an offer: {error!r}")
            if not is_renegotiation:
                await connection.disconnect()  # type: ignore[no-untyped-call]
            raise HTTPException(400, f"Bad sdp: not a usable WebRTC offer ({str(error)[:200]}).") from None
        answer: dict[str, str] = connection.get_answer()  # type: ignore[no-untyped-call]
        return answer

    async def _supervise_call(self, connection: WebRTCConnection, call: asyncio.Task[bool]) -> None:
        """End `call` and `connection` together, so that neither occupies a call slot indefinitely."""
        try:
            while not (await asyncio.wait([call], timeout=1))[0]:
                if connection.pc.connectionState == "closed":
                    await asyncio.wait([call], timeout=HANGUP_TIMEOUT_S)
                    if connection.pc.connectionState == "closed":  # Otherwise it was an ICE restart.
                        call.cancel()
            if call.cancelled() or call.result():
                await connection.disconnect()  # type: ignore[no-untyped-call]
            else:
                await connection.disconnect_with_error(BOT_FAILED_MESSAGE)
        finally:
            del self._connections[connection]
