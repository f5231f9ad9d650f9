"""Chromium with an audio file as its microphone, restricted to loopback."""

import base64
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

import numpy as np

from turntape.caller.speech import Speech
from turntape.caller.tape import Tape, Track
from turntape.core.errors import TurntapeError

if TYPE_CHECKING:
    from playwright.async_api import Page

CHROMIUM_FLAGS = (
    "--allow-loopback-in-peer-connection",
    "--disable-features=WebRtcHideLocalIpsWithMdns",
    "--use-fake-device-for-media-stream",
    "--autoplay-policy=no-user-gesture-required",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Browser:
    """A Chromium instance, used as `async with Browser(microphone=speech) as browser`.

    `browser.page` is a Playwright page. The microphone plays once, from when the page opens it. With
    `record`, `tape()` returns the audio that the page sent and received. Other keyword arguments are
    passed to Playwright's `new_context`.
    """

    page: Page

    def __init__(
        self,
        microphone: Speech | str | Path | None = None,
        *,
        allow_microphone: bool = True,
        record: bool = False,
        **context: Any,
    ) -> None:
        self.foreign_requests: list[str] = []
        self.errors: list[str] = []
        self._microphone = Speech.read(microphone) if isinstance(microphone, str | Path) else microphone
        self._allow_microphone = allow_microphone
        self._record = record
        self._context_options = context
        self._recorded_pcm = bytearray()

    async def tape(self) -> Tape:
        """Return the audio so far, except the last 0.34 s, captured independently of the page's code."""
        if not self._record:
            raise TurntapeError("Nothing was recorded. Pass record=True to Browser.")
        data_url = await self.page.evaluate("turntapeTakeAudio()")
        self._recorded_pcm += base64.b64decode(data_url.partition(",")[2])
        channels = np.frombuffer(bytes(self._recorded_pcm), np.int16).reshape(-1, 2)
        return Tape(Track(channels[:, 0]), Track(channels[:, 1]))

    async def __aenter__(self) -> Self:
        try:
            from playwright.async_api import async_playwright
        except ImportError:
            raise TurntapeError("Browser needs Playwright. Run: pip install playwright") from None
        async with AsyncExitStack() as stack:
            wav_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "microphone.wav")
            ((self._microphone or Speech.silence(0)) + Speech.silence(0.5)).write(wav_path)
            playwright = await stack.enter_async_context(async_playwright())
            chromium = await playwright.chromium.launch(
                executable_path=find_chromium(),
                args=[
                    *CHROMIUM_FLAGS,
                    f"--use-file-for-fake-audio-capture={wav_path}%noloop",
                    "--use-fake-ui-for-media-stream" + ("" if self._allow_microphone else "=deny"),
                ],
            )
            stack.push_async_callback(chromium.close)
            context = await chromium.new_context(**self._context_options)
            context.on("request", lambda request: self._log_foreign_request(request.url))
            if self._record:
                await context.add_init_script(path=Path(__file__).with_name("capture.js"))
            self.page = await context.new_page()
            self.page.on("websocket", lambda socket: self._log_foreign_request(socket.url))
            self.page.on("pageerror", lambda error: self.errors.append(str(error)))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def _log_foreign_request(self, url: str) -> None:
        if urlsplit(url).hostname not in (None, "127.0.0.1", "localhost"):
            self.foreign_requests.append(url)
