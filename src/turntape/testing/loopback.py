"""Restricts WebRTC to 127.0.0.1. As a script, `loopback.py BOT [ARGUMENTS]` runs a bot that way."""

import runpy
import sys
from pathlib import Path


def loopback_only() -> None:
    """Make every later aiortc peer in this process offer only 127.0.0.1, and use no STUN or TURN server."""
    import aioice.ice
    import aiortc.rtcicetransport

    aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]
    aiortc.rtcicetransport.connection_kwargs = lambda servers: {}


if __name__ == "__main__":
    del sys.argv[0]
    is_module = sys.argv[0] == "-m"
    sys.path[0] = str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent)
    loopback_only()
    if is_module:
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
