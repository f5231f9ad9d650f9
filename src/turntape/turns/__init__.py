"""Pure functions that derive turns and costs from events."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turntape.turns.assembler import derive as derive


def __getattr__(name: str) -> Any:
    # Imported lazily: `genai_prices` is slow to import, and most commands need only the records.
    if name == "derive":
        from turntape.turns.assembler import derive

        return derive
    raise AttributeError(name)
