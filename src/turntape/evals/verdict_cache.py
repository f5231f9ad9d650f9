"""Stores the judge's verdicts by request hash, so that no request is billed twice."""

from collections.abc import Iterable, Mapping
from itertools import batched
from typing import Any

from sqlalchemy import select

from turntape.analysis.summaries import lock_existing_sessions
from turntape.evals import BATCH_SIZE
from turntape.evals.checks import Verdict
from turntape.store import Store
from turntape.store.database import upsert
from turntape.store.schema import judge_cache


def load_cached_verdicts(store: Store, request_hashes: Iterable[str]) -> dict[str, Verdict]:
    query = select(judge_cache.c.passed, judge_cache.c.reason).limit(1)
    verdicts = {}
    with store.read() as connection:
        for request_hash in request_hashes:
            if row := connection.execute(query.filter_by(request_hash=request_hash)).first():
                verdicts[request_hash] = Verdict("pass" if row.passed else "fail", row.reason or None)
    return verdicts


def cache_verdicts(
    store: Store, keys: Iterable[tuple[str, str]], verdicts: Mapping[str, Verdict], *, replace: bool
) -> None:
    """Store the passes and failures in `verdicts`, under each `(session_id, request_hash)` in `keys`.

    Each session has its own row, so that deleting a call deletes the reasons that describe it. `replace`
    first deletes the rows of all sessions with the same request hash.
    """
    rows: list[dict[str, Any]] = []
    for session_id, request_hash in keys:
        verdict = verdicts.get(request_hash)
        if verdict and verdict.outcome != "error":
            rows.append(
                {
                    "session_id": session_id,
                    "request_hash": request_hash,
                    "passed": verdict.outcome == "pass",
                    "reason": verdict.reason or "",
                }
            )
    for batch in batched(rows, BATCH_SIZE, strict=False):
        with store.write() as connection:
            stored_ids = lock_existing_sessions(connection, {row["session_id"] for row in batch})
            if replace:
                request_hashes = {row["request_hash"] for row in batch}
                connection.execute(judge_cache.delete().where(judge_cache.c.request_hash.in_(request_hashes)))
            upsert(connection, judge_cache, [row for row in batch if row["session_id"] in stored_ids])
