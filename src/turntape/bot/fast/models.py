"""Per-call Silero VAD and Smart Turn analyzers that share one ONNX session per process."""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from onnxruntime import InferenceSession
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADAnalyzer, VADState

from turntape.bot.fast import compat
from turntape.bot.fast.optimizations import Optimization, try_enable

_SMART_TURN_NICENESS = 10


@functools.cache
def load_prototypes() -> tuple[SileroVADAnalyzer, LocalSmartTurnAnalyzerV3]:
    """These analyzers are only copied, never used, so they keep their initial state."""
    return SileroVADAnalyzer(), LocalSmartTurnAnalyzerV3()


def _copy_with_shared_sessions[Value](value: Value) -> Value:
    if isinstance(value, InferenceSession):
        return value
    if not hasattr(value, "__dict__"):
        return copy.deepcopy(value)
    duplicate = copy.copy(value)
    vars(duplicate).update({name: _copy_with_shared_sessions(item) for name, item in vars(value).items()})
    return duplicate


class SharedSilero(SileroVADAnalyzer):
    """Pipecat's VAD on the process's one ONNX session."""

    def __init__(self) -> None:
        VADAnalyzer.__init__(self)
        for name, value in vars(load_prototypes()[0]).items():
            if name not in vars(self):
                setattr(self, name, _copy_with_shared_sessions(value))
        self.slack_s = 0.0
        """The duration of further audio that cannot start or stop speech, regardless of its content."""
        self._previous_state = VADState.QUIET
        self._analyze_inline: Callable[[bytes], VADState] | None = None
        with try_enable(Optimization.INLINE_VAD):
            self._analyze_inline = compat.get_blocking_analyzer(self)

    async def analyze_audio(self, buffer: bytes) -> VADState:
        if self._analyze_inline:
            state = self._analyze_inline(buffer)  # About 0.1 ms: less than a round trip to a thread.
        else:
            state = await super().analyze_audio(buffer)
        transition_durations_s = {
            VADState.QUIET: self.params.start_secs,
            VADState.SPEAKING: self.params.stop_secs,
        }
        # Smart Turn dates the start of speech by the arrival of the next frame.
        self.slack_s = transition_durations_s.get(state, 0) / 2 if state is self._previous_state else 0.0
        self._previous_state = state
        return state


class _ProcessExecutor(ThreadPoolExecutor):
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Each analyzer shuts its executor down when its call ends, but this one serves every call."""


@functools.cache
def _get_smart_turn_executor() -> ThreadPoolExecutor:
    """Return a low-priority executor: audio is more urgent, and the LLM runs during the prediction.

    Its thread starts at the first prediction.
    """

    def lower_priority() -> None:
        if sys.platform == "linux":  # On other platforms, nice() applies to the process.
            with contextlib.suppress(OSError):
                os.nice(_SMART_TURN_NICENESS)

    return _ProcessExecutor(1, "turntape-smart-turn", lower_priority)


def create_vad() -> SileroVADAnalyzer:
    with try_enable(Optimization.SHARED_MODELS):
        return SharedSilero()
    return SileroVADAnalyzer()


def create_smart_turn() -> LocalSmartTurnAnalyzerV3:
    analyzer = None
    with try_enable(Optimization.SHARED_MODELS):
        analyzer = _copy_with_shared_sessions(load_prototypes()[1])
    analyzer = analyzer or LocalSmartTurnAnalyzerV3()
    with try_enable(Optimization.SMART_TURN_THREAD):
        compat.set_model_executor(analyzer, _get_smart_turn_executor())
    return analyzer
