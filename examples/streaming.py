"""A streamed reply from Claude, which goes straight to Anthropic if the proxy is down."""

import asyncio

from turntape import client
from turntape.core.providers import DEFAULT_LLM_MODELS


async def main() -> None:
    async with (
        client.async_anthropic(app="examples", failover=True) as anthropic,
        anthropic.messages.stream(
            model=DEFAULT_LLM_MODELS["anthropic"],
            max_tokens=300,
            thinking={"type": "disabled"},
            messages=[{"role": "user", "content": "Name a lighthouse."}],
        ) as stream,
    ):
        async for text in stream.text_stream:
            print(text, end="", flush=True)
    print()


asyncio.run(main())
