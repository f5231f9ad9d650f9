"""Phone calls by Twilio: a webhook that answers with TwiML, and the media stream that Twilio then opens."""

import asyncio
import base64
import hmac
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit
from xml.sax.saxutils import escape, quoteattr

from fastapi import APIRouter, HTTPException, Request, Response, WebSocket
from loguru import logger
from pipecat.runner.types import WebSocketRunnerArguments
from pipecat.runner.utils import parse_telephony_websocket
from pipecat.serializers.twilio import TwilioFrameSerializer
from pipecat.transports.websocket.fastapi import FastAPIWebsocketParams, FastAPIWebsocketTransport
from starlette.requests import HTTPConnection

from turntape.bot.call_manager import CallManager
from turntape.bot.transports.websocket import close_websocket
from turntape.core.errors import TurntapeError

SAMPLE_RATE = 8000
WEBHOOK_PATH = "/twilio/voice"
STREAM_PATH = "/twilio/stream"
START_TIMEOUT_S = 5
_NORMAL_CLOSURE = 1000
_POLICY_VIOLATION = 1008
_TRY_AGAIN_LATER = 1013


def compute_signature(auth_token: str, url: str, form: Iterable[tuple[str, str]] = ()) -> str:
    signed = url + "".join(name + value for name, value in sorted(set(form)))
    return base64.b64encode(hmac.digest(auth_token.encode(), signed.encode(), "sha1")).decode()


async def create_transport(runner_args: WebSocketRunnerArguments) -> FastAPIWebsocketTransport:
    transport_type, call_data = await parse_telephony_websocket(runner_args.websocket)
    if transport_type != "twilio":
        raise TurntapeError("The first messages of this WebSocket are not those of a Twilio media stream.")
    runner_args.transport_type = transport_type
    runner_args.call_data = call_data
    # Closing the stream ends the call, since our TwiML has nothing after it. That needs no API request.
    options = TwilioFrameSerializer.InputParams(auto_hang_up=False)
    serializer = TwilioFrameSerializer(call_data["stream_id"], params=options)
    params = FastAPIWebsocketParams(audio_in_enabled=True, audio_out_enabled=True, serializer=serializer)
    return FastAPIWebsocketTransport(runner_args.websocket, params)


class TwilioEndpoint:
    """Authenticates requests by Twilio's signature, since Twilio cannot send TURNTAPE_TOKEN."""

    def __init__(self, call_manager: CallManager, auth_token: str, public_url: str | None) -> None:
        self._call_manager = call_manager
        self._auth_token = auth_token
        self._public_url = public_url
        self.router = APIRouter()
        self.router.add_api_route(WEBHOOK_PATH, self.handle_webhook, methods=["POST"])
        self.router.add_api_websocket_route(STREAM_PATH, self.handle_stream)

    async def handle_webhook(self, request: Request) -> Response:
        form = parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True)
        if not self._is_signed(request, "http", form):
            raise HTTPException(403, "The Twilio signature is missing or wrong.")
        if reason := self._call_manager.get_refusal_reason():
            self._call_manager.refused_count += 1
            text = "Sorry, the bot cannot take calls now." if self._call_manager.config_error else reason
            verbs = f"<Say>{escape(text)}</Say><Hangup/>"
        else:
            stream_url = self._get_public_url(request, "ws") + STREAM_PATH
            verbs = f"<Connect><Stream url={quoteattr(stream_url)}/></Connect>"
        twiml = f'<?xml version="1.0" encoding="UTF-8"?><Response>{verbs}</Response>'
        return Response(twiml, media_type="text/xml")

    async def handle_stream(self, websocket: WebSocket) -> None:
        if not self._is_signed(websocket, "ws"):
            return await websocket.close(_POLICY_VIOLATION)
        await websocket.accept()
        code = _NORMAL_CLOSURE
        reason = ""
        try:
            with self._call_manager.reserve_slot():
                await self._wait_for_start_message(websocket)
                call = self._call_manager.start_call(WebSocketRunnerArguments(websocket))
            await asyncio.wait([call])
        except HTTPException as refusal:
            code = _TRY_AGAIN_LATER if refusal.status_code == 503 else _POLICY_VIOLATION
            reason = refusal.detail
        return await close_websocket(websocket, code, reason)

    @staticmethod
    async def _wait_for_start_message(websocket: WebSocket) -> None:
        # Pipecat caches the result on the socket, so `create_transport` can parse it again.
        with suppress(AttributeError, KeyError, RecursionError, TimeoutError, TypeError, ValueError):
            transport_type, call_data = await asyncio.wait_for(
                parse_telephony_websocket(websocket), START_TIMEOUT_S
            )
            if transport_type == "twilio" and call_data["stream_id"]:
                return
        raise HTTPException(400, f"Send Twilio's connected and start messages within {START_TIMEOUT_S} s.")

    def _get_public_url(self, connection: HTTPConnection, scheme: str) -> str:
        """Return the base URL that Twilio uses. Twilio requires TLS, which a reverse proxy terminates."""
        public_url = urlsplit(self._public_url or f"https://{connection.headers['host']}")
        if public_url.scheme == "https":
            scheme += "s"
        return f"{scheme}://{public_url.netloc}{public_url.path}"

    def _is_signed(
        self, connection: HTTPConnection, scheme: str, form: Iterable[tuple[str, str]] = ()
    ) -> bool:
        received = connection.headers.get("x-twilio-signature", "").encode()
        url = self._get_public_url(connection, scheme) + connection.url.path
        query = f"?{connection.url.query}" if connection.url.query else ""
        # Twilio may sign a stream's URL with a trailing slash.
        expected_signatures = (
            compute_signature(self._auth_token, url + suffix, form) for suffix in (query, f"/{query}")
        )
        if any(hmac.compare_digest(received, expected.encode()) for expected in expected_signatures):
            return True
        logger.warning(
            f"Refused a request not signed for {url}. Check TWILIO_AUTH_TOKEN and TURNTAPE_PUBLIC_URL."
        )
        return False
