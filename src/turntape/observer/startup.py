"""One-time initialization of sinks, prices and background jobs."""

import threading
from collections.abc import Iterable
from functools import partial

from turntape.core import redaction
from turntape.core.messages import Usage
from turntape.core.providers import DEFAULT_LLM_MODELS
from turntape.core.settings import Settings
from turntape.jobs.startup import start_jobs
from turntape.observer.version import check_pipecat_version
from turntape.recording.errors import call_and_log_error
from turntape.recording.lifecycle import resolve_sinks
from turntape.sinks import registry
from turntape.sinks.base import Sink
from turntape.turns.prices import PriceTable

_prepared_sinks: set[tuple[str, Settings]] = set()


def prepare(sinks: Iterable[Sink | str] | None = None) -> list[str]:
    """Initialize `sinks` before the first call, and recover the calls that a crash left open.

    Returns status lines that name each destination. Raises `TurntapeError` for an unsupported Pipecat
    version, or an invalid sink or setting.
    """
    check_pipecat_version()
    settings = Settings.load()
    _warm_up_prices(settings)
    status_lines = ["Redaction: on"] if redaction.is_enabled(settings) else []
    for sink in resolve_sinks(sinks, settings):
        if isinstance(sink, str):
            status_lines += _prepare_sink(sink, settings)
            _prepared_sinks.add((sink, settings))
    return status_lines


def prepare_sink_in_background(name: str, settings: Settings) -> None:
    """Initialize the sink `name` in a thread, unless that has been done for `settings`."""
    if (name, settings) not in _prepared_sinks:
        _prepared_sinks.add((name, settings))
        threading.Thread(target=call_and_log_error, args=(partial(_prepare_sink, name, settings),)).start()


def _prepare_sink(name: str, settings: Settings) -> list[str]:
    return registry.prepare_sink(name, settings) + start_jobs(name, settings)


def _warm_up_prices(settings: Settings) -> None:
    prices = PriceTable.from_settings(settings)
    prices.raise_for_error()
    # The first lookup loads the published prices.
    prices.calculate_llm_cost("openai", DEFAULT_LLM_MODELS["openai"], Usage(1, 1))
