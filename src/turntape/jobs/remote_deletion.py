"""Deletes recordings from the bucket and traces from Langfuse, and reports data in other back ends."""

from collections import Counter
from collections.abc import Sequence
from itertools import batched

from sqlalchemy import Connection, select

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.jobs.common import MAX_IDS_PER_QUERY, format_count
from turntape.jobs.pending_deletions import DeletionKind, PendingDeletion
from turntape.store.bucket import get_configured_bucket
from turntape.store.files import is_session_id
from turntape.store.schema import CALL_LEVEL_TURN_NUMBER, conversation_turn, eval_result, trace_delivery
from turntape.tracing import langfuse


class RemoteDeleter:
    """Deletes from the bucket and the Langfuse projects that the settings name, even if tracing is off."""

    def __init__(self, settings: Settings) -> None:
        self.bucket = get_configured_bucket(settings)
        self.projects = langfuse.get_projects(settings, include_disabled=True)

    def find_remote_objects(
        self, connection: Connection, session_ids: Sequence[str]
    ) -> list[PendingDeletion]:
        """List the traces, scores and recordings of these calls. Their rows must still exist."""
        traced_ids = session_ids
        if not self.projects:  # The keys may be missing only on this host, or only temporarily.
            deliveries = _load_backend_names(connection, session_ids)
            traced_ids = [session_id for session_id, backend_name in deliveries if backend_name == "langfuse"]
        turn = conversation_turn.c
        trace_query = select(turn.trace_id).where(turn.session_id.in_(traced_ids), turn.trace_id != "")
        deletions = [(DeletionKind.TRACE, trace_id) for trace_id in connection.scalars(trace_query)]

        # Langfuse deletes a turn's scores with its trace, but not the call-level scores.
        score_query = (
            select(eval_result.c.session_id, eval_result.c.name)
            .filter_by(turn_number=CALL_LEVEL_TURN_NUMBER, sent=True)
            .where(eval_result.c.session_id.in_(session_ids))
        )
        for session_id, name in connection.execute(score_query):
            deletions.append((DeletionKind.SCORE, langfuse.get_score_id(session_id, name)))

        if self.bucket:
            for session_id in filter(is_session_id, session_ids):
                deletions.append((DeletionKind.RECORDING, session_id))
        return deletions

    def has_recording(self, session_id: str) -> bool:
        return bool(
            self.bucket and is_session_id(session_id) and self.bucket.get_size(session_id) is not None
        )

    def delete_recordings(self, session_ids: Sequence[str]) -> None:
        if self.bucket is None:
            raise TurntapeError("Set TURNTAPE_RECORDINGS_URL to the value that the bots use.")
        self.bucket.delete(session_ids)

    def delete_traces(self, trace_ids: Sequence[str]) -> None:
        for project in self._require_projects():
            _, error_message = project.delete_traces(trace_ids)
            if error_message:
                raise TurntapeError(error_message)

    def delete_scores(self, score_ids: Sequence[str]) -> None:
        for project in self._require_projects():
            for score_id in score_ids:
                project.delete_score(score_id)

    def describe_unsupported_backends(self, connection: Connection, session_ids: Sequence[str]) -> list[str]:
        """Return a warning for each back end that has these calls and that this class cannot delete from."""
        supported_names = langfuse.BACKEND_NAMES[: max(1, len(self.projects))]
        call_counts: Counter[str] = Counter()
        for batch in batched(session_ids, MAX_IDS_PER_QUERY, strict=False):
            call_counts.update(backend_name for _, backend_name in _load_backend_names(connection, batch))
        return [
            f"The trace back end '{name}' has {format_count(count, 'call')} of these. Delete them there."
            for name, count in sorted(call_counts.items())
            if name not in supported_names
        ]

    def _require_projects(self) -> list[langfuse.LangfuseProject]:
        if not self.projects:
            raise TurntapeError(
                "Set LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY to the values that the bots use."
            )
        return self.projects


def _load_backend_names(connection: Connection, session_ids: Sequence[str]) -> set[tuple[str, str]]:
    """Return a (session id, back end name) pair for each back end that has received part of a call."""
    query = (
        select(trace_delivery.c.session_id, trace_delivery.c.destination)
        .distinct()
        .where(trace_delivery.c.session_id.in_(session_ids))
    )
    rows = connection.execute(query)
    return {(session_id, destination.partition("-")[0]) for session_id, destination in rows}
