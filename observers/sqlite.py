"""Store each turn of any Pipecat bot as a row, and the call as a WAV that the rows have offsets into.

PIPECAT_SETUP_FILES=observers/sqlite.py python your_bot.py
"""

import turntape


async def setup_pipeline_worker(worker):
    turntape.attach(worker, sinks=["store", "wav"])


setup_pipeline_task = setup_pipeline_worker  # So that Pipecat before 1.3 gets the version error too.
