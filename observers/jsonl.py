"""Write each call of any Pipecat bot as a JSON Lines file, with a line for each turn.

PIPECAT_SETUP_FILES=observers/jsonl.py python your_bot.py
"""

import turntape


async def setup_pipeline_worker(worker):
    turntape.attach(worker, sinks=["jsonl"])


setup_pipeline_task = setup_pipeline_worker  # So that Pipecat before 1.3 gets the version error too.
