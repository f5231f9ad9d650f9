"""Starts and configures all the loopback providers."""

import multiprocessing
from contextlib import ExitStack
from multiprocessing.managers import BaseManager
from typing import Any, Self

from turntape.caller.speech import Speech, speak
from turntape.core.process import exit_with_parent
from turntape.testing.llm import Anthropic, OpenAI
from turntape.testing.script import FailureMode, ProviderScript, Reply, Request, Seconds, Stage, Timing
from turntape.testing.server import ServerThread
from turntape.testing.stt import Flux, Nova
from turntape.testing.tts import Aura, Cartesia
from turntape.testing.tts_errors import ErrorInjector, InjectedError


class _Providers(ProviderScript):
    def start(self) -> dict[str, str]:
        self._servers = ServerThread()
        self._tts_errors = ErrorInjector()
        serve = self._servers.serve
        cartesia = [Cartesia.build_route("/tts/websocket", self, errors=self._tts_errors)]
        deepgram = [
            Nova.build_route("/v1/listen", self),
            Flux.build_route("/v2/listen", self),
            Aura.build_route("/v1/speak", self, errors=self._tts_errors),
        ]
        vendors = ("DEEPGRAM", "OPENAI", "ANTHROPIC", "CARTESIA")
        return {
            "DEEPGRAM_BASE_URL": f"ws://{serve(deepgram)}",
            "OPENAI_BASE_URL": f"http://{serve(OpenAI.build_routes(self))}/v1",
            "ANTHROPIC_BASE_URL": f"http://{serve(Anthropic.build_routes(self))}",
            "CARTESIA_BASE_URL": f"ws://{serve(cartesia)}",
            **{f"{vendor}_API_KEY": f"loopback-{vendor.lower()}-0123456789" for vendor in vendors},
        }

    def inject_tts_error(self, error: InjectedError) -> None:
        self._tts_errors.set_error(error)

    def heal(self) -> None:
        super().heal()
        self._tts_errors.set_error(None)

    def close(self) -> None:
        self._servers.close()


class _Manager(BaseManager):
    pass


_Manager.register("Providers", _Providers)


class Rig:
    """Loopback Deepgram, OpenAI, Anthropic and Cartesia, running until `close` or the end of a `with` block.

    Keyword arguments are the fields of `Timing`. With `process=True` the servers run in a child process, so
    that they do not share the GIL with the code being measured.
    """

    def __init__(self, *, seed: int = 0, process: bool = False, **timing: Any) -> None:
        settings = Timing(**timing)
        with ExitStack() as stack:
            create_providers: Any = _Providers
            if process:
                manager = _Manager(ctx=multiprocessing.get_context("spawn"))
                manager.start(exit_with_parent)
                stack.callback(manager.shutdown)
                create_providers = manager.Providers  # type: ignore[attr-defined]
            self._providers: _Providers = create_providers(settings, seed)
            self.env = self._providers.start()
            stack.callback(self._providers.close)
            self._stack = stack.pop_all()

    def set(self, **timing: Seconds) -> None:
        """Change fields of `Timing` for later requests."""
        self._providers.update_timing(**timing)

    def learn(self, *speeches: Speech) -> None:
        """Add `speeches` to the STT's vocabulary, which starts with `LINES`."""
        self._providers.learn(*speeches)

    def speech(self, text: str) -> Speech:
        """Synthesize `text`, add it to the STT's vocabulary, and return it."""
        self.learn(speech := speak(text))
        return speech

    def answer(self, words: str, *replies: str | Reply) -> None:
        """If the last user message contains `words`, return `replies`, one per request of the turn.

        The newest matching rule applies. A rule for "" applies when no other rule matches.
        """
        self._providers.add_rule(words, *replies)

    def fail(self, stage: Stage, fault: FailureMode, times: int | None = None) -> None:
        """Fail the next `times` requests to `stage`, or all of them until `heal`."""
        self._providers.fail(stage, fault, times)

    def inject_tts_error(
        self, code: str, times: int | None = None, *, skip_count: int = 0, has_context_id: bool = True
    ) -> None:
        """Answer the next `times` clauses, or all until `heal`, with an error inside the open socket.

        `code` is a key of `CARTESIA_ERRORS` or `AURA_CLOSE_CODES` in `turntape.testing.tts_errors`.
        The first `skip_count` clauses are still spoken.
        """
        self._providers.inject_tts_error(InjectedError(code, times, skip_count, has_context_id))

    def heal(self) -> None:
        """Clear every failure and injected error."""
        self._providers.heal()

    def requests(self, stage: Stage | None = None, kind: str | None = None) -> list[Request]:
        """Return the logged requests, oldest first. Connections and cancellations need an explicit `kind`."""
        return [
            request
            for request in self._providers.get_requests()
            if stage in (None, request.stage)
            and (request.kind == kind if kind else request.delay_s is not None)
        ]

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
