"""The example tool. Pipecat describes it to the model from its signature and docstring."""

import asyncio
import random

from pipecat.services.llm_service import FunctionCallParams

MAX_SIDES = 1000


async def roll_dice(params: FunctionCallParams, sides: int = 6) -> None:
    """Roll a die for the caller.

    Args:
        sides: How many sides the die has. Six, unless the caller asks for another number.
    """
    # Let the response's other tool calls start. Pipecat reruns the LLM for each result that arrives while no
    # other call is running, so the answer would be spoken twice.
    await asyncio.sleep(0)
    if isinstance(sides, int) and 2 <= sides <= MAX_SIDES:
        await params.result_callback({"sides": sides, "rolled": random.randint(1, sides)})
    else:
        await params.result_callback({"error": f"A die has a whole number of sides, from 2 to {MAX_SIDES}."})
