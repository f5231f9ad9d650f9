"""The SSE parser that the response parsers and redaction share."""

import pytest

from turntape.llm import sse


def test_events_keep_type_lines_and_offsets():
    first = b": comment\r\nevent: a\r\ndata: [1,\r\ndata: 2]\r\n\r\n"
    body = first + b"event: empty\n\ndata: 3"
    assert list(sse.split_events([body])) == [
        sse.RawEvent(len(first), [b"event: a\r\n"], b"[1,\r\n 2]", is_terminated=True),
        sse.RawEvent(len(body), [], b"3", is_terminated=False),
    ]


def test_invalid_json_raises_unless_truncated():
    assert list(sse.parse_events([b"data: {}\n\ndata: {"])) == [(10, {})]
    with pytest.raises(ValueError, match="Expecting"):
        list(sse.parse_events([b"data: {\n\n"]))
