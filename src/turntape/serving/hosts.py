"""Parses and classifies host names."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_host_name(authority: str) -> str:
    """Return the name in `name[:port]`, or "" if `authority` has any other form."""
    with suppress(ValueError):
        parts = urlsplit(f"//{authority}")
        if parts.netloc == authority and parts.username is None and parts.port != 0:
            return parts.hostname or ""
    return ""
