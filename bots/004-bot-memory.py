"""A voice bot that also remembers its caller from one call to the next.

Run it with `python bots/004-bot-memory.py`, and open the address that it prints.
"""

from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.runner.types import RunnerArguments

import turntape
from turntape.bot import Call, Providers, fast, main, prometheus, roll_dice
from turntape.bot.memory import Memory

# Nova-3, Claude Haiku and Aura-2 unless .env says otherwise. A stage with no API key runs locally.
PROVIDERS = Providers(llm="anthropic", tts="deepgram")

SINKS = [
    "console",  # Each turn and its latency, in this terminal.
    prometheus,  # Latency histograms, at /metrics.
    "otel",  # A trace for each turn, to Langfuse or any OTLP endpoint that .env names.
    "store",  # A row for each turn, in db-and-recordings/conversation_turns.db.
    "wav",  # A stereo WAV in the same directory: the caller on the left, the bot on the right.
]


async def bot(runner_args: RunnerArguments) -> None:
    """Handle one call over WebRTC, Twilio or Daily."""
    call = await Call.accept(runner_args)
    stt, llm, tts = await PROVIDERS.services(call.session_id)
    memory = await Memory.recall(llm, PROVIDERS.prompt, call.caller_id, settings=PROVIDERS.settings)

    context = LLMContext(tools=[roll_dice])
    user, assistant = LLMContextAggregatorPair(context, user_params=fast.user_params())

    pipeline = Pipeline(
        [
            call.transport.input(),  # The caller's audio.
            stt,  # Speech to text.
            user,  # Silero VAD and Smart Turn decide when the caller has finished or interrupts.
            llm,  # The response and any tool calls.
            memory,  # Strips [MEMORY: ...] tags before TTS, and adds stored facts to the prompt.
            tts,  # Text to speech.
            call.transport.output(),  # The bot's audio.
            assistant,  # Adds the text that was played to the context.
        ]
    )

    # All of the telemetry. It adds no processor to the pipeline.
    observer = turntape.TurntapeObserver(
        sinks=[*SINKS, memory.sink], session_id=call.session_id, caller_id=call.caller_id
    )
    worker = PipelineWorker(pipeline, params=call.params, observers=[observer])
    fast.tune(worker)

    await call.run(worker, PROVIDERS.opening())


if __name__ == "__main__":
    main(bot, PROVIDERS, SINKS, proxy=True)  # The proxy records each LLM request in full.
