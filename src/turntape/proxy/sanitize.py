"""Prepares a raw call for storage. Every call passes through `sanitize_call` before it reaches the disk."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus

from aiohttp.compression_utils import BrotliDecompressor, ZLibDecompressor, ZSTDDecompressor

from turntape.core.messages import sanitize_json
from turntape.llm import parse_json
from turntape.proxy import masking
from turntape.proxy.masking import WITHHELD, Chunks, Headers
from turntape.store.raw import RawCall

_MIN_SECRET_LENGTH = 8
# A server without authentication gets a word such as "anything" as its key, which a message can contain.
_MIN_ALPHABETIC_SECRET_LENGTH = 20
_DECODERS: dict[str, Callable[[], Any]] = {
    "gzip": partial(ZLibDecompressor, "gzip"),
    "deflate": ZLibDecompressor,
    "br": BrotliDecompressor,
    "zstd": ZSTDDecompressor,
}
# A gateway can accept its key under any header name, so only these request headers' values are stored.
_SAFE_REQUEST_HEADER = re.compile(
    r"accept.*|content-.*|user-agent|traceparent|x-stainless-.*|(anthropic|openai)-(version|beta)", re.I
)
_CREDENTIAL_NAME = re.compile(r"auth|key|token(?!s)|secret|cookie|password|credential|\bsig", re.I)
# Tokens for MCP servers are sent in the body.
_BODY_CREDENTIAL = re.compile(
    rb'"(?:[Aa]uthorization(?:_token)?|(?:[Xx]-)?[Aa]pi[-_][Kk]ey)"\s*:\s*"([^"\\]+)"'
)


@dataclass(frozen=True, slots=True)
class _HttpContent:
    headers: Headers
    body: bytes
    chunks: Chunks


def sanitize_call(
    call: RawCall, configured_secrets: Sequence[str], max_body_bytes: int, *, redact: bool
) -> RawCall:
    """Return `call` with decompressed bodies and without credentials.

    It is also redacted if `redact` is true, or if the client requested that.
    """
    request = _decompress_request(call, max_body_bytes)
    response = _decompress(
        _HttpContent(call.response_headers, call.response_body, call.chunks), max_body_bytes
    )
    secrets = sorted(_collect_secrets(call, request.body, configured_secrets), key=len, reverse=True)

    def sanitize_text(text: str) -> str:
        return _mask_secret_bytes(sanitize_json(text).encode(), secrets).decode()

    tags = {name: sanitize_text(value) for name, value in call.tags.items()}
    sanitized_call = replace(
        call,
        path=sanitize_text(_mask_query_credentials(call.path)),
        call_id=sanitize_json(call.call_id),
        session_id=tags.get("session"),
        tags=tags,
        request_headers=[
            (name, sanitize_text(value) if _SAFE_REQUEST_HEADER.fullmatch(name) else WITHHELD)
            for name, value in request.headers
        ],
        request_body=_mask_secret_bytes(request.body, secrets),
        response_headers=[
            (name, WITHHELD if _CREDENTIAL_NAME.search(name) else sanitize_text(value))
            for name, value in response.headers
        ],
        response_body=_mask_secret_bytes(response.body, secrets),
        chunks=[(round(time_s, 5), size) for time_s, size in response.chunks],
        problem=call.problem and sanitize_text(call.problem),
        request_key=_hash_request(call, request.body, redact),
    )
    return masking.mask_call(sanitized_call) if _needs_redaction(call, redact) else sanitized_call


def compute_request_key(call: RawCall, max_body_bytes: int, *, redact: bool) -> str | None:
    """Return the `request_key` that `sanitize_call` sets, or None if the body is not JSON."""
    return _hash_request(call, _decompress_request(call, max_body_bytes).body, redact)


def _needs_redaction(call: RawCall, redact: bool) -> bool:
    return redact or "redact" in call.tags


def _hash_request(call: RawCall, body: bytes, redact: bool) -> str | None:
    try:
        if _needs_redaction(call, redact):  # A phone number could be brute-forced from the hash.
            body = masking.mask_body(body)
        path = call.path.partition("?")[0]
        canonical_json = json.dumps([call.provider, path, parse_json(body)], sort_keys=True)
    except ValueError, RecursionError:
        return None
    return hashlib.sha256(canonical_json.encode()).hexdigest()


def split_body(body: bytes, chunks: Chunks) -> list[bytes]:
    """Split `body` at the boundaries of `chunks`. The last piece includes any remainder."""
    end_offsets = [*accumulate(size for _, size in chunks[:-1]), len(body)]
    return [body[start:end] for start, end in pairwise([0, *end_offsets])]


def _decompress_request(call: RawCall, max_bytes: int) -> _HttpContent:
    return _decompress(_HttpContent(call.request_headers, call.request_body, []), max_bytes)


def _decompress(content: _HttpContent, max_bytes: int) -> _HttpContent:
    """Decompress up to `max_bytes`. On failure, return `content` unchanged, with its Content-Encoding."""
    encoding = next((value for name, value in content.headers if name.lower() == "content-encoding"), "")
    create_decoder = _DECODERS.get(encoding.strip().lower())
    if not content.body or create_decoder is None:
        return content
    decoder = create_decoder()
    remaining_bytes = max_bytes
    pieces = []
    try:
        for piece in split_body(content.body, content.chunks):
            pieces.append(
                decoder.decompress_sync(piece, remaining_bytes)[:remaining_bytes] if remaining_bytes else b""
            )
            remaining_bytes -= len(pieces[-1])
    except Exception:  # Each compression library has its own exception type.
        return content
    headers = [
        (name, value)
        for name, value in content.headers
        if name.lower() not in ("content-encoding", "content-length")
    ]
    chunks = [
        (time_s, len(piece)) for (time_s, _), piece in zip(content.chunks, pieces, strict=False) if piece
    ]
    return _HttpContent(headers, b"".join(pieces), chunks)


def _collect_secrets(
    call: RawCall, request_body: bytes, configured_secrets: Iterable[str]
) -> Iterator[bytes]:
    """Yield each configured secret and each credential in the request, plain and URL-encoded."""
    named_values = [*call.request_headers, *parse_qsl(call.path.partition("?")[2])]
    credentials = [value for name, value in named_values if _CREDENTIAL_NAME.search(name)]
    credentials += (match.decode(errors="replace") for match in _BODY_CREDENTIAL.findall(request_body))
    request_secrets = (sanitize_json(value).rpartition(" ")[2] for value in credentials)  # Without "Bearer".
    for secret in {*configured_secrets, *request_secrets}:
        min_length = _MIN_ALPHABETIC_SECRET_LENGTH if secret.isalpha() else _MIN_SECRET_LENGTH
        if len(secret) >= min_length:
            yield from {encoded.encode() for encoded in (secret, quote(secret), quote_plus(secret))}


def _mask_secret_bytes(data: bytes, secrets: Sequence[bytes]) -> bytes:
    for secret in secrets:
        # Padding preserves the length, so that the chunk sizes stay valid.
        data = data.replace(secret, b"[key]".ljust(len(secret), b"*"))
    return data


def _mask_query_credentials(path: str) -> str:
    path, question_mark, query = path.partition("?")
    parameters = []
    for parameter in query.split("&"):
        name, equals_sign, value = parameter.partition("=")
        parameters.append(name + equals_sign + (WITHHELD if _CREDENTIAL_NAME.search(name) else value))
    return path + question_mark + "&".join(parameters)
