"""Result types of the analysis layer. Field names are JSON keys. `None` is unknown; times are Unix times."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from turntape.core.errors import TurntapeError
from turntape.store.rows import ToolCallRow, TurnRow

Row = Mapping[str, Any]  # A read-only row, for code that selects columns by a variable name.
Outcome = Literal["pass", "fail", "error"]


class NotFoundError(TurntapeError):
    """The requested session, turn, message or recording does not exist."""


@dataclass(frozen=True)
class Page[T]:
    """Up to `limit` of `total` results, starting at `offset`."""

    items: list[T]
    total: int
    offset: int
    limit: int


@dataclass(frozen=True)
class Session:
    """One call with its aggregated metrics."""

    session_id: str
    started_at: float
    ended_at: float | None
    end_reason: str | None
    live: bool
    duration_s: float
    turn_count: int
    p50_s: float | None
    p95_s: float | None
    worst_s: float | None
    worst_turn: int | None
    interruptions: int
    anomalous_turns: int
    cost_usd: float | None  # A lower bound if `unpriced_turns` is not 0.
    cost_estimated: bool
    unpriced_turns: int
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    opening: str | None  # The start of the caller's first transcript.
    tags: list[str]
    release: str | None
    environment: str | None
    prompt_hash: str | None
    caller_id: str | None
    stt_provider: str | None
    stt_model: str | None
    llm_provider: str | None
    llm_model: str | None
    tts_provider: str | None
    tts_model: str | None
    dropped: dict[str, int] | None


@dataclass(frozen=True)
class Finding:
    """An anomaly or a usage observation, located at one turn."""

    kind: str
    title: str
    anomaly: bool  # False for a usage observation.
    session_id: str
    turn_number: int
    at: float
    stage: str | None  # The responsible stage, as a name in STAGES.
    message: str


@dataclass(frozen=True)
class Findings(Page[Finding]):
    counts: dict[str, int]  # Findings per kind, regardless of the `kind` filter.


@dataclass(frozen=True)
class EvalResult:
    session_id: str
    turn_number: int | None  # None for a call-level check.
    check: str
    outcome: Outcome
    reason: str | None
    checked_at: float


@dataclass(frozen=True)
class Mark:
    """A reviewer's rating of a turn."""

    session_id: str
    turn_number: int
    mark: str | None
    note: str | None
    marked_at: float


class AnnotatedTurn(TurnRow):
    """A turn with its reviewer's mark, its eval results, and the generated text that was not spoken."""

    unspoken_text: str | None
    mark: str | None
    note: str | None
    evals: list[EvalResult]


class TurnWithToolCalls(TurnRow):
    tool_calls: list[ToolCallRow]


@dataclass(frozen=True)
class SessionDetail:
    session: Session
    turns: list[AnnotatedTurn]
    findings: list[Finding]
    evals: list[EvalResult]
    has_audio: bool


@dataclass(frozen=True)
class TurnDetail:
    turn: AnnotatedTurn
    llm_calls: list[dict[str, Any]]  # Rows of `llm_call`, each with `context` and `reply`.
    tool_calls: list[ToolCallRow]
    findings: list[Finding]


@dataclass(frozen=True)
class Distribution:
    """The distribution of a duration."""

    count: int
    mean_s: float | None = None
    p50_s: float | None = None
    p95_s: float | None = None
    p99_s: float | None = None
    max_s: float | None = None


@dataclass(frozen=True)
class HistogramBin:
    from_s: float
    to_s: float | None  # None if the last bin is unbounded.
    turns: int


@dataclass(frozen=True)
class ProviderCost:
    stage: str
    provider: str | None
    model: str | None
    cost_usd: float | None


@dataclass(frozen=True)
class Cost:
    total_usd: float | None
    stt_usd: float | None
    llm_usd: float | None
    tts_usd: float | None
    unheard_usd: float | None
    per_turn_usd: float | None  # The three averages include only calls that have a cost.
    per_minute_usd: float | None
    per_session_usd: float | None
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    stt_audio_s: float | None
    tts_characters: int | None
    estimated_turns: int
    unpriced_turns: int
    by_provider: list[ProviderCost]


@dataclass(frozen=True)
class Stats:
    sessions: int
    turns: int
    minutes: float
    latency: Distribution
    stages: dict[str, Distribution]
    histogram: list[HistogramBin]
    missing: dict[str, int]  # Turns without a latency, by reason.
    sources: dict[str, int]  # Turns with a latency, by `latency_source`.
    interruptions: int
    interruption_rate: float | None
    cost: Cost


@dataclass(frozen=True)
class TrendPoint:
    """One point of a trend: a time interval, a release, a prompt or a model."""

    label: str | None
    started_at: float
    sessions: int
    turns: int
    p50_s: float | None
    p95_s: float | None
    stages: dict[str, float | None]  # Means, because they are additive and percentiles are not.
    interruption_rate: float | None
    cost_usd: float | None
    stt_usd: float | None
    llm_usd: float | None
    tts_usd: float | None
    cost_per_turn_usd: float | None


@dataclass(frozen=True)
class Waveform:
    start_s: float
    end_s: float
    duration_s: float  # Of the complete recording.
    channels: list[list[float]]  # Peaks from 0 to 1: the caller, then the bot. A mono file has one.
