"""`turntape chat`"""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from turntape import client
from turntape.analysis import graph
from turntape.cli._format import format_count, print_lines, print_status
from turntape.cli._messages import (
    format_metrics,
    format_role,
    sanitize_multiline,
    shorten_hash,
    truncate_text,
    write_unbuffered,
)
from turntape.core.errors import TurntapeError
from turntape.core.ids import create_session_id
from turntape.core.messages import Message, create_tool_result_block
from turntape.core.providers import LLM_PROVIDERS
from turntape.core.settings import Settings
from turntape.llm.routes import RouteSettings
from turntape.store import Store

_EXIT_COMMANDS = ("/exit", "/quit")
_ROLES_AWAITING_RESPONSE = ("user", "tool")


def command(
    model: Annotated[
        str | None, typer.Option(help="The LLM. Defaults to the model of the checked-out conversation.")
    ] = None,
    provider: Annotated[
        str | None, typer.Option(help="The proxy upstream that serves the model. Defaults to its vendor.")
    ] = None,
    system_prompt: Annotated[
        str | None, typer.Option("--system", help="The system prompt of a new conversation.")
    ] = None,
    session_id: Annotated[
        str | None, typer.Option("--session", help="The session id to record the chat under.")
    ] = None,
    failover: Annotated[
        bool, typer.Option("--failover", help="Call the provider directly, unrecorded, if the proxy is down.")
    ] = False,
) -> None:
    """Chat in the terminal, through the proxy. Ctrl-C cancels a response; Ctrl-D or /exit ends the chat."""
    settings = Settings.load()
    store = Store.from_settings(settings)
    routes = settings.get_section(RouteSettings)
    head = graph.get_checked_out_hash(store)
    steps = graph.load_history_steps(store, head) if head else []
    if steps and system_prompt:
        raise TurntapeError("--system requires a new conversation. Run `turntape checkout` first, to clear.")
    if not (failover or client.is_proxy_up(routes.proxy_url)):
        raise TurntapeError(
            f"No proxy answers at {routes.proxy_url}. Start `turntape proxy` in another terminal."
        )
    last_request = next((step.request for step in reversed(steps) if step.request), None)
    if last_request:
        if not (model or provider) and last_request.provider in (*LLM_PROVIDERS, *routes.upstreams):
            provider = last_request.provider
            model = last_request.model
        # A branch repeats the session's messages, so `turntape forget` must delete it with that session.
        session_id = session_id or last_request.session_id
    provider, model = client.choose_model(model, provider, settings=settings)
    session_id = session_id or create_session_id()
    history = [step.node.message for step in steps]
    _print_banner(model, head, history)
    if system_prompt:
        history = [Message.of("system", system_prompt)]
    while (line := _read_line()) is not None:
        messages = history
        if line:
            messages = [*history, *_create_missing_tool_results(history), Message.of("user", line)]
        if not messages or messages[-1].role not in _ROLES_AWAITING_RESPONSE:
            continue
        answer = client.ask(
            messages,
            model=model,
            provider=provider,
            session=session_id,
            app="chat",
            failover=failover,
            settings=settings,
        )
        if _stream_answer(answer):
            history = [*messages, answer.message] if answer.message.content else messages


def _print_banner(model: str, head: str | None, history: list[Message]) -> None:
    if head:
        print_status(f"{model}, from {shorten_hash(head)} ({format_count(len(history), 'message')}).")
    else:
        print_status(f"{model}, a new conversation.")
    if history:
        print_lines(
            f"{format_role(history[-1].role)} {truncate_text(graph.format_message_text(history[-1]), 10)}"
        )
        if history[-1].role in _ROLES_AWAITING_RESPONSE:
            print_status("Press Enter for a new reply to it.")


def _create_missing_tool_results(messages: list[Message]) -> list[Message]:
    """Create a placeholder for each tool call without a result, since providers reject such a history."""
    call_ids = [tool_call["id"] for message in messages for tool_call in message.tool_calls]
    result_ids = {message.content[0].get("id") for message in messages if message.role == "tool"}
    return [
        Message("tool", (create_tool_result_block(call_id, "The tool was not run."),))
        for call_id in call_ids
        if call_id not in result_ids
    ]


def _read_line() -> str | None:
    """Read the user's next message. Returns None when the chat should end."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  Adds line editing and history to `input`.
    try:
        line = input("> " if is_interactive else "").removeprefix("\ufeff").strip()
    except EOFError, KeyboardInterrupt:
        return None
    return None if line.lower() in _EXIT_COMMANDS else line


def _stream_answer(answer: client.Answer) -> bool:
    """Print `answer` as it arrives. Returns False if it failed or was cancelled."""
    try:
        for text in answer:
            write_unbuffered(sanitize_multiline(text))
    except KeyboardInterrupt:
        print_lines("")
        print_status("Stopped.")
        return False
    except TurntapeError as error:
        if not sys.stdin.isatty():
            raise
        print_status(f"Error: {error}")
        return False
    print_lines("")
    metrics = format_metrics(answer.first_token_s, answer.usage, answer.cost_usd)
    print_status("  ".join([shorten_hash(answer.hash), *metrics]))
    return True
