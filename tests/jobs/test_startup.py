import threading

from support.calls import create_scripted_call

from turntape.core.settings import Settings
from turntape.jobs import retention
from turntape.jobs.startup import start_jobs
from turntape.store.journal import Journal


def test_recovery_runs_only_for_store_sink(store):
    journal = Journal(store.data_dir, "crashed")
    journal.append(create_scripted_call(session_id="crashed", ended=False))
    journal.close(keep=True)
    assert start_jobs("jsonl", Settings.load()) == []
    (line,) = start_jobs("store", Settings.load())
    assert line.startswith("Recovered: crashed")


def test_retention_thread_starts_once(setenv, monkeypatch):
    max_ages = []
    monkeypatch.setattr(retention, "run_retention_loop", lambda _, max_age, __: max_ages.append(max_age))
    setenv({"TURNTAPE_RETENTION": "7d"})
    existing_threads = set(threading.enumerate())

    assert start_jobs("wav", Settings.load()) == []
    assert start_jobs("proxy", Settings.load()) == ["Retention: calls are forgotten after 7d"]
    for thread in set(threading.enumerate()) - existing_threads:
        thread.join(5)
    assert max_ages == ["7d"]
