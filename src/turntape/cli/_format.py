"""Terminal output. Control characters in text from callers, models and providers are never printed."""

import io
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from itertools import compress
from typing import Any

import orjson
from rich.cells import cell_len, set_cell_size
from rich.console import COLOR_SYSTEMS, Console
from rich.style import Style

from turntape.core.text import collapse_whitespace, remove_control_characters

UNKNOWN = "-"
OUTCOME_STYLES = {"pass": "green", "fail": "red", "error": "yellow"}
MIN_TEXT_WIDTH = 24
_MIN_TRUNCATED_WIDTH = 9

Cell = str | tuple[str, str]  # Text, or text and its style.


def sanitize_line(text: object) -> str:
    """Return `text` on one line, with each control character replaced by U+FFFD."""
    string = "" if text is None else str(text)
    if string.isprintable():
        return string
    return remove_control_characters(collapse_whitespace(string), "\ufffd", include_bidi=True)


@cache
def _get_console(stream: Any) -> Console:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # A pipe on Windows cannot encode every character.
    return Console(file=stream)


def style_text(text: object, style: str = "") -> str:
    """Sanitize `text` and, if stdout is a terminal, apply a Rich `style` such as `bold red`."""
    console = _get_console(sys.stdout)
    if not style or not console.color_system or console.no_color or console.legacy_windows:
        return sanitize_line(text)
    return Style.parse(style).render(sanitize_line(text), color_system=COLOR_SYSTEMS[console.color_system])


def print_lines(*lines: str) -> None:
    """Print `lines` to stdout. Their untrusted parts must already be sanitized."""
    _get_console(sys.stdout)  # Sets the stream's encoding error handler.
    print("\n".join(lines))


def print_status(text: str) -> None:
    """Print a status message to stderr, after any pending output."""
    sys.stdout.flush()
    print(sanitize_line(text), file=sys.stderr)


def get_terminal_width() -> int | None:
    """Return None for a pipe or a file, where output is neither truncated nor wrapped."""
    console = _get_console(sys.stdout)
    return console.width if console.is_terminal else None


def wrap_text(text: object, indent: int, style: str = "") -> str:
    """Sanitize, wrap and style a text that starts at column `indent`."""
    if terminal_width := get_terminal_width():
        lines = textwrap.wrap(sanitize_line(text), max(terminal_width - indent, MIN_TEXT_WIDTH))
    else:
        lines = [sanitize_line(text)]
    return ("\n" + " " * indent).join(style_text(line, style) for line in lines)


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[Cell]],
    *,
    truncate: bool = False,
    optional_columns: Sequence[str] = (),
) -> None:
    """Print a table. A header that starts with `>` aligns its column right.

    A last column that exceeds the terminal wraps, unless `truncate` is set. The `optional_columns` are
    dropped, in order, until the others fit.
    """
    titles = [(header.removeprefix(">"), "bold") for header in headers]
    cells = [[_sanitize_cell(cell) for cell in row] for row in (titles, *rows)]
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*cells, strict=True)]
    terminal_width = get_terminal_width()
    last_column_start = sum(widths[:-1]) + 2 * (len(widths) - 1)
    min_table_width = last_column_start + min(widths[-1], MIN_TEXT_WIDTH)
    if optional_columns and terminal_width and min_table_width > terminal_width:
        selectors = [header != optional_columns[0] for header in headers]
        print_table(
            list(compress(headers, selectors)),
            [list(compress(row, selectors)) for row in cells[1:]],
            truncate=truncate,
            optional_columns=optional_columns[1:],
        )
        return
    lines = []
    for row in cells:
        parts = []
        for header, width, (text, style) in zip(headers, widths, row, strict=True):
            padding = " " * (width - cell_len(text))
            styled = style_text(text, style)
            parts.append(padding + styled if header.startswith(">") else styled + padding)
        if terminal_width and not headers[-1].startswith(">"):
            available_width = terminal_width - last_column_start
            if widths[-1] > available_width:
                parts[-1] = _fit_cell(row[-1], last_column_start, available_width, truncate)
        lines.append("  ".join(parts).rstrip())
    print_lines(*lines)


def _sanitize_cell(cell: Cell) -> tuple[str, str]:
    if isinstance(cell, str):
        return sanitize_line(cell), ""
    return sanitize_line(cell[0]), cell[1]


def _fit_cell(cell: tuple[str, str], indent: int, available_width: int, truncate: bool) -> str:
    text, style = cell
    if truncate:
        if available_width < _MIN_TRUNCATED_WIDTH:
            return ""
        if cell_len(text) > available_width:
            text = set_cell_size(text, available_width - 1) + "\u2026"
        return style_text(text, style)
    if available_width >= MIN_TEXT_WIDTH:
        return wrap_text(text, indent, style)
    return "\n    " + wrap_text(text, 4, style)


def print_json(value: Any) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[int, int], object]]:
    """Show a progress bar if stderr is a terminal. Yields a callback that takes `completed` and `total`."""
    if not sys.stderr.isatty():
        yield lambda completed, total: None
        return
    from rich.progress import Progress

    with Progress(console=_get_console(sys.stderr), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(label, total=None)
        yield lambda completed, total: progress.update(task, completed=completed, total=total)


def track_progress(batches: Sequence[Any], label: str) -> Iterator[Any]:
    """Iterate over `batches` with a progress bar."""
    if batches:
        with show_progress_bar(label) as update_progress:
            for index, batch in enumerate(batches):
                update_progress(index, len(batches))
                yield batch


def format_seconds(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.3f}"


def format_cost(usd: float | None, *, estimated: bool = False, partial: bool = False) -> str:
    """Format dollars. The prefix `~` marks an estimate, and the suffix `+` a sum with unknown terms."""
    if usd is None:
        return UNKNOWN
    if abs(usd) >= 1 or usd == 0:
        decimals = 2
    elif abs(usd) >= 0.001:
        decimals = 4
    else:
        decimals = 6
    prefix = "~" if estimated else ""
    sign = "-" if usd < 0 else ""
    suffix = "+" if partial else ""
    return f"{prefix}{sign}${abs(usd):,.{decimals}f}{suffix}"


def format_percent(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.1%}"


def format_local_time(timestamp: float) -> str:
    """Format a Unix time in the local time zone."""
    try:
        return datetime.fromtimestamp(timestamp).isoformat(" ", "seconds")
    except ValueError, OverflowError, OSError:
        return UNKNOWN


def format_duration(duration_s: float) -> str:
    minutes, seconds = divmod(round(duration_s), 60)
    return f"{minutes}:{seconds:02}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
