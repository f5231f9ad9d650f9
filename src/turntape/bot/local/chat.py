"""Text generation with a small ChatML model such as SmolLM2, on CTranslate2."""

import json
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ctranslate2
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from turntape.bot.local import convert, files
from turntape.core.errors import TurntapeError

_SETTING_NAME = "TURNTAPE_LOCAL_LLM_MODEL"
_START_TOKEN = "<|im_start|>"
_END_TOKEN = "<|im_end|>"
_MAX_CACHED_TOKENS = 1024  # CTranslate2 never drops a cached prompt, and each token takes 80 kB.


class ChatModel:
    def __init__(self, name: str, thread_count: int) -> None:
        directory = files.get_converted_model_directory(
            name, _SETTING_NAME, convert.LLAMA_FILES, convert.convert_llama
        )
        with files.report_load_errors(directory):
            self._model = ctranslate2.Generator(
                str(directory), compute_type="int8", intra_threads=thread_count
            )
            self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
            config = json.loads((directory / convert.SOURCE_CONFIG_FILE).read_bytes())
        self._cached_prefixes: set[tuple[str, ...]] = set()
        self.window_tokens: int = config["max_position_embeddings"]
        self._tokenizer.encode_special_tokens = True  # A special token in a message is encoded as text.
        if self._tokenizer.token_to_id(_START_TOKEN) is None:
            raise TurntapeError(f"{name} is not a ChatML chat model. Choose another with {_SETTING_NAME}.")

    def build_prompt(
        self,
        system: str,
        messages: Sequence[tuple[str, str]],
        max_history_tokens: int,
        max_response_tokens: int,
    ) -> list[str]:
        """Return the tokens of `system`, the last message, and up to `max_history_tokens` before it."""
        response_header = [_START_TOKEN, *self._tokenize("assistant\n")]
        available_tokens = (
            self.window_tokens - min(max_response_tokens, self.window_tokens // 4) - len(response_header)
        )
        system_prefix = self._tokenize_message("system", system, available_tokens // 2) if system else []
        available_tokens -= len(system_prefix)
        last_message = self._tokenize_message(*messages[-1], available_tokens) if messages else []
        available_tokens = min(max_history_tokens, available_tokens - len(last_message))
        history: list[str] = []
        for role, text in reversed(messages[:-1]):
            tokens = self._tokenize_message(role, text, self.window_tokens)
            if len(history) + len(tokens) > available_tokens:
                break
            history[:0] = tokens
        return [*system_prefix, *history, *last_message, *response_header]

    def generate(self, prompt: list[str], max_response_tokens: int, on_token: Callable[[str], bool]) -> None:
        """Pass each token's text to `on_token` until it returns True. A partial character is empty."""
        decoder = DecodeStream(skip_special_tokens=True)

        def on_step(result: Any) -> bool:
            return on_token(decoder.step(self._tokenizer, result.token_id) or "")

        released = threading.Event()
        weakref.finalize(on_step, released.set)
        system_prefix = self._get_cached_prefix(prompt)
        self._model.generate_batch(
            [prompt[len(system_prefix) :]],
            static_prompt=system_prefix or None,
            max_length=min(max_response_tokens, self.window_tokens - len(prompt)),
            include_prompt_in_result=False,
            end_token=_END_TOKEN,
            callback=on_step,
        )
        # CTranslate2's thread releases the callback slightly later, and aborts if Python has exited by then.
        del on_step
        released.wait(1)

    def _get_cached_prefix(self, prompt: list[str]) -> list[str]:
        """Return the system message of `prompt`, to be processed only once, or [] if the cache is full."""
        system_prefix = prompt[: prompt.index(_END_TOKEN) + 1] if prompt[1] == "system" else []
        if sum(map(len, self._cached_prefixes)) + len(system_prefix) <= _MAX_CACHED_TOKENS:
            self._cached_prefixes.add(tuple(system_prefix))
        return system_prefix if tuple(system_prefix) in self._cached_prefixes else []

    def _tokenize_message(self, role: str, text: str, max_tokens: int) -> list[str]:
        header = [_START_TOKEN, *self._tokenize(f"{role}\n")]
        footer = [_END_TOKEN, *self._tokenize("\n")]
        body = self._tokenize(text)
        max_body_tokens = max_tokens - len(header) - len(footer)
        # The important part is at the start of an instruction, and at the end of an utterance.
        truncated_body = body[:max_body_tokens] if role == "system" else body[-max_body_tokens:]
        return [*header, *truncated_body, *footer]

    def _tokenize(self, text: str) -> list[str]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).tokens)
