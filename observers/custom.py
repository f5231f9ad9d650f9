"""A custom sink to copy. It prints whether each turn's latency was high.

PIPECAT_SETUP_FILES=observers/custom.py python your_bot.py
"""

import turntape

MAX_LATENCY_S = 1.5


class LatencySink:
    def write(self, turn: turntape.Turn) -> None:
        latency_s = turn.voice_to_voice_response_time
        if latency_s is None:
            label = "latency unknown"
        elif latency_s > MAX_LATENCY_S:
            label = "slow"
        else:
            label = "quick"
        print(f"Turn {turn.turn_number} of {turn.session_id}: {label}", flush=True)


async def setup_pipeline_worker(worker):
    turntape.attach(worker, sinks=[LatencySink()])


setup_pipeline_task = setup_pipeline_worker  # So that Pipecat before 1.3 gets the version error too.
