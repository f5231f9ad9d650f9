"""Reviewers' marks and notes on turns."""

import time

from sqlalchemy import Connection, func, select

from turntape.analysis.filters import Filter, validate_mark
from turntape.analysis.results import Mark, Page
from turntape.core.errors import TurntapeError
from turntape.core.messages import sanitize_json
from turntape.store.database import upsert
from turntape.store.schema import conversation, turn_mark

MAX_NOTE_LENGTH = 4000


def save_mark(connection: Connection, session_id: str, turn_number: int, mark: str | None, note: str) -> Mark:
    """Store a turn's mark and note, or delete its row if both are empty."""
    if mark is not None:
        validate_mark(mark)
    if len(note) > MAX_NOTE_LENGTH:
        raise TurntapeError(f"The note has {len(note):,} characters. Use at most {MAX_NOTE_LENGTH:,}.")
    result = Mark(session_id, turn_number, mark, sanitize_json(note.strip()) or None, time.time())
    if result.mark or result.note:
        upsert(connection, turn_mark, [vars(result)])
    else:
        connection.execute(turn_mark.delete().filter_by(session_id=session_id, turn_number=turn_number))
    return result


def load_marks(
    connection: Connection, session_filter: Filter, session_ids: set[str] | None, limit: int, offset: int
) -> Page[Mark]:
    """Return a page of marks, newest first. `session_ids` is the result of `session_filter`, if known."""
    query = select(turn_mark).join(conversation, conversation.c.session_id == turn_mark.c.session_id)
    if session_filter.mark:
        query = query.where(turn_mark.c.mark == session_filter.mark)
    newest_first = turn_mark.c.marked_at.desc()
    if session_ids is not None:
        rows = connection.execute(query.order_by(newest_first))
        marks = [Mark(*row) for row in rows if row.session_id in session_ids]
        return Page(marks[offset : offset + limit], len(marks), offset, limit)
    query = query.where(*session_filter.build_conditions())
    total = connection.scalar(select(func.count()).select_from(query.subquery())) or 0
    rows = connection.execute(query.order_by(newest_first).limit(limit).offset(offset))
    return Page([Mark(*row) for row in rows], total, offset, limit)
