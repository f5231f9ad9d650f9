"""Checks that the bot's first response in each call is exactly the greeting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

from sqlalchemy import select

from turntape.analysis import Analysis, Filter
from turntape.analysis.results import Outcome
from turntape.evals import BATCH_SIZE
from turntape.evals.checks import Verdict, normalize_text
from turntape.evals.judge import Judge, JudgeCase
from turntape.store import Store
from turntape.store.schema import conversation, conversation_turn


@dataclass(frozen=True)
class GreetingResult:
    """One call's result. The field names are JSON keys of `check_first_turn_greeting.py`."""

    session_id: str
    said: str | None
    outcome: Outcome
    reason: str | None


def check_greetings(
    analysis: Analysis, session_filter: Filter, greeting: str, judge: Judge | None
) -> Iterator[GreetingResult]:
    """Yield a result per call, oldest first. Without a `judge`, compare the normalized texts."""
    question = f"Punctuation and case aside, did the bot say this word for word, and no more? {greeting}"
    expected_text = normalize_text(greeting)
    for session_ids in batched(analysis.session_ids(session_filter), BATCH_SIZE, strict=False):
        responses = _load_first_responses(analysis.store, session_ids)
        verdicts = {
            session_id: Verdict("pass" if normalize_text(responses[session_id]) == expected_text else "fail")
            for session_id in session_ids
            if session_id in responses
        }
        if judge:
            cases = [
                JudgeCase(session_id, question, {"bot_said": responses[session_id]}, "EXACT", "NOT EXACT")
                for session_id in verdicts
                if normalize_text(responses[session_id])
            ]
            for case, verdict in zip(cases, judge.evaluate_cases(cases), strict=True):
                verdicts[case.session_id] = verdict
        for session_id, verdict in verdicts.items():
            yield GreetingResult(session_id, responses[session_id], verdict.outcome, verdict.reason)


def _load_first_responses(store: Store, session_ids: Sequence[str]) -> dict[str, str | None]:
    """Return the bot's text in the first turn, by session id. Calls without turns are omitted."""
    turn = conversation_turn.c
    call = conversation.c
    responses = select(turn.llm_response_text).where(turn.session_id == call.session_id)
    first_response = responses.order_by(turn.turn_number).limit(1).scalar_subquery()
    query = select(call.session_id, first_response).where(
        responses.exists(), call.session_id.in_(session_ids)
    )
    with store.read() as connection:
        return dict(connection.execute(query).all())
