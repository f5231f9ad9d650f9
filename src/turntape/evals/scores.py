"""Sends stored eval results to Langfuse as scores."""

from collections.abc import Sequence
from itertools import batched

from sqlalchemy import and_, select, tuple_, update

from turntape.analysis import Analysis, Filter
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.evals import BATCH_SIZE
from turntape.evals.run import Report
from turntape.store import Store
from turntape.store.legacy_import import IMPORTED_END_REASON
from turntape.store.schema import conversation, conversation_turn, eval_result
from turntape.tracing import langfuse

_SCORES_PER_REQUEST = 500

_ResultKey = tuple[str, int, str]  # The primary key of `eval_result`.


def send_scores(settings: Settings, analysis: Analysis, report: Report, session_filter: Filter) -> None:
    """Send the unsent passes and failures, and update `report`. The next run retries those that fail."""
    check_names = [summary.name for summary in report.checks]
    try:
        if not langfuse.get_projects(settings):
            return
        session_batches = list(batched(analysis.session_ids(session_filter), BATCH_SIZE, strict=False))
        for session_ids in analysis.progress(session_batches, "Sending scores"):
            scores = _load_unsent_scores(analysis.store, session_ids, check_names)
            for keys in batched(scores, _SCORES_PER_REQUEST, strict=False):
                report.scores_sent += langfuse.send_scores(settings, [scores[key] for key in keys])
                _mark_sent(analysis.store, session_ids, keys)
    except TurntapeError as error:
        report.scores_problem = str(error)


def _load_unsent_scores(
    store: Store, session_ids: Sequence[str], check_names: list[str]
) -> dict[_ResultKey, langfuse.Score]:
    result = eval_result.c
    call = conversation.c
    turn = conversation_turn.c
    is_same_turn = and_(turn.session_id == result.session_id, turn.turn_number == result.turn_number)
    query = (
        select(eval_result, turn.trace_id, turn.turn_start_time, call.started_at, call.environment)
        .join(conversation, call.session_id == result.session_id)
        .outerjoin(conversation_turn, is_same_turn)
        .where(result.session_id.in_(session_ids), result.name.in_(check_names))
        .where(~result.sent, result.outcome != "error")
        .where(call.end_reason.is_distinct_from(IMPORTED_END_REASON))  # Imported calls have no traces.
    )
    with store.read() as connection:
        return {
            (row.session_id, row.turn_number, row.name): langfuse.Score(
                name=row.name,
                value=row.outcome == "pass",
                session_id=row.session_id,
                trace_id=row.trace_id,
                at=row.turn_start_time or row.started_at,
                comment=row.reason,
                environment=row.environment,
            )
            for row in connection.execute(query)
        }


def _mark_sent(store: Store, session_ids: Sequence[str], keys: Sequence[_ResultKey]) -> None:
    statement = update(eval_result).where(
        eval_result.c.session_id.in_(session_ids), tuple_(*eval_result.primary_key).in_(keys)
    )
    with store.write() as connection:
        connection.execute(statement.values(sent=True))
