"""Masks card numbers, phone numbers and e-mail addresses, in written form or as STT transcribes them.

Recognizers for written text validate a card's checksum or a phone number's dialing plan. A transcript has no
country and can have wrong digits, so any long digit sequence is masked. Every pattern is bounded or
possessive, so the run time is linear in the length of the text.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any

from turntape.core.settings import Settings, SettingsSection

CARD_LABEL = "[card number]"
PHONE_LABEL = "[phone number]"
NUMBER_LABEL = "[number]"
EMAIL_LABEL = "[e-mail]"
LABELS = (CARD_LABEL, PHONE_LABEL, NUMBER_LABEL, EMAIL_LABEL)
_TOOL_ID_KEYS = ("id", "tool_use_id")
_MIN_GROUP_DIGITS = 3
_MIN_PARTIAL_DIGITS = 4
_MIN_PHONE_DIGITS = 7
_MIN_GROUPED_NUMBER_DIGITS = 10
_MIN_CARD_DIGITS = 13
_MAX_GROUP_GAP_LENGTH = 32  # Characters between two groups of one number: "and the last four are".
_MAX_LOCAL_PART_WORDS = 5
_MAX_LOCAL_PART_LENGTH = 200

_UNITS = "zero|oh|o|nought|naught|one|two|three|four|five|six|seven|eight|niner?"
_TEENS = "ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_FILLER = "u[hm]{1,3}|erm?|ah"
_NUMERAL = re.compile(
    rf"(?P<written>(?:\bo(?=\d))?\d++)|\b(?:(?P<none>hundred and|thousand(?= \w{{3,8}} hundred| and))"
    rf"|(?P<two>(?:{_TENS})(?:[ -](?:{_UNITS}))?|{_TEENS}|hundred|triple|treble)"
    rf"|(?P<three>thousand|quadruple)|{_UNITS}|double)\b",
    re.I,
)
_DIGIT_COUNT_BY_GROUP = {"none": 0, None: 1, "two": 2, "three": 3}
_ANY_NUMERAL = re.sub(r"\?P<\w+>", "?:", _NUMERAL.pattern)
_NUMERAL_SEPARATOR = (
    r"(?:(?<=[a-z]),? (?:too?|for|won|ate)(?=,? [a-z]))?+"  # A digit transcribed as a homophone.
    rf"(?:[\s,./()*_\u2010-\u2015\u2026-]|\b(?:{_FILLER}|dash|hyphen|space|and|then|sorry)\b){{0,12}}+"
)
_DIGIT_RUN = re.compile(rf"(?:{_ANY_NUMERAL})(?:{_NUMERAL_SEPARATOR}(?:{_ANY_NUMERAL}))*+", re.I)
_NOT_PERSONAL = re.compile(
    r"[$£€]\s?\d{1,3}(?:,?\d{3}){0,2}(?:\.\d\d?)?\b(?![ ,.-]{0,2}\d{3})|\b(?:"
    r"(?:19|20)\d\d-[01]\d-[0-3]\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?|[0-3]?\d/[0-3]?\d/(?:19|20)\d\d"
    r"|[0-2]?\d:[0-5]\d|(?<![\d,])\d{1,3}(?:,\d{3}){1,2}(?!,?\d)"
    # The ids of sessions, requests and tool calls, and the date in a model's name.
    r"|\d{10}-[\da-f]{12}|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?<=\w-)20\d\d[01]\d[0-3]\d"
    r"|(?:call|toolu|msg|req|resp|fc|chatcmpl)[_-](?=\w{0,60}[a-z])\w{8,64})\b",
    re.I,
)
_AMOUNT_OR_YEAR = re.compile(
    r"(?:19|20)\d\d|(?:nineteen|twenty) \D+|.*(?:hundred|thousand).*|\d+\.\d\d?", re.I | re.S
)
_THREE_DICTATED_DIGITS = re.compile(rf"\d{{3}}[.,]\W*|(?:(?:\d|{_UNITS})\b\W*){{3}}", re.I)
_END_OF_TEXT = re.compile(r"\W*+\Z")

_PAUSE = rf"[\s,.]{{0,3}}+(?:(?:{_FILLER})\b[\s,.]{{0,3}}+)?+"
_TOP_LEVEL_DOMAINS = "com|org|net|edu|gov|co|io"
_SPOKEN_DOT = rf"[\s,.]{{1,3}}+(?:dot[ ,]{{0,2}}|(?:point|period) (?=(?:{_TOP_LEVEL_DOMAINS})\b))"
_DOMAIN_LABEL = r"[^\W_][\w-]{0,62}+"
_DOMAIN = re.compile(
    rf"(?:@|\bat\b(?: sign| symbol| the rate(?: of)?)?){_PAUSE}(?:"
    rf"(?:\w[ -]){{0,24}}+{_DOMAIN_LABEL}(?: mail|(?: (?!dot\b){_DOMAIN_LABEL}){{1,2}}(?={_SPOKEN_DOT}))?"
    rf"(?:(?:\.|{_SPOKEN_DOT})[a-z][\w-]{{1,24}}+){{1,4}}"
    r"|(?:g ?mail|hot ?mail|icloud|proton ?mail)\b(?: com\b)?|(?:yahoo|outlook|aol) com\b)",
    re.I,
)
_LOCAL_PART_WORD = re.compile(r"(\w[\w.+%'-]*+)([ ,]{0,3}+)")
_CONNECTOR = re.compile(r"dot|period|underscore|dash|hyphen|plus", re.I)
_SPELLED_CHARACTER = re.compile(rf"\w|\d+|{_UNITS}|{_TEENS}|{_TENS}|{_FILLER}", re.I)
_PRECEDING_WORD = re.compile(
    r"is|it'?s|to|me|at|on|and|or|use|e-?mail|address|the|my|we|you|that's|be|try|as|was|for|from", re.I
)
_NOT_A_LOCAL_PART = re.compile(
    r"work(?:s|ed|ing)?|look(?:ed|ing)?|us|me|online|is|are|it|(?:web)?site|available|found|out", re.I
)


class RedactionSettings(SettingsSection):
    redact: bool = False


def is_enabled(settings: Settings) -> bool:
    """Return whether `TURNTAPE_REDACT` is set."""
    return settings.get_section(RedactionSettings).redact


@dataclass(frozen=True, slots=True, order=True)
class SensitiveSpan:
    """The range `text[start:end]`, and the label that replaces it."""

    start: int
    end: int
    label: str


@dataclass(frozen=True, slots=True)
class _DigitRun:
    start: int
    end: int
    digit_count: int


def find_sensitive_spans(text: str) -> list[SensitiveSpan]:
    """Return the spans of `text` that are masked, sorted and without overlaps."""
    spans: list[SensitiveSpan] = []
    for span in sorted([*_find_emails(text), *_find_numbers(text)]):
        if spans and span.start < spans[-1].end:
            spans[-1] = replace(spans[-1], end=max(span.end, spans[-1].end))
        else:
            spans.append(span)
    return spans


def _find_emails(text: str) -> Iterator[SensitiveSpan]:
    """Match each domain, then scan backwards for its local part."""
    previous_end = 0
    for domain in _DOMAIN.finditer(text):
        min_start = max(previous_end, domain.start() - _MAX_LOCAL_PART_LENGTH)
        start = _find_local_part_start(text, min_start, domain.start())
        if start < domain.start():
            yield SensitiveSpan(start, domain.end(), EMAIL_LABEL)
        previous_end = domain.end()


def _find_local_part_start(text: str, min_start: int, domain_start: int) -> int:
    is_written = text[domain_start] == "@"
    remaining_words = 1 if is_written else _MAX_LOCAL_PART_WORDS
    start = domain_start
    is_required = True  # The word after this one, such as "at" or "dot", needs a word before it.
    for match in reversed(list(_LOCAL_PART_WORD.finditer(text, min_start, domain_start))):
        word = match[1].rstrip(".")
        if match.end() != start:
            break
        if start == domain_start and not is_written and _NOT_A_LOCAL_PART.fullmatch(word):
            break
        is_connector = bool(_CONNECTOR.fullmatch(word))
        is_spelled = not is_written and bool(_SPELLED_CHARACTER.fullmatch(word))
        if not (is_connector or is_spelled):
            ends_clause = word != match[1] or "," in match[2]
            if not is_required and (remaining_words <= 0 or ends_clause or _PRECEDING_WORD.fullmatch(word)):
                break
            remaining_words -= 1
        is_required = is_connector or (is_required and bool(re.fullmatch(_FILLER, word, re.I)))
        start = match.start()
    return start


def _find_numbers(text: str) -> Iterator[SensitiveSpan]:
    # Overwrite prices, dates and ids with the same number of characters, so that offsets stay valid.
    text = _NOT_PERSONAL.sub(lambda match: "x" * len(match[0]), text)
    for runs in _group_digit_runs(text):
        combined_run = _DigitRun(runs[0].start, runs[-1].end, sum(run.digit_count for run in runs))
        is_one_number = combined_run.digit_count >= _MIN_GROUPED_NUMBER_DIGITS and not all(
            _AMOUNT_OR_YEAR.fullmatch(text, run.start, run.end) for run in runs
        )
        for run in [combined_run] if is_one_number else runs:
            if run.digit_count >= _MIN_PHONE_DIGITS:
                preceding_text = text[max(0, run.start - 2) : run.start]
                prefix_length = len(preceding_text) - len(preceding_text.rstrip("(+"))
                label = CARD_LABEL if run.digit_count >= _MIN_CARD_DIGITS else PHONE_LABEL
                yield SensitiveSpan(run.start - prefix_length, run.end, label)
            elif _is_partial_number(text, run):
                yield SensitiveSpan(run.start, run.end, NUMBER_LABEL)


def _group_digit_runs(text: str) -> Iterator[list[_DigitRun]]:
    """Yield lists of digit runs that are separated by only a few words."""
    runs: list[_DigitRun] = []
    for match in _DIGIT_RUN.finditer(text):
        numerals = islice(_NUMERAL.finditer(text, *match.span()), 2 * _MIN_CARD_DIGITS)
        digit_count = sum(map(_count_digits, numerals))
        if digit_count < _MIN_GROUP_DIGITS:
            continue
        run = _DigitRun(match.start(), match.end(), digit_count)
        if runs and not _continues_number(text, runs[-1], run):
            yield runs
            runs = []
        runs.append(run)
    if runs:
        yield runs


def _count_digits(numeral: re.Match[str]) -> int:
    return len(numeral[0]) if numeral.lastgroup == "written" else _DIGIT_COUNT_BY_GROUP[numeral.lastgroup]


def _continues_number(text: str, previous_run: _DigitRun, run: _DigitRun) -> bool:
    are_both_complete = min(previous_run.digit_count, run.digit_count) >= _MIN_GROUPED_NUMBER_DIGITS
    if are_both_complete or run.start - previous_run.end > _MAX_GROUP_GAP_LENGTH:
        return False
    gap = text[previous_run.end : run.start]
    return not any(delimiter in gap for delimiter in '\n"[]{}|@')


def _is_partial_number(text: str, run: _DigitRun) -> bool:
    """Return whether `run` ends the text and may continue: the speaker paused or was interrupted."""
    if not _END_OF_TEXT.match(text, run.end) or _AMOUNT_OR_YEAR.fullmatch(text, run.start, run.end):
        return False
    return run.digit_count >= _MIN_PARTIAL_DIGITS or bool(_THREE_DICTATED_DIGITS.fullmatch(text.lstrip()))


def mask_text(text: str) -> str:
    """Replace each sensitive span of `text` with its label."""
    return mask_pieces([text])[0]


def mask_pieces(pieces: Sequence[str], separator: str = "") -> list[str]:
    """Mask `separator.join(pieces)` and return the pieces.

    A span that crosses pieces is labeled in the last of them, and removed from the others.
    """
    text = separator.join(pieces)
    piece_offsets = accumulate((len(piece) + len(separator) for piece in pieces), initial=0)
    remaining_spans = find_sensitive_spans(text)[::-1]
    masked_pieces = []
    for piece, offset in zip(pieces, piece_offsets, strict=False):
        piece_end = offset + len(piece)
        parts = []
        while remaining_spans and remaining_spans[-1].start < piece_end:
            span = remaining_spans[-1]
            parts.append(text[offset : span.start])
            offset = max(offset, min(span.end, piece_end))
            if span.end > piece_end:
                break
            parts.append(span.label)
            remaining_spans.pop()
        masked_pieces.append("".join(parts) + text[offset:piece_end])
    return masked_pieces


def mask_json(value: Any) -> Any:
    """Mask every string and integer in a JSON value, except the ids that link tool calls to results."""
    match value:
        case str():
            masked = mask_json_string(value)
            return mask_text(value) if masked is None else masked
        case int() | float() if abs(value) >= 10 ** (_MIN_PHONE_DIGITS - 1) and value % 1 == 0:
            return mask_text(str(abs(int(value))))
        case Mapping():
            id_keys = _TOOL_ID_KEYS if "tool" in str(value.get("type")) else ()
            return {
                mask_json(key): item if key in id_keys else mask_json(item) for key, item in value.items()
            }
        case list() | tuple():
            return type(value)(mask_json(item) for item in value)
    return value


def mask_json_string(text: str) -> str | None:
    """Mask serialized JSON, such as tool arguments, and keep it valid. Return None for other text."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            masked = mask_json(value)
            return text if masked == value else json.dumps(masked, ensure_ascii=False)
    return None


def is_masked(text: str | None) -> bool:
    """Return whether `text` contains a redaction label."""
    return any(label in (text or "") for label in LABELS)
