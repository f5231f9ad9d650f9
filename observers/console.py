"""Print each turn of any Pipecat bot, with its latency.

PIPECAT_SETUP_FILES=observers/console.py python your_bot.py
"""

import turntape


async def setup_pipeline_worker(worker):
    turntape.attach(worker, sinks=["console"])


setup_pipeline_task = setup_pipeline_worker  # So that Pipecat before 1.3 gets the version error too.
