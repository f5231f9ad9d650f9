"""The settings of the local models."""

from pydantic import Field

from turntape.core.settings import Settings, SettingsSection


class LocalSettings(SettingsSection):
    """Each model is a name on Hugging Face, or a path."""

    local_stt_model: str = "openai/whisper-tiny"
    local_language: str = "en"
    local_llm_model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    local_voice: str = "en_US-ljspeech-medium"
    # The history is reprocessed for every response, so each of its tokens adds latency.
    local_history_tokens: int = Field(default=128, ge=0)
    local_reply_tokens: int = Field(default=80, ge=1)
    local_threads: int = Field(default=1, ge=1)


def get_local_settings(settings: Settings | None) -> LocalSettings:
    """Return the section of `settings`, which a documented shortcut may omit to have them loaded."""
    return (settings or Settings.load()).get_section(LocalSettings)
