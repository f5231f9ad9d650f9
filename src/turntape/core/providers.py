"""Each provider's URL and default models. No other module names them."""

from typing import Literal

Stage = Literal["stt", "llm", "tts"]

NO_KEY = "none"  # The SDKs require a key, even for a server that needs none.

DISPLAY_NAMES = {"deepgram": "Deepgram", "openai": "OpenAI", "anthropic": "Anthropic", "cartesia": "Cartesia"}
BASE_URLS = {
    "deepgram": "https://api.deepgram.com",
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "cartesia": "https://api.cartesia.ai",
}

# Each stage's providers, in order of preference, with their default models.
DEFAULT_MODELS: dict[Stage, dict[str, str]] = {
    "stt": {"deepgram": "nova-3-general"},
    "llm": {"openai": "gpt-6-luna", "anthropic": "claude-haiku-5-5"},
    "tts": {"cartesia": "sonic-3.6", "deepgram": "aura-2-helena-en"},
}
DEFAULT_LLM_MODELS = DEFAULT_MODELS["llm"]
LLM_PROVIDERS = tuple(DEFAULT_LLM_MODELS)
DEFAULT_CARTESIA_VOICE = "86e30c1d-714b-4074-a1f2-1cb6b552fb49"  # The one in Pipecat's own templates.
