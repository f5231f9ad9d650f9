"""Hybrid full-text and semantic search over voice turns and messages."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from sqlalchemy import ColumnElement, Connection, select

from turntape.analysis.graph import format_message_text
from turntape.analysis.search_index import FullTextIndex, VectorIndex
from turntape.core.errors import TurntapeError
from turntape.core.messages import Message, sanitize_json
from turntape.store import Store
from turntape.store.embeddings import Embedder, load_embedder
from turntape.store.schema import conversation_turn, llm_call, message, search_entry
from turntape.store.search import is_entry_stale

SearchMode = Literal["both", "words", "meaning"]

MAX_QUERY_LENGTH = 1000
MAX_HITS = 500
MAX_EMBEDDINGS_PER_SEARCH = 64
MAX_EXCERPT_LENGTH = 300
_RANK_FUSION_K = 60  # The standard constant of reciprocal rank fusion.
_RANK_FUSION_WEIGHTS = {"words": 1.1, "meaning": 1.0}
_message = message.c
_call = llm_call.c
_turn = conversation_turn.c


@dataclass(frozen=True, slots=True)
class SearchContext:
    """An excerpt of the utterance or message before or after a hit."""

    role: str
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchHit:
    role: str  # "caller" or "bot" for a voice turn, otherwise the message's role.
    text: str  # An excerpt around the match.
    at: float
    matched: SearchMode
    session_id: str | None = None
    turn_number: int | None = None  # Set if the hit belongs to a voice turn.
    hash: str | None = None  # Set if the hit has a message that can be checked out.
    before: SearchContext | None = None
    after: SearchContext | None = None


@dataclass(frozen=True, slots=True)
class SearchResults:
    hits: list[SearchHit]
    note: str | None = None  # Why semantic search was skipped or is incomplete.


class SearchIndex:
    """Searches a store. Thread-safe; keep one per process, because it holds the model and the vectors."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._text_index = FullTextIndex(store)
        self._vector_index = VectorIndex(store)
        self._index_lock = threading.Lock()
        self._embedding_lock = threading.Lock()
        self._embedder: Embedder | None = None
        self._model_error: TurntapeError | None = None

    def update(self, progress: Callable[[int, int], object] | None = None) -> None:
        """Index everything. `search` alone indexes all words, but embeds only the newest entries."""
        with self._index_lock:
            self._text_index.sync_entries()
        if (pending_count := self._vector_index.count_pending()) and (embedder := self._get_embedder()):
            with self._embedding_lock:
                self._vector_index.embed_pending(embedder, pending_count, progress)
        with self._index_lock, self._store.read() as connection:
            self._vector_index.load_vectors(connection)

    def search(self, query: str, mode: SearchMode = "both", limit: int = 10) -> SearchResults:
        """Return up to `limit` hits, best first. Without the model, mode `both` searches by words only."""
        query = sanitize_json(query).strip()
        limit = max(1, min(limit, MAX_HITS))
        if not 0 < len(query) <= MAX_QUERY_LENGTH:
            raise TurntapeError(
                f"The query has {len(query):,} characters. Use at least 1 and up to {MAX_QUERY_LENGTH:,}."
            )
        with self._index_lock:
            self._text_index.sync_entries()
        rankings: dict[SearchMode, list[int]] = {}
        note = None
        candidate_count = 4 * limit + 20  # A turn and its message are separate entries, but one hit.
        if mode != "words":
            rankings["meaning"], note = self._rank_by_meaning(query, candidate_count)
            if self._model_error and mode == "meaning":
                raise self._model_error
        with self._store.read() as connection:
            if mode != "meaning":
                rankings["words"] = self._text_index.rank_entries(connection, query, candidate_count)
            return SearchResults(list(islice(_fuse_rankings(connection, rankings, query), limit)), note)

    def _get_embedder(self) -> Embedder | None:
        """Load the model on first use. Returns None, and sets `_model_error`, if it is unavailable."""
        if not self._embedder and not self._model_error:
            try:
                self._embedder = load_embedder()
            except TurntapeError as error:
                self._model_error = error
        return self._embedder

    def _rank_by_meaning(self, query: str, limit: int) -> tuple[list[int], str | None]:
        """Return the ranked entry ids, and a note if the ranking is missing or incomplete."""
        with self._store.read() as connection:
            if connection.scalar(select(search_entry.c.id).limit(1)) is None:
                return [], None  # An empty index does not justify downloading the model.
        embedder = self._get_embedder()
        if not embedder:
            return [], f"Searched by words only. {self._model_error}"
        if self._embedding_lock.acquire(blocking=False):
            try:
                self._vector_index.embed_pending(embedder, MAX_EMBEDDINGS_PER_SEARCH)
            finally:
                self._embedding_lock.release()
        with self._index_lock, self._store.read() as connection:
            self._vector_index.load_vectors(connection)
            ranking = self._vector_index.rank_entries(embedder, query, limit)
        if pending_count := self._vector_index.count_pending():
            return ranking, f"{pending_count:,} older texts are not yet indexed by meaning."
        return ranking, None


def _fuse_rankings(
    connection: Connection, rankings: dict[SearchMode, list[int]], query: str
) -> Iterator[SearchHit]:
    """Yield distinct hits in the order of reciprocal rank fusion."""
    scores: dict[int, float] = defaultdict(float)
    modes: dict[int, SearchMode] = {}
    for mode, ranking in rankings.items():
        for rank, entry_id in enumerate(ranking):
            scores[entry_id] += _RANK_FUSION_WEIGHTS[mode] / (_RANK_FUSION_K + rank)
            modes[entry_id] = "both" if entry_id in modes else mode
    entry_query = select(search_entry).where(search_entry.c.id.in_(scores), ~is_entry_stale())
    seen_keys = set()
    for entry in sorted(connection.execute(entry_query), key=lambda entry: -scores[entry.id]):
        hit = SearchHit(
            role=entry.role, text=entry.text, at=entry.at, matched=modes[entry.id], hash=entry.hash
        )
        if entry.hash:
            hit = _add_message_context(connection, hit)
        else:
            hit = _add_turn_context(connection, hit, entry.session_id, entry.turn_number) or hit
        key = (hit.session_id, hit.turn_number, hit.role) if hit.role in ("caller", "bot") else hit.hash
        if key not in seen_keys:
            seen_keys.add(key)
            yield replace(hit, text=_extract_excerpt(hit.text, query))


def _add_message_context(connection: Connection, hit: SearchHit) -> SearchHit:
    """Add the neighbouring messages. A message that was spoken in a call becomes a hit on its turn."""
    hash_column = _call.reply_hash if hit.role == "assistant" else _call.context_hash
    call_query = select(_call.session_id, _call.turn_number).where(hash_column == hit.hash).limit(1)
    call = connection.execute(call_query).first()
    if call and call.turn_number is not None and hit.role in ("user", "assistant"):
        role = "caller" if hit.role == "user" else "bot"
        turn_hit = _add_turn_context(connection, replace(hit, role=role), call.session_id, call.turn_number)
        if turn_hit and hit.text in turn_hit.text:
            return replace(turn_hit, hash=hit.hash)
    parent_hash = select(_message.parent_hash).where(_message.hash == hit.hash).scalar_subquery()
    return replace(
        hit,
        session_id=call.session_id if call else None,
        turn_number=call.turn_number if call else None,
        before=_load_message_excerpt(connection, _message.hash == parent_hash),
        after=_load_message_excerpt(connection, _message.parent_hash == hit.hash),
    )


def _add_turn_context(
    connection: Connection, hit: SearchHit, session_id: str, turn_number: int
) -> SearchHit | None:
    """Add the neighbouring utterances and the message hash. None if the turn has no text for the role."""
    rows = connection.execute(
        select(_turn.turn_number, _turn.user_speech_text, _turn.llm_response_text)
        .where(_turn.session_id == session_id, _turn.turn_number.between(turn_number - 1, turn_number + 1))
        .order_by(_turn.turn_number)
    )
    utterances: list[SearchContext] = []
    index = None
    for row in rows:
        for role, text in (("caller", row.user_speech_text), ("bot", row.llm_response_text)):
            if not text:
                continue
            if index is None and row.turn_number == turn_number and role == hit.role:
                index = len(utterances)
            utterances.append(SearchContext(role, text))
    if index is None:
        return None
    is_bot = hit.role == "bot"
    message_hash = connection.scalar(
        select(_call.reply_hash if is_bot else _call.context_hash)
        .where(_call.session_id == session_id, _call.turn_number == turn_number, _call.outcome != "discarded")
        .order_by(_call.started_at.desc() if is_bot else _call.started_at)
        .limit(1)
    )
    excerpts = [replace(utterance, text=_extract_excerpt(utterance.text)) for utterance in utterances]
    return replace(
        hit,
        text=utterances[index].text,
        session_id=session_id,
        turn_number=turn_number,
        hash=message_hash,
        before=excerpts[index - 1] if index > 0 else None,
        after=excerpts[index + 1] if index + 1 < len(excerpts) else None,
    )


def _load_message_excerpt(connection: Connection, condition: ColumnElement[bool]) -> SearchContext | None:
    row = connection.execute(select(_message.role, _message.content).where(condition).limit(1)).first()
    if row is None:
        return None
    return SearchContext(
        row.role, _extract_excerpt(format_message_text(Message(row.role, tuple(row.content))))
    )


def _extract_excerpt(text: str, query: str = "") -> str:
    """Return up to `MAX_EXCERPT_LENGTH` characters around the longest word of `query` that occurs."""
    words = sorted(re.findall(r"\w+", query), key=len, reverse=True)
    match = next(filter(None, (re.search(re.escape(word), text, re.I) for word in words)), None)
    start = 0
    if match:
        start = max(0, min(match.start() - MAX_EXCERPT_LENGTH // 3, len(text) - MAX_EXCERPT_LENGTH))
    end = start + MAX_EXCERPT_LENGTH
    prefix = "…" if start > 0 else ""
    suffix = "…" if end < len(text) else ""
    return prefix + text[start:end] + suffix
