import threading

from pipecat.frames.frames import LLMUpdateSettingsFrame
from pipecat.tests.utils import run_test

from turntape import memory
from turntape.bot import memory as bot_memory
from turntape.bot.memory import Memory
from turntape.core.errors import UnavailableError


class FakeLlm:
    def __init__(self, provider=None):
        self.turntape_provider = provider
        self.prompts = []

    async def queue_frame(self, frame):
        assert isinstance(frame, LLMUpdateSettingsFrame)
        self.prompts.append(frame.delta.system_instruction)


async def collect_prompts(llm, caller_id):
    await run_test(await Memory.recall(llm, "Be kind.", caller_id), frames_to_send=[], start_timeout=60)
    return llm.prompts


async def test_local_model_prompt_omits_tag_instructions(store, monkeypatch):
    monkeypatch.setattr(bot_memory, "FIRST_READ_TIMEOUT_S", 60)
    memory.add(store, "ann", "Likes tea")
    (hosted,) = await collect_prompts(FakeLlm(), "ann")
    (local,) = await collect_prompts(FakeLlm("local"), "ann")
    assert all(
        prompt.startswith("Be kind.") and prompt.endswith('["Likes tea"]') for prompt in (hosted, local)
    )
    assert ("[MEMORY:" in hosted, "[MEMORY:" in local) == (True, False)
    assert await collect_prompts(FakeLlm(), None) == []


async def test_database_failure_does_not_block_call(monkeypatch):
    released = threading.Event()

    def block_then_fail(*_):
        assert threading.current_thread() is not threading.main_thread()
        released.wait(60)
        raise UnavailableError("down")

    monkeypatch.setattr(memory, "facts", block_then_fail)
    monkeypatch.setattr(bot_memory, "FIRST_READ_TIMEOUT_S", 0.05)
    (fallback_prompt,) = await collect_prompts(FakeLlm(), "ann")
    released.set()
    assert await collect_prompts(FakeLlm(), "ann") == [fallback_prompt]
    assert fallback_prompt.startswith("Be kind.")
