"""The definition of a check, and the evaluation of those that need no judge."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from turntape.analysis.calls import StoredCall
from turntape.analysis.results import Outcome, Row, TurnWithToolCalls
from turntape.analysis.summaries import STAGE_COST_COLUMNS
from turntape.analysis.turns import LATENCY, MISSING_LATENCY_REASONS
from turntape.core.text import collapse_whitespace
from turntape.store.legacy_import import IMPORTED_END_REASON
from turntape.turns.records import UNANSWERED_REASONS

_CHECK_KINDS = (
    "exact",
    "contains",
    "not_contains",
    "pattern",
    "not_pattern",
    "tool",
    "max_latency_s",
    "max_cost_usd",
    "judge",
)
_MAX_QUOTE_LENGTH = 120
_WORD_CHARACTER = "[0-9a-z\u00c0-\u07ff]"  # Only of scripts that separate words with spaces.


def normalize_text(text: str | None) -> str:
    """Remove letter case, punctuation and extra whitespace, which speech does not have."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text or "").casefold())
    return collapse_whitespace(
        "".join(" " if unicodedata.category(character).startswith("P") else character for character in text)
    )


def _validate_phrase(phrase: str) -> str:
    if not normalize_text(phrase):
        raise ValueError(f"{phrase[:40]!r} has no words, and punctuation is ignored here; use a pattern")
    return phrase


def _validate_pattern(pattern: str) -> str:
    if re.search("[\x00-\x08]", pattern):
        raise ValueError("in double quotes YAML reads \\b as a backspace; put the pattern in single quotes")
    if re.fullmatch("[\u2018\u201c].+[\u2019\u201d]", pattern):
        raise ValueError("curly quotes would be part of the pattern; use straight single quotes")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return pattern


def _parse_percentage(value: object) -> object:
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


CASE_INSENSITIVE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Phrase = Annotated[str, AfterValidator(_validate_phrase)]
_Pattern = Annotated[str, AfterValidator(_validate_pattern)]
_Limit = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str | None = None


@dataclass(frozen=True)
class CheckTarget:
    """The turn that a check evaluates, or the entire call if `turn_number` is None."""

    call: StoredCall
    turns: Sequence[TurnWithToolCalls]
    turn_number: int | None


class Check(BaseModel):
    """One entry of a checks file. The field names are its YAML keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, str_min_length=1)

    name: str = Field(max_length=100, pattern=r"^[^\x00-\x1f]+$")
    per: Annotated[Literal["turn", "call"], CASE_INSENSITIVE] = "turn"
    turn: int | None = Field(None, ge=0)
    when: _Pattern | None = None
    min_pass_rate: Annotated[float, BeforeValidator(_parse_percentage), Field(ge=0, le=1)] = 1

    exact: _Phrase | None = None
    contains: _Phrase | None = None
    not_contains: _Phrase | None = None
    pattern: _Pattern | None = None
    not_pattern: _Pattern | None = None
    tool: str | None = None
    max_latency_s: _Limit | None = None
    max_cost_usd: _Limit | None = None
    judge: str | None = None

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        kinds = [kind for kind in _CHECK_KINDS if getattr(self, kind) is not None]
        if len(kinds) > 1:
            raise ValueError(f"it has {' and '.join(kinds)}; write one check for each")
        if not kinds:
            raise ValueError(f"it needs one of {', '.join(_CHECK_KINDS)}")
        if self.per == "call" and self.turn is not None:
            raise ValueError(f"`turn: {self.turn}` cannot be combined with `per: call`")
        return self

    @property
    def definition_hash(self) -> str:
        """A hash of the fields that determine a verdict."""
        definition = self.model_dump_json(exclude={"name", "min_pass_rate"}, exclude_defaults=True)
        return hashlib.sha256(definition.encode()).hexdigest()[:16]

    def select_targets(self, call: StoredCall) -> Iterator[CheckTarget]:
        """Yield the turns of `call` that match `turn` and `when`; with `per: call`, the call, once ended."""
        turns = [
            turn
            for turn in call.turns
            if self.turn in (None, turn["turn_number"])
            and (not self.when or re.search(self.when, turn["user_speech_text"] or "", re.IGNORECASE))
        ]
        if self.per == "turn":
            yield from (CheckTarget(call, [turn], turn["turn_number"]) for turn in turns)
        elif turns and call.row["ended_at"] is not None:
            yield CheckTarget(call, call.turns, None)

    def evaluate(self, target: CheckTarget) -> Verdict | None:
        """Evaluate a check that needs no judge. Returns None if it does not apply to `target`."""
        if self.max_latency_s is not None:
            return _check_latency(target, self.max_latency_s)
        if self.max_cost_usd is not None:
            return _check_cost(target, self.max_cost_usd)
        if self.tool:
            return _check_tool_called(target, self.tool)
        return self._check_text(target)

    def _check_text(self, target: CheckTarget) -> Verdict:
        replies = [turn["llm_response_text"] or "" for turn in target.turns]
        matching_reply = next((reply for reply in replies if self._matches_reply(reply)), None)
        expects_match = not (self.not_contains or self.not_pattern)
        if (matching_reply is not None) == expects_match:
            return Verdict("pass")
        if matching_reply is None and target.turn_number is None:
            return Verdict("fail", "No reply in the call matches.")
        quote = replies[0] if matching_reply is None else matching_reply
        if len(quote) > _MAX_QUOTE_LENGTH:
            quote = quote[:_MAX_QUOTE_LENGTH] + "\u2026"
        return Verdict("fail", f'The bot said "{quote}"' if quote else "The bot said nothing.")

    def _matches_reply(self, reply: str) -> bool:
        if self.exact:
            return normalize_text(reply) == normalize_text(self.exact)
        if phrase := self.contains or self.not_contains:
            return _contains_phrase(normalize_text(reply), normalize_text(phrase))
        return bool(re.search(self.pattern or self.not_pattern or "", reply, re.IGNORECASE))


def _contains_phrase(text: str, phrase: str) -> bool:
    """Search for `phrase`, at word boundaries if its script has them."""
    pattern = re.escape(phrase)
    if re.match(_WORD_CHARACTER, phrase[0]):
        pattern = f"(?<!{_WORD_CHARACTER}){pattern}"
    if re.match(_WORD_CHARACTER, phrase[-1]):
        pattern = f"{pattern}(?!{_WORD_CHARACTER})"
    return bool(re.search(pattern, text))


def _check_latency(target: CheckTarget, limit_s: float) -> Verdict | None:
    for turn in target.turns:
        reason = turn["latency_missing_reason"]
        if reason and reason in UNANSWERED_REASONS:
            return Verdict(
                "fail", f"Turn {turn['turn_number']} got no answer: {MISSING_LATENCY_REASONS[reason]}."
            )
    max_latency_s = max(
        (latency_s for turn in target.turns if (latency_s := turn[LATENCY]) is not None), default=None
    )
    if max_latency_s is None:
        return None
    if max_latency_s > limit_s:
        return Verdict("fail", f"The caller waited {max_latency_s:.3f} s.")
    return Verdict("pass")


def _check_cost(target: CheckTarget, limit_usd: float) -> Verdict:
    known_cost_usd = sum(turn["cost_usd"] or _sum_stage_costs(turn) for turn in target.turns)
    if target.turn_number is None:
        known_cost_usd = max(known_cost_usd, target.call.row["cost_usd"] or 0)
    if known_cost_usd > limit_usd:
        return Verdict("fail", f"It cost ${known_cost_usd:.4f}.")
    if unpriced_turns := [turn for turn in target.turns if turn["cost_usd"] is None]:
        reason = unpriced_turns[0]["cost_missing_reason"] or "not recorded"
        return Verdict("error", f"The cost is unknown ({reason}).")
    return Verdict("pass")


def _sum_stage_costs(turn: Row) -> float:
    return sum(turn[column] or 0.0 for column in STAGE_COST_COLUMNS)


def _check_tool_called(target: CheckTarget, tool_name: str) -> Verdict:
    if target.call.row["end_reason"] == IMPORTED_END_REASON:
        return Verdict("error", "The program that wrote this call did not record its tools.")
    tool_names = sorted({tool_call["name"] for turn in target.turns for tool_call in turn["tool_calls"]})
    if tool_name in tool_names:
        return Verdict("pass")
    return Verdict("fail", f"It called {', '.join(tool_names) or 'no tool'}.")
