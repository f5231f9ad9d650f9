"""Queries and statistics over stored calls. Scripts, commands and the dashboard only format the results."""

from turntape.analysis._analysis import NO_LIMIT, Analysis
from turntape.analysis.anomalies import Thresholds
from turntape.analysis.filters import Filter, parse_time
from turntape.analysis.findings import FINDING_TITLES
from turntape.analysis.palette import STAGE_COLOURS
from turntape.analysis.results import NotFoundError
from turntape.analysis.turns import LATENCY, MISSING_LATENCY_REASONS

__all__ = [
    "FINDING_TITLES",
    "LATENCY",
    "MISSING_LATENCY_REASONS",
    "NO_LIMIT",
    "STAGE_COLOURS",
    "Analysis",
    "Filter",
    "NotFoundError",
    "Thresholds",
    "parse_time",
]
