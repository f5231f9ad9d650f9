"""Streaming speech synthesis: Cartesia at /tts/websocket, and Deepgram Aura-2 at /v1/speak."""

import asyncio
import base64
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import Any
from uuid import uuid4

import numpy as np
from aiohttp import WSCloseCode, web

from turntape.caller.speech import Word, generate_speech_like_audio
from turntape.testing.script import ProviderScript, Request
from turntape.testing.sockets import CloseFrame, Message, Session, abort_connection
from turntape.testing.tts_errors import AURA_CLOSE_CODES, CARTESIA_ERRORS, ErrorInjector, InjectedError

_CHUNK_S = 0.1
_REAL_TIME_FACTOR = 5
_MIN_CLAUSE_WORDS = 4
_CONTEXT_EXPIRY_S = 1.0
_MAX_FLUSHES_PER_MINUTE = 20
_UP_TO_PUNCTUATION = re.compile(r".*[.,;:!?…—。，！？][\"'”’)]*(\s+|$)", re.S)  # noqa: RUF001


def get_clause_length(text: str) -> int:
    """Return the length of the prefix to synthesize: up to the last punctuation, or at least four words."""
    if clause := _UP_TO_PUNCTUATION.match(text):
        return clause.end()
    return len(text) if len(text.split()) >= _MIN_CLAUSE_WORDS else 0


class _TtsSession(Session):
    stage = "tts"

    def __init__(self, script: ProviderScript, http: web.Request, errors: ErrorInjector) -> None:
        super().__init__(script, http)
        self.errors = errors


class _Utterance:
    """Converts streamed text to audio. Clauses are ready in order, each `tts_s` after its text."""

    def __init__(self, session: _TtsSession, rate: int) -> None:
        self._session = session
        self._rate = rate
        self._text = ""
        self._requests: list[Request] = []
        self._steps: asyncio.Queue[tuple[float, Request] | Message | None] = asyncio.Queue()

    def add_text(self, text: str, body: dict[str, Any], *, flush: bool) -> None:
        self._text += text
        length = len(self._text) if flush else get_clause_length(self._text)
        clause = self._text[:length]
        self._text = self._text[length:]
        if not clause.strip():
            return
        script = self._session.script
        delay_s = script.draw_seconds("tts_s")
        silence_s = 0 if self._requests else script.draw_seconds("leading_silence_s")
        request = self._session.log_request_with_delay(
            "speak", body=body, text=clause.strip(), delay_s=delay_s, leading_silence_s=silence_s
        )
        self._requests.append(request)
        self._steps.put_nowait((time.monotonic() + delay_s, request))

    def append_message(self, message: Message | None) -> None:
        """Send `message` after the audio so far. None ends the utterance."""
        self._steps.put_nowait(message)

    def mark_cancelled(self) -> None:
        for request in self._requests:
            request.cancelled = True

    async def generate_messages(
        self,
        encode_audio: Callable[[bytes, list[Word]], list[Message]],
        build_error: Callable[[InjectedError | None], Message],
        expiry_s: float | None = None,
    ) -> AsyncIterator[Message]:
        """Raises TimeoutError if no clause is queued within `expiry_s` of the last audio."""
        generated_s = 0.0
        while (
            step := await asyncio.wait_for(self._steps.get(), expiry_s if generated_s else None)
        ) is not None:
            if not isinstance(step, tuple):
                yield step
                continue
            ready_time, request = step
            silence = np.zeros(round((request.leading_silence_s or 0) * self._rate), np.int16)
            sound, words = generate_speech_like_audio(
                request.text, self._rate, self._session.script.timing.seconds_per_character
            )
            samples = np.concatenate([silence, sound])
            words = [word.with_offset(generated_s + len(silence) / self._rate) for word in words]
            await asyncio.sleep(float("inf") if request.fault == "hang" else ready_time - time.monotonic())
            injected_error = self._session.errors.take_error()
            if injected_error or request.fault == "error":
                request.fault = "error"
                yield build_error(injected_error)
                return
            if request.fault == "drop":
                abort_connection(self._session.http)
                return
            chunk_size = round(_CHUNK_S * self._rate)
            for start in range(0, len(samples), chunk_size):
                chunk = samples[start : start + chunk_size]
                generated_s += len(chunk) / self._rate
                started_words = [word for word in words if word.start_s < generated_s]
                words = words[len(started_words) :]
                for message in encode_audio(chunk.tobytes(), started_words):
                    yield message
                await asyncio.sleep(_CHUNK_S / _REAL_TIME_FACTOR)


class Cartesia(_TtsSession):
    @staticmethod
    def build_auth_error() -> dict[str, Any]:
        return {"title": "Unauthorized", "message": "Invalid API key."}

    def on_open(self) -> None:
        self._contexts: dict[str, tuple[_Utterance, asyncio.Task[None]]] = {}
        self._flush_counts: dict[str, int] = {}
        self._expired_contexts: set[str] = set()

    def on_message(self, message: dict[str, Any]) -> None:
        context_id = message.get("context_id") or str(uuid4())
        if message.get("cancel"):
            self.script.log_request("tts", "cancel", self.http, body=message)
            if context_id in self._contexts:
                utterance, task = self._contexts.pop(context_id)
                utterance.mark_cancelled()
                task.cancel()
            return
        if (output := message.get("output_format", {})).get("encoding") != "pcm_s16le":
            self.enqueue_message(
                self._build_error(context_id, 400, "Unsupported output_format.encoding. Use pcm_s16le.")
            )
            return
        if context_id in self._expired_contexts:  # The docs call this unsupported, and name no response.
            self.script.log_request("tts", "expired", self.http, body=message)
            self.enqueue_message(self._build_error(context_id, 400, "The context has expired."))
            return
        if context_id not in self._contexts:
            self._open_context(context_id, output["sample_rate"], bool(message.get("add_timestamps")))
        utterance, _ = self._contexts[context_id]
        is_last = not message.get("continue")
        utterance.add_text(
            message.get("transcript", ""), message, flush=is_last or bool(message.get("flush"))
        )
        if message.get("flush"):
            flush_count = self._flush_counts.get(context_id, 0) + 1
            self._flush_counts[context_id] = flush_count
            utterance.append_message(
                self._build_message("flush_done", context_id, flush_done=True, flush_id=flush_count)
            )
        if is_last:
            utterance.append_message(self._build_message("done", context_id, done=True, status_code=200))
            utterance.append_message(None)

    def _open_context(self, context_id: str, rate: int, has_timestamps: bool) -> None:
        def encode_audio(audio: bytes, words: list[Word]) -> list[Message]:
            chunk = self._build_message(
                "chunk", context_id, data=base64.b64encode(audio).decode(), step_time=20.0
            )
            if not (has_timestamps and words):
                return [chunk]
            times = {
                "words": [word.text for word in words],
                "start": [word.start_s for word in words],
                "end": [word.end_s for word in words],
            }
            return [chunk, self._build_message("timestamps", context_id, word_timestamps=times)]

        def build_error(injected: InjectedError | None) -> Message:
            if injected is None:
                return self._build_error(context_id, 500, "Internal server error.")
            status, error_code, text = CARTESIA_ERRORS[injected.code]
            error = self._build_error(context_id, status, text, error_code)
            if not injected.has_context_id:
                del error["context_id"]
            return error

        async def generate_messages() -> AsyncIterator[Message]:
            try:
                async for message in utterance.generate_messages(
                    encode_audio, build_error, _CONTEXT_EXPIRY_S
                ):
                    yield message
            except TimeoutError:
                self._expired_contexts.add(context_id)
                yield self._build_message("done", context_id, done=True)

        utterance = _Utterance(self, rate)
        task = self.start_stream(generate_messages())
        task.add_done_callback(lambda _: self._contexts.pop(context_id, None))
        self._contexts[context_id] = (utterance, task)

    def _build_error(
        self, context_id: str, status: int, reason: str, error_code: str | None = None
    ) -> dict[str, Any]:
        details = {"error_code": error_code, "title": "Error", "message": reason, "request_id": str(uuid4())}
        return self._build_message("error", context_id, done=True, status_code=status, **details)

    @staticmethod
    def _build_message(kind: str, context_id: str, **fields: Any) -> dict[str, Any]:
        return {"type": kind, "context_id": context_id, "done": False, "status_code": 206, **fields}


class Aura(_TtsSession):
    def on_open(self) -> None:
        self._sequence = 0
        self._flush_times: list[float] = []
        self._active_utterances: list[tuple[_Utterance, asyncio.Task[None]]] = []
        self._current: _Utterance | None = None
        name = self.http.query.get("model", "aura-2-thalia-en")
        model_info = {"model_name": name, "model_version": "loopback", "model_uuid": str(uuid4())}
        self.enqueue_message({"type": "Metadata", "request_id": str(uuid4()), **model_info})

    def on_message(self, message: dict[str, Any]) -> None:
        match message.get("type"):
            case "Speak":
                self._get_utterance().add_text(message["text"], message, flush=False)
            case "Flush" if self._count_recent_flushes() >= _MAX_FLUSHES_PER_MINUTE:
                self.script.log_request("tts", "refused flush", self.http)
                self.enqueue_message(
                    {"type": "Warning", "code": "EXCESSIVE_FLUSH", "description": "Too many flushes."}
                )
            case "Flush":
                self._flush_times.append(time.monotonic())
                utterance = self._get_utterance()
                self._current = None
                utterance.add_text("", message, flush=True)
                utterance.append_message(self._build_ack("Flushed"))
                utterance.append_message(None)
            case "Clear":
                self.script.log_request("tts", "cancel", self.http, body=message)
                for utterance, task in self._active_utterances:
                    if task.cancel():
                        utterance.mark_cancelled()
                self._active_utterances = []
                self._current = None
                self.enqueue_message(self._build_ack("Cleared"))
            case "Close":
                self.enqueue_message(WSCloseCode.OK)

    def _count_recent_flushes(self) -> int:
        return sum(time.monotonic() - flush_time < 60 for flush_time in self._flush_times)

    @staticmethod
    def _build_close_frame(injected: InjectedError | None) -> Message:
        reason = injected.code if injected else "NET-0000"
        return CloseFrame(AURA_CLOSE_CODES[reason], reason)

    def _get_utterance(self) -> _Utterance:
        if self._current is None:
            self._current = _Utterance(self, int(self.http.query.get("sample_rate", 24000)))
            self._active_utterances = [
                (utterance, task) for utterance, task in self._active_utterances if not task.done()
            ]
            previous_tasks = [task for _, task in self._active_utterances]
            self._active_utterances.append(
                (self._current, self.start_stream(self._generate_after(self._current, previous_tasks)))
            )
        return self._current

    async def _generate_after(
        self, utterance: _Utterance, previous_tasks: list[asyncio.Task[None]]
    ) -> AsyncIterator[Message]:
        if previous_tasks:
            await asyncio.wait(previous_tasks)
        async for message in utterance.generate_messages(lambda audio, _: [audio], self._build_close_frame):
            yield message

    def _build_ack(self, kind: str) -> dict[str, Any]:
        self._sequence += 1
        return {"type": kind, "sequence_id": self._sequence - 1}
