"""Send each turn of any Pipecat bot as a trace, to Langfuse or the back end that .env configures.

PIPECAT_SETUP_FILES=observers/otel.py python your_bot.py
"""

import turntape


async def setup_pipeline_worker(worker):
    turntape.attach(worker, sinks=["otel"])


setup_pipeline_task = setup_pipeline_worker  # So that Pipecat before 1.3 gets the version error too.
