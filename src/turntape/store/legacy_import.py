"""Import of turns that another program wrote to the eight-column table of Pipecat's evals course."""

import time

from sqlalchemy import Connection, func, literal, select, update

from turntape.store.schema import conversation, conversation_turn

IMPORTED_END_REASON = "unknown"  # The `end_reason` of an imported call.
_turn = conversation_turn.c
_is_legacy_row = _turn.audio_start_s.is_(None)


def has_legacy_rows(connection: Connection) -> bool:
    return connection.scalar(select(_turn.session_id).where(_is_legacy_row).limit(1)) is not None


def import_legacy_rows(connection: Connection) -> None:
    """Give legacy turns a `conversation` row and audio offsets. The original eight columns are unchanged."""
    legacy_session_ids = select(_turn.session_id).where(_is_legacy_row)
    # An imported call that has gained turns is imported again.
    connection.execute(
        conversation.delete().where(
            conversation.c.session_id.in_(legacy_session_ids),
            conversation.c.end_reason == IMPORTED_END_REASON,
        )
    )
    new_calls = (
        select(
            _turn.session_id,
            func.min(_turn.turn_start_time).label("started_at"),
            func.max(_turn.turn_end_time).label("ended_at"),
            literal(IMPORTED_END_REASON).label("end_reason"),
            literal(time.time()).label("updated_at"),
            func.count().label("turn_count"),
        )
        .where(_turn.session_id.in_(legacy_session_ids))
        .where(_turn.session_id.not_in(select(conversation.c.session_id)))
        .group_by(_turn.session_id)
    )
    connection.execute(conversation.insert().from_select(list(new_calls.selected_columns.keys()), new_calls))
    started_at = select(conversation.c.started_at).where(conversation.c.session_id == _turn.session_id)
    connection.execute(
        update(conversation_turn)
        .where(_is_legacy_row)
        .values(
            audio_start_s=_turn.turn_start_time - started_at.scalar_subquery(),
            audio_end_s=_turn.turn_end_time - started_at.scalar_subquery(),
        )
    )
