"""`turntape play`"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from turntape.cli._format import print_json, print_lines, sanitize_line
from turntape.cli._options import DatabaseOption, JsonOption, SessionArgument, open_analysis, open_output_file
from turntape.core.settings import Settings

# Each of these exits with a non-zero status if there is no audio device.
_PLAYER_COMMANDS = (["afplay"], ["paplay"], ["pw-play"], ["aplay", "-q"], ["play", "-q"])


def command(
    session: SessionArgument,
    turn: Annotated[
        int | None,
        typer.Argument(help="The turn number. Omit it to play the entire call.", show_default=False),
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", "-o", help="Write a WAV file instead of playing.")
    ] = None,
    padding_s: Annotated[
        float, typer.Option("--padding", min=0, help="Seconds of audio to include before and after the turn.")
    ] = 1.0,
    as_json: JsonOption = False,
    database_path: DatabaseOption = None,
) -> None:
    """Play the audio of a turn or a call. With no audio device, write a WAV file and print its path."""
    analysis = open_analysis(Settings.load(), database_path)
    session_id = analysis.resolve(session)
    title = f"Session {session_id}"
    if turn is None:
        clip = analysis.audio(session_id)
    else:
        clip = analysis.read_turn_audio(session_id, turn, padding_s)
        title += f", turn {turn}"
    if not as_json:
        print_lines(
            sanitize_line(
                f"{title}: {clip.start_s:.2f}s to {clip.end_s:.2f}s ({clip.end_s - clip.start_s:.2f}s)"
            )
        )
        sys.stdout.flush()
    if output_path:
        with open_output_file(output_path, analysis.store) as file:
            file.write(clip.wav())
    saved_path = output_path or _play_or_save(clip.wav(), f"turntape-{session_id}-")
    if as_json:
        print_json(
            {
                "session_id": session_id,
                "turn_number": turn,
                "start_s": clip.start_s,
                "end_s": clip.end_s,
                "file": str(saved_path) if saved_path else None,
            }
        )
    elif output_path:
        print_lines(sanitize_line(f"Wrote {output_path}"))
    elif saved_path:
        print_lines(sanitize_line(f"No audio device or player found. Wrote {saved_path}"))


def _play_or_save(wav: bytes, file_prefix: str) -> Path | None:
    """Play `wav` from a temporary file. If no player succeeds, keep the file and return its path."""
    descriptor, path = tempfile.mkstemp(".wav", file_prefix)
    keep_file = False
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(wav)
        keep_file = not _play_file(path)
    finally:
        if not keep_file:
            Path(path).unlink()
    return Path(path) if keep_file else None


def _play_file(path: str) -> bool:
    if sys.platform == "win32":
        import winsound

        try:
            winsound.PlaySound(path, winsound.SND_FILENAME | winsound.SND_NODEFAULT)
        except RuntimeError:
            return False
        return True
    return any(
        subprocess.run([*player, path], stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
        for player in _PLAYER_COMMANDS
        if shutil.which(player[0])
    )
