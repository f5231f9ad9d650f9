"""`turntape show`"""

from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from turntape.analysis import LATENCY, MISSING_LATENCY_REASONS, STAGE_COLOURS
from turntape.analysis.results import EvalResult, Finding, Row, Session, SessionDetail, TurnDetail
from turntape.cli._format import (
    OUTCOME_STYLES,
    format_cost,
    format_count,
    format_duration,
    format_local_time,
    format_seconds,
    get_terminal_width,
    print_json,
    print_lines,
    style_text,
    wrap_text,
)
from turntape.cli._options import DatabaseOption, JsonOption, SessionArgument, open_analysis
from turntape.cli.sessions import format_session_cost
from turntape.core.settings import Settings
from turntape.turns.records import STAGE_LABELS, STAGES

_INDENT = 10
_LABEL_WIDTH = max(map(len, STAGE_LABELS.values()))
_DURATION_WIDTH = 12
_MIN_BAR_WIDTH = 8
_MAX_BAR_WIDTH = 48
_MIN_STAGE_S = 0.0005  # A shorter stage would print as 0 ms.
_SOURCE_LABELS = {"caller": "at the caller's end", "audio": "from the audio", "events": "from events"}


def command(
    session: SessionArgument = "last",
    turn: Annotated[
        int | None, typer.Argument(help="Show only this turn, with its tool calls.", show_default=False)
    ] = None,
    as_json: JsonOption = False,
    database_path: DatabaseOption = None,
) -> None:
    """Show a call's turns, each with its transcript and latency waterfall."""
    analysis = open_analysis(Settings.load(), database_path)
    session_id = analysis.resolve(session)
    detail = analysis.session(session_id) if turn is None else analysis.turn(session_id, turn)
    if as_json:
        print_json(detail)
    elif isinstance(detail, TurnDetail):
        _print_turn(detail)
    else:
        _print_session(detail)


def _print_turn(detail: TurnDetail) -> None:
    print_lines(*_format_turn(detail.turn, detail.findings, _get_waterfall_scale([detail.turn])))
    for tool_call in detail.tool_calls:
        output = tool_call["error"] or tool_call["result"]
        print_lines(_format_field("Tool", f"{tool_call['name']}({tool_call['arguments']}) -> {output}"))


def _print_session(detail: SessionDetail) -> None:
    print_lines(*_format_heading(detail.session), *map(_format_eval_result, detail.evals))
    scale_s = _get_waterfall_scale(detail.turns)
    for turn in detail.turns:
        findings = [finding for finding in detail.findings if finding.turn_number == turn["turn_number"]]
        print_lines("", *_format_turn(turn, findings, scale_s))


def _get_waterfall_scale(turns: Sequence[Row]) -> float:
    """Return the duration of a full-width bar. All turns share it, so that their bars are comparable."""
    return max((sum(turn[stage] or 0 for stage in STAGES) for turn in turns), default=0) or 1.0


def _format_heading(session: Session) -> Iterator[str]:
    state = "live" if session.live else format_duration(session.duration_s)
    metrics = [format_local_time(session.started_at), state, format_count(session.turn_count, "turn")]
    if session.p50_s is not None:
        metrics.append(f"p50 {format_seconds(session.p50_s)} s, p95 {format_seconds(session.p95_s)} s")
    if session.cost_usd is not None:
        metrics.append(format_session_cost(session))
    yield style_text(f"Session {session.session_id}", "bold")
    yield wrap_text(" | ".join(metrics), 0)
    config = {
        "STT": session.stt_model,
        "LLM": session.llm_model,
        "TTS": session.tts_model,
        "release": session.release,
        "prompt": session.prompt_hash,
        "tags": ", ".join(session.tags),
    }
    if labels := [f"{name} {value}" for name, value in config.items() if value]:
        yield wrap_text(" | ".join(labels), 0, "dim")
    for sink, dropped_count in (session.dropped or {}).items():
        yield style_text(
            f"The {sink} sink dropped {format_count(dropped_count, 'record')} of this call.", "yellow"
        )


def _format_turn(turn: Row, findings: list[Finding], scale_s: float) -> Iterator[str]:
    metrics = [f"{turn['audio_start_s']:.1f}-{turn['audio_end_s']:.1f} s"]
    if turn[LATENCY] is None:
        reason = turn["latency_missing_reason"]
        metrics.append(f"no latency: {MISSING_LATENCY_REASONS.get(reason, reason)}")
    else:
        source = _SOURCE_LABELS.get(turn["latency_source"], "")
        metrics.append(f"latency {format_seconds(turn[LATENCY])} s {source}".strip())
    if turn["cost_usd"] is not None:
        metrics.append(format_cost(turn["cost_usd"], estimated=bool(turn["cost_estimated"])))
    if turn["interrupted"]:
        metrics.append("interrupted")
    title = style_text(f"Turn {turn['turn_number']}".ljust(_INDENT), "bold")
    yield title + wrap_text(" | ".join(metrics), _INDENT)
    if turn["user_speech_text"]:
        yield _format_field("Caller", turn["user_speech_text"])
    if turn["llm_response_text"]:
        yield _format_field("Bot", turn["llm_response_text"])
    if turn["unspoken_text"]:
        yield _format_field("Unheard", turn["unspoken_text"], "dim strike")
    yield from _format_waterfall(turn, scale_s)
    for finding in findings:
        label, style = ("Anomaly", "yellow") if finding.anomaly else ("Usage", "dim")
        yield _format_field(label, f"{finding.title}. {finding.message}", style)
    yield from map(_format_eval_result, turn["evals"])
    if turn["mark"] or turn["note"]:
        yield _format_field("Marked", ": ".join(filter(None, (turn["mark"], turn["note"]))))


def _format_waterfall(turn: Row, scale_s: float) -> Iterator[str]:
    available_width = (get_terminal_width() or 100) - _INDENT - _LABEL_WIDTH - _DURATION_WIDTH
    bar_width = max(min(available_width, _MAX_BAR_WIDTH), _MIN_BAR_WIDTH)
    elapsed_s = 0.0
    for stage in STAGES:
        stage_s = turn[stage] or 0
        if stage_s < _MIN_STAGE_S:
            continue
        start_column = round(elapsed_s / scale_s * bar_width)
        elapsed_s += stage_s
        end_column = round(elapsed_s / scale_s * bar_width)
        segment = style_text("\u2588" * (end_column - start_column) or "\u258f", STAGE_COLOURS[stage])
        label = " " * _INDENT + STAGE_LABELS[stage].ljust(_LABEL_WIDTH)
        yield f"{label} {stage_s * 1000:6.0f} ms {' ' * start_column}{segment}"


def _format_eval_result(result: EvalResult) -> str:
    text = f"{result.check}: {result.outcome}"
    if result.reason:
        text += f". {result.reason}"
    return _format_field("Eval", text, OUTCOME_STYLES[result.outcome])


def _format_field(label: str, text: str, style: str = "") -> str:
    return style_text(f"  {label}".ljust(_INDENT), "dim") + wrap_text(text, _INDENT, style)
