import pytest

from turntape.bot.transports import ice

LAN_ADDRESS = "192.0.2.7"


def create_offer(*hosts):
    candidates = "".join(f"a=candidate:1 1 udp 1 {host} 5000 typ host\r\n" for host in hosts)
    return f"m=audio 9 UDP/TLS/RTP/SAVPF 111\r\n{candidates}a=end-of-candidates\r\n"


@pytest.mark.parametrize(
    ("caller", "candidates", "interface_addresses", "expected"),
    [
        ("127.0.0.1", [LAN_ADDRESS], [LAN_ADDRESS], [LAN_ADDRESS, "127.0.0.1"]),
        ("127.0.0.1", ["a1b2.local"], [LAN_ADDRESS], [LAN_ADDRESS, "127.0.0.1"]),
        ("127.0.0.1", [LAN_ADDRESS, "127.0.0.1"], [LAN_ADDRESS], ["127.0.0.1"]),
        ("127.0.0.1", [], [], ["127.0.0.1"]),
        ("192.0.2.9", ["192.0.2.9", "127.0.0.1"], [LAN_ADDRESS], [LAN_ADDRESS]),
    ],
)
def test_host_addresses_are_reachable_by_caller(
    monkeypatch, caller, candidates, interface_addresses, expected
):
    monkeypatch.setattr(ice, "_get_interface_addresses", lambda *_: interface_addresses)
    assert ice.select_host_addresses(create_offer(*candidates), caller) == expected


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [(["127.0.0.1"], ["127.0.0.1"]), ([LAN_ADDRESS, "127.0.0.1"], [LAN_ADDRESS, "127.0.0.1"])],
)
def test_mdns_and_unreachable_candidates_are_removed(addresses, expected):
    sdp = ice.remove_unusable_candidates(create_offer(LAN_ADDRESS, "a1b2.local", "127.0.0.1"), addresses)
    assert sdp == create_offer(*expected).removesuffix("a=end-of-candidates\r\n")
