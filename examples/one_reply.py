"""One reply, recorded. Start `turntape proxy` first, and see it afterwards with `turntape log`."""

from turntape import client
from turntape.core.providers import DEFAULT_LLM_MODELS

openai = client.openai(app="examples")
reply = openai.chat.completions.create(
    model=DEFAULT_LLM_MODELS["openai"],
    messages=[{"role": "user", "content": "Name a lighthouse."}],
    reasoning_effort="none",
)
print(reply.choices[0].message.content)
