"""Converts the caller's audio in a stored call to script steps."""

from io import BytesIO

from turntape.analysis import Analysis
from turntape.caller.call_runner import ScriptStep, StoredTurn
from turntape.caller.speech import RATE, Speech, find_speech_span
from turntape.core.errors import TurntapeError
from turntape.turns.records import UNANSWERED_REASONS

_MARGIN_S = 0.3  # The start and end of a word are quieter than the detection threshold.
_MAX_TRAILING_SOUND_S = 0.05


def load_script_steps(analysis: Analysis, session_id: str) -> list[ScriptStep]:
    """Return a step for each turn of the session in which the caller spoke."""
    detail = analysis.session(session_id)
    steps = []
    previous_end_s = 0.0
    interrupted_reply_start_s = None
    for turn in detail.turns:
        if (end_s := turn["caller_end_s"]) is not None:
            start_s = max(previous_end_s, turn["audio_start_s"] - _MARGIN_S)
            barge_in_after_s = None
            if interrupted_reply_start_s is not None:
                barge_in_after_s = start_s - interrupted_reply_start_s
            missing_reason = turn["latency_missing_reason"]
            stored_turn = StoredTurn(
                turn_number=turn["turn_number"],
                latency_s=turn["voice_to_voice_response_time"],
                reply=turn["llm_response_text"],
                unanswered=missing_reason in UNANSWERED_REASONS,
                latency_source=turn["latency_source"],
            )
            step = ScriptStep(
                label=turn["user_speech_text"] or "(no words)",
                speech=_read_speech(analysis, detail.session.session_id, start_s, end_s),
                barge_in_after_s=barge_in_after_s,
                expects_reply=missing_reason not in ("no_words", "call_ended"),
                before=stored_turn,
            )
            steps.append(step)
            previous_end_s = end_s
        interrupted_reply_start_s = turn["bot_start_s"] if turn["interrupted"] else None
    if not steps:
        raise TurntapeError(f"Session {session_id} has no recorded caller speech. Choose another session.")
    return steps


def _read_speech(analysis: Analysis, session_id: str, start_s: float, end_s: float) -> Speech:
    clip = analysis.audio(session_id, start_s, end_s + _MARGIN_S)
    speech = Speech.read(BytesIO(clip.wav()))
    span = find_speech_span(speech.samples)
    if span and start_s + span[1] > end_s + _MAX_TRAILING_SOUND_S:
        # Noise after the last word would be measured as the end of speech.
        return Speech(speech.samples[: round((end_s - start_s) * RATE)])
    return speech
