"""Generates identifiers."""

import secrets
import time


def create_session_id() -> str:
    """Return a unique session id, `<Unix time>-<12 hex digits>`, which sorts by creation time."""
    return f"{int(time.time())}-{secrets.token_hex(6)}"
