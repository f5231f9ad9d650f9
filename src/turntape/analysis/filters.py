"""Session filters, and parsing of the times that they accept."""

import re
import string
import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, func, or_, select

from turntape.core.errors import TurntapeError
from turntape.core.messages import sanitize_json
from turntape.store.schema import conversation, conversation_tag, session_words, turn_mark

MAX_SEARCH_LENGTH = 200
MARKS = ("good", "bad")
# The dimensions by which calls are grouped, besides tags.
DIMENSION_COLUMNS = {
    "release": conversation.c.release,
    "prompt": conversation.c.prompt_hash,
    "model": conversation.c.llm_model,
    "environment": conversation.c.environment,
}
_MODEL_COLUMNS = (conversation.c.llm_model, conversation.c.stt_model, conversation.c.tts_model)
_AGE_PATTERN = re.compile(r"(\d{1,6}(?:\.\d+)?) ?(s|m|min|minutes?|h|hours?|d|days?|w|weeks?)(?: ago)?")
_UNIX_TIME_PATTERN = re.compile(r"\d{9,10}(\.\d+)?")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DAYS_AGO = {"today": 0, "yesterday": 1}


@dataclass(frozen=True)
class Filter:
    """Selects the calls that match every field that is set. Times are compared with `started_at`."""

    since: float | None = None
    until: float | None = None
    tags: tuple[str, ...] = ()
    model: str | None = None  # The STT, LLM or TTS model.
    release: str | None = None
    prompt: str | None = None  # The prompt hash, or a prefix of it.
    environment: str | None = None
    caller_id: str | None = None
    session_id: str | None = None
    search: str | None = None  # Each word must occur in the transcript or the session id.
    mark: str | None = None  # At least one turn must have this mark.

    def __post_init__(self) -> None:
        if self.search and len(self.search) > MAX_SEARCH_LENGTH:
            raise TurntapeError(
                f"The search text has {len(self.search):,} characters. Use at most {MAX_SEARCH_LENGTH}."
            )
        if self.mark:
            validate_mark(self.mark)

    def build_conditions(self) -> list[ColumnElement[bool]]:
        """Return the filter as SQL conditions on the `conversation` table."""
        id_conditions = [conversation.c.session_id.in_(query) for query in self._build_id_queries()]
        return self._build_column_conditions() + id_conditions

    def find_session_ids(self, connection: Connection) -> set[str]:
        """Return the matching ids. For many matches, intersecting sets is much faster than a join."""
        conditions = self._build_column_conditions()
        queries = self._build_id_queries()
        if conditions or not queries:
            queries.append(select(conversation.c.session_id).where(*conditions))
        return set.intersection(*(set(connection.scalars(query).all()) for query in queries))

    def _build_column_conditions(self) -> list[ColumnElement[bool]]:
        call = conversation.c
        exact_matches = (
            (call.release, self.release),
            (call.environment, self.environment),
            (call.caller_id, self.caller_id),
            (call.session_id, self.session_id),
        )
        conditions = [column == sanitize_json(value) for column, value in exact_matches if value]
        if self.since is not None:
            conditions.append(call.started_at >= self.since)
        if self.until is not None:
            conditions.append(call.started_at < self.until)
        if self.model:
            conditions.append(or_(*(column == sanitize_json(self.model) for column in _MODEL_COLUMNS)))
        if self.prompt:
            prefix = sanitize_json(self.prompt).lower()
            conditions.append(call.prompt_hash.startswith(prefix, autoescape=True))
        return conditions

    def _build_id_queries(self) -> list[Select[Any]]:
        """Return a query for session ids for each criterion that is stored in another table."""
        queries = [
            select(conversation_tag.c.session_id).filter_by(tag=sanitize_json(tag)) for tag in self.tags
        ]
        if self.mark:
            queries.append(select(turn_mark.c.session_id).filter_by(mark=self.mark))
        if words := split_search_words(sanitize_json(self.search or "")):
            terms = (word.strip(string.punctuation) or word for word in words)
            conditions = (session_words.c.words.contains(term, autoescape=True) for term in terms)
            queries.append(select(session_words.c.session_id).where(*conditions))
        return queries


ALL_SESSIONS = Filter()


def validate_mark(mark: str) -> None:
    if mark not in MARKS:
        raise TurntapeError(f"Invalid mark {mark!r}. Use good or bad.")


def split_search_words(text: str) -> list[str]:
    """Return the distinct words of `text`, normalized for searching."""
    return list(dict.fromkeys(text.casefold().replace("\u2019", "'").split()))


def parse_time(text: str) -> float:
    """Return the Unix time for an age (`7d`), `today`, `yesterday`, a Unix time, or an ISO date or time.

    An ISO time without a zone is local.
    """
    normalized = text.strip().lower()
    if match := _AGE_PATTERN.fullmatch(normalized):
        amount, unit = match.groups()
        return time.time() - float(amount) * _SECONDS_PER_UNIT[unit[0]]
    if _UNIX_TIME_PATTERN.fullmatch(normalized):
        return float(normalized)
    if normalized in _DAYS_AGO:
        normalized = str(date.today() - timedelta(days=_DAYS_AGO[normalized]))
    try:
        return datetime.fromisoformat(normalized.upper().replace("/", "-")).timestamp()
    except ValueError, OverflowError, OSError:
        raise TurntapeError(
            f"Cannot read {text[:40]!r} as a time. Write 2025-06-08, '2025-06-08 22:35', today, 90m or 7d."
        ) from None


def load_filter_choices(connection: Connection) -> dict[str, list[str]]:
    """Return the values in use for each filter field. Releases, prompts and environments are newest first."""
    columns = [*DIMENSION_COLUMNS.values(), conversation.c.stt_model, conversation.c.tts_model]
    query = select(*columns).group_by(*columns).order_by(func.min(conversation.c.started_at).desc())
    rows = connection.execute(query).all()
    values_by_column = {column.name: [row[index] for row in rows] for index, column in enumerate(columns)}
    choices = {f"{name}s": values_by_column[column.name] for name, column in DIMENSION_COLUMNS.items()}
    choices["models"] = [model for column in _MODEL_COLUMNS for model in values_by_column[column.name]]
    choices["tags"] = sorted(connection.scalars(select(conversation_tag.c.tag).distinct()))
    return {name: list(dict.fromkeys(filter(None, values))) for name, values in choices.items()}
