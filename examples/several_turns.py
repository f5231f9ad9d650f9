"""A conversation under one session. `turntape log --tree --session lighthouses` shows each message once."""

from turntape import client
from turntape.core.providers import DEFAULT_LLM_MODELS

openai = client.openai(
    session="lighthouses", app="examples", retry=client.Retry(attempts=5, first_delay_s=0.2)
)
messages = [{"role": "system", "content": "Answer in one sentence."}]
for question in ("Name a lighthouse.", "How tall is it?", "Who built it?"):
    messages.append({"role": "user", "content": question})
    completion = openai.chat.completions.create(
        model=DEFAULT_LLM_MODELS["openai"], messages=messages, reasoning_effort="none"
    )
    answer = completion.choices[0].message.content
    messages.append({"role": "assistant", "content": answer})
    print(question, answer)
