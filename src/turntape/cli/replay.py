"""`turntape replay`"""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from turntape import client
from turntape.analysis import graph
from turntape.cli._format import print_json, print_lines, print_status, sanitize_line, style_text, wrap_text
from turntape.cli._messages import (
    MESSAGE_INDENT,
    format_hash,
    format_metrics,
    format_request_metrics,
    format_role,
    sanitize_multiline,
)
from turntape.cli._options import DatabaseOption, JsonOption, open_store
from turntape.core.errors import TurntapeError
from turntape.core.messages import Message
from turntape.core.settings import Settings
from turntape.llm.routes import RouteSettings


def command(
    message_hash: Annotated[
        str,
        typer.Argument(metavar="HASH", help="The hash of the last message to replay.", show_default=False),
    ],
    model: Annotated[str | None, typer.Option(help="Also request each response from this model.")] = None,
    provider: Annotated[
        str | None, typer.Option(help="The proxy upstream that serves the model. Defaults to its vendor.")
    ] = None,
    as_json: JsonOption = False,
    database_path: DatabaseOption = None,
) -> None:
    """Replay a conversation. At each step, --model receives the recorded history, not its own responses."""
    if provider and not model:
        raise TurntapeError("--provider requires --model.")
    settings = Settings.load()
    steps = graph.load_history_steps(open_store(settings, database_path), message_hash)
    session_id = next((step.request.session_id for step in reversed(steps) if step.request), None)
    bypass_proxy = bool(model) and not client.is_proxy_up(settings.get_section(RouteSettings).proxy_url)
    if bypass_proxy:
        print_status(
            "No proxy is running, so the new replies come directly from the provider and are not recorded."
        )
    results = []
    try:
        for index, step in enumerate(steps):
            answer = None
            if model and index > 0 and step.node.message.role == "assistant":
                answer = client.ask(
                    [previous.node.message for previous in steps[:index]],
                    model=model,
                    provider=provider,
                    tools=step.tools,
                    app="replay",
                    session=session_id,
                    failover=bypass_proxy,
                    retry=client.Retry(attempts=1 if bypass_proxy else 3),
                    settings=settings,
                ).wait()
            if as_json:
                results.append(_serialize_step(step, answer))
            else:
                _print_step(step, answer)
    finally:
        if results:  # Also after a failure, since the earlier responses were billed.
            print_json(results)


def _serialize_step(step: graph.HistoryStep, answer: client.Answer | None) -> dict[str, Any]:
    replayed = None
    if answer:
        replayed = {
            "text": graph.format_message_text(answer.message),
            "provider": answer.provider,
            "model": answer.model,
            "hash": answer.hash,
            "usage": answer.usage,
            "cost_usd": answer.cost_usd,
            "first_token_s": answer.first_token_s,
            "duration_s": answer.duration_s,
        }
    return {
        "hash": step.node.hash,
        "role": step.node.message.role,
        "text": graph.format_message_text(step.node.message),
        "request": step.request,
        "replayed": replayed,
    }


def _print_step(step: graph.HistoryStep, answer: client.Answer | None) -> None:
    message = step.node.message
    recorded_labels = []
    if step.request:
        recorded_labels = [step.request.model or step.request.provider, *format_request_metrics(step.request)]
    prefix = f"{format_hash(step.node.hash)} {format_role(message.role)}"
    if answer is None:
        print_lines(f"{prefix} {wrap_text(graph.format_message_text(message), MESSAGE_INDENT)}")
        if recorded_labels:
            print_lines(" " * MESSAGE_INDENT + style_text("  ".join(recorded_labels), "dim"))
        return
    print_lines(prefix)
    replayed_labels = [answer.model, *format_metrics(answer.first_token_s, answer.usage, answer.cost_usd)]
    _print_side_by_side((recorded_labels or ["recorded"], message), (replayed_labels, answer.message))


def _print_side_by_side(*columns: tuple[Sequence[str], Message]) -> None:
    """Print each message in a column. Its first label is the header, and the others are the footer."""
    grid = Table(expand=True, show_footer=True, footer_style="dim", safe_box=True)
    for (title, *metrics), _ in columns:
        grid.add_column(Text(sanitize_line(title)), Text("  ".join(metrics)), ratio=1, overflow="fold")
    grid.add_row(*(Text(sanitize_multiline(graph.format_message_text(message))) for _, message in columns))
    Console().print(grid)
