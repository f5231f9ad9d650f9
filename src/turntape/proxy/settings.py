"""The proxy's limits. Its upstreams are in `llm.routes`, which the clients share."""

from pydantic import Field

from turntape.core.settings import SettingsSection

MB = 1_000_000


class ProxySettings(SettingsSection):
    proxy_max_body_mb: float = Field(default=64, gt=0, le=900)  # Neither database accepts a 1 GB value.
    proxy_queue_mb: float = Field(default=256, gt=0, le=1e6)
    proxy_timeout_s: float = Field(default=3600, gt=0, le=1e6)

    @property
    def max_body_bytes(self) -> int:
        return int(self.proxy_max_body_mb * MB)
