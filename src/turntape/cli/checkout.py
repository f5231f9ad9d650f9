"""`turntape checkout`"""

from typing import Annotated

import typer

from turntape.analysis import graph
from turntape.cli._format import format_count, print_json, print_lines
from turntape.cli._messages import MESSAGE_INDENT, format_hash, format_role, shorten_hash, truncate_text
from turntape.core.settings import Settings
from turntape.llm import chat
from turntape.store import Store

_MAX_PRINTED_MESSAGES = 6


def command(
    message_hash: Annotated[
        str | None,
        typer.Argument(
            metavar="[HASH]",
            help="A message hash, or a unique prefix of one. Omit it to clear the checkout.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the messages in OpenAI's format.")] = False,
) -> None:
    """Select the message that the next chat continues from."""
    store = Store.from_settings(Settings.load())
    head = graph.set_checked_out_hash(store, message_hash)
    nodes = graph.load_history(store, head) if head else []
    if as_json:
        print_json(chat.serialize_request([node.message for node in nodes], ())["messages"])
    elif head:
        for node in nodes[-_MAX_PRINTED_MESSAGES:]:
            text = truncate_text(graph.format_message_text(node.message), MESSAGE_INDENT)
            print_lines(f"{format_hash(node.hash)} {format_role(node.message.role)} {text}")
        message_count = format_count(len(nodes), "message")
        print_lines(f"Checked out {shorten_hash(head)} ({message_count}). `turntape chat` continues from it.")
    else:
        print_lines("Nothing is checked out. `turntape chat` starts a new conversation.")
