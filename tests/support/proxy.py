"""A real `turntape proxy` process, and an upstream server that returns scripted bytes."""

import asyncio
import atexit
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from functools import cache

import httpx2
from aiohttp import web
from sqlalchemy import select
from support.waiting import block_until

from turntape.store import Store
from turntape.store.schema import llm_call, raw_call
from turntape.testing.server import ServerThread

SSE_HEADERS = {"Content-Type": "text/event-stream"}
API_PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
_PROCESS_TIMEOUT_S = 90


@cache
def get_unreachable_url():
    """Return the URL of a port that is bound but not listening, so connections are always refused."""
    reserved_socket = socket.socket()
    reserved_socket.bind(("127.0.0.1", 0))
    atexit.register(reserved_socket.close)
    return f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"


def get_stream_api(stream_file):
    name = stream_file.name
    return "messages" if name.startswith("anthropic") else name.split("_")[1]


def build_request_body(text="Hello", api="chat", **parameters):
    key = "input" if api == "responses" else "messages"
    return {"model": "gpt-4o", key: [{"role": "user", "content": text}], **parameters}


def build_chat_events(*texts, end=True):
    """Return the SSE events of a chat completion. `end=False` omits the finish reason, usage and [DONE]."""
    choices = [{"delta": {"content": text}} for text in texts]
    if end:
        choices.append({"delta": {}, "finish_reason": "stop"})
    payloads = [json.dumps({"model": "gpt-4o", "choices": [{"index": 0, **choice}]}) for choice in choices]
    if end:
        payloads.append(json.dumps({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}))
        payloads.append("[DONE]")
    return [f"data: {payload}\n\n".encode() for payload in payloads]


@dataclass
class ReceivedRequest:
    method: str
    path: str
    headers: list
    body: bytes
    cancelled: bool = False


@dataclass
class ScriptedResponse:
    """Parts are bytes to send, seconds to wait, a threading.Event to wait for, or "drop"."""

    parts: list
    status: int = 200
    headers: object = field(default_factory=lambda: SSE_HEADERS)


class Upstream:
    def __init__(self):
        self.reset()
        self._servers = ServerThread()
        self.url = "http://" + self._servers.serve([web.route("*", "/{path:.*}", self._handle_request)])

    def reset(self):
        self.requests = []
        self._scripted_responses = []

    def enqueue_response(self, *parts, **options):
        """Script the next response. The default response streams "Hi there"."""
        self._scripted_responses.append(ScriptedResponse(list(parts), **options))

    async def _handle_request(self, request):
        received = ReceivedRequest(
            request.method, request.raw_path, list(request.headers.items()), await request.read()
        )
        self.requests.append(received)
        scripted = (
            self._scripted_responses.pop(0)
            if self._scripted_responses
            else ScriptedResponse(build_chat_events("Hi", " there"))
        )
        response = web.StreamResponse(status=scripted.status, headers=scripted.headers)
        try:
            for part in scripted.parts:
                if isinstance(part, bytes):
                    await response.prepare(request)
                    await response.write(part)
                    await asyncio.sleep(0)
                elif part == "drop":
                    request.transport.close()
                elif isinstance(part, float):
                    await asyncio.sleep(part)
                else:
                    while not part.is_set():
                        await asyncio.sleep(0.005)
        except asyncio.CancelledError:
            received.cancelled = True
            raise
        return response

    def close(self):
        self._servers.close()


class Proxy:
    def __init__(self, directory, *arguments, **env):
        """Both vendors' upstreams are a closed loopback port unless `env` names others."""
        unreachable_url = get_unreachable_url()
        env = {
            "TURNTAPE_OPENAI_UPSTREAM": unreachable_url,
            "TURNTAPE_ANTHROPIC_UPSTREAM": unreachable_url,
            **env,
        }
        inherited_settings = re.compile("(TURNTAPE|OPENAI|ANTHROPIC)_")
        (directory / ".env").touch()
        self.data_dir = directory / "db-and-recordings"
        self.store = Store.open(env.get("TURNTAPE_DATABASE_URL"), self.data_dir)
        self._log_path = directory / f"proxy-{time.time_ns()}.log"
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "turntape", "proxy", "--port", "0", "--attached", *arguments],
                env={name: value for name, value in os.environ.items() if not inherited_settings.match(name)}
                | env,
                cwd=directory,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        block_until(lambda: " is at " in self.output or self.process.poll() is not None, _PROCESS_TIMEOUT_S)
        assert self.process.poll() is None, self.output
        self.url = re.search(r" is at (\S+)", self.output)[1]
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False)

    @property
    def output(self):
        return self._log_path.read_text()

    def get_health(self):
        return self.http.get("/health").json()

    def select_rows(self, table, *conditions):
        with self.store.read() as connection:
            return connection.execute(select(table).where(*conditions).order_by(*table.primary_key)).all()

    def wait_for_calls(self, session, count=1):
        """Wait until `count` raw calls of `session` are parsed. Return its raw calls and LLM calls."""

        def get_parsed_calls():
            raw_calls = self.select_rows(raw_call, raw_call.c.session_id == session, raw_call.c.parsed)
            return len(raw_calls) >= count and raw_calls

        raw_calls = block_until(get_parsed_calls, _PROCESS_TIMEOUT_S)
        return raw_calls, self.select_rows(llm_call, llm_call.c.session_id == session)

    def stop(self):
        self.http.close()
        self.process.send_signal(signal.SIGTERM)
        self.process.communicate(timeout=_PROCESS_TIMEOUT_S)
        self.store.close()
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.stop()
