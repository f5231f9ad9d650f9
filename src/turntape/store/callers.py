"""Hashing of caller ids, and lookup of the stored ids that match a user's input."""

import hashlib
import re

from sqlalchemy import Connection, select, union

from turntape.core.errors import TurntapeError
from turntape.store.schema import conversation, memory

_CALLER_ID_COLUMNS = (memory.c.caller_id, conversation.c.caller_id)
_HASH_PATTERN = re.compile(r"[0-9a-f]{32}")
_HASH_PREFIX_PATTERN = re.compile(r"[0-9a-f]{6,32}")
_PHONE_NUMBER_PATTERN = re.compile(r"\+?[\d\s().-]{7,}")


def hash_caller_id(secret: str) -> str:
    """Return the hash that is stored instead of a browser's secret caller id."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:32]


def get_caller_id_variants(caller_id: str) -> set[str]:
    """Return the forms in which `caller_id` may be stored: verbatim, normalized, and their hashes."""
    variants = {caller_id, caller_id.strip()}
    if _PHONE_NUMBER_PATTERN.fullmatch(caller_id.strip()):
        variants.add(re.sub(r"[^\d+]", "", caller_id))
    return variants | {hash_caller_id(variant) for variant in variants}


def find_callers(connection: Connection, caller_id: str) -> list[str]:
    """Return the stored ids that match `caller_id`: an original id, its hash, or a prefix of the hash.

    Raises:
        TurntapeError: `caller_id` is a prefix of several hashes.
    """
    variants = get_caller_id_variants(caller_id)
    exact_query = union(*(select(column).where(column.in_(variants)) for column in _CALLER_ID_COLUMNS))
    matches = list(connection.scalars(exact_query))
    prefix = caller_id.strip().lower()
    if matches or not _HASH_PREFIX_PATTERN.fullmatch(prefix):
        return matches
    prefix_query = union(*(select(column).where(column.startswith(prefix)) for column in _CALLER_ID_COLUMNS))
    # Only hashes match by prefix: customer 123456 is not customer 1234567.
    matches = [match for match in connection.scalars(prefix_query) if _HASH_PATTERN.fullmatch(match)]
    if len(matches) > 1:
        raise TurntapeError(f"{len(matches)} caller ids start with {caller_id!r}. Give more of the id.")
    return matches
