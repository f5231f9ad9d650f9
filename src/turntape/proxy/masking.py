"""Redacts a raw call. A stream's deltas are joined for masking, then written back to their events."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from turntape.core import redaction
from turntape.llm import parse_json, sse
from turntape.store.raw import RawCall

WITHHELD = "[withheld]"

# Protocol fields, which clients and parsers need unchanged.
_PROTOCOL_KEY = re.compile(
    r"id|(call|tool_call|tool_use|item|previous_response|request|file)_id|model|system_fingerprint"
    r"|signature|encrypted_content|obfuscation"
)
_USER_JSON_KEYS = ("arguments", "metadata", "variables")  # Here, numbers and ids can be personal data too.
_MEDIA_KEYS = ("data", "file_data", "b64_json", "partial_image_b64")  # Media cannot be masked.
_LOGPROB_KEYS = ("logprobs", "top_logprobs")  # These repeat the reply, token by token.
_INDEX_KEYS = ("index", "output_index", "content_index", "summary_index")
_BASE64 = re.compile(r"data:[^,\s]*,|[A-Za-z0-9+/]{200}")
_SSE_START = re.compile(rb"\s*(?:data|event|id|retry)?:")

Headers = list[tuple[str, str]]
Chunks = list[tuple[float, int]]  # The arrival time and size of each chunk.
_JsonPath = tuple[Any, ...]
_DeltaLocations = dict[_JsonPath, list[tuple[Any, Any]]]  # The container and key of each delta of a text.


@dataclass(slots=True)
class _StreamEvent:
    end_offset: int
    verbatim_lines: list[bytes]
    values: list[Any]  # Its JSON value, in a list so that it can be replaced in place. Empty for [DONE].


def mask_call(call: RawCall) -> RawCall:
    """Redact a complete call with decompressed bodies. If a body cannot be parsed, drop both."""
    try:
        if not (
            _is_compressed(call.request_headers, call.request_body)
            or _is_compressed(call.response_headers, call.response_body)
        ):
            return _mask_bodies(call)
    except ValueError, RecursionError:
        pass
    return call.without_bodies("Redaction is on and the bodies could not be read, so they were not kept.")


def _is_compressed(headers: Headers, body: bytes) -> bool:
    return bool(body) and any(
        name.lower() == "content-encoding" and value.lower() != "identity" for name, value in headers
    )


def _mask_bodies(call: RawCall) -> RawCall:
    if _SSE_START.match(call.response_body):
        response_body, chunks = _mask_stream(call.response_body, call.chunks)
    else:
        response_body = mask_body(call.response_body)
        chunks = [(time_s, len(response_body)) for time_s, _ in call.chunks[-1:]]
    return replace(
        call,
        request_body=mask_body(call.request_body),
        request_headers=_remove_content_length(call.request_headers),
        response_body=response_body,
        response_headers=_remove_content_length(call.response_headers),
        chunks=chunks,
    )


def _remove_content_length(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name.lower() != "content-length"]


def mask_body(body: bytes) -> bytes:
    """Redact a JSON or plain-text body. JSON with nothing to mask keeps its formatting."""
    try:
        root = [parse_json(body)]
    except ValueError:
        return redaction.mask_text(body.decode(errors="replace")).encode()
    _mask_in_place(root, 0, None, ())
    return body if root[0] == parse_json(body) else _serialize_json(root[0])


def _serialize_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _mask_in_place(container: Any, key: Any, deltas: _DeltaLocations | None, path: _JsonPath) -> None:
    """Mask `container[key]`. Text under a stream's `delta` is not masked, but added to `deltas`."""
    value = container[key]
    is_delta = deltas is not None and "delta" in path
    if key in _LOGPROB_KEYS and isinstance(value, list | dict):
        container[key] = None
    elif (key in _USER_JSON_KEYS and not is_delta) or (key == "input" and isinstance(value, dict)):
        container[key] = redaction.mask_json(value)
    elif isinstance(value, dict):
        # Only a tool call's first delta has a type, so the type cannot identify a delta's text.
        identity_keys = _INDEX_KEYS if is_delta else ("type", *_INDEX_KEYS)
        identity = tuple(str(value.get(name)) for name in identity_keys)
        for name in value:
            _mask_in_place(value, name, deltas, (*path, identity, name))
    elif isinstance(value, list):
        for index in range(len(value)):
            _mask_in_place(value, index, deltas, path)
    elif not isinstance(value, str) or _PROTOCOL_KEY.fullmatch(str(key)):
        return
    elif (
        key in _MEDIA_KEYS
        or _BASE64.match(value)
        or (key == "delta" and container.get("type") == "response.audio.delta")
    ):
        container[key] = WITHHELD
    elif deltas is not None and is_delta and key not in ("type", "role", "name"):
        deltas[path].append((container, key))
    else:
        container[key] = redaction.mask_json(value)


def _mask_stream(body: bytes, chunks: Chunks) -> tuple[bytes, Chunks]:
    events = list(_parse_stream_events(body))
    deltas: _DeltaLocations = defaultdict(list)
    for event in events:
        if event.values:
            _mask_in_place(event.values, 0, deltas, ())
    for locations in deltas.values():
        masked_texts = _mask_deltas([container[key] for container, key in locations])
        for (container, key), text in zip(locations, masked_texts, strict=True):
            container[key] = text
    return _serialize_stream(events, chunks)


def _mask_deltas(texts: list[str]) -> list[str]:
    joined_text = "".join(texts)
    masked_json = redaction.mask_json_string(joined_text)
    if masked_json is None or masked_json == joined_text:
        return redaction.mask_pieces(texts)
    # The JSON was serialized again, so the original delta boundaries do not apply.
    return [masked_json] + [""] * (len(texts) - 1)


def _parse_stream_events(body: bytes) -> Iterator[_StreamEvent]:
    """Yield each event, except those that are truncated or not JSON."""
    for event in sse.split_events([body]):
        type_lines = [line.rstrip(b"\r\n") + b"\n" for line in event.type_lines]
        if event.data == sse.DONE_DATA:
            yield _StreamEvent(event.end_offset, [*type_lines, b"data: %b\n" % sse.DONE_DATA], [])
            continue
        try:
            value = parse_json(event.data)
        except ValueError:
            continue
        yield _StreamEvent(event.end_offset, type_lines, [value])


def _serialize_stream(events: list[_StreamEvent], chunks: Chunks) -> tuple[bytes, Chunks]:
    """Return the body and its chunks. Each event keeps the time of the chunk that completed it."""
    chunk_end_offsets = list(accumulate(size for _, size in chunks))
    sizes_by_chunk_index: dict[int, int] = defaultdict(int)
    parts = []
    for event in events:
        data_lines = [b"data: %b\n" % _serialize_json(value) for value in event.values]
        part = b"".join([*event.verbatim_lines, *data_lines, b"\n"])
        parts.append(part)
        if chunks:
            chunk_index = min(bisect_left(chunk_end_offsets, event.end_offset), len(chunks) - 1)
            sizes_by_chunk_index[chunk_index] += len(part)
    return b"".join(parts), [(chunks[index][0], size) for index, size in sizes_by_chunk_index.items()]
