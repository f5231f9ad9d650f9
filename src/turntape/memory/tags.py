"""Extracts the model's `[MEMORY: ...]` tags from a streamed reply."""

import re
from dataclasses import dataclass

_TAG_PREFIX = "memory:"
_MAX_OPENING_LENGTH = 16  # "[ Memory :" plus a margin.
_REPLACES_SEPARATOR = re.compile(r"\s*\|\s*replaces\s*:?\s*", re.I)


@dataclass(frozen=True, slots=True)
class TagOpened:
    """Marks the position where a tag starts."""


@dataclass(frozen=True, slots=True)
class Tag:
    """A fact, and the texts of the facts that it replaces."""

    text: str
    replaces: tuple[str, ...] = ()


class TagSplitter:
    """Splits one reply into speech and tags. It buffers text only from a "[" that may start a tag."""

    def __init__(self) -> None:
        self._opening = ""
        self._body: list[str] = []
        self._depth = 0
        self._opening_bracket_count = 0

    def feed(self, text: str) -> list[str | TagOpened | Tag]:
        """Consume the next chunk, and return the speech and tags that it completes."""
        pieces: list[str | TagOpened | Tag] = []
        speech: list[str] = []
        for character in text:
            if self._depth:
                if character == "[":
                    self._depth += 1
                elif character == "]":
                    self._depth -= 1
                if self._depth >= self._opening_bracket_count:
                    self._body.append(character)
                if self._depth:
                    continue
                fact, *replaces = _REPLACES_SEPARATOR.split("".join(self._body))
                pieces.append(Tag(_strip_quotes(fact), tuple(map(_strip_quotes, replaces))))
                self._body = []
            elif self._opening or character == "[":
                speech.append(self._scan_opening(character))
                if self._depth:
                    pieces += ["".join(speech), TagOpened()]
                    speech = []
            else:
                speech.append(character)
        return [piece for piece in (*pieces, "".join(speech)) if piece]

    def _scan_opening(self, character: str) -> str:
        """Buffer a character of a possible tag opening. Return the buffer if it is not one."""
        opening = self._opening + character
        letters = re.sub(r"[\s*]", "", opening.lstrip("[")).lower()
        if letters == _TAG_PREFIX:
            self._opening = ""
            self._opening_bracket_count = opening.count("[")
            self._depth = self._opening_bracket_count
            return ""
        if _TAG_PREFIX.startswith(letters) and len(opening) <= _MAX_OPENING_LENGTH:
            self._opening = opening
            return ""
        self._opening = "[" if character == "[" else ""
        return opening.removesuffix("[")


def extract_tags(reply: str) -> list[Tag]:
    """Return the closed tags. An unclosed tag may hold a truncated fact."""
    return [piece for piece in TagSplitter().feed(reply) if isinstance(piece, Tag)]


def _strip_quotes(text: str) -> str:
    return text.strip('"* \n')
