"""The two ends of `proxy.py`: an upstream that streams at a set pace, and clients that time it.

Both are bare sockets, so that they leave the cores to the proxy in between.
"""

import asyncio
import itertools
import json
import re
import socket
import sys
import time

import uvloop

TOKENS = 50
FIRST_TOKEN_S = 0.02
_numbers = itertools.count()


def _encode_chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def _encode_event(choices: list, **more: object) -> bytes:
    about = {
        "id": "chatcmpl-1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "gpt-4o-2024-08-06",
    }
    return _encode_chunk(
        json.dumps({**about, "system_fingerprint": "fp_5050236cbd", "choices": choices, **more})
    )


HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENTS = [
    _encode_event([{"index": 0, "delta": {"content": f" word{n}"}, "finish_reason": None}])
    for n in range(TOKENS)
]
EVENTS[0] = HEAD + EVENTS[0]
EVENTS[-1] += _encode_event([{"index": 0, "delta": {}, "finish_reason": "stop"}])
EVENTS[-1] += _encode_event(
    [], usage={"prompt_tokens": 100, "completion_tokens": TOKENS, "total_tokens": 100 + TOKENS}
)
EVENTS[-1] += _encode_chunk("[DONE]") + b"0\r\n\r\n"


class Upstream(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, results, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if results and len(body) >= (int(length[1]) if length else 0):
            self.received = b""
            pace = re.search(rb"pace (\d+) ms", body[-500:])
            asyncio.get_running_loop().call_later(
                FIRST_TOKEN_S, self.send, 0, int(pace[1]) / 1000 if pace else 0
            )

    def send(self, index, gap_s):
        if not self.transport.is_closing():
            self.transport.write(EVENTS[index])
            if index + 1 < TOKENS:
                asyncio.get_running_loop().call_later(gap_s, self.send, index + 1, gap_s)


class Client(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.done = transport, None

    async def ask(self, history: bytes, gap_ms: int) -> float:
        """Seconds to the first token, once the whole stream has come. Each question is new."""
        question = b'{"role":"user","content":"Question %d, pace %d ms"}' % (next(_numbers), gap_ms)
        options = b'"model":"gpt-4o","stream":true,"stream_options":{"include_usage":true}'
        body = b'{%s,"messages":[%s%s]}' % (options, history, question)
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        head += b"Authorization: Bearer sk-benchmark-1\r\n"
        self.first, self.parts, self.done = None, [], asyncio.get_running_loop().create_future()
        started_at = time.perf_counter()
        self.transport.write(
            head + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        await asyncio.wait_for(self.done, 60)
        assert b"".join(self.parts).count(b" word") == TOKENS, b"".join(self.parts)[:500]
        return self.first - started_at

    def data_received(self, data):
        if self.first is None and b" word0" in data:
            self.first = time.perf_counter()
        self.parts.append(data)
        if data.endswith(b"0\r\n\r\n") and self.first and not self.done.done():
            self.done.set_result(None)


def build_history(messages: int) -> bytes:
    spoken = "The quick brown fox jumps over the lazy dog, and then it does so again. " * 7
    roles = itertools.cycle(("user", "assistant"))
    return "".join(
        json.dumps({"role": next(roles), "content": f"{n} {spoken}"}) + "," for n in range(messages)
    ).encode()


async def run_load(
    port: int, streams: int, seconds: float, gap_ms: int, history_json: bytes, stagger: bool
) -> list[float]:
    """Keeps so many streams going, and gives each one's time to its first token."""
    loop, times = asyncio.get_running_loop(), []
    ends = [await loop.create_connection(Client, "127.0.0.1", port) for _ in range(streams)]
    deadline = time.monotonic() + seconds

    async def keep_asking(index: int, client: Client) -> None:
        await asyncio.sleep(stagger * index / streams * (FIRST_TOKEN_S + TOKENS * gap_ms / 1000))
        times.append(await client.ask(history_json, gap_ms))
        while time.monotonic() < deadline:
            times.append(await client.ask(history_json, gap_ms))
        client.transport.close()

    await asyncio.gather(*(keep_asking(index, client) for index, (_, client) in enumerate(ends)))
    return times


async def serve_upstream(listener: socket.socket) -> None:
    await (
        await asyncio.get_running_loop().create_server(Upstream, sock=listener, backlog=1024)
    ).serve_forever()


if __name__ == "__main__":
    uvloop.run(serve_upstream(socket.socket(fileno=int(sys.argv[1]))))
