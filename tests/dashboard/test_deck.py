import os
import signal
import subprocess
import sys

import pytest
from support.calls import Exchange, store_call
from typer.testing import CliRunner

from turntape.cli import build_app


def run_deck(*arguments):
    return CliRunner().invoke(build_app(["deck"]), ["deck", *arguments], env={"COLUMNS": "140"}).output


def test_deck_shows_sessions_and_turns_of_first_session(store):
    call, turns = store_call(store, [Exchange("Where is it?", llm_s=2)], session_id="slow", started_at=1.7e9)
    store_call(store, session_id="newer")
    assert "Turns of newer" in run_deck()
    summary, _, rows = run_deck("--sort", "worst").partition("Turns of slow")
    assert "2 calls, 6 turns" in summary
    assert f"${call.cost_usd:.4f}" in summary
    assert f"{turns[0].voice_to_voice_response_time:.3f}" in rows


def test_deck_escapes_markup_and_control_characters(store):
    store_call(store, [Exchange("[/bold] :cake: \x1b[2J hi")])
    output = run_deck()
    assert output.count("[/bold] :cake: \ufffd[2J hi") == 2
    assert "\x1b" not in output


def test_deck_prints_hint_for_empty_store():
    assert "make a call" in run_deck()


def test_deck_follows_new_calls_until_sigint(store):
    parent_fd, child_fd = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "turntape", "deck"]
    output = b""

    def wait_for_output(text):
        nonlocal output
        while text not in output:
            output += os.read(parent_fd, 65536)

    process = subprocess.Popen(command, stdout=child_fd, env={**os.environ, "TERM": "xterm"})
    os.close(child_fd)
    try:
        wait_for_output(b"Waiting for a call")
        store_call(store, ended=False)
        wait_for_output(b"Thanks, goodbye.")
        process.send_signal(signal.SIGINT)
        wait_for_output(b"\x1b[?1049l")  # Leaves the alternate screen.
        assert process.wait() == 0
    finally:
        process.kill()
        os.close(parent_fd)
