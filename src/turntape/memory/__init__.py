"""Facts about each caller: their extraction, their storage and their format in the prompt."""

from turntape.memory.records import (
    Caller,
    Fact,
    FactNotFoundError,
    add,
    callers,
    delete,
    delete_all,
    edit,
    facts,
)
from turntape.memory.sink import MemorySink

__all__ = [
    "Caller",
    "Fact",
    "FactNotFoundError",
    "MemorySink",
    "add",
    "callers",
    "delete",
    "delete_all",
    "edit",
    "facts",
]
