"""LLM clients that send requests through the proxy."""

from turntape.client.chat import Answer, ask, choose_model, is_proxy_up
from turntape.client.retry import Retry
from turntape.client.sdks import anthropic, async_anthropic, async_openai, for_voice, openai
from turntape.client.transport import AsyncTransport, Transport

__all__ = [
    "Answer",
    "AsyncTransport",
    "Retry",
    "Transport",
    "anthropic",
    "ask",
    "async_anthropic",
    "async_openai",
    "choose_model",
    "for_voice",
    "is_proxy_up",
    "openai",
]
