"""The price table, and token estimates for requests without reported usage. An unknown cost is None."""

import json
import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

import genai_prices
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from turntape.core.errors import TurntapeError
from turntape.core.events import Service
from turntape.core.messages import Message, Node, Usage
from turntape.core.settings import Settings

FREE_PROVIDERS = ("local", "ollama", "piper", "kokoro", "whisper", "moonshine")
_BUILT_IN_PRICES_PATH = Path(__file__).with_name("prices.toml")
_CHARACTERS_PER_TOKEN = 4
_OVERHEAD_TOKENS_PER_MESSAGE = 4
_FORMAT_HINT = 'Write each price as ["provider/model"], then a line such as per_minute = 0.0077.'

Dollars = Annotated[float | None, Field(ge=0, allow_inf_nan=False)]


class Price(BaseModel):
    """One entry of a price file, in US dollars."""

    model_config = ConfigDict(extra="forbid")

    per_minute: Dollars = None
    per_1k_characters: Dollars = None
    per_1m_input_tokens: Dollars = None
    per_1m_cached_tokens: Dollars = None
    per_1m_output_tokens: Dollars = None


_UNKNOWN_PRICE = Price()
_FREE_PRICE = Price(per_minute=0, per_1k_characters=0, per_1m_input_tokens=0, per_1m_output_tokens=0)


@dataclass(frozen=True)
class PriceTable:
    """The user's prices, which override the built-in ones and those that `genai_prices` publishes.

    If `error` is set, the user's file could not be read. Every cost is then unknown, because any
    built-in price may be one that the file overrides.
    """

    user_prices: Mapping[str, Price] = field(default_factory=dict)
    error: str | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Load the file that `TURNTAPE_PRICES` names. An invalid file sets `error` and does not raise."""
        try:
            return cls(_read_price_file(settings.prices)) if settings.prices else cls()
        except TurntapeError as error:
            return cls(error=str(error))

    def raise_for_error(self) -> None:
        """Raise `TurntapeError` if the user's file could not be read."""
        if self.error:
            raise TurntapeError(self.error)

    def calculate_stt_cost(self, service: Service, audio_s: float) -> float | None:
        rate = self._find_price(service.provider, service.model).per_minute
        return None if rate is None else rate * audio_s / 60

    def calculate_tts_cost(self, service: Service, character_count: int) -> float | None:
        rate = self._find_price(service.provider, service.model).per_1k_characters
        return None if rate is None else rate * character_count / 1000

    def calculate_llm_cost(
        self,
        provider: str,
        model: str | None,
        usage: Usage,
        requested_at: float | None = None,
        response_model: str | None = None,
    ) -> float | None:
        """Return the cost at the price that was valid at the Unix time `requested_at`.

        `model` can be an alias, such as an Azure deployment's name, so the published price of
        `response_model` is preferred. A price that the user lists for either name overrides a published one.
        """
        if self.error:
            return None
        names = [name for name in (model, response_model) if name] or [""]
        for name in names:
            if (cost := _calculate_listed_cost(self._find_price(provider, name), usage)) is not None:
                return cost
        for name in reversed(names):
            # A gateway prefixes the vendor's name. OpenRouter's own prices are listed with that prefix.
            for candidate in dict.fromkeys((name, name.removeprefix(f"{provider}/"))):
                if (cost := _calculate_published_cost(provider, candidate, usage, requested_at)) is not None:
                    return cost
        return None

    def _find_price(self, provider: str, model: str | None) -> Price:
        """Return the entry whose name is the longest prefix of `provider/model`."""
        if self.error:
            return _UNKNOWN_PRICE
        name = f"{provider}/{model or ''}".lower()
        for prices in (self.user_prices, _read_price_file(_BUILT_IN_PRICES_PATH)):
            if prefixes := [prefix for prefix in prices if name.startswith(prefix)]:
                return prices[max(prefixes, key=len)]
        return _FREE_PRICE if provider in FREE_PROVIDERS else _UNKNOWN_PRICE


BUILT_IN_PRICES = PriceTable()
UNKNOWN_PRICES = PriceTable(error="The settings are invalid, so TURNTAPE_PRICES could not be read.")


def _calculate_listed_cost(price: Price, usage: Usage) -> float | None:
    input_rate = price.per_1m_input_tokens
    output_rate = price.per_1m_output_tokens
    if input_rate is None or output_rate is None:
        return None
    cached_rate = input_rate if price.per_1m_cached_tokens is None else price.per_1m_cached_tokens
    return (
        (usage.input_tokens - usage.cached_tokens) * input_rate
        + usage.cached_tokens * cached_rate
        + usage.output_tokens * output_rate
    ) / 1e6


def _calculate_published_cost(
    provider: str, model: str, usage: Usage, requested_at: float | None
) -> float | None:
    try:
        token_counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
            input_audio_tokens=usage.input_audio_tokens,
            cache_audio_read_tokens=usage.cached_audio_tokens,
            output_audio_tokens=usage.output_audio_tokens,
        )
        timestamp = None if requested_at is None else datetime.fromtimestamp(requested_at, UTC)
        price = genai_prices.calc_price(
            token_counts, model, provider_id=provider, genai_request_timestamp=timestamp
        )
    except LookupError, ValueError:
        return None
    return float(price.total_price)


@cache
def _read_price_file(path: Path) -> dict[str, Price]:
    """Parse `path` once per process, so that an edit cannot change the prices of a running bot."""
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TurntapeError(f"Cannot read the prices in {path}: {error}. {_FORMAT_HINT}") from None
    return {name.strip().lower(): _parse_price(path, name, entry) for name, entry in entries.items()}


def _parse_price(path: Path, name: str, entry: object) -> Price:
    if "/" not in name or not isinstance(entry, dict):
        raise TurntapeError(f"{path}: {name!r} does not name a provider and a model. {_FORMAT_HINT}")
    try:
        price = Price.model_validate({key.lower(): value for key, value in entry.items()})
    except ValidationError as error:
        first_error = error.errors()[0]
        raise TurntapeError(
            f"{path}, {name}, {first_error['loc'][0]}: {first_error['msg']}. "
            f"A price is a plain number of dollars, named one of {', '.join(Price.model_fields)}."
        ) from None
    if (price.per_1m_input_tokens is None) != (price.per_1m_output_tokens is None):
        raise TurntapeError(f"{path}, {name}: give both per_1m_input_tokens and per_1m_output_tokens.")
    return price


def estimate_usage(
    context: Iterable[Node], reply: Node | None, tools: Sequence[Mapping[str, Any]] = ()
) -> Usage:
    """Estimate token counts from the text, for a request that ended before its provider reported usage."""
    context_tokens = sum(_estimate_tokens(node.message) + _OVERHEAD_TOKENS_PER_MESSAGE for node in context)
    tool_schema_tokens = len(json.dumps(tools)) // _CHARACTERS_PER_TOKEN
    return Usage(context_tokens + tool_schema_tokens, _estimate_tokens(reply.message) if reply else 0)


def _estimate_tokens(message: Message) -> int:
    character_count = len(message.text) + sum(len(json.dumps(call)) for call in message.tool_calls)
    return math.ceil(character_count / _CHARACTERS_PER_TOKEN)
