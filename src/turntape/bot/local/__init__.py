"""Pipecat services that need no API key: they run Whisper, SmolLM2 and Piper on the local CPU.

Call a stage's `prepare_*` at start-up. It blocks while the model is downloaded and loaded, and returns its
name.
"""

from turntape.bot.local.llm import SYSTEM_PROMPT, LocalLLMService, prepare_llm
from turntape.bot.local.settings import LocalSettings
from turntape.bot.local.stt import LocalSTTService, prepare_stt
from turntape.bot.local.tts import PIPER_NOTICE, LocalTTSService, prepare_tts

__all__ = [
    "PIPER_NOTICE",
    "SYSTEM_PROMPT",
    "LocalLLMService",
    "LocalSTTService",
    "LocalSettings",
    "LocalTTSService",
    "prepare_llm",
    "prepare_stt",
    "prepare_tts",
]
