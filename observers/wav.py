"""Record any Pipecat bot's calls in stereo: the caller on the left, the bot on the right.

PIPECAT_SETUP_FILES=observers/wav.py python your_bot.py
"""

import turntape


async def setup_pipeline_worker(worker):
    turntape.attach(worker, sinks=["wav"])


setup_pipeline_task = setup_pipeline_worker  # So that Pipecat before 1.3 gets the version error too.
