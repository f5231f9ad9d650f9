"""Turns the rules' matches into findings, each with a message and the responsible stage."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

import numpy as np
from sqlalchemy import Connection, select

from turntape.analysis.anomalies import ANOMALY_RULES, Rule, Thresholds
from turntape.analysis.fingerprint import STAMP
from turntape.analysis.numeric import Array
from turntape.analysis.results import Finding, Findings
from turntape.analysis.series import Series
from turntape.analysis.summaries import STAGE_COST_COLUMNS, split_batches
from turntape.analysis.turns import LATENCY, MISSING_LATENCY_REASONS, load_turns
from turntape.core.errors import TurntapeError
from turntape.store.rows import TurnRow, get_stage_durations, sum_stage_costs
from turntape.turns.records import STAGE_LABELS, STAGES

_BASELINE_RADIUS_TURNS = 10


@dataclass(frozen=True)
class _Match:
    kind: str
    turn_index: int  # In the series.
    baseline: float


@dataclass(frozen=True)
class _MatchContext:
    """The data from which a match is explained."""

    turns: list[TurnRow]  # All turns of the call.
    position: int  # The index of the matched turn in `turns`.
    baseline: float
    thresholds: Thresholds
    call_series: Series
    baseline_series: Series  # The preceding calls.

    @property
    def turn(self) -> TurnRow:
        return self.turns[self.position]

    def get_total(self, name: str) -> float:
        return float(self.call_series.sessions[name][0])


@dataclass(frozen=True)
class _Explanation:
    turn: TurnRow
    stage: str | None
    message: str


def _get_service_stage(name: str) -> str | None:
    """Return the stage of the service that `name` starts with: `llm_s` for `llm_error` or `llm_cost_usd`."""
    stage = f"{name.partition('_')[0]}_s"
    return stage if stage in STAGES else None


def _find_max_excess(actual: Mapping[str, float | None], baseline: Mapping[str, float]) -> str | None:
    """Return the key whose value exceeds its baseline by the largest amount."""
    excess = {name: value - baseline.get(name, 0) for name, value in actual.items() if value is not None}
    return max(excess, key=excess.__getitem__, default=None)


def _compute_stage_baselines(context: _MatchContext) -> dict[str, float]:
    """Return the median duration of each stage in the neighbouring turns, or nothing if there are none."""
    start = max(context.position - _BASELINE_RADIUS_TURNS, 0)
    end = context.position + _BASELINE_RADIUS_TURNS + 1
    neighbours = [
        get_stage_durations(turn)
        for turn in context.turns[start:end]
        if turn is not context.turn and turn["llm_s"] is not None
    ]
    if not neighbours:
        return {}
    return {stage: median(durations[stage] or 0 for durations in neighbours) for stage in STAGES}


def _explain_latency(context: _MatchContext, comparison: str) -> _Explanation:
    """Name the stage that most exceeds the neighbouring turns', or the longest one if they are as slow."""
    latency_s = context.turn[LATENCY]
    if latency_s is None:
        raise LookupError(f"Turn {context.turn['turn_number']} has no latency.")
    baselines = _compute_stage_baselines(context)
    if latency_s - sum(baselines.values()) < context.thresholds.spike_least_s / 2:
        baselines = {}
    durations = get_stage_durations(context.turn)
    stage = _find_max_excess(durations, baselines)
    message = f"The caller waited {latency_s:.2f} s, {comparison}."
    if stage:
        contrast = f", against {baselines[stage]:.2f} s in the turns around it" if baselines else ""
        message += f" {STAGE_LABELS[stage]}: {durations[stage]:.2f} s{contrast}."
    return _Explanation(context.turn, stage, message)


def _explain_slow_turn(context: _MatchContext) -> _Explanation:
    return _explain_latency(context, f"over the limit of {context.thresholds.slow_turn_s:g} s")


def _explain_spike(context: _MatchContext) -> _Explanation:
    return _explain_latency(context, f"where the call's mean is {context.baseline:.2f} s")


def _explain_unanswered(context: _MatchContext) -> _Explanation:
    turn = context.turn
    reason = turn["latency_missing_reason"] or ""
    if reason != "no_reply":
        stage = _get_service_stage(reason)
    elif turn["llm_generated_text"]:
        stage = "tts_s"
    elif turn["context_tokens"] is not None:
        stage = "llm_s"
    else:
        stage = "turn_decision_s"
    return _Explanation(turn, stage, f"The caller got no answer: {MISSING_LATENCY_REASONS[reason]}.")


def _explain_provider_error(context: _MatchContext) -> _Explanation:
    errors = context.turn["errors"] or []
    message = errors[0]["message"]
    if len(errors) > 1:
        message += f" (and {len(errors) - 1} more)"
    return _Explanation(context.turn, _get_service_stage(errors[0]["stage"]), message)


def _explain_talked_over(context: _MatchContext) -> _Explanation:
    message = "The bot began to speak while the caller was still speaking."
    return _Explanation(context.turn, "turn_decision_s", message)


def _explain_loop_stall(context: _MatchContext) -> _Explanation:
    """Name a stage only if it exceeds its baseline by at least half of the stall."""
    stall_s = context.turn["loop_stall_s"]
    if stall_s is None:
        raise LookupError(f"Turn {context.turn['turn_number']} has no loop_stall_s.")
    baselines = _compute_stage_baselines(context)
    durations = get_stage_durations(context.turn)
    stage = _find_max_excess(durations, baselines) if baselines else None
    if stage and (durations[stage] or 0) - baselines[stage] < stall_s / 2:
        stage = None
    return _Explanation(context.turn, stage, f"The bot's event loop was blocked for {stall_s:.2f} s.")


def _explain_context_growth(context: _MatchContext) -> _Explanation:
    token_count = context.turn["context_tokens"]
    message = f"The context grew from {context.baseline:,.0f} to {token_count:,} tokens in one turn."
    return _Explanation(context.turn, "llm_s", message)


def _compute_turn_means(series: Series, names: Iterable[str], count_name: str) -> dict[str, float]:
    """Return each total in `names`, divided by the number of turns in the total `count_name`."""
    turn_count = np.nansum(series.sessions[count_name])
    if not turn_count:
        return {}
    return {name: float(np.nansum(series.sessions[name]) / turn_count) for name in names}


def _explain_slow_session(context: _MatchContext) -> _Explanation:
    stage = _find_max_excess(
        _compute_turn_means(context.call_series, STAGES, "staged"),
        _compute_turn_means(context.baseline_series, STAGES, "staged"),
    )
    message = (
        f"The call's median latency is {context.get_total('p50_s'):.2f} s, "
        f"against {context.baseline:.2f} s in the calls before it."
    )
    return _Explanation(max(context.turns, key=lambda turn: turn[LATENCY] or 0), stage, message)


def _explain_expensive_session(context: _MatchContext) -> _Explanation:
    cost_column = _find_max_excess(
        _compute_turn_means(context.call_series, STAGE_COST_COLUMNS, "turn_count"),
        _compute_turn_means(context.baseline_series, STAGE_COST_COLUMNS, "turn_count"),
    )
    per_turn_usd = context.get_total("cost_usd") / len(context.turns)
    message = (
        f"The call cost ${per_turn_usd:.4f} per turn, against ${context.baseline:.4f} in the calls before it."
    )
    turn = max(context.turns, key=lambda turn: turn["cost_usd"] or 0)
    return _Explanation(turn, _get_service_stage(cost_column or ""), message)


def _explain_large_context(context: _MatchContext) -> _Explanation:
    threshold = context.thresholds.large_context_tokens
    max_tokens = context.get_total("max_context_tokens")
    turn = next((turn for turn in context.turns if (turn["context_tokens"] or 0) >= threshold), context.turn)
    message = f"The context passed {threshold:,.0f} tokens here, and reached {max_tokens:,.0f}."
    return _Explanation(turn, "llm_s", message)


def _explain_cache_hits(context: _MatchContext) -> _Explanation:
    cached_tokens = context.get_total("cached_tokens")
    input_tokens = context.get_total("input_tokens")
    turn = next((turn for turn in context.turns if turn["cached_tokens"]), context.turn)
    message = (
        f"The provider's cache served {cached_tokens:,.0f} of the call's {input_tokens:,.0f} input tokens."
    )
    return _Explanation(turn, "llm_s", message)


def _explain_spend(context: _MatchContext) -> _Explanation:
    total_usd = context.get_total("cost_usd")
    threshold_usd = max(amount for amount in context.thresholds.spend_marks_usd if amount <= total_usd)
    running_totals = zip(context.turns, accumulate(map(sum_stage_costs, context.turns)), strict=True)
    turn = next((turn for turn, spent_usd in running_totals if spent_usd >= threshold_usd), context.turn)
    message = f"The call's spend passed ${threshold_usd:.4f} here, and reached ${total_usd:.4f}."
    return _Explanation(turn, None, message)


_TITLES_AND_EXPLAINERS: dict[str, tuple[str, Callable[[_MatchContext], _Explanation]]] = {
    "unanswered": ("Never answered", _explain_unanswered),
    "provider_error": ("Provider error", _explain_provider_error),
    "slow_turn": ("Slow round trip", _explain_slow_turn),
    "spike": ("Latency spike", _explain_spike),
    "talked_over": ("Talked over the caller", _explain_talked_over),
    "loop_stall": ("Event loop stall", _explain_loop_stall),
    "context_growth": ("Context growing fast", _explain_context_growth),
    "slow_session": ("Slow session", _explain_slow_session),
    "dear_session": ("Expensive session", _explain_expensive_session),
    "large_context": ("Large context", _explain_large_context),
    "cache_hits": ("Cache hits", _explain_cache_hits),
    "spend": ("Spend threshold reached", _explain_spend),
}
FINDING_TITLES = {kind: title for kind, (title, _) in _TITLES_AND_EXPLAINERS.items()}


def evaluate_rules(
    connection: Connection,
    series: Series,
    session_indices: Array,
    rules: Mapping[str, Rule],
    thresholds: Thresholds,
    *,
    kind: str | None = None,
    limit: int,
    offset: int = 0,
) -> Findings:
    """Return a page of the findings of `rules` in the calls at `session_indices`, newest first.

    The rules run on the complete `series`, so that a filter never changes a call's baseline.
    """
    if kind and kind not in rules:
        raise TurntapeError(f"Invalid kind {kind!r}. Use one of: {', '.join(rules)}.")
    session_mask = np.zeros(len(series), bool)
    session_mask[session_indices] = True
    turn_mask = np.repeat(session_mask, series.counts)
    end = offset + limit
    counts = {}
    candidates = []
    for rule_index, (rule_kind, rule) in enumerate(rules.items()):
        rule_matches = rule(series, thresholds)
        selected = np.flatnonzero(turn_mask[rule_matches.turn_indices])
        counts[rule_kind] = len(selected)
        if not kind or kind == rule_kind:
            newest = selected[::-1][:end]  # Older matches of this kind cannot be on the page.
            rule_indices = np.full(len(newest), rule_index)
            candidates.append(
                (rule_matches.turn_indices[newest], rule_indices, rule_matches.baselines[newest])
            )
    turn_indices, rule_indices, baselines = map(np.concatenate, zip(*candidates, strict=True))
    kinds = list(rules)
    matches = [
        _Match(kinds[rule_indices[index]], int(turn_indices[index]), float(baselines[index]))
        for index in np.argsort(-turn_indices, kind="stable")[offset:end]
    ]
    findings = []
    for batch in split_batches(matches):
        findings += _explain_matches(connection, series, batch, thresholds)
    total = counts[kind] if kind else sum(counts.values())
    return Findings(findings, total, offset, limit, {name: count for name, count in counts.items() if count})


def _explain_matches(
    connection: Connection, series: Series, matches: Sequence[_Match], thresholds: Thresholds
) -> list[Finding]:
    session_indices = series.get_session_indices(np.array([match.turn_index for match in matches]))
    session_ids = series.sessions["session_id"][session_indices].tolist()
    turns_by_session = load_turns(connection, list(set(session_ids)))
    findings = []
    for match, session_index, session_id in zip(matches, session_indices, session_ids, strict=True):
        baseline_indices = np.arange(max(session_index - thresholds.baseline_sessions, 0), session_index)
        context = _MatchContext(
            turns=turns_by_session[session_id],
            position=match.turn_index - series.turn_offsets[session_index],
            baseline=match.baseline,
            thresholds=thresholds,
            call_series=series.select_sessions(np.array([session_index])),
            baseline_series=series.select_sessions(baseline_indices),
        )
        title, explain = _TITLES_AND_EXPLAINERS[match.kind]
        try:
            explanation = explain(context)
        except LookupError, TypeError, ZeroDivisionError:
            if _is_summary_current(connection, series, session_index):
                raise
            continue  # The call was rewritten or deleted after the series was loaded.
        findings.append(
            Finding(
                kind=match.kind,
                title=title,
                anomaly=match.kind in ANOMALY_RULES,
                session_id=session_id,
                turn_number=explanation.turn["turn_number"],
                at=explanation.turn["turn_start_time"],
                stage=explanation.stage,
                message=explanation.message,
            )
        )
    return findings


def _is_summary_current(connection: Connection, series: Series, session_index: int) -> bool:
    session_id = series.sessions["session_id"][session_index]
    stamp = connection.scalar(select(STAMP).filter_by(session_id=session_id))
    return bool(stamp == series.sessions["stamp"][session_index])
