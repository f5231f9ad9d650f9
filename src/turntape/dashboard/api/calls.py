"""Sessions, turns, statistics, anomalies and marks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Query

from turntape.analysis.results import (
    AnnotatedTurn,
    EvalResult,
    Finding,
    Findings,
    Mark,
    Page,
    Session,
    Stats,
    TrendPoint,
    TurnDetail,
)
from turntape.dashboard.api.audio import get_recording_duration_s
from turntape.dashboard.api.inputs import (
    AnalysisDependency,
    FilterDependency,
    Limit,
    Offset,
    RequestBody,
    SettingsDependency,
    ShortText,
    TurnNumber,
)
from turntape.tracing import langfuse

_MAX_TURNS_PER_PAGE = 1000
router = APIRouter(tags=["calls"])


@dataclass(frozen=True)
class SessionView:
    session: Session
    turns: Page[AnnotatedTurn]
    findings: list[Finding]
    evals: list[EvalResult]
    recorded_s: float | None


@dataclass(frozen=True)
class TurnView(TurnDetail):
    trace_url: str | None


@dataclass(frozen=True)
class Trend:
    items: list[TrendPoint]


class MarkUpdate(RequestBody):
    mark: Literal["good", "bad"] | None
    note: str = ""


@router.get("/sessions")
def list_sessions(
    analysis: AnalysisDependency,
    session_filter: FilterDependency,
    sort: Literal["newest", "oldest", "worst", "cost", "turns"] = "newest",
    limit: Limit = 50,
    offset: Offset = 0,
) -> Page[Session]:
    """List the calls that match the filter."""
    return analysis.sessions(session_filter, sort, limit, offset)


@router.get("/sessions/{session_id}")
def get_session(
    analysis: AnalysisDependency,
    session_id: ShortText,
    limit: Annotated[int, Query(ge=1, le=_MAX_TURNS_PER_PAGE)] = _MAX_TURNS_PER_PAGE,
    offset: Offset = 0,
) -> SessionView:
    """Get a call with a page of its turns. `recorded_s` is the duration of its recording, if it has one."""
    detail = analysis.session(session_id)
    turns = Page(detail.turns[offset : offset + limit], len(detail.turns), offset, limit)
    recorded_s = get_recording_duration_s(analysis, session_id) if detail.has_audio else None
    return SessionView(detail.session, turns, detail.findings, detail.evals, recorded_s)


@router.get("/sessions/{session_id}/turns/{turn_number}")
def get_turn(
    settings: SettingsDependency, analysis: AnalysisDependency, session_id: ShortText, turn_number: TurnNumber
) -> TurnView:
    """Get a turn with its LLM requests and their context, its tool calls and its eval results."""
    detail = analysis.turn(session_id, turn_number)
    trace_id = detail.turn["trace_id"]
    return TurnView(**vars(detail), trace_url=trace_id and langfuse.get_trace_url(settings, trace_id))


@router.put("/sessions/{session_id}/turns/{turn_number}/mark")
def set_mark(
    analysis: AnalysisDependency, session_id: ShortText, turn_number: TurnNumber, body: MarkUpdate
) -> Mark:
    """Mark a turn as good or bad. A null `mark` with an empty `note` clears it."""
    return analysis.mark(session_id, turn_number, body.mark, body.note)


@router.get("/turns")
def list_turns(
    analysis: AnalysisDependency,
    session_filter: FilterDependency,
    sort: Literal["newest", "worst"] = "newest",
    limit: Limit = 50,
    offset: Offset = 0,
) -> Page[AnnotatedTurn]:
    """List the turns of the calls that match the filter."""
    return analysis.turns(session_filter, sort, limit, offset)


@router.get("/stats")
def get_stats(analysis: AnalysisDependency, session_filter: FilterDependency) -> Stats:
    """Get latency overall and by stage, interruptions, tokens and cost."""
    return analysis.stats(session_filter)


@router.get("/trend")
def get_trend(
    analysis: AnalysisDependency,
    session_filter: FilterDependency,
    by: Literal["time", "release", "prompt", "model"] = "time",
) -> Trend:
    """Get statistics grouped by time, release, prompt or model."""
    return Trend(analysis.trend(session_filter, by))


@router.get("/anomalies")
def list_anomalies(
    analysis: AnalysisDependency,
    session_filter: FilterDependency,
    kind: ShortText | None = None,
    limit: Limit = 50,
    offset: Offset = 0,
) -> Findings:
    """List anomalous turns, newest first."""
    return analysis.anomalies(session_filter, kind, limit, offset)


@router.get("/observations")
def list_observations(
    analysis: AnalysisDependency,
    session_filter: FilterDependency,
    kind: ShortText | None = None,
    limit: Limit = 50,
    offset: Offset = 0,
) -> Findings:
    """List observations on token usage and cost, newest first."""
    return analysis.observations(session_filter, kind, limit, offset)


@router.get("/marks")
def list_marks(
    analysis: AnalysisDependency, session_filter: FilterDependency, limit: Limit = 50, offset: Offset = 0
) -> Page[Mark]:
    """List marked turns."""
    return analysis.marks(session_filter, limit, offset)


@router.get("/choices")
def list_filter_values(analysis: AnalysisDependency) -> dict[str, list[str]]:
    """List the tags, models, releases, prompts and environments in use."""
    return analysis.choices()
