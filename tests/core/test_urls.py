import pytest

from turntape.core.urls import normalize_base_url


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "url",
    ["host", "ftp://host", "http://", "http://h:0", "http://h:x", "http://u:p@h", "http://h?a", "http://h#a"],
)
def test_invalid_url_is_rejected(url, strict):
    assert normalize_base_url(url, strict=strict) is None


@pytest.mark.parametrize("url", ["http://host/@model", "http://b\u00fccher.example"])
def test_strict_mode_rejects_unportable_url(url):
    assert normalize_base_url(url) is None
    assert normalize_base_url(url, strict=False) == url


def test_trailing_slash_is_removed():
    assert normalize_base_url("wss://[::1]:80/v1/", ("ws", "wss")) == "wss://[::1]:80/v1"
