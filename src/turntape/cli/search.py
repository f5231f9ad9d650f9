"""`turntape search`"""

import shlex
from typing import Annotated

import typer

from turntape.analysis.search import MAX_HITS, SearchContext, SearchHit, SearchIndex, SearchMode
from turntape.cli._format import (
    format_local_time,
    print_json,
    print_lines,
    print_status,
    sanitize_line,
    show_progress_bar,
    style_text,
    wrap_text,
)
from turntape.cli._messages import format_role, shorten_hash, truncate_text
from turntape.cli._options import DatabaseOption, JsonOption, open_store
from turntape.core.settings import Settings

_TEXT_INDENT = 12


def command(
    query: Annotated[
        list[str], typer.Argument(help='Search terms. Put a phrase in "double quotes".', show_default=False)
    ],
    mode: Annotated[
        SearchMode,
        typer.Option("--by", help="The search mode. 'words' is fastest, and needs no embedding model."),
    ] = "both",
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, max=MAX_HITS, help="Maximum number of results.")
    ] = 10,
    as_json: JsonOption = False,
    database_path: DatabaseOption = None,
) -> None:
    """Find turns and messages by keyword or semantic search."""
    index = SearchIndex(open_store(Settings.load(), database_path))
    if mode != "words":
        with show_progress_bar("Computing embeddings") as update_progress:
            index.update(update_progress)
    results = index.search(" ".join(query), mode, limit)
    if as_json:
        print_json(results.hits)
    elif results.hits:
        print_lines("\n\n".join(map(_format_hit, results.hits)))
    else:
        print_status("Nothing found.")
    if results.note:
        print_status(results.note)


def _format_hit(hit: SearchHit) -> str:
    location = hit.session_id or shorten_hash(hit.hash)
    if hit.session_id and hit.turn_number:
        location += f", turn {hit.turn_number}"
    match_type = "words and meaning" if hit.matched == "both" else hit.matched
    header_fields = (
        style_text(format_local_time(hit.at), "dim"),
        style_text(location, "bold"),
        style_text(f"by {match_type}", "dim"),
    )
    lines = ["  ".join(header_fields)]
    if hit.before:
        lines.append(_format_context(hit.before))
    lines.append(f"> {format_role(hit.role)} {wrap_text(hit.text, _TEXT_INDENT)}")
    if hit.after:
        lines.append(_format_context(hit.after))
    if hit.session_id and hit.turn_number is not None:
        play_command = f"turntape play {shlex.quote(sanitize_line(hit.session_id))} {hit.turn_number}"
        lines.append("  " + style_text(play_command, "yellow"))
    if hit.hash:
        lines.append("  " + style_text(f"turntape checkout {shorten_hash(hit.hash)}", "yellow"))
    return "\n".join(lines)


def _format_context(context: SearchContext) -> str:
    return f"  {format_role(context.role)} {style_text(truncate_text(context.text, _TEXT_INDENT), 'dim')}"
