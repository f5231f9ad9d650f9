"""Loopback OpenAI and Anthropic APIs, streamed or not."""

from turntape.testing.llm.chat import OpenAI
from turntape.testing.llm.messages import Anthropic
from turntape.testing.llm.rules import NO_CREDIT_KEY

__all__ = ["NO_CREDIT_KEY", "Anthropic", "OpenAI"]
