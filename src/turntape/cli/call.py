"""`turntape call`"""

import asyncio
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from turntape.cli._format import (
    UNKNOWN,
    Cell,
    format_count,
    format_seconds,
    print_json,
    print_lines,
    print_status,
    print_table,
    style_text,
)
from turntape.core.errors import TurntapeError, require_extra
from turntape.core.settings import Settings

if TYPE_CHECKING:
    from turntape.caller.call_runner import CallSummary, ScriptStep, TurnOutcome
    from turntape.caller.speech import Speech

_DEFAULT_LINES = ["What is your name?", "What time do you open tomorrow?", "How much does it cost?"]
_AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")


class Voice(StrEnum):
    PIPER = "piper"
    ESPEAK = "espeak"


def command(
    url: Annotated[str, Argument(help="The bot's URL, such as http://127.0.0.1:7860.")],
    lines: Annotated[
        list[str] | None, Argument(help="The caller's utterances, one per turn: text or audio files.")
    ] = None,
    call_count: Annotated[
        int, Option("--calls", "-n", min=1, max=200, help="Number of concurrent calls.")
    ] = 1,
    session: Annotated[
        str | None, Option("--from", help="Send this stored session's caller audio, and compare the results.")
    ] = None,
    tolerance_s: Annotated[
        float, Option("--tolerance", min=0, help="With --from: the allowed latency increase, in seconds.")
    ] = 0.2,
    max_latency_s: Annotated[
        float | None, Option("--max-latency", min=0, help="Fail if p95 latency exceeds this, in seconds.")
    ] = None,
    timeout_s: Annotated[float, Option("--timeout", min=0.1, help="Response timeout, in seconds.")] = 15,
    silence_s: Annotated[
        float, Option("--quiet", min=0.3, help="Duration of silence that ends a response, in seconds.")
    ] = 1,
    voice: Annotated[
        Voice | None, Option(help="Speech synthesizer for text. Defaults to piper if it is installed.")
    ] = None,
    jitter_s: Annotated[
        float, Option("--jitter", min=0, max=1, help="Maximum random delay per packet, in seconds.")
    ] = 0,
    loss_rate: Annotated[float, Option("--loss", min=0, max=1, help="Packet loss rate, such as 0.02.")] = 0,
    output_directory: Annotated[
        Path | None, Option("--save", file_okay=False, help="Write each call's WAV file to this directory.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Call a WebRTC bot and measure its response latency.

    Exit status: 1 for an unanswered turn, a talk-over, a failed call or an exceeded limit.
    """
    require_extra("bot", "aiortc")
    from turntape.caller.call_runner import CallRunner, CallSummary, ScriptStep
    from turntape.caller.client import Caller, get_offer_url
    from turntape.caller.media import Network
    from turntape.serving import get_token_headers, is_loopback
    from turntape.store.files import make_private_directory

    settings = Settings.load()
    headers = get_token_headers(settings) if is_loopback(get_offer_url(url).host or "") else None
    if session and lines:
        raise TurntapeError("Pass either LINES or --from, not both.")
    if session:
        script = _load_stored_script(settings, session)
    else:
        script = [ScriptStep(line, _load_speech(line, voice)) for line in lines or _DEFAULT_LINES]
    if output_directory:
        make_private_directory(output_directory)

    def create_caller(call_number: int) -> Caller:
        network = Network(0, jitter_s, loss_rate, seed=call_number)
        return Caller(url, network=network, loopback=False, headers=headers)

    print_status(f"Starting {format_count(call_count, 'call')} of {format_count(len(script), 'line')}.")
    runner = CallRunner(create_caller, script, silence_s, timeout_s, output_directory)
    outcomes, failures = asyncio.run(runner.run_calls(call_count))
    summary = CallSummary.of(outcomes)
    failures += summary.faults(max_latency_s, tolerance_s)
    if as_json:
        print_json({"turns": outcomes, "summary": summary, "failures": failures})
    else:
        _print_turns(outcomes, has_baseline=bool(session))
        _print_summary(summary, failures)
    raise typer.Exit(1 if failures else 0)


def _load_stored_script(settings: Settings, session_id: str) -> list[ScriptStep]:
    from turntape.caller.stored_call import load_script_steps
    from turntape.cli._options import open_analysis

    return load_script_steps(open_analysis(settings), session_id)


def _load_speech(line: str, voice: Voice | None) -> Speech:
    """Read `line` if it names an audio file, or else synthesize it."""
    from turntape.caller.speech import LINES, Speech, find_speech_span, speak

    if line.lower().endswith(_AUDIO_SUFFIXES):
        speech = Speech.read(line)
    elif line in LINES or voice is Voice.ESPEAK or not (voice or find_spec("piper_tts")):
        speech = speak(line)
    else:
        speech = _synthesize_with_piper(line)
    if find_speech_span(speech.samples) is None:
        raise TurntapeError(f"{line!r} has no sound above -40 dBFS. Pass words, or a louder recording.")
    return speech


def _synthesize_with_piper(text: str) -> Speech:
    import numpy as np
    from loguru import logger

    logger.disable("pipecat")  # Pipecat logs on import.
    from turntape.bot.local import prepare_tts, tts
    from turntape.caller.speech import RATE, Speech

    return Speech(np.frombuffer(tts.models.get(prepare_tts()).speak(text, RATE), np.int16))


def _print_turns(outcomes: list[TurnOutcome], has_baseline: bool) -> None:
    headers = [">Call", ">Line", ">Latency (s)"]
    if has_baseline:
        headers += [">Before", ">Change"]
    rows: list[list[Cell]] = []
    for turn in outcomes:
        cells: list[Cell] = [str(turn.call), str(turn.line), _format_latency(turn)]
        texts = {"said": turn.said, "heard": turn.heard != turn.said and turn.heard, "reply": turn.reply}
        if turn.before:
            cells.append("unanswered" if turn.before.unanswered else format_seconds(turn.before.latency_s))
            cells.append(UNKNOWN if turn.change_s is None else f"{turn.change_s:+.3f}")
            texts["before"] = turn.before.reply != turn.reply and turn.before.reply
        for label, text in texts.items():
            if text:
                rows.append([*cells, (label, "dim"), text])
                cells = [""] * len(cells)
    print_table([*headers, "", "Text"], rows)


def _format_latency(turn: TurnOutcome) -> Cell:
    if turn.talked_over:
        return "talk-over", "red"
    if turn.unanswered:
        return "unanswered", "red"
    return format_seconds(turn.latency_s)


def _print_summary(summary: CallSummary, failures: list[str]) -> None:
    metrics = [format_count(summary.turns, "turn")]
    if summary.p50_s is not None:
        metrics += [
            f"median {summary.p50_s:.3f} s",
            f"p95 {summary.p95_s:.3f} s",
            f"max {summary.max_s:.3f} s",
        ]
    if summary.change_s is not None:
        metrics.append(f"median change {summary.change_s:+.3f} s")
    print_lines("", ", ".join(metrics))
    for failure in failures:
        print_lines(style_text(f"Failed: {failure}", "red"))
    if not failures:
        print_lines(style_text("No unanswered turn and no talk-over.", "green"))
