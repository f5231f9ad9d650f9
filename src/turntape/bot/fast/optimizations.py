"""The list of optimizations, and the guard that disables one when a library has changed."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

from loguru import logger


class Optimization(StrEnum):
    """Each value is the name that the log shows."""

    BLAS_THREAD_LIMIT = "BLAS thread limit"
    MODEL_WARM_UP = "model warm-up"
    SHARED_CERTIFICATES = "shared certificates"
    SHARED_MODELS = "shared models"
    INLINE_VAD = "inline VAD"
    SMART_TURN_THREAD = "Smart Turn thread"
    TRANSCRIPT_TRACKING = "transcript tracking"
    EARLY_FINALIZE = "early Finalize"
    SPECULATION = "speculation"
    LLM_PRECONNECT = "LLM preconnect"
    SILENCE_TRIMMING = "silence trimming"
    FIRST_CLAUSE = "first clause"
    OPUS_INPUT = "Opus input"
    OPUS_OUTPUT = "Opus output"
    DIRECT_INPUT = "direct input"
    INPUT_AUDIO_FILTER = "input audio filter"
    OBSERVER_FILTER = "observer filter"


@contextmanager
def try_enable(optimization: Optimization) -> Iterator[None]:
    """Abandon the block, and log that once per process, if it needs an attribute or import that is missing.

    The block must check all of its requirements before it modifies anything.
    """
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        _log_disabled(optimization, str(error))
    else:
        logger.debug(f'The optimization "{optimization}" is on.')


@functools.cache
def _log_disabled(optimization: Optimization, cause: str) -> None:
    logger.warning(
        f'The optimization "{optimization}" is off: {cause}. Calls work without it. '
        "To restore it, upgrade turntape, or install the library versions in its uv.lock."
    )
