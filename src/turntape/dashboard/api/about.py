"""Labels and colours for the pages, and the endpoint that they poll for changes."""

from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter

from turntape.analysis import FINDING_TITLES, MISSING_LATENCY_REASONS, STAGE_COLOURS
from turntape.dashboard.api.inputs import AnalysisDependency
from turntape.store.lookups import list_live_session_ids
from turntape.turns.records import STAGE_LABELS, UNANSWERED_REASONS

router = APIRouter(tags=["about"])


@dataclass(frozen=True)
class ChangeStatus:
    version: str
    live: int
    newest_live: str | None


@router.get("/about")
def get_metadata(analysis: AnalysisDependency) -> dict[str, Any]:
    """Get the labels and colours of stages, the anomaly kinds and the slow-turn threshold."""
    stages = [
        {"key": key, "label": label, "colour": STAGE_COLOURS[key]} for key, label in STAGE_LABELS.items()
    ]
    return {
        "version": analysis.version(),
        "stages": stages,
        "reasons": MISSING_LATENCY_REASONS,
        "unanswered": UNANSWERED_REASONS,
        "kinds": FINDING_TITLES,
        "slow_s": analysis.thresholds.slow_turn_s,
    }


@router.get("/changes")
def get_change_status(analysis: AnalysisDependency) -> ChangeStatus:
    """Get the live call count and a `version` that changes with any call. Pages poll it every second."""
    live_ids = list_live_session_ids(analysis.store)
    return ChangeStatus(analysis.version(), len(live_ids), live_ids[-1] if live_ids else None)
