"""The deletion job behind `turntape forget` and retention: database, files, bucket and Langfuse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

from sqlalchemy import Connection, func, select

from turntape.core.errors import TurntapeError, UnavailableError
from turntape.core.messages import sanitize_json
from turntape.core.settings import Settings
from turntape.jobs.common import (
    MAX_IDS_PER_QUERY,
    ProgressCallback,
    SpoolIngester,
    format_count,
    ignore_progress,
)
from turntape.jobs.deletion_plan import (
    DeletionFilter,
    DeletionPlan,
    build_standalone_conditions,
    create_deletion_plan,
)
from turntape.jobs.file_deletion import delete_damaged_spool_files, delete_session_file
from turntape.jobs.pending_deletions import (
    DeletionKind,
    add_pending_deletions,
    complete_pending_deletions,
    has_pending_deletions,
    load_pending_deletions,
    schedule_vacuum,
)
from turntape.jobs.recovery import recover_calls
from turntape.jobs.remote_deletion import RemoteDeleter
from turntape.jobs.row_deletion import RowDeleter, build_session_conditions, vacuum_database
from turntape.store.callers import find_callers, get_caller_id_variants
from turntape.store.database import DATABASE_FILE_NAME, Store
from turntape.store.schema import conversation, memory
from turntape.store.tombstones import delete_expired_tombstones, save_tombstones
from turntape.tracing.langfuse import MAX_DELETIONS_PER_REQUEST
from turntape.turns.prices import PriceTable

MAX_CALLS_PER_TRANSACTION = 50  # Small, so that a bot never waits long for the write lock.
_MAX_RECORDINGS_PER_REQUEST = 500
_FILE_LOCK_TIMEOUT_S = 20  # An upload may hold the lock.


@dataclass(frozen=True)
class DeletionResult:
    message_count: int
    warnings: list[str]  # One for each kind of data that still exists.


class DeletionJob:
    """Plans a deletion, so that the user can confirm it, and then executes it."""

    def __init__(self, settings: Settings, ingest_spool: SpoolIngester) -> None:
        self.store = Store.from_settings(settings)
        self.remote = RemoteDeleter(settings)
        self._prices = PriceTable.from_settings(settings)
        self._ingest_spool = ingest_spool

    def create_plan(
        self, *, session_ids: Sequence[str] = (), caller_id: str | None = None, before: float | None = None
    ) -> DeletionPlan:
        """Find the data of `session_ids`, of `caller_id`, or from earlier than `before`.

        Raises:
            TurntapeError: A session id or the caller id matches nothing, so it may be mistyped.
        """
        recover_calls(self.store, self._prices)  # Otherwise a crashed call would count as live.
        self._ingest_spool(self.store, self._prices)
        plan = create_deletion_plan(self.store, self._create_filter(session_ids, caller_id, before))
        if plan.filter.session_ids:
            # A bot without the store sink leaves only its recording.
            ids_without_local_data = set(plan.session_ids) - plan.stored_session_ids
            plan.stored_session_ids.update(filter(self.remote.has_recording, ids_without_local_data))
        if before is None:
            self._check_matches(plan, caller_id)
        return plan

    def execute(self, plan: DeletionPlan, progress: ProgressCallback = ignore_progress) -> DeletionResult:
        """Delete the data in `plan`, and retry the deletions that earlier runs left pending."""
        warnings = [
            f"Call {session_id} is still in progress, so it was skipped. Run this again once it ends."
            for session_id in plan.live_session_ids
        ]
        message_count = 0
        if not plan.is_empty:
            warnings += self._describe_remaining_copies(plan)
            message_count = self._delete_rows(plan, progress)
            warnings += _delete_files(plan)
        delete_damaged_spool_files(self.store.data_dir, plan.session_ids, plan.filter.before)
        warnings += self._process_pending_deletions()
        return DeletionResult(message_count, warnings)

    def _create_filter(
        self, session_ids: Sequence[str], caller_id: str | None, before: float | None
    ) -> DeletionFilter:
        if caller_id is None:
            sanitized_ids = [sanitize_json(session_id.strip()) for session_id in session_ids]
            return DeletionFilter(sanitized_ids, before=before)
        sanitized_id = sanitize_json(caller_id)
        with self.store.read() as connection:
            stored_ids = find_callers(connection, sanitized_id)
        # A caller without rows may still have calls in JSON Lines files.
        return DeletionFilter(caller_ids=stored_ids or sorted(get_caller_id_variants(sanitized_id)))

    def _check_matches(self, plan: DeletionPlan, caller_id: str | None) -> None:
        known_ids = {*plan.stored_session_ids, *plan.live_session_ids}
        unknown_ids = [session_id for session_id in plan.filter.session_ids if session_id not in known_ids]
        if plan.is_empty:
            # Repeating a request is valid while its deletions are pending.
            is_valid = bool(plan.live_session_ids) or has_pending_deletions(self.store)
        else:
            is_valid = not unknown_ids
        if not is_valid:
            subject = f"session {unknown_ids[0]!r}" if caller_id is None else f"caller {caller_id!r}"
            raise TurntapeError(f"Nothing is stored of {subject}. `turntape sessions --json` gives the ids.")

    def _describe_remaining_copies(self, plan: DeletionPlan) -> list[str]:
        """Return warnings about data that this job cannot delete. The plan's rows must still exist."""
        with self.store.read() as connection:
            warnings = self.remote.describe_unsupported_backends(connection, plan.session_ids)
            if plan.filter.session_ids and (count := _count_later_calls_with_memories(connection, plan)):
                warnings.append(
                    f"The prompts of {format_count(count, 'later call')} may contain memories from this. "
                    "To remove those too, use --caller."
                )
        sqlite_path = self.store.data_dir / DATABASE_FILE_NAME
        if not self.store.is_sqlite and sqlite_path.exists():
            warnings.append(
                f"{sqlite_path} is a separate store, and may have a copy. Delete it if it is no longer used."
            )
        return warnings

    def _delete_rows(self, plan: DeletionPlan, progress: ProgressCallback) -> int:
        """Delete each call's rows atomically. Return the number of deleted messages."""
        deleter = RowDeleter(self.store)
        message_count = 0
        for index, batch in enumerate(batched(plan.session_ids, MAX_CALLS_PER_TRANSACTION, strict=False)):
            progress(index * MAX_CALLS_PER_TRANSACTION, len(plan.session_ids))
            with self.store.write() as connection:
                add_pending_deletions(connection, self.remote.find_remote_objects(connection, batch))
                schedule_vacuum(connection)
                save_tombstones(connection, batch)
                message_count += deleter.delete_rows(connection, build_session_conditions(batch))
        for table, condition in build_standalone_conditions(plan.filter).items():
            query = select(table.c.id).where(condition).limit(MAX_IDS_PER_QUERY)
            while True:
                with self.store.write() as connection:
                    row_ids = connection.scalars(query).all()
                    if not row_ids:
                        break
                    schedule_vacuum(connection)
                    message_count += deleter.delete_rows(connection, {table: table.c.id.in_(row_ids)})
        with self.store.write() as connection:
            delete_expired_tombstones(connection)
        return message_count

    def _process_pending_deletions(self) -> list[str]:
        warnings = [
            self._process_queue(
                DeletionKind.RECORDING, self.remote.delete_recordings, _MAX_RECORDINGS_PER_REQUEST
            ),
            self._process_queue(DeletionKind.TRACE, self.remote.delete_traces, MAX_DELETIONS_PER_REQUEST),
            self._process_queue(DeletionKind.SCORE, self.remote.delete_scores),
            self._process_queue(DeletionKind.FREE_PAGES, lambda _: vacuum_database(self.store)),
        ]
        return [warning for warning in warnings if warning]

    def _process_queue(
        self, kind: DeletionKind, delete: Callable[[Sequence[str]], None], batch_size: int = 1
    ) -> str | None:
        """Execute the pending deletions of `kind`. Return a warning if any remain."""
        names = load_pending_deletions(self.store, kind)
        remaining_count = len(names)
        try:
            for batch in batched(names, batch_size, strict=False):
                delete(batch)
                complete_pending_deletions(self.store, kind, batch)
                remaining_count -= len(batch)
        except TurntapeError as error:
            warning = f"{error} The next `turntape forget` tries again."
            if kind is DeletionKind.FREE_PAGES:
                return warning
            return f"{format_count(remaining_count, kind)} not deleted. {warning}"
        return None


def _delete_files(plan: DeletionPlan) -> list[str]:
    """Return a warning for each file that could not be deleted."""
    warnings = []
    for path in plan.files:
        try:
            delete_session_file(path, _FILE_LOCK_TIMEOUT_S)
        except UnavailableError as error:
            warnings.append(str(error))
    return warnings


def _count_later_calls_with_memories(connection: Connection, plan: DeletionPlan) -> int:
    """Count the remaining calls whose prompts may include memories from the calls in `plan`."""
    call = conversation.c
    query = (
        select(func.count(call.session_id.distinct()))
        .join_from(conversation, memory, memory.c.caller_id == call.caller_id)
        .where(memory.c.session_id.in_(plan.session_ids), call.session_id.not_in(plan.session_ids))
        .where(func.coalesce(call.ended_at, memory.c.created_at) >= memory.c.created_at)
    )
    return connection.scalar(query) or 0
