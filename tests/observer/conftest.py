import pytest
from loguru import logger


@pytest.fixture
def quiet_pipecat():
    logger.disable("pipecat")
    yield
    logger.enable("pipecat")


@pytest.fixture
def rig(rig, quiet_pipecat):
    rig.answer("", "Sure thing.")
    return rig
