"""Selects the host addresses for a call's ICE candidates.

aioice offers every address except loopback. A machine with no network has only loopback, but Firefox, and any
browser on Windows, cannot reach loopback from its own candidate address. So a local caller is offered both,
or only loopback if its offer has a loopback candidate.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import aioice.ice

from turntape.serving import is_loopback

LOOPBACK = "127.0.0.1"
_CANDIDATE_LINE = re.compile(r"^a=(candidate:.*)\n?", re.MULTILINE)
_selected_addresses: ContextVar[Sequence[str] | None] = ContextVar("ice_addresses", default=None)
_get_interface_addresses = aioice.ice.get_host_addresses


def _get_host_addresses(use_ipv4: bool, use_ipv6: bool) -> list[str]:
    addresses = _selected_addresses.get()
    return _get_interface_addresses(use_ipv4, use_ipv6) if addresses is None else list(addresses)


@contextmanager
def use_host_addresses(addresses: Sequence[str]) -> Iterator[None]:
    """Make peer connections that gather candidates within this context use `addresses`."""
    aioice.ice.get_host_addresses = _get_host_addresses  # aiortc has no option for it.
    token = _selected_addresses.set(addresses)
    try:
        yield
    finally:
        _selected_addresses.reset(token)


def parse_candidates(sdp: str) -> list[str]:
    return _CANDIDATE_LINE.findall(sdp)


def _is_on_loopback(candidate: str) -> bool:
    return any(map(is_loopback, candidate.split()[4:5]))


def select_host_addresses(sdp: str, caller_host: str) -> list[str]:
    if not is_loopback(caller_host):
        return _get_interface_addresses(True, True) or [LOOPBACK]
    if any(map(_is_on_loopback, parse_candidates(sdp))):
        return [LOOPBACK]
    return [*_get_interface_addresses(True, True), LOOPBACK]


def is_usable_candidate(candidate: str, addresses: Sequence[str]) -> bool:
    """Return False for a remote `candidate` that `addresses` cannot reach, or that has an mDNS name.

    A `.local` name can take a second to resolve, and the caller's connectivity checks reveal its address.
    """
    if all(map(is_loopback, addresses)):
        return _is_on_loopback(candidate)
    return ".local " not in candidate


def remove_unusable_candidates(sdp: str, addresses: Sequence[str]) -> str:
    sdp = _CANDIDATE_LINE.sub(lambda line: line[0] if is_usable_candidate(line[1], addresses) else "", sdp)
    # After end-of-candidates, aioice would fail before the caller's connectivity checks arrive.
    return re.sub(r"a=end-of-candidates\r?\n", "", sdp)
