"""Terminal formatting of LLM messages and requests."""

import re
import sys

from turntape.analysis.graph import SHORT_HASH_LENGTH, LoggedRequest
from turntape.cli._format import (
    MIN_TEXT_WIDTH,
    UNKNOWN,
    format_cost,
    get_terminal_width,
    sanitize_line,
    style_text,
)
from turntape.core.messages import Usage, sanitize_json

_ROLE_STYLES = {"user": "cyan", "caller": "cyan", "assistant": "green", "bot": "green", "tool": "yellow"}
_PIPE_WIDTH = 200

# The width of the hash and the role that precede a message's text.
MESSAGE_INDENT = 21


def shorten_hash(node_hash: str | None) -> str:
    return node_hash[:SHORT_HASH_LENGTH] if node_hash else UNKNOWN


def format_hash(node_hash: str | None) -> str:
    return style_text(shorten_hash(node_hash), "yellow")


def format_role(role: str) -> str:
    return style_text(f"{role:<9}", _ROLE_STYLES.get(role, "magenta"))


def truncate_text(text: str | None, indent: int) -> str:
    """Sanitize `text` and truncate it to fit a line from column `indent`."""
    max_length = max((get_terminal_width() or _PIPE_WIDTH) - indent, MIN_TEXT_WIDTH)
    text = sanitize_line(text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def sanitize_multiline(text: str) -> str:
    """Replace every control character except line breaks and tabs."""
    text = sanitize_json(text).replace("\r\n", "\n")
    return re.sub(r"[^\n\t -~]", lambda match: sanitize_line(match[0]) or " ", text)


def write_unbuffered(text: str) -> None:
    """Write `text` to stdout with no trailing newline, and flush."""
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def format_metrics(
    first_token_s: float | None, usage: Usage | None, cost_usd: float | None, estimated: bool = False
) -> list[str]:
    """Format those metrics of an LLM response that are known."""
    metrics = []
    if first_token_s is not None:
        metrics.append(f"first token {first_token_s:.2f} s")
    if usage:
        prefix = "~" if estimated else ""
        metrics.append(f"{prefix}{usage.input_tokens:,} in, {usage.output_tokens:,} out")
    if cost_usd is not None:
        metrics.append(format_cost(cost_usd, estimated=estimated))
    return metrics


def format_request_metrics(request: LoggedRequest) -> list[str]:
    usage = None if request.input_tokens is None else Usage(request.input_tokens, request.output_tokens or 0)
    return format_metrics(request.first_token_s, usage, request.cost_usd, bool(request.estimated))
