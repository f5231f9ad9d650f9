"""What a proxy adds to a voice bot's time to first token when it is well, frozen and dead."""

import asyncio
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from openai import AsyncOpenAI
from proxy import start_all

from turntape import client


async def measure_first_token_s(sdk: AsyncOpenAI) -> float:
    started_at = time.perf_counter()
    stream = await sdk.chat.completions.create(model="gpt-4o", messages=[], stream=True)
    return [time.perf_counter() - started_at async for _ in stream][0]  # noqa: RUF015  Read to its end.


async def measure_failover(upstream_port: int, proxy_port: int, proxy: psutil.Process) -> None:
    provider_url = f"http://127.0.0.1:{upstream_port}/v1"
    direct = AsyncOpenAI(api_key="none", base_url=provider_url)
    routed = client.for_voice(
        "openai", api_key="none", proxy_url=f"http://127.0.0.1:{proxy_port}", provider_url=provider_url
    )
    while not client.is_proxy_up(f"http://127.0.0.1:{proxy_port}"):
        await asyncio.sleep(0.1)
    await measure_first_token_s(direct)
    print("Added ms: median, worst")
    for state, change in (("well", proxy.resume), ("frozen", proxy.suspend), ("dead", proxy.kill)):
        change()
        added_ms = [
            1e3 * (await measure_first_token_s(routed) - await measure_first_token_s(direct))
            for _ in range(15)
        ]
        print(f"  {state:<7} {statistics.median(added_ms):6.1f} {max(added_ms):6.1f}")


with ExitStack() as stack:
    running = start_all(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), None)
    port, process = running["turntape"]
    stack.callback(process.kill)  # A frozen one would not stop.
    asyncio.run(measure_failover(running["direct"][0], port, psutil.Process(process.pid)))
