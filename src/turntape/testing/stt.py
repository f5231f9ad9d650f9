"""Deepgram's live transcription: Nova at /v1/listen, and Flux at /v2/listen."""

import hashlib
import string
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

import numpy as np
from aiohttp import WSCloseCode, web

from turntape.caller.speech import Word
from turntape.testing.recognizer import Recognizer
from turntape.testing.script import ProviderScript
from turntape.testing.sockets import Session, abort_connection

_INTERIM_INTERVAL_S = 1.0
_UPDATE_INTERVAL_S = 0.24
_CONFIDENCE = 0.99
_MID_SENTENCE_TIMEOUT_FACTOR = 3


def _join_words(words: list[Word]) -> str:
    return " ".join(word.text for word in words)


class _SttSession(Session):
    stage = "stt"

    def __init__(self, script: ProviderScript, http: web.Request) -> None:
        super().__init__(script, http)
        if (encoding := http.query.get("encoding", "linear16")) != "linear16":
            raise web.HTTPBadRequest(text=f"Unsupported encoding={encoding!r}. Use linear16.")
        self.request_id = str(uuid4())
        self.recognizer = Recognizer(script.vocabulary, int(http.query.get("sample_rate", 16000)))
        self._channels = int(http.query.get("channels", 1))
        self._partial_frame = b""

    @property
    def silence_s(self) -> float:
        return self.recognizer.received_s - self.recognizer.last_sound_s

    def on_audio(self, data: bytes) -> None:
        data = self._partial_frame + data
        complete_bytes = len(data) - len(data) % (2 * self._channels)
        self._partial_frame = data[complete_bytes:]
        self.recognizer.set_vocabulary(self.script.vocabulary)
        self.recognizer.process_audio(np.frombuffer(data[:complete_bytes], np.int16)[:: self._channels])
        self.on_audio_processed()

    def on_audio_processed(self) -> None:
        raise NotImplementedError

    def send_result(self, kind: str, words: list[Word], message: dict[str, Any]) -> None:
        """Log and enqueue a result that a bot may be waiting for, or apply the stage's failure mode."""
        delay_s = self.script.draw_seconds("stt_s")
        match self.log_request_with_delay(kind, text=_join_words(words), delay_s=delay_s).fault:
            case "error":
                self.send_error()
            case "drop":
                abort_connection(self.http)
            case None:
                self.enqueue_message(message, delay_s)

    def send_partial_result(self, message: dict[str, Any]) -> None:
        if not self.script.is_failing("stt"):
            self.enqueue_message(message, float(np.min(self.script.timing.stt_s)))

    def send_error(self) -> None:
        self.enqueue_message(WSCloseCode.INTERNAL_ERROR)


class Nova(_SttSession):
    def on_open(self) -> None:
        self._last_final_s = 0.0
        self._last_result_s = 0.0
        self._last_word_s: float | None = None
        self._digest = hashlib.sha256()

    def on_audio(self, data: bytes) -> None:
        self._digest.update(data)
        super().on_audio(data)

    def on_message(self, message: dict[str, Any]) -> None:
        if message.get("type") == "Finalize":
            # Deepgram guarantees no response unless a noticeable amount of audio is buffered.
            if self.recognizer.received_s - self._last_final_s >= self.script.timing.min_finalize_audio_s:
                self._send_final("Finalize", from_finalize=True)
            else:
                self.script.log_request(self.stage, "unanswered Finalize", self.http)
        elif message.get("type") == "CloseStream":
            if self.recognizer.peek_words():
                self._send_final("CloseStream")
            self.enqueue_message(self._build_metadata())
            self.enqueue_message(WSCloseCode.OK)

    def on_audio_processed(self) -> None:
        recognizer = self.recognizer
        query = self.http.query
        if recognizer.has_paused(self._get_endpoint_silence_s()):
            self._send_final("endpoint", speech_final=True)
        if (
            recognizer.received_s - self._last_result_s >= _INTERIM_INTERVAL_S
            and query.get("interim_results") == "true"
        ):
            self.send_partial_result(self._build_results(recognizer.peek_words(), is_final=False))
        if self._last_word_s and self.silence_s >= float(query.get("utterance_end_ms", "inf")) / 1000:
            self.send_partial_result(
                {"type": "UtteranceEnd", "channel": [0, 1], "last_word_end": self._last_word_s}
            )
            self._last_word_s = None

    def _get_endpoint_silence_s(self) -> float:
        endpointing = self.http.query.get("endpointing", "true")
        if endpointing == "false":
            return float("inf")
        return int(endpointing) / 1000 if endpointing.isdigit() else self.script.timing.endpoint_silence_s

    def _send_final(self, kind: str, **flags: bool) -> None:
        words = self.recognizer.take_words()
        self.send_result(kind, words, self._build_results(words, is_final=True, **flags))
        self._last_final_s = self.recognizer.received_s
        self._last_word_s = words[-1].end_s if words else self._last_word_s

    def _build_results(self, words: list[Word], **flags: bool) -> dict[str, Any]:
        self._last_result_s = self.recognizer.received_s
        timed_words = [
            {
                "word": word.text.lower().strip(string.punctuation),
                "punctuated_word": word.text,
                "start": word.start_s,
                "end": word.end_s,
                "confidence": _CONFIDENCE,
            }
            for word in words
        ]
        model = self.http.query.get("model", "nova-3")
        alternative = {
            "transcript": _join_words(words),
            "confidence": _CONFIDENCE if words else 0.0,
            "words": timed_words,
        }
        return {
            "type": "Results",
            "channel_index": [0, 1],
            "start": self._last_final_s,
            "duration": self.recognizer.received_s - self._last_final_s,
            "channel": {"alternatives": [alternative]},
            "metadata": {
                "request_id": self.request_id,
                "model_info": {"name": model, "version": "loopback", "arch": model},
                "model_uuid": self.request_id,
            },
            "speech_final": False,
            "from_finalize": False,
            **flags,
        }

    def _build_metadata(self) -> dict[str, Any]:
        return {
            "type": "Metadata",
            "transaction_key": "deprecated",
            "request_id": self.request_id,
            "sha256": self._digest.hexdigest(),
            "created": datetime.now(UTC).isoformat(),
            "duration": self.recognizer.received_s,
            "channels": self._channels,
        }


class Flux(_SttSession):
    """Ends a turn after `end_of_turn_silence_s` at the end of a sentence, or a multiple of it elsewhere."""

    def on_open(self) -> None:
        self._sequence = -1
        self._turn_index = 0
        self._turn_start_s = 0.0
        self._last_update_s = 0.0
        self._is_in_turn = False
        self._eager_end_s: float | None = None
        self._thresholds = {name: float(value) for name, value in self.http.query.items() if "eot_" in name}
        self.enqueue_message(self._build_message("Connected"))

    def on_message(self, message: dict[str, Any]) -> None:
        match message.get("type"):
            case "Configure":
                self._thresholds |= message.get("thresholds", {})
                thresholds = {
                    name: int(value) if name.endswith("_ms") else value
                    for name, value in self._thresholds.items()
                }
                keyterms = message.get("keyterms") or []
                self.enqueue_message(
                    self._build_message("ConfigureSuccess", thresholds=thresholds, keyterms=keyterms)
                )
            case "ForceEndTurn" if self._is_in_turn:
                self._end_turn("manual")
            case "CloseStream":
                self.enqueue_message(WSCloseCode.OK)

    def on_audio_processed(self) -> None:
        recognizer = self.recognizer
        is_update_due = recognizer.received_s - self._last_update_s >= _UPDATE_INTERVAL_S
        if not (self._is_in_turn or is_update_due):
            return
        words = recognizer.peek_words()
        silence_timeout_s = self.script.timing.end_of_turn_silence_s
        if _join_words(words)[-1:] not in ".?!":
            silence_timeout_s *= _MID_SENTENCE_TIMEOUT_FACTOR
        is_eager_pending = "eager_eot_threshold" in self._thresholds and self._eager_end_s is None
        if not self._is_in_turn:
            self._is_in_turn = bool(words)
            self.send_partial_result(self._build_turn_info("StartOfTurn" if words else "Update", words))
        elif self._eager_end_s is not None and recognizer.last_sound_s > self._eager_end_s:
            self._eager_end_s = None
            self.send_partial_result(self._build_turn_info("TurnResumed", words))
        elif self.silence_s >= silence_timeout_s:
            self._end_turn("model")
        elif self.silence_s >= self._thresholds.get("eot_timeout_ms", 5000) / 1000:
            self._end_turn("timeout")
        elif is_eager_pending and self.silence_s >= silence_timeout_s / 2:
            self._eager_end_s = recognizer.received_s
            self.send_result("EagerEndOfTurn", words, self._build_turn_info("EagerEndOfTurn", words, 0.6))
        elif is_update_due:
            self.send_partial_result(self._build_turn_info("Update", words))

    def send_error(self) -> None:
        error = self._build_message(
            "Error", code="INTERNAL_SERVER_ERROR", description="Internal server error."
        )
        del error["request_id"]
        self.enqueue_message(error)
        super().send_error()

    def _end_turn(self, trigger: str) -> None:
        words = self.recognizer.take_words()
        self.send_result(
            "EndOfTurn", words, self._build_turn_info("EndOfTurn", words, 0.9) | {"trigger": trigger}
        )
        self._turn_index += 1
        self._turn_start_s = self.recognizer.received_s
        self._is_in_turn = False
        self._eager_end_s = None

    def _build_turn_info(self, event: str, words: list[Word], confidence: float = 0.05) -> dict[str, Any]:
        self._last_update_s = self.recognizer.received_s
        return self._build_message(
            "TurnInfo",
            event=event,
            turn_index=self._turn_index,
            audio_window_start=self._turn_start_s,
            audio_window_end=self.recognizer.received_s,
            transcript=_join_words(words),
            words=[{"word": word.text, "confidence": _CONFIDENCE} for word in words],
            end_of_turn_confidence=confidence,
        )

    def _build_message(self, kind: str, **fields: Any) -> dict[str, Any]:
        self._sequence += 1
        return {"type": kind, "request_id": self.request_id, "sequence_id": self._sequence, **fields}
