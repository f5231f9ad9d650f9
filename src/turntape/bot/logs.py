"""Configures loguru (Pipecat) and logging (other libraries) to omit secrets and routine warnings."""

import logging
import sys
from typing import TYPE_CHECKING

from loguru import logger

from turntape.core import redaction
from turntape.core.settings import Settings, get_secret_values, mask_secrets
from turntape.core.text import remove_control_characters
from turntape.recording.lifecycle import was_any_recording_paused
from turntape.recording.privacy import HIDDEN_TEXT

if TYPE_CHECKING:
    from loguru import Record

_VERBOSE_FORMAT = "{time:HH:mm:ss.SSS} {level} {name}: {message}"
_DEFAULT_FORMAT = "{time:HH:mm:ss} {level} {message}"
# Pipecat's functions that log an error which `Call` then logs with an explanation.
_ERROR_FRAME_LOGGERS = {"push_error_frame", "_source_push_frame", "_handle_unusable_processor"}
# Pipecat logs these in a normal call: no video track, the page's latency reports, the hang-up.
_ROUTINE_WARNING_PREFIXES = (
    "No video transceiver",
    "No screen video transceiver",
    "Ignoring not RTVI message",
    "Media stream error while reading the audio",
    "Timeout: No audio frame received",
)


def _is_relevant(record: Record) -> bool:
    if record["extra"].get("errors_are_explained") and record["function"] in _ERROR_FRAME_LOGGERS:
        return False
    return not record["message"].startswith(_ROUTINE_WARNING_PREFIXES)


def _apply_privacy_filter(record: Record, redacts: bool) -> bool:
    """Hide the text of a Pipecat `record` while a recording is paused. Return False to drop it.

    Pipecat's debug lines contain one word each, so redaction could not match a number that spans several.
    """
    if not (record["name"] or "").startswith("pipecat"):
        return True
    if is_paused := was_any_recording_paused():
        record["message"] = f"{record['function']}: {HIDDEN_TEXT}"
        record["exception"] = None
    return record["level"].no >= logging.INFO or not (redacts or is_paused)


class _MaskingStream:
    def __init__(self, redacts: bool) -> None:
        self._redacts = redacts
        self._secrets = get_secret_values()

    def write(self, text: str) -> None:
        text = remove_control_characters(mask_secrets(text, self._secrets))
        sys.stderr.write(redaction.mask_text(text) if self._redacts else text)

    def flush(self) -> None:
        sys.stderr.flush()


def configure_logs(level: str, settings: Settings) -> None:
    """Send records of at least `level` to stderr, with secrets masked."""
    redacts = redaction.is_enabled(settings)
    stream = _MaskingStream(redacts)
    is_verbose = level in ("trace", "debug")
    logger.remove()
    logger.add(
        stream,
        level=level.upper(),
        format=_VERBOSE_FORMAT if is_verbose else _DEFAULT_FORMAT,
        filter=lambda record: (is_verbose or _is_relevant(record)) and _apply_privacy_filter(record, redacts),
        backtrace=False,
        diagnose=False,  # It would print the values of variables.
    )
    # Libraries stay at WARNING: below it they log every packet and request header.
    logging.basicConfig(stream=stream, format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("turntape").setLevel("DEBUG" if is_verbose else level.upper())
