"""The one function through which entry points start recovery, retention and upload."""

import threading
from collections.abc import Callable, Hashable
from functools import partial

from turntape.core.settings import Settings, find_project_directory

_DATABASE_WRITERS = ("store", "proxy")
_FILE_WRITERS = ("wav", "jsonl")

_started_threads: set[Hashable] = set()
_started_threads_lock = threading.Lock()


def start_jobs(writer_name: str, settings: Settings) -> list[str]:
    """Start the jobs that maintain the data of `writer_name`, which is a sink's name or "proxy".

    Recovery finishes before this returns. Retention and upload run in daemon threads, which a repeated call
    does not start again. Returns status lines for start-up. Each job is imported only if it is needed, so a
    bot that stores nothing does not load SQLAlchemy.
    """
    recovery_lines = _run_recovery(settings) if writer_name == "store" else []
    retention_lines = []
    if writer_name in _DATABASE_WRITERS:
        retention_lines = _start_retention(settings)
    elif writer_name in _FILE_WRITERS:
        _start_retention(settings)
    if writer_name == "wav":
        _start_upload(settings)
    return retention_lines + recovery_lines


def _run_recovery(settings: Settings) -> list[str]:
    from turntape.jobs.recovery import recover_calls
    from turntape.store import Store
    from turntape.turns.prices import PriceTable

    calls = recover_calls(Store.from_settings(settings), PriceTable.from_settings(settings))
    return [f"Recovered: {call.session_id}, {call.turn_count} turns" for call in calls]


def _start_retention(settings: Settings) -> list[str]:
    from turntape.jobs.retention import RetentionSettings, run_retention_loop

    max_age = settings.get_section(RetentionSettings).retention
    if not max_age:
        return []
    arguments = (settings.data_dir, max_age, find_project_directory())
    _start_thread_once("turntape-retention", arguments, partial(run_retention_loop, *arguments))
    return [f"Retention: calls are forgotten after {max_age}"]


def _start_upload(settings: Settings) -> None:
    from turntape.jobs.upload import run_upload_loop
    from turntape.sinks.s3 import get_uploader
    from turntape.store.bucket import get_configured_bucket

    if bucket := get_configured_bucket(settings):
        uploader = get_uploader(settings, bucket)
        _start_thread_once("turntape-upload", uploader, partial(run_upload_loop, uploader))


def _start_thread_once(name: str, key: Hashable, target: Callable[[], None]) -> None:
    with _started_threads_lock:
        if (name, key) not in _started_threads:
            threading.Thread(target=target, name=name, daemon=True).start()
            _started_threads.add((name, key))
