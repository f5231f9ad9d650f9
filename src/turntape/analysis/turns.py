"""Loading of turn rows. Values that another program wrote to the table are normalized in SQL."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Final
from typing import cast as cast_type

from sqlalchemy import ColumnElement, Connection, Double, Row, Text, and_, case, cast, func, or_, select

from turntape.analysis.results import AnnotatedTurn, EvalResult
from turntape.store.rows import TurnRow
from turntape.store.schema import CALL_LEVEL_TURN_NUMBER, conversation_turn, eval_result, turn_mark
from turntape.turns.records import MISSING_REASONS

LATENCY: Final = "voice_to_voice_response_time"
NOT_RECORDED = "not_recorded"
MISSING_LATENCY_REASONS = MISSING_REASONS | {NOT_RECORDED: "the program that wrote the turn gave none"}

_turn = conversation_turn.c
_latency = cast(_turn[LATENCY], Double)
# The bot of Pipecat's evals course writes 0 where it measured nothing.
_has_latency = and_(_latency.is_not(None), or_(_latency > 0, _turn.latency_source.is_not(None)))
_has_no_transcript = func.coalesce(func.trim(_turn.user_speech_text), "") == ""
_NORMALIZED_COLUMNS: dict[str, ColumnElement[Any]] = {
    LATENCY: case((_has_latency, _latency)),
    "latency_missing_reason": case(
        (_has_latency, None),
        (_turn.latency_missing_reason.is_not(None), _turn.latency_missing_reason),
        (and_(_has_no_transcript, _turn.turn_number <= 1), "bot_spoke_first"),
        else_=NOT_RECORDED,
    ),
    "interrupted": func.lower(cast(_turn.interrupted, Text)).in_(["1", "true"]),
}
# The SQL expression for each key of `TurnRow`.
TURN_COLUMNS = {
    str(column.name): _NORMALIZED_COLUMNS.get(column.name, column).label(column.name) for column in _turn
}
TURN_ORDER = (_turn.session_id, _turn.turn_number)


def row_to_dict(row: Row[*tuple[Any, ...]]) -> dict[str, Any]:
    """Return `row` with plain `str` keys. SQLAlchemy's keys are a subclass, which orjson rejects."""
    return dict(zip(map(str, row._fields), row, strict=True))


def load_turns(
    connection: Connection, session_ids: Sequence[str], *conditions: ColumnElement[bool]
) -> dict[str, list[TurnRow]]:
    """Return the turns that meet `conditions`, in order, for each of `session_ids`."""
    query = select(*TURN_COLUMNS.values()).where(_turn.session_id.in_(session_ids), *conditions)
    turns_by_session: dict[str, list[TurnRow]] = {session_id: [] for session_id in session_ids}
    names = list(TURN_COLUMNS)
    for row in connection.execute(query.order_by(*TURN_ORDER)).all():
        turn = cast_type(TurnRow, dict(zip(names, row, strict=True)))
        turns_by_session[turn["session_id"]].append(turn)
    return turns_by_session


def annotate_turns(connection: Connection, turns: Sequence[TurnRow]) -> list[AnnotatedTurn]:
    """Return a copy of each turn with its mark, note, eval results and unspoken text."""
    session_ids = list({turn["session_id"] for turn in turns})
    mark_rows = connection.execute(select(turn_mark).where(turn_mark.c.session_id.in_(session_ids)))
    marks = {(row.session_id, row.turn_number): row for row in mark_rows}
    eval_results = defaultdict(list)
    for result in load_eval_results(connection, session_ids):
        eval_results[result.session_id, result.turn_number].append(result)
    annotated_turns: list[AnnotatedTurn] = []
    for turn in turns:
        key = (turn["session_id"], turn["turn_number"])
        mark_row = marks.get(key)
        annotated_turns.append(
            {
                **turn,
                "unspoken_text": get_unspoken_text(turn["llm_generated_text"], turn["llm_response_text"]),
                "mark": mark_row.mark if mark_row else None,
                "note": mark_row.note if mark_row else None,
                "evals": eval_results.get(key, []),
            }
        )
    return annotated_turns


def load_eval_results(connection: Connection, session_ids: Sequence[str]) -> list[EvalResult]:
    """Return the turn-level and call-level results of `session_ids`, ordered by check name."""
    result = eval_result.c
    turn_number = func.nullif(result.turn_number, CALL_LEVEL_TURN_NUMBER)
    query = select(
        result.session_id, turn_number, result.name, result.outcome, result.reason, result.checked_at
    )
    rows = connection.execute(query.where(result.session_id.in_(session_ids)).order_by(result.name))
    return [EvalResult(*row) for row in rows]


def get_unspoken_text(generated_text: str | None, spoken_text: str | None) -> str | None:
    """Return the part of `generated_text` that follows `spoken_text`, or None if all of it was spoken.

    Only letters and digits are compared, because TTS services drop and add punctuation.
    """
    if not generated_text or generated_text == spoken_text:
        return None
    spoken_characters = [character for character in (spoken_text or "").casefold() if character.isalnum()]
    matched_count = 0
    for index, character in enumerate(generated_text):
        if not character.isalnum():
            continue
        if matched_count == len(spoken_characters):
            # Include an opening quote or bracket.
            start = index
            while start and not (generated_text[start - 1].isspace() or generated_text[start - 1].isalnum()):
                start -= 1
            return generated_text[start:]
        for folded in character.casefold():
            if matched_count < len(spoken_characters) and folded == spoken_characters[matched_count]:
                matched_count += 1
    return None
