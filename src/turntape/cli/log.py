"""`turntape log`"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

from turntape.analysis import graph
from turntape.cli._format import (
    format_local_time,
    print_json,
    print_lines,
    print_status,
    sanitize_line,
    style_text,
)
from turntape.cli._messages import (
    MESSAGE_INDENT,
    format_hash,
    format_request_metrics,
    format_role,
    sanitize_multiline,
    shorten_hash,
    truncate_text,
    write_unbuffered,
)
from turntape.cli._options import DatabaseOption, JsonOption, open_store
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.store import Store

_REQUEST_OUTCOME_STYLES = {"ok": "green", "error": "red"}


def command(
    message_hash: Annotated[
        str | None,
        typer.Argument(metavar="[HASH]", help="Show the branches of this message.", show_default=False),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print new requests as they arrive.")
    ] = False,
    show_tree: Annotated[
        bool,
        typer.Option("--tree", help="Show the message tree of the newest conversation, or of --session."),
    ] = False,
    request_id: Annotated[
        str | None,
        typer.Option("--raw", metavar="ID", help="Show this request's raw HTTP headers and bodies."),
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, max=10**9, help="Maximum number of requests.")
    ] = 20,
    session_id: Annotated[
        str | None, typer.Option("--session", help="Only requests of this session.")
    ] = None,
    app: Annotated[str | None, typer.Option(help="Only requests from this app.")] = None,
    model: Annotated[str | None, typer.Option(help="Only requests to this model.")] = None,
    as_json: JsonOption = False,
    database_path: DatabaseOption = None,
) -> None:
    """Show recent LLM requests, or a conversation's branches."""
    modes = (message_hash or show_tree, follow, request_id)
    if sum(map(bool, modes)) > 1:
        raise TurntapeError("Pass only one of HASH or --tree, --follow and --raw.")
    store = open_store(Settings.load(), database_path)
    if request_id:
        _print_raw_request(graph.load_request_detail(store, request_id), as_json)
    elif message_hash or show_tree:
        _print_tree(store, _load_tree(store, message_hash, session_id), as_json)
    elif follow:
        with suppress(KeyboardInterrupt):
            for batch in graph.follow_logged_requests(
                store, limit, session_id=session_id, app=app, model=model
            ):
                for request in batch:
                    entry = json.dumps(asdict(request)) if as_json else _format_request(request)
                    write_unbuffered(entry + "\n")
    else:
        requests = graph.list_logged_requests(store, limit=limit, session_id=session_id, app=app, model=model)
        if as_json:
            print_json(requests)
        elif requests:
            print_lines(*map(_format_request, reversed(requests)))
        elif session_id or app or model:
            print_status("No request matches.")
        else:
            print_status("No requests yet. Start `turntape proxy`, and point a client's base URL at it.")


def _format_request(request: graph.LoggedRequest) -> str:
    turn_label = f"turn {request.turn_number}" if request.turn_number else None
    tags = " ".join(filter(None, (request.app, request.environment, request.session_id, turn_label)))
    title = request.model or f"{request.method or ''} {request.path or request.provider}".strip()
    header_fields = [
        style_text(format_local_time(request.started_at), "dim"),
        style_text(title, "bold"),
        style_text(request.outcome, _REQUEST_OUTCOME_STYLES.get(request.outcome, "yellow")),
        *format_request_metrics(request),
        style_text(tags, "magenta") if tags else "",
        style_text(f"id {request.id}", "dim"),
    ]
    lines = ["  ".join(filter(None, header_fields))]
    if request.context_hash:
        lines.append(f"  {format_hash(request.context_hash)} > {truncate_text(request.asked, 15)}")
    if request.reply_hash:
        lines.append(f"  {format_hash(request.reply_hash)} < {truncate_text(request.replied, 15)}")
    if request.error:
        lines.append(f"  {style_text(truncate_text(request.error, 2), 'red')}")
    return "\n".join(lines)


def _load_tree(store: Store, message_hash: str | None, session_id: str | None) -> list[graph.TreeRow]:
    if message_hash:
        return graph.load_tree(store, message_hash)
    if session_id:
        return graph.load_session_tree(store, session_id)
    conversations = graph.list_conversations(store, 1)
    return graph.load_tree(store, conversations[0].reply_hash or "") if conversations else []


def _print_tree(store: Store, rows: Sequence[graph.TreeRow], as_json: bool) -> None:
    if as_json:
        print_json(rows)
        return
    if not rows:
        print_status("There is no such conversation yet.")
        return
    head = graph.get_checked_out_hash(store)
    for row in rows:
        labels = list(row.models)
        if row.hash == head:
            labels.append("checked out")
        if row.hidden_branches:
            labels.append(f"+{row.hidden_branches:,} not shown")
        suffix = f" ({sanitize_line(', '.join(labels))})" if labels else ""
        text = truncate_text(row.text, len(row.guide) + len(suffix) + MESSAGE_INDENT)
        styled_hash = style_text(shorten_hash(row.hash), "bold yellow" if row.on_path else "yellow")
        print_lines(f"{row.guide}{styled_hash} {format_role(row.role)} {text}{style_text(suffix, 'dim')}")


def _print_raw_request(detail: graph.RequestDetail, as_json: bool) -> None:
    if not detail.attempts:
        raise TurntapeError(
            f"--raw: request {detail.summary.id} did not go through the proxy, so it has no raw HTTP."
        )
    attempts: list[dict[str, Any]] = [
        raw_call.as_dict()
        | {
            "request_body": raw_call.request_body.decode(errors="replace"),
            "response_body": raw_call.response_body.decode(errors="replace"),
        }
        for raw_call in detail.attempts
    ]
    if as_json:
        print_json(attempts)
        return
    for attempt in attempts:
        titles = {
            "request": f"{attempt['method']} {attempt['path']}",
            "response": f"HTTP {attempt['status']} ({attempt['ending']})",
        }
        for direction, title in titles.items():
            headers = (
                style_text(f"{name}: {value}", "dim") for name, value in attempt[f"{direction}_headers"]
            )
            print_lines(
                style_text(title, "bold"), *headers, "", sanitize_multiline(attempt[f"{direction}_body"]), ""
            )
        if attempt["problem"]:
            print_lines(style_text(attempt["problem"], "red"))
