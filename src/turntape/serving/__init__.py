"""The access policy and the socket handling that the call server, the dashboard and the proxy share."""

from turntape.serving.access_policy import (
    TOKEN_COOKIE,
    TOKEN_HEADER,
    AccessPolicy,
    HttpRejection,
    get_token_headers,
)
from turntape.serving.hosts import is_loopback
from turntape.serving.listener import bind_listener, build_local_url, get_listener_url
from turntape.serving.middleware import STRICT_CSP, AccessPolicyMiddleware
from turntape.serving.settings import ServingSettings

__all__ = [
    "STRICT_CSP",
    "TOKEN_COOKIE",
    "TOKEN_HEADER",
    "AccessPolicy",
    "AccessPolicyMiddleware",
    "HttpRejection",
    "ServingSettings",
    "bind_listener",
    "build_local_url",
    "get_listener_url",
    "get_token_headers",
    "is_loopback",
]
