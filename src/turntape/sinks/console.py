"""Prints each turn to the terminal when it ends."""

from collections.abc import Iterator
from typing import override

from rich.console import Console
from rich.text import Text

from turntape.core.settings import Settings
from turntape.core.text import remove_control_characters
from turntape.sinks.base import Sink, SinkContext, SinkFactory
from turntape.turns.records import MISSING_REASONS, STAGE_LABELS, Call, Turn

_MIN_DISPLAYED_STAGE_S = 0.005


class ConsoleSink:
    name = "console"
    accepts = (Call, Turn)

    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._has_printed_start = False
        self._has_printed_end = False

    def write(self, record: Call | Turn) -> None:
        if isinstance(record, Turn):
            self._console.print(Text("\n").join([_format_turn_heading(record), *_format_turn_rows(record)]))
        elif record.ended_at is None:
            if not self._has_printed_start:
                self._has_printed_start = True
                self._console.print(Text(f"Call {record.session_id} started", "bold"))
        elif not self._has_printed_end:
            self._has_printed_end = True
            self._console.print(_format_call_end(record, record.ended_at - record.started_at))


def _format_call_end(call: Call, duration_s: float) -> Text:
    noun = "turn" if call.turn_count == 1 else "turns"
    details = [f"{call.turn_count} {noun}", f"{duration_s:.0f} s"]
    if call.cost_usd is not None:
        details.append(f"${call.cost_usd:.4f}")
    return Text(
        _sanitize_line(f"Call {call.session_id} ended ({call.end_reason}): {', '.join(details)}"), "bold"
    )


def _format_turn_heading(turn: Turn) -> Text:
    heading = Text.assemble((f"Turn {turn.turn_number}", "bold"), (f" of {turn.session_id}", "dim"), "  ")
    if turn.voice_to_voice_response_time is None:
        heading.append(f"no latency: {MISSING_REASONS.get(turn.latency_missing_reason or '')}", "dim")
    else:
        heading.append(f"{turn.voice_to_voice_response_time * 1000:.0f} ms voice to voice", "bold green")
        heading.append(f" ({turn.latency_source})", "dim")
    if turn.interrupted:
        heading.append("  interrupted", "yellow")
    return heading


def _format_turn_rows(turn: Turn) -> Iterator[Text]:
    if turn.user_speech_text:
        yield _format_row("Caller", turn.user_speech_text, "cyan")
    for tool in turn.tool_calls:
        yield _format_row("Tool", f"{tool.name}({tool.arguments}) -> {tool.error or tool.result}", "blue")
    if turn.llm_response_text:
        yield _format_row("Bot", turn.llm_response_text, "magenta")
    for error in turn.errors:
        yield _format_row("Error", f"{error.stage}: {error.message}", "red")
    if stages := _format_stages(turn):
        yield _format_row("Stages", stages, "dim")


def _format_stages(turn: Turn) -> str:
    parts = []
    for stage, label in STAGE_LABELS.items():
        duration_s = getattr(turn.stages, stage, None)
        if duration_s and duration_s > _MIN_DISPLAYED_STAGE_S:
            parts.append(f"{label} {duration_s * 1000:.0f}")
    return ", ".join(parts)


def _format_row(label: str, text: str, style: str) -> Text:
    return Text.assemble((f"  {label:7}", style), _sanitize_line(text))


def _sanitize_line(text: str) -> str:
    """Replace control characters, so that a transcript cannot move the cursor or change colours."""
    return remove_control_characters(text, " ").replace("\n", " ").replace("\t", " ")


class ConsoleSinkFactory(SinkFactory):
    @override
    def prepare(self, settings: Settings) -> list[str]:
        return []

    @override
    def create_sinks(self, context: SinkContext) -> list[Sink]:
        return [ConsoleSink()]
