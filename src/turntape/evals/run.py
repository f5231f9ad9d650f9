"""Runs checks over stored calls, and stores the results."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from turntape.analysis import Analysis, Filter
from turntape.analysis.calls import StoredCall, read_calls
from turntape.analysis.results import EvalResult, TurnWithToolCalls
from turntape.analysis.summaries import lock_existing_sessions
from turntape.evals.checks import Check, CheckTarget, Verdict
from turntape.evals.judge import Judge, JudgeCase
from turntape.store import Store
from turntape.store.database import upsert
from turntape.store.schema import CALL_LEVEL_TURN_NUMBER, eval_result

_MAX_CONTEXT_TURNS = 10
_MAX_EXAMPLES = 100


@dataclass
class CheckSummary:
    """The aggregated results of one check. The field names are keys of `turntape eval --json`."""

    name: str
    min_pass_rate: float
    passed: int = 0
    failed: int = 0
    errors: int = 0
    pass_rate: float | None = None  # Excludes errors.
    outcome: str = "nothing to check"
    examples: list[EvalResult] = field(default_factory=list)  # The first failures and errors.

    def add_results(self, results: Sequence[EvalResult]) -> None:
        outcome_counts = Counter(result.outcome for result in results)
        self.passed += outcome_counts["pass"]
        self.failed += outcome_counts["fail"]
        self.errors += outcome_counts["error"]
        self.examples += [result for result in results if result.outcome != "pass"]
        del self.examples[_MAX_EXAMPLES:]
        decided_count = self.passed + self.failed
        if decided_count:
            self.pass_rate = self.passed / decided_count
        if total_count := decided_count + self.errors:
            # The check fails only if it would fail even with every error counted as a pass.
            max_pass_rate = (self.passed + self.errors) / total_count
            if max_pass_rate < self.min_pass_rate - 1e-12:
                self.outcome = "fail"
            else:
                self.outcome = "error" if self.errors else "pass"


@dataclass
class Report:
    """The results of one run. The field names are keys of `turntape eval --json`."""

    checks: list[CheckSummary]
    sessions: int = 0
    judge: str | None = None
    judge_requests: int = 0
    scores_sent: int = 0
    scores_problem: str | None = None

    @property
    def exit_status(self) -> int:
        outcomes = {summary.outcome for summary in self.checks}
        if "fail" in outcomes:
            return 1
        if "error" in outcomes or "pass" not in outcomes:
            return 2
        return 0


def run_checks(
    analysis: Analysis, checks: Sequence[Check], session_filter: Filter, judge: Judge | None
) -> Report:
    """Evaluate `checks` on the calls that match `session_filter`. `judge` is required if a check uses one."""
    report = Report([CheckSummary(check.name, check.min_pass_rate) for check in checks])
    for calls in read_calls(analysis, session_filter, "Checking"):
        report.sessions += len(calls)
        for check, summary in zip(checks, report.checks, strict=True):
            results = list(_evaluate_check(check, calls, judge))
            _save_results(analysis.store, check, [call.session_id for call in calls], results)
            summary.add_results(results)
    if judge:
        report.judge = judge.model
        report.judge_requests = judge.evaluated_count
    return report


def _evaluate_check(check: Check, calls: Sequence[StoredCall], judge: Judge | None) -> Iterator[EvalResult]:
    targets = [target for call in calls for target in check.select_targets(call)]
    verdicts: Sequence[Verdict | None]
    if check.judge:
        assert judge
        cases = [
            JudgeCase(target.call.session_id, check.judge, _build_evidence(target)) for target in targets
        ]
        verdicts = judge.evaluate_cases(cases)
    else:
        verdicts = [check.evaluate(target) for target in targets]
    checked_at = time.time()
    for target, verdict in zip(targets, verdicts, strict=True):
        if verdict:
            yield EvalResult(target.call.session_id, target.turn_number, check.name, *verdict, checked_at)


def _build_evidence(target: CheckTarget) -> dict[str, Any]:
    """Build the JSON that the judge receives. Its keys and their order are part of the request hash."""
    if target.turn_number is None:
        return {"turns": [_serialize_turn(turn) for turn in target.turns]}
    earlier_turns = [turn for turn in target.call.turns if turn["turn_number"] < target.turn_number]
    return {
        "earlier_turns": [_serialize_turn(turn) for turn in earlier_turns[-_MAX_CONTEXT_TURNS:]],
        "turn_to_grade": _serialize_turn(target.turns[0]),
    }


def _serialize_turn(turn: TurnWithToolCalls) -> dict[str, Any]:
    evidence: dict[str, Any] = {"caller_said": turn["user_speech_text"]}
    if turn["tool_calls"]:
        evidence["bot_used_tools"] = [
            {
                "name": tool_call["name"],
                "arguments": tool_call["arguments"],
                "result": tool_call["result"],
                "error": tool_call["error"],
            }
            for tool_call in turn["tool_calls"]
        ]
    evidence["bot_said"] = turn["llm_response_text"]
    if turn["interrupted"]:
        evidence["caller_cut_the_bot_off"] = True
    return evidence


def _save_results(
    store: Store, check: Check, session_ids: Sequence[str], results: Sequence[EvalResult]
) -> None:
    """Replace the results of `check` for `session_ids`. An unchanged result keeps its `sent` flag."""
    column = eval_result.c
    definition_hash = check.definition_hash
    delete_previous = (
        eval_result.delete()
        .where(column.session_id.in_(session_ids), column.name == check.name)
        .returning(column.session_id, column.turn_number, column.outcome, column.reason, column.sent)
    )
    with store.write() as connection:
        previous_rows = set(map(tuple, connection.execute(delete_previous)))
        stored_ids = lock_existing_sessions(connection, session_ids)
        rows_by_key = {}
        for result in results:
            if result.session_id not in stored_ids:
                continue
            turn_number = CALL_LEVEL_TURN_NUMBER if result.turn_number is None else result.turn_number
            rows_by_key[result.session_id, turn_number] = {
                "session_id": result.session_id,
                "turn_number": turn_number,
                "name": check.name,
                "definition": definition_hash,
                "outcome": result.outcome,
                "reason": result.reason,
                "checked_at": result.checked_at,
                "sent": (result.session_id, turn_number, result.outcome, result.reason, True)
                in previous_rows,
            }
        upsert(connection, eval_result, list(rows_by_key.values()))
