"""The `/health` response, by which one dashboard process recognizes another that serves the same store."""

import hashlib
import http.client
import json
import os
from contextlib import closing
from urllib.parse import urlsplit

from turntape.store import Store

PROBE_TIMEOUT_S = 5
_SERVICE_NAME = "turntape-dashboard"
_MAX_RESPONSE_BYTES = 1000


def get_health(store: Store) -> dict[str, str]:
    """Return the body of `/health`. That route needs no token, so it identifies the store by a hash."""
    digest = hashlib.sha256(os.fsencode(f"{store.location}\n{store.data_dir.resolve()}")).hexdigest()
    return {"service": _SERVICE_NAME, "store": digest[:16]}


def is_serving(url: str, store: Store) -> bool:
    """Return whether a dashboard for `store` responds at `url`."""
    try:
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PROBE_TIMEOUT_S)) as connection:
            connection.request("GET", "/health")
            body = connection.getresponse().read(_MAX_RESPONSE_BYTES)
            return bool(json.loads(body) == get_health(store))
    except OSError, OverflowError, ValueError, http.client.HTTPException:
        return False
