import pytest

from turntape.bot import local
from turntape.bot.fast import models


@pytest.fixture(scope="session")
def executor_threads():
    """Starts the process-wide executor threads. A simulated clock would treat an idle new one as busy."""
    model_caches = (local.stt.models, local.llm.models, local.tts.models)
    for executor in (models._get_smart_turn_executor(), *(cache._executor for cache in model_caches)):
        executor.submit(lambda: None).result()


@pytest.fixture
def simulated_clock(executor_threads, simulated_clock):
    return simulated_clock
