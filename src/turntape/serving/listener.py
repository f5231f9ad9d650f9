"""Binds a server's listening socket, and builds its URL."""

import errno
import os
import socket

from turntape.core.errors import TurntapeError

_BACKLOG = 1024
_MAX_PORT = 65535
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def bind_listener(host: str, port: int, option: str = "--port") -> socket.socket:
    """Return a listening socket. Port 0 selects a free port. Error messages name the flag `option`."""
    if not 0 <= port <= _MAX_PORT:
        raise TurntapeError(f"There is no port {port}. Choose one from 1 to {_MAX_PORT}.")
    try:
        return _create_listener(host, port)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise TurntapeError(
                f"Port {port} is in use. Stop the program that has it, or choose another with {option}."
            ) from None
        raise TurntapeError(
            f"Cannot listen on {host}, port {port} ({error}). Check --host and {option}."
        ) from None


def _create_listener(host: str, port: int) -> socket.socket:
    # min() prefers IPv4 if the name resolves to both families.
    family, socket_type, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    # asyncio sets TCP_NODELAY only on a socket whose protocol is explicit.
    listener = socket.socket(family, socket_type, protocol or socket.IPPROTO_TCP)
    try:
        if os.name == "posix":  # On Windows this option would let two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


def build_local_url(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a server that is bound to `host`."""
    host = _LOOPBACK_BY_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def get_listener_url(listener: socket.socket) -> str:
    """Return the URL at which this machine reaches `listener`."""
    return build_local_url(*listener.getsockname()[:2])
