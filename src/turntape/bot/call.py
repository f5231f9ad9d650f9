"""One call: its transport and ids, the greeting, provider errors, and the hang-up."""

import asyncio
import re
from typing import Any, Self

from loguru import logger
from pipecat.frames.frames import ErrorFrame, Frame
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.processors.frameworks.rtvi import RTVIProcessor
from pipecat.runner.types import (
    DailyRunnerArguments,
    RunnerArguments,
    SmallWebRTCRunnerArguments,
    WebSocketRunnerArguments,
)
from pipecat.runner.utils import create_transport
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import BaseTransport, TransportParams
from pipecat.utils.errors import ErrorCategory
from pipecat.workers.runner import WorkerRunner

from turntape.bot.fast.compat import opt_out_of_training
from turntape.bot.provider_errors import explain_error, explain_rtvi_errors, get_category
from turntape.bot.transports import twilio, websocket
from turntape.bot.transports.channel import create_error_message
from turntape.core.errors import TurntapeError
from turntape.core.ids import create_session_id
from turntape.observer.attach import get_recording
from turntape.observer.pipeline import iter_leaf_processors
from turntape.recording.lifecycle import was_any_recording_paused
from turntape.recording.privacy import HIDDEN_TEXT
from turntape.store.callers import hash_caller_id

ERROR_DELIVERY_TIMEOUT_S = 2  # For a fatal error to reach a page whose data channel is still opening.
_MAX_LOGGED_ERROR_CHARACTERS = 500
_CALLER_SECRET_PATTERN = re.compile(r"[\w-]{16,128}", re.ASCII)
_AUDIO_PARAMS: dict[str, Any] = {"audio_in_enabled": True, "audio_out_enabled": True}


def get_hashed_caller_id(body: object) -> str | None:
    """Return the hash of the `caller_id` in `body`, or None if it is missing or guessable.

    The id grants access to the caller's memories, so only its hash is passed on.
    """
    secret = body.get("caller_id") if isinstance(body, dict) else None
    if isinstance(secret, str) and _CALLER_SECRET_PATTERN.fullmatch(secret):
        return hash_caller_id(secret)
    return None


def _declines_recording(body: object) -> bool:
    return isinstance(body, dict) and str(body.get("record")).lower() in ("false", "0", "no", "off")


def _create_daily_params() -> TransportParams:
    from pipecat.transports.daily.transport import DailyParams

    return DailyParams(**_AUDIO_PARAMS)


class Call:
    """A caller on WebRTC or our WebSocket, on a Twilio media stream or in a Daily room."""

    def __init__(
        self, runner_args: RunnerArguments, transport: BaseTransport, params: PipelineParams
    ) -> None:
        self.transport = transport
        self.params = params
        self.session_id = runner_args.session_id or create_session_id()
        self.caller_id = get_hashed_caller_id(runner_args.body)
        self.record = not _declines_recording(runner_args.body)  # False keeps only timings and costs.
        self._runner_args = runner_args
        self._last_error: str | None = None
        self._error_hangup_task: asyncio.Task[None] | None = None
        self._caller_count = 0

    @classmethod
    async def accept(cls, runner_args: RunnerArguments) -> Self:
        """Create the transport and the pipeline parameters for `runner_args`."""
        if isinstance(runner_args, WebSocketRunnerArguments):
            if runner_args.transport_type == "websocket":
                return cls(runner_args, websocket.create_transport(runner_args.websocket), PipelineParams())
            rate = twilio.SAMPLE_RATE  # End to end, since each resampler would add latency.
            params = PipelineParams(audio_in_sample_rate=rate, audio_out_sample_rate=rate)
            return cls(runner_args, await twilio.create_transport(runner_args), params)
        transports = {"webrtc": lambda: TransportParams(**_AUDIO_PARAMS), "daily": _create_daily_params}
        return cls(runner_args, await create_transport(runner_args, transports), PipelineParams())

    async def run(self, worker: PipelineWorker, opening: Frame | None = None) -> None:
        """Run `worker` until the call ends. `opening` is queued when the first caller connects."""
        if not self.record:
            if recording := get_recording(worker):
                recording.pause()
            for processor in iter_leaf_processors(worker.pipeline):
                opt_out_of_training(processor)

        async def on_connected(*_: object) -> None:
            nonlocal opening
            self._caller_count += 1
            if opening is not None:  # Only once: a caller can reconnect, and others can join a room.
                greeting = opening
                opening = None
                await worker.queue_frame(greeting)

        async def on_disconnected(*_: object) -> None:
            self._caller_count -= 1
            if self._caller_count <= 0 or isinstance(self._runner_args, SmallWebRTCRunnerArguments):
                await worker.cancel(reason="error" if self._error_hangup_task else "hangup")

        async def on_error(processor: FrameProcessor, error: ErrorFrame) -> None:
            # Pipecat treats a failure to join a room as non-fatal, and would wait indefinitely.
            cannot_join = not self._caller_count and isinstance(
                processor, BaseInputTransport | BaseOutputTransport
            )
            has_no_credit = get_category(error) is ErrorCategory.QUOTA  # Pipecat treats it as transient.
            await self._report_error(
                worker, error, fatal=cannot_join or has_no_credit or not processor.is_usable
            )

        self.transport.add_event_handler("on_client_connected", on_connected)
        self.transport.add_event_handler("on_client_disconnected", on_disconnected)
        for processor in iter_leaf_processors(worker.pipeline):
            processor.add_event_handler("on_error", on_error)
            if isinstance(processor, RTVIProcessor):
                explain_rtvi_errors(processor)

        runner = WorkerRunner(
            handle_sigint=self._runner_args.handle_sigint, handle_sigterm=self._runner_args.handle_sigterm
        )
        with logger.contextualize(errors_are_explained=True):
            await runner.add_workers(worker)
            runner_task = asyncio.create_task(runner.run())
        try:
            await asyncio.shield(runner_task)
        except asyncio.CancelledError:
            await worker.cancel(reason="shutdown")
            await runner_task
            raise
        finally:
            if self._error_hangup_task:
                self._error_hangup_task.cancel()
        if self._error_hangup_task and isinstance(self._runner_args, DailyRunnerArguments):
            # The process serves only this call, so it must exit with an error.
            raise TurntapeError("The call ended with the error above.")

    async def _report_error(self, worker: PipelineWorker, error: ErrorFrame, *, fatal: bool) -> None:
        if self._error_hangup_task:
            return
        # The error after the last retry has no exception, so the previous error names the cause.
        are_retries_exhausted = fatal and error.exception is None
        message = (are_retries_exhausted and self._last_error) or explain_error(error)
        if message != self._last_error or fatal:
            # A provider's error may quote the caller.
            detail = HIDDEN_TEXT if was_any_recording_paused() else error.error[:_MAX_LOGGED_ERROR_CHARACTERS]
            logger.error(f"{message} [call {self.session_id}: {detail}]")
        self._last_error = message
        if fatal:
            self._error_hangup_task = asyncio.create_task(self._hang_up_after_delay(worker))
        match self._runner_args:
            case SmallWebRTCRunnerArguments(webrtc_connection=connection):
                connection.send_app_message(create_error_message(message, fatal=fatal))
            case WebSocketRunnerArguments(websocket=socket, transport_type="websocket"):
                await websocket.send_message(socket, create_error_message(message, fatal=fatal))

    async def _hang_up_after_delay(self, worker: PipelineWorker) -> None:
        await asyncio.sleep(ERROR_DELIVERY_TIMEOUT_S)
        await worker.cancel(reason="error")
