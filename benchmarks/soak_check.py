"""Reconciles what the soak's callers said with the rows, WAVs and spans."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import soundfile
from sqlalchemy import select

from turntape.caller.speech import RATE
from turntape.store.files import get_wav_path
from turntape.store.schema import conversation, conversation_turn
from turntape.testing import LINES, speak

ANSWERS = {
    line: f"Here is answer {'ABCDEFGHIJ'[index]}, and that is that." for index, line in enumerate(LINES)
}
IN_FLIGHT_S = 2.0  # A line that ended this near the end of its call may not have been transcribed yet.
STT_RECOVERY_S = 10.0
MAX_DELAY_S = 20.0
STEP_S = 0.02
MIN_SIMILARITY = 0.75


@dataclass
class SpokenLine:
    line: str
    began_at: float
    ended_at: float = float("inf")
    late_s: float = 0.0


@dataclass
class CallRecord:
    """One call, as its caller knows it. `transcripts` are those that the bot showed on the data channel."""

    caller_id: str
    ending: str
    connected_at: float | None = None
    ended_at: float | None = None
    said: list[SpokenLine] = field(default_factory=list)
    transcripts: list[str] = field(default_factory=list)


def reconcile_calls(store, calls, faults, spans):
    """Gives counts of what was checked, and a line for each thing that is wrong."""
    counts, problems = Counter(), []
    with store.read() as connection:
        sessions = connection.execute(select(conversation)).all()
        turns = connection.execute(select(conversation_turn).order_by("turn_number")).all()
    call_record = {call.caller_id: call for call in calls}
    stored = Counter(session.caller_id for session in sessions)
    for call in calls:
        # An offer may be taken though the call never connects, and a kill may come before the first write.
        brief = call.connected_at is None or call.ended_at - call.connected_at < IN_FLIGHT_S
        if stored[call.caller_id] not in ((0, 1) if brief else (1,)):
            problems.append(f"The call of {call.caller_id} is stored {stored[call.caller_id]} times.")
    for session in sessions:
        if (call := call_record.get(session.caller_id)) is None:
            problems.append(f"{session.session_id}: nobody made this call.")
            continue
        own = [turn for turn in turns if turn.session_id == session.session_id]
        results = [
            *_check_rows(session, own, counts),
            *_check_audio(get_wav_path(store.data_dir, session.session_id), session, call, own, counts),
            *_check_words(call, own, faults, counts),
        ]
        problems += [f"{session.session_id} ({call.ending}): {problem}" for problem in results]
    problems += _check_spans(turns, spans, counts)
    if not counts["lines in the rows, word for word"]:
        problems.append("No line got through.")
    return dict(counts), problems


def _check_rows(session, turns, counts):
    counts.update({"calls": 1, "turns": len(turns)})
    if session.ended_at is None:
        yield "it was never closed"
    if session.dropped:
        yield f"its sinks dropped {session.dropped}"
    if [turn.turn_number for turn in turns] != list(range(1, session.turn_count + 1)):
        yield f"it counts {session.turn_count} turns, and has {[turn.turn_number for turn in turns]}"
    for turn in turns:
        answer = ANSWERS.get(turn.user_speech_text)
        if answer and turn.llm_generated_text in set(ANSWERS.values()) - {answer}:
            yield f"turn {turn.turn_number} has the answer to another line"


def _split_words(texts):
    return re.findall(r"[\w']+", " ".join(filter(None, texts)).lower())


def _is_within(part, complete):
    rest = iter(complete)
    return all(word in rest for word in part)


def _rejoin_words(words, counts):
    """The STT splits a word if it is asked to finish in the middle of one. The row is right to keep that."""
    known, joined = set(_split_words(LINES)), []
    for word in words:
        if joined and joined[-1] + word in known and not {joined[-1], word} <= known:
            word = joined.pop() + word
            counts["words that the STT split in two"] += 1
        joined.append(word)
    return joined


def _check_words(call, turns, faults, counts):
    stored = _split_words(turn.user_speech_text for turn in turns)
    unmasked = call.transcripts[:-1] if call.ending == "killed" else call.transcripts
    if not _is_within(_split_words(unmasked), stored):
        yield f"the bot heard {unmasked}, and the rows have {' '.join(stored)!r}"
    if not _is_within(_rejoin_words(stored, counts), _split_words(said.line for said in call.said)):
        yield f"the rows have words that were not said, or have them twice: {' '.join(stored)!r}"
    outages = [
        (began_at, ended_at + STT_RECOVERY_S) for stage, _, began_at, ended_at in faults if stage == "stt"
    ]
    for said in call.said:
        counts["lines said"] += 1
        from_at, until_at = said.began_at + said.late_s - 1, said.ended_at + said.late_s + IN_FLIGHT_S
        during = [turn for turn in turns if turn.turn_start_time < until_at and turn.turn_end_time > from_at]
        if _is_within(
            _split_words([said.line]),
            _rejoin_words(_split_words(t.user_speech_text for t in during), Counter()),
        ):
            counts["lines in the rows, word for word"] += 1
        elif until_at > call.ended_at:
            counts["lines cut off by the end of the call"] += 1
        elif any(began_at < until_at and from_at < ended_at for began_at, ended_at in outages):
            counts["lines that the STT failed on, during its faults"] += 1
        else:
            yield f"{said.line!r}, said {said.began_at - call.connected_at:.0f} s in, is in no row"


def _compute_spectra(samples, rate):
    """The spectrum of each step, from 200 Hz to 4 kHz."""
    step = round(rate * STEP_S)
    frames = samples[: len(samples) // step * step].reshape(-1, step) * np.hanning(step) / step
    return np.abs(np.fft.rfft(frames))[:, round(200 * STEP_S) : round(4000 * STEP_S)]


def _compute_shapes(spectra):
    roots = np.sqrt(spectra)
    roots -= roots.mean(axis=1, keepdims=True)
    return roots / (np.linalg.norm(roots, axis=1, keepdims=True) + 1e-9)


@cache
def _find_voiced(line):
    spectra = _compute_spectra(speak(line).samples, RATE)
    return _compute_shapes(spectra[spectra.max(axis=1) > spectra.max() / 30])


def _compute_similarity(transcribed, line):
    """How well the line's sounds are found in order. A busy machine delays packets, so gaps are allowed."""
    best = np.zeros(len(transcribed) + 1)
    for match in _find_voiced(line) @ _compute_shapes(transcribed).T:
        best = np.maximum.accumulate(np.concatenate([[0], best[:-1] + match]))
    return best[-1] / len(_find_voiced(line))


def _check_audio(path, session, call, turns, counts):
    complete = [said for said in call.said if said.ended_at < call.ended_at - IN_FLIGHT_S]
    if not path.exists():
        yield from ["it has no WAV"] if complete else []
        return
    samples, rate = soundfile.read(path, dtype="int16")
    caller, bot = (_compute_spectra(channel, rate) for channel in samples.T)

    def between(channel, start_s, end_s):
        return channel[max(0, round(start_s / STEP_S)) : round(end_s / STEP_S)]

    def is_there(said, late_s):
        start_s, end_s = (at - session.started_at + late_s for at in (said.began_at, said.ended_at))
        likeness = partial(_compute_similarity, between(caller, start_s - 0.2, end_s + 1))
        return likeness(said.line) >= MIN_SIMILARITY and max(LINES, key=likeness) == said.line

    # The WAV has each line where it reached the bot, which is late on a machine that is short of CPU.
    taken_until, late_s = 0.0, 0.0
    for said in call.said:
        delays = np.arange(max(0, taken_until - said.began_at), MAX_DELAY_S, 0.5)
        results = (
            next((delay for delay in delays if is_there(said, delay)), None) if said in complete else None
        )
        said.late_s = late_s = late_s if results is None else results
        if results is not None:
            taken_until = said.began_at + late_s + 1.5
            counts["lines heard in the WAV, in order"] += 1
            counts["of those, a second or more after they were said"] += late_s >= 1
        elif said.ended_at + late_s < call.ended_at - IN_FLIGHT_S:
            yield f"the WAV lacks {said.line!r} at {said.began_at - session.started_at:.1f} s"
    for turn in turns:
        if turn.bot_start_s is not None and turn.turn_end_time < (call.ended_at or 0) - IN_FLIGHT_S:
            if between(bot, turn.bot_start_s, turn.bot_start_s + 0.5).any():
                counts["replies heard in the WAV, where their rows say"] += 1
            else:
                yield f"the WAV lacks the reply of turn {turn.turn_number}"


def _check_spans(turns, spans, counts):
    roots = defaultdict(list)
    for span in spans:
        if span.parent_id is None:
            roots[span.trace_id].append(span)
    for turn in turns:
        sent, name = roots.pop(turn.trace_id, []), f"{turn.session_id}, turn {turn.turn_number}"
        counts["traces"] += bool(sent)
        counts["traces sent again under the same ids"] += len(sent) > 1
        if len({span.span_id for span in sent}) != 1:
            yield f"{name}: it has {len(sent)} root spans"
        elif sent[-1].attributes["session.id"] != turn.session_id:
            yield f"{name}: its trace is in another session"
        elif (turn.user_speech_text or "") not in sent[-1].attributes["gen_ai.input.messages"]:
            yield f"{name}: its trace has other words than its row"
    yield from (f"Trace {trace_id} has no row." for trace_id in roots)
