"""OTLP exporters for HTTP and gRPC.

OpenTelemetry's own exporters are unsuitable. They add OTEL_EXPORTER_OTLP_HEADERS to every request, which
would send one back end's key to another, and they do not report whether a failure is retryable.
"""

import gzip
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from turntape.core.errors import TurntapeError
from turntape.tracing.endpoint import BackendConfigError, Endpoint, RequestRejectedError

_GRPC_EXPORT_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_GRPC_RETRYABLE_CODES = (
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "RESOURCE_EXHAUSTED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
)
# By default, gRPC waits up to two minutes before it reconnects to a server that was down.
_GRPC_CHANNEL_OPTIONS = [("grpc.max_reconnect_backoff_ms", 2000)]


class PartialRejectionError(RequestRejectedError):
    """The server accepted only some spans. OTLP forbids sending the request again."""


class HttpExporter:
    """Posts serialized export requests to `path` of an endpoint."""

    def __init__(self, endpoint: Endpoint, path: str = "", headers: Mapping[str, str] | None = None) -> None:
        self.endpoint = endpoint
        self._path = path
        self._headers = {"content-type": "application/x-protobuf", **(headers or {})}

    def initialize_client(self) -> object:
        """Create the client now, so that the first export is not slow."""
        return self.endpoint.client

    def export(self, request: bytes) -> None:
        headers = self._headers
        if self.endpoint.options.gzip:
            request = gzip.compress(request, compresslevel=1)
            headers = headers | {"content-encoding": "gzip"}
        response = self.endpoint.request("POST", self._path, headers, content=request)
        if "protobuf" in response.headers.get("content-type", ""):
            _check_partial_success(self.endpoint, response.content)


class GrpcExporter:
    """Sends serialized export requests over gRPC."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def initialize_client(self) -> object:
        """Create the channel now, so that the first export is not slow."""
        return self._export_method

    def export(self, request: bytes) -> None:
        import grpc

        endpoint = self.endpoint
        try:
            response = self._export_method(
                request, endpoint.options.timeout_s, tuple(endpoint.headers.items())
            )
        except grpc.RpcError as error:
            raise self._translate_error(error.code().name, error.details()) from None
        _check_partial_success(endpoint, response)

    @cached_property
    def _export_method(self) -> Any:
        import grpc

        url = urlsplit(self.endpoint.url)
        options = self.endpoint.options
        compression = grpc.Compression.Gzip if options.gzip else None
        if url.scheme == "http":
            channel = grpc.insecure_channel(url.netloc, _GRPC_CHANNEL_OPTIONS, compression)
        else:
            paths = (options.ca_file, options.key_file, options.certificate_file)
            contents = (Path(path).read_bytes() if path else None for path in paths)
            credentials = grpc.ssl_channel_credentials(*contents)
            channel = grpc.secure_channel(url.netloc, credentials, _GRPC_CHANNEL_OPTIONS, compression)
        return channel.unary_unary(_GRPC_EXPORT_METHOD)

    def _translate_error(self, code: str, details: str | None) -> TurntapeError:
        endpoint = self.endpoint
        if code in _GRPC_RETRYABLE_CODES:
            return endpoint.create_connection_error(f"{code}: {details}")
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            return endpoint.create_auth_error(code)
        if code == "UNIMPLEMENTED":
            return BackendConfigError(f"{endpoint.where} does not accept traces over gRPC. {endpoint.hint}")
        reason = endpoint.sanitize_text(f"{code}: {details}")
        return RequestRejectedError(f"{endpoint.where} rejected a request ({reason}).")


type Exporter = HttpExporter | GrpcExporter


def _check_partial_success(endpoint: Endpoint, response: bytes) -> None:
    with suppress(DecodeError):
        partial_success = ExportTraceServiceResponse.FromString(response).partial_success
        if partial_success.rejected_spans:
            reason = endpoint.sanitize_text(partial_success.error_message)
            raise PartialRejectionError(f"{endpoint.where} rejected some spans ({reason}).")
