"""Validates the base URLs in settings."""

import re
from collections.abc import Collection
from urllib.parse import urlsplit

_ASCII_HOST = re.compile(r"[\w:-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_FORBIDDEN_CHARACTER = re.compile(r"[\s?#@]")


def normalize_base_url(
    url: str, schemes: Collection[str] = ("http", "https"), *, strict: bool = True
) -> str | None:
    """Return `url` without a trailing slash, or None if it is not a valid base URL.

    A base URL has one of `schemes`, a host, and no credentials, query or fragment. `strict=False` also
    accepts an internationalized host name and "@" in the path, which not every HTTP client supports.
    """
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in schemes or not parts.hostname or port == 0:
        return None
    if parts.username is not None or parts.query or parts.fragment or " " in url:
        return None
    if strict and not _ASCII_HOST.fullmatch(parts.hostname):
        return None
    if strict and (_FORBIDDEN_CHARACTER.search(url) or not url.isprintable()):
        return None
    return parts.geturl().rstrip("/")
