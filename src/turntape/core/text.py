"""Sanitizes untrusted text for terminals, logs and the database."""

import re

# C0 and C1 controls except tab and newline, and lone surrogates, which cannot be encoded.
_CONTROLS = "\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff"
_BIDI_OVERRIDES = "\u202a-\u202e\u2066-\u2069"
_CONTROL_PATTERN = re.compile(f"[{_CONTROLS}]")
_CONTROL_OR_BIDI_PATTERN = re.compile(f"[{_CONTROLS}{_BIDI_OVERRIDES}]")


def remove_control_characters(text: str, replacement: str = "", *, include_bidi: bool = False) -> str:
    """Replace each control character of `text`, except tab and newline, with `replacement`.

    `include_bidi` also replaces the characters that override the text direction.
    """
    pattern = _CONTROL_OR_BIDI_PATTERN if include_bidi else _CONTROL_PATTERN
    return pattern.sub(replacement, text)


def replace_unprintable(text: str) -> str:
    """Replace each character that fails `str.isprintable`, including tab and newline, with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def collapse_whitespace(text: str) -> str:
    """Return `text` stripped and on one line, with one space between words."""
    return " ".join(text.split())
