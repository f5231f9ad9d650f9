"""The full-text and vector indexes: synchronization with the store, and ranking."""

import re
import time
from array import array
from collections.abc import Callable, Sequence
from itertools import batched

import numpy as np
from sqlalchemy import Connection, func, insert, literal_column, select, text, update

from turntape.store import Store, search
from turntape.store.embeddings import DIMENSIONS, Embedder
from turntape.store.schema import search_entry, search_vector

# Each batch is one write transaction, short enough not to block a bot.
MESSAGE_BATCH_SIZE = 2000
SESSION_BATCH_SIZE = 100
VECTOR_BATCH_SIZE = 512
MAX_RANKED_MATCHES = 5000  # For a very common word, only the newest matches are ranked.
MIN_SIMILARITY = 0.3
_FETCH_SIZE = 10_000
_MAX_STORAGE_DELAY_S = 3600
_QUANTIZATION_SCALE = 127 / 0.4  # Vectors are stored as int8. A component rarely exceeds 0.4.
# Scripts without word separators: Thai, Lao, Japanese and Chinese.
_UNSEGMENTED_SCRIPT_PATTERN = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_entry = search_entry.c
_vector = search_vector.c


class FullTextIndex:
    """Word search, by FTS5 on SQLite and by a GIN index on PostgreSQL."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._source_fingerprint: tuple[object, ...] | None = None
        self._synced_at: float | None = None

    def sync_entries(self) -> None:
        """Index new messages and turns. The first call scans the entire store, later ones recent rows."""
        now = time.time()
        with self._store.read() as connection:
            fingerprint = search.get_source_fingerprint(connection)
        if fingerprint == self._source_fingerprint:
            return
        self._add_entries(since=self._synced_at - _MAX_STORAGE_DELAY_S if self._synced_at else 0)
        with self._store.read() as connection:
            is_complete = search.are_all_messages_indexed(connection)
        if not is_complete:  # Messages were stored late, or deleted with plain SQL.
            self._add_entries(since=0)
            with self._store.write() as connection:
                if not search.are_all_messages_indexed(connection):
                    search.delete_stale_entries(connection)
        self._source_fingerprint = fingerprint
        self._synced_at = now

    def _add_entries(self, since: float) -> None:
        with self._store.read() as connection:
            hashes = search.find_unindexed_messages(connection, since)
        self._index_in_batches(search.index_messages, hashes, MESSAGE_BATCH_SIZE)
        with self._store.read() as connection:
            session_ids = search.find_unindexed_sessions(connection, since)
        self._index_in_batches(search.index_turns, session_ids, SESSION_BATCH_SIZE)

    def _index_in_batches(
        self, index_batch: Callable[[Connection, Sequence[str]], None], keys: Sequence[str], batch_size: int
    ) -> None:
        for batch in batched(keys, batch_size, strict=False):
            with self._store.write() as connection:
                search.lock_search_index(connection)
                index_batch(connection, batch)

    @staticmethod
    def rank_entries(connection: Connection, query: str, limit: int) -> list[int]:
        """Return the ids of the entries that contain every word or double-quoted phrase, best first."""
        tokens = (token.strip('"') for token in re.findall(r'"[^"]*"|[^\s"]+', query))
        phrases = [token for token in tokens if re.search(r"[^\W_]", token)]
        if not phrases:
            return []
        if _UNSEGMENTED_SCRIPT_PATTERN.search(query):
            return _rank_by_substring(connection, phrases, limit)
        quoted_query = " ".join(f'"{phrase}"' for phrase in phrases)
        if connection.dialect.name == "sqlite":
            return _rank_with_fts5(connection, quoted_query, limit)
        return _rank_with_tsvector(connection, quoted_query, limit)


def _rank_by_substring(connection: Connection, phrases: Sequence[str], limit: int) -> list[int]:
    conditions = [_entry.text.icontains(phrase, autoescape=True) for phrase in phrases]
    statement = select(_entry.id).where(*conditions).order_by(_entry.id.desc()).limit(limit)
    return list(connection.scalars(statement))


def _rank_with_fts5(connection: Connection, query: str, limit: int) -> list[int]:
    statement = text(
        "SELECT rowid FROM ("
        "SELECT rowid, rank FROM search_words WHERE search_words MATCH :query "
        "ORDER BY rowid DESC LIMIT :max_matches"
        ") ORDER BY rank, rowid DESC LIMIT :limit"
    )
    parameters = {"query": query, "max_matches": MAX_RANKED_MATCHES, "limit": limit}
    return list(connection.scalars(statement, parameters))


def _rank_with_tsvector(connection: Connection, query: str, limit: int) -> list[int]:
    language = literal_column("'english'", _entry.text.type)
    tsquery = func.websearch_to_tsquery(language, query)
    matches = (
        select(_entry.id, _entry.text)
        .where(func.to_tsvector(language, _entry.text).op("@@")(tsquery))
        .order_by((_entry.id + 0).desc())  # `+ 0` keeps the planner from scanning the primary key.
        .limit(MAX_RANKED_MATCHES // 5)
        .subquery()
    )
    score = func.ts_rank(func.to_tsvector(language, matches.c.text), tsquery, 1)
    statement = select(matches.c.id).order_by(score.desc(), matches.c.id.desc()).limit(limit)
    return list(connection.scalars(statement))


class VectorIndex:
    """Semantic search. All vectors are held in memory and ranked by one matrix product."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._clear_vectors()

    def _clear_vectors(self) -> None:
        self._packed_vectors = bytearray()
        self._entry_ids = array("q")
        self._last_vector_id = 0

    def count_pending(self) -> int:
        """Return the number of entries that are not embedded yet."""
        with self._store.read() as connection:
            return connection.scalar(select(func.count()).where(~_entry.embedded)) or 0

    def embed_pending(
        self, embedder: Embedder, max_count: int, on_progress: Callable[[int, int], object] | None = None
    ) -> None:
        """Embed up to `max_count` entries, newest first."""
        pending_query = select(_entry.id, _entry.text).where(~_entry.embedded).order_by(_entry.id.desc())
        done_count = 0
        while done_count < max_count:
            if on_progress:
                on_progress(done_count, max_count)
            with self._store.read() as connection:
                rows = connection.execute(pending_query.limit(min(VECTOR_BATCH_SIZE, max_count - done_count)))
                text_by_id = {row.id: row.text for row in rows}
            if not text_by_id:
                return
            self._embed_batch(embedder, text_by_id)
            done_count += len(text_by_id)

    def _embed_batch(self, embedder: Embedder, text_by_id: dict[int, str]) -> None:
        texts = list(set(filter(None, text_by_id.values())))
        quantized = np.rint(embedder.embed_texts(texts) * _QUANTIZATION_SCALE).clip(-127, 127).astype(np.int8)
        vector_by_text = dict(zip(texts, map(bytes, quantized), strict=True))
        # Skips the entries that another process has deleted or embedded since they were read.
        claim = update(search_entry).where(_entry.id.in_(text_by_id), ~_entry.embedded).values(embedded=True)
        with self._store.write() as connection:
            rows = [
                {"entry_id": entry_id, "vector": vector_by_text[text_by_id[entry_id]]}
                for entry_id in connection.scalars(claim.returning(_entry.id)).all()
                if text_by_id[entry_id]
            ]
            if rows:
                connection.execute(insert(search_vector), rows)

    def load_vectors(self, connection: Connection) -> None:
        """Load the new vectors into memory, or all of them again if any was deleted."""
        if self._entry_ids:
            # `+ 0` makes the database count on the `entry_id` index, without reading the vectors.
            loaded_count = select(func.count(_vector.entry_id)).where(_vector.id + 0 <= self._last_vector_id)
            if connection.scalar(loaded_count) != len(self._entry_ids):
                self._clear_vectors()
        query = select(search_vector).where(_vector.id > self._last_vector_id).order_by(_vector.id)
        for rows in connection.execute(query.execution_options(yield_per=_FETCH_SIZE)).partitions():
            vector_ids, entry_ids, vectors = zip(*rows, strict=True)
            self._packed_vectors += b"".join(vectors)
            self._entry_ids.extend(entry_ids)
            self._last_vector_id = vector_ids[-1]

    def rank_entries(self, embedder: Embedder, query: str, limit: int) -> list[int]:
        """Return the ids of the entries with at least `MIN_SIMILARITY` to `query`, best first."""
        if not self._entry_ids:
            return []
        matrix = np.frombuffer(self._packed_vectors, np.int8).reshape(-1, DIMENSIONS)
        # BLAS would need the matrix as floats, and its threads stall when a core is busy.
        similarities = np.einsum("nd,d->n", matrix, embedder.embed_texts([query])[0] / _QUANTIZATION_SCALE)
        top_indices = np.argpartition(-similarities, min(limit, len(similarities) - 1))[:limit]
        ranked = sorted(
            ((similarities[index], self._entry_ids[index]) for index in top_indices), reverse=True
        )
        return [entry_id for similarity, entry_id in ranked if similarity >= MIN_SIMILARITY]
