"""The HTTP client of one back end. It classifies failures as retryable, misconfigured or rejected."""

import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import httpx2

from turntape.core.errors import TurntapeError, UnavailableError
from turntape.core.retry import call_with_retry
from turntape.core.settings import mask_secrets
from turntape.core.text import collapse_whitespace, replace_unprintable
from turntape.tracing.settings import ConnectionOptions

RATE_LIMIT_TIMEOUT_S = 90.0  # Longer than the usual one-minute window.
MAX_ATTEMPTS = 4
_MIN_RETRY_DELAY_S = 0.1
_DEFAULT_RETRY_AFTER_S = 5.0
_KEEPALIVE_S = 30  # Turns are seconds apart, and each would otherwise need a new handshake.
_MAX_QUOTED_CHARACTERS = 200
_MIN_SECRET_LENGTH = 8


class BackendConfigError(TurntapeError):
    """The key or the URL is wrong, so every request fails until a setting is fixed."""


class RequestRejectedError(TurntapeError):
    """The server rejected this request, but may accept others."""


class RateLimitError(UnavailableError):
    """The server accepts no request for the next `retry_after_s`."""

    def __init__(self, server: str, retry_after_s: float) -> None:
        super().__init__(f"{server} is over its rate limit.")
        self.retry_after_s = retry_after_s


class Endpoint:
    """A thread-safe client. It follows no redirects, so its credentials reach no other host.

    `hint` names the settings to check after a configuration error. `secrets` are masked in error messages,
    in addition to the values of `headers`.
    """

    def __init__(
        self,
        title: str,
        url: str,
        headers: Mapping[str, str],
        hint: str,
        options: ConnectionOptions | None = None,
        secrets: Sequence[str] = (),
    ) -> None:
        self.url = url
        self.headers = headers
        self.hint = hint
        self.options = options or ConnectionOptions()
        self.where = f"{title} at {url}"
        header_words = (word for value in headers.values() for word in value.split())
        self._secrets = [*(word for word in header_words if len(word) >= _MIN_SECRET_LENGTH), *secrets]
        self._rate_limited_until: dict[str, float] = {}  # Monotonic times, by path.

    @cached_property
    def client(self) -> httpx2.Client:
        """A client without the back end's headers. Creating it is slow, because it loads certificates."""
        options = self.options
        ssl_context = httpx2.create_ssl_context()
        try:
            if options.ca_file:
                ssl_context = ssl.create_default_context(cafile=options.ca_file)
            if options.certificate_file:
                ssl_context.load_cert_chain(options.certificate_file, options.key_file)
        except OSError as error:
            raise BackendConfigError(
                f"Cannot load the certificates for {self.where} ({error}). Use PEM files."
            ) from None
        limits = httpx2.Limits(keepalive_expiry=_KEEPALIVE_S)
        return httpx2.Client(verify=ssl_context, timeout=options.timeout_s, limits=limits)

    def request(
        self, method: str, path: str = "", headers: Mapping[str, str] | None = None, **kwargs: Any
    ) -> httpx2.Response:
        """Send one request, and return its successful response. `kwargs` are those of httpx2."""
        retry_after_s = self._rate_limited_until.get(path, 0) - time.monotonic()
        if retry_after_s > 0:
            raise RateLimitError(self.where, retry_after_s)
        all_headers = {**self.headers, **(headers or {})}
        try:
            response = self.client.request(method, self.url + path, headers=all_headers, **kwargs)
        except httpx2.RequestError as error:
            raise self.create_connection_error(str(error) or type(error).__name__) from None
        self._raise_for_status(path, response)
        return response

    def request_json(self, method: str, path: str, **kwargs: Any) -> dict[str, Any]:
        """Return the JSON object in the response, or an empty dict if it has none."""
        response = self.request(method, path, **kwargs)
        with suppress(ValueError):
            if isinstance(body := response.json(), dict):
                return body
        return {}

    def create_auth_error(self, cause: str) -> BackendConfigError:
        return BackendConfigError(f"{self.where} refused the key ({cause}). {self.hint}")

    def create_connection_error(self, cause: str) -> UnavailableError:
        return UnavailableError(f"Cannot reach {self.where} ({self.sanitize_text(cause)}).")

    def sanitize_text(self, text: str) -> str:
        """Reduce a server's text to one printable line without secrets, since some servers echo the key."""
        masked_text = mask_secrets(text, self._secrets)[:_MAX_QUOTED_CHARACTERS]
        return collapse_whitespace(replace_unprintable(masked_text))

    def _raise_for_status(self, path: str, response: httpx2.Response) -> None:
        status = response.status_code
        is_html = response.headers.get("content-type", "").startswith("text/html")
        if status == 429:
            header = response.headers.get("retry-after", "")
            retry_after_s = float(header) if header.isdecimal() else _DEFAULT_RETRY_AFTER_S
            self._rate_limited_until[path] = time.monotonic() + retry_after_s
            raise RateLimitError(self.where, retry_after_s)
        if status == 408 or status >= 500:
            raise self.create_connection_error(f"HTTP {status}")
        if status == 401:
            raise self.create_auth_error("HTTP 401")
        if status in (402, 403):  # The body distinguishes an exhausted quota from a wrong key.
            raise self.create_auth_error(f"HTTP {status}" if is_html else self._format_status(response))
        if status in (404, 405) or 300 <= status < 400 or (is_html and response.is_success):
            received = "a web page" if response.is_success else f"HTTP {status}"
            raise BackendConfigError(
                f"{self.where} is not the right address (it gave {received}). {self.hint}"
            )
        if not response.is_success:
            raise RequestRejectedError(f"{self.where} rejected a request ({self._format_status(response)}).")

    def _format_status(self, response: httpx2.Response) -> str:
        reason = self.sanitize_text(response.text)
        return f"HTTP {response.status_code}: {reason}" if reason else f"HTTP {response.status_code}"


def send_with_retry[T](send: Callable[[], T]) -> T:
    """Call `send`, and retry after a rate limit or a transient failure. For commands, not for live calls."""
    deadline = time.monotonic() + RATE_LIMIT_TIMEOUT_S
    failure_count = 0

    def get_retry_delay(error: BaseException) -> bool | float:
        nonlocal failure_count
        if isinstance(error, RateLimitError):
            if time.monotonic() + error.retry_after_s > deadline:
                return False
            return max(error.retry_after_s, _MIN_RETRY_DELAY_S)
        failure_count += 1
        if not isinstance(error, UnavailableError) or failure_count >= MAX_ATTEMPTS:
            return False
        return _MIN_RETRY_DELAY_S * 2.0**failure_count

    try:
        return call_with_retry(send, get_retry_delay)
    except RateLimitError as error:
        raise UnavailableError(f"{error} Try again in {error.retry_after_s / 60:.0f} minutes.") from None
