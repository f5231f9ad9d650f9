"""Creates the trace back ends that the settings configure."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import urlsplit

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings, get_secret_values
from turntape.sinks.otel.audio import AudioDestination
from turntape.sinks.otel.coval import CovalDestination
from turntape.sinks.otel.destinations import Destination, SpanDestination
from turntape.sinks.otel.scores import ScoreDestination
from turntape.tracing import attributes, langfuse
from turntape.tracing.encoding import Encoder
from turntape.tracing.endpoint import Endpoint
from turntape.tracing.exporters import Exporter, GrpcExporter, HttpExporter
from turntape.tracing.settings import (
    ConnectionOptions,
    TraceSettings,
    get_otlp_name,
    get_otlp_value,
    parse_headers,
    parse_key_values,
    parse_otlp_headers,
    parse_otlp_options,
    parse_url,
    require_credential,
)

_TRACES_PATH = "/v1/traces"
_GRPC_PORT = 4317
_HTTP_PORT = 4318
_COVAL_TIMEOUT_S = 30  # Coval's recommendation.
_DATADOG_MAX_AGE_S = 24 * 3600
_WANDB_CLOUD_URL = "https://api.wandb.ai"


@dataclass(frozen=True)
class Backend:
    """A trace back end. Its first destination receives the spans."""

    name: str
    exporter: Exporter
    destinations: tuple[Destination, ...]
    # Raises if the back end rejects the key, and stores nothing. May return the project's name.
    check: Callable[[], object]
    max_age_s: float | None = None  # The back end rejects older spans.

    @property
    def min_call_started_at(self) -> float:
        """The earliest start time of a call that the back end accepts."""
        return time.time() - self.max_age_s if self.max_age_s else 0.0


class BackendFactory:
    """Creates each back end from its own variables only, without network access."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._variables = settings.variables
        self._trace_settings = settings.get_section(TraceSettings)
        self._secrets = get_secret_values()

    def create_configured(self) -> list[Backend]:
        """Create the back ends that live calls are sent to.

        Only Langfuse is enabled by its keys alone: a Datadog or W&B key is often set for another purpose.
        """
        if self._trace_settings.disabled_reason:
            return []
        names = dict.fromkeys(_validate_backend_name(name) for name in self._trace_settings.traces)
        projects = langfuse.get_projects(self._settings)
        if "langfuse" in names:
            self._require_langfuse_projects()
        has_endpoint = bool(get_otlp_value(self._variables, "ENDPOINT"))
        has_exporter = self._variables.get("OTEL_TRACES_EXPORTER", "").lower() != "none"
        has_other_backend = bool(names) or "LANGFUSE_PUBLIC_KEY" in self._variables
        if self._trace_settings.enable_tracing and has_exporter and (has_endpoint or not has_other_backend):
            names["otlp"] = None
        if langfuse.get_url_from_otlp_endpoint(self._variables):
            names.pop("otlp", None)
        names.pop("langfuse", None)
        langfuse_backends = map(self._create_langfuse, langfuse.BACKEND_NAMES, projects, strict=False)
        return [*langfuse_backends, *map(self.create_backend, names)]

    def create_backend(self, name: str) -> Backend:
        """Create the back end `name`, even if tracing is disabled."""
        name = _validate_backend_name(name)
        if name == "langfuse" or (name == "otlp" and langfuse.get_url_from_otlp_endpoint(self._variables)):
            projects = self._require_langfuse_projects()
            index = len(projects) - 1 if name == "otlp" else 0
            return self._create_langfuse(langfuse.BACKEND_NAMES[index], projects[index])
        return _CREATE_METHODS[name](self)

    def _require_langfuse_projects(self) -> list[langfuse.LangfuseProject]:
        projects = langfuse.get_projects(self._settings, include_disabled=True)
        if not projects:
            raise TurntapeError(
                "Langfuse needs LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY. Add them to .env."
            )
        return projects

    def _create_langfuse(self, name: str, project: langfuse.LangfuseProject) -> Backend:
        # Without this header, a trace can take ten minutes to appear.
        exporter = HttpExporter(project.endpoint, langfuse.OTLP_PATH, {"x-langfuse-ingestion-version": "4"})
        spans = SpanDestination(name, self._create_encoder(attributes.map_to_langfuse), exporter)
        destinations = [spans, ScoreDestination(f"{name}-scores", project)]
        if self._trace_settings.trace_audio:
            destinations.append(AudioDestination(project, spans))
        return Backend(name, exporter, tuple(destinations), project.fetch_name)

    def _create_coval(self) -> Backend:
        if not self._trace_settings.trace_text:
            raise TurntapeError(
                "Coval requires the transcript, but TURNTAPE_TRACE_TEXT is false. "
                "Remove that setting, or remove coval from TURNTAPE_TRACES."
            )
        url = self._get_url("COVAL_BASE_URL", "https://api.coval.dev").removesuffix("/v1")
        headers = {"x-api-key": require_credential(self._variables, "COVAL_API_KEY", "Coval")}
        hint = "Check COVAL_API_KEY, its scopes, and COVAL_AGENT_ID."
        options = ConnectionOptions(timeout_s=_COVAL_TIMEOUT_S)
        endpoint = Endpoint("Coval", url, headers, hint, options, self._secrets)
        encoder = self._create_encoder(attributes.map_to_coval)
        destination = CovalDestination(encoder, endpoint, self._variables.get("COVAL_AGENT_ID"))
        check = partial(endpoint.request, "GET", "/v1/conversations", params={"page_size": 1})
        return Backend("coval", HttpExporter(endpoint), (destination,), check)

    def _create_datadog(self) -> Backend:
        site = self._variables.get("DD_SITE", "datadoghq.com").lower()
        domain = site.removeprefix("https://").removeprefix("app.")
        url = self._get_url("TURNTAPE_DATADOG_URL", parse_url("DD_SITE", f"https://otlp.{domain}"))
        headers = {
            "dd-api-key": require_credential(self._variables, "DD_API_KEY", "Datadog"),
            "dd-otlp-source": "llmobs",
        }
        hint = "Check DD_API_KEY, and that DD_SITE is the site that issued it."
        app_name = self._variables.get("DD_LLMOBS_ML_APP") or self._variables.get("DD_SERVICE")
        resource = {"service.name": app_name} if app_name else {}
        encoder = self._create_encoder(attributes.map_to_datadog, resource)
        exporter = HttpExporter(Endpoint("Datadog", url, headers, hint, secrets=self._secrets), _TRACES_PATH)
        return replace(_create_span_backend("datadog", encoder, exporter), max_age_s=_DATADOG_MAX_AGE_S)

    def _create_freeplay(self) -> Backend:
        url = self._get_url("FREEPLAY_API_URL", "https://api.freeplay.ai/api")
        headers = {
            "authorization": f"Bearer {require_credential(self._variables, 'FREEPLAY_API_KEY', 'Freeplay')}",
            "x-freeplay-project-id": require_credential(self._variables, "FREEPLAY_PROJECT_ID", "Freeplay"),
        }
        hint = "Check FREEPLAY_API_KEY, FREEPLAY_PROJECT_ID and FREEPLAY_API_URL."
        endpoint = Endpoint("Freeplay", url, headers, hint, secrets=self._secrets)
        encoder = self._create_encoder(attributes.map_to_freeplay)
        return _create_span_backend("freeplay", encoder, HttpExporter(endpoint, "/v0/otel/v1/traces"))

    def _create_weave(self) -> Backend:
        base_url = self._get_url("WANDB_BASE_URL", _WANDB_CLOUD_URL)
        default_url = "https://trace.wandb.ai" if base_url == _WANDB_CLOUD_URL else f"{base_url}/traces"
        headers = {"wandb-api-key": require_credential(self._variables, "WANDB_API_KEY", "Weave")}
        url = self._get_url("WF_TRACE_SERVER_URL", default_url)
        hint = "Check WANDB_API_KEY, WANDB_ENTITY and WANDB_PROJECT."
        endpoint = Endpoint("Weave", url, headers, hint, secrets=self._secrets)
        resource = {
            "wandb.entity": require_credential(self._variables, "WANDB_ENTITY", "Weave"),
            "wandb.project": self._variables.get("WANDB_PROJECT", "turntape"),
        }
        encoder = self._create_encoder(attributes.map_to_weave, resource)
        return _create_span_backend("weave", encoder, HttpExporter(endpoint, "/otel/v1/traces"))

    def _create_phoenix(self) -> Backend:
        variables = self._variables
        url = self._get_url("PHOENIX_COLLECTOR_ENDPOINT", "http://localhost:6006").removesuffix(_TRACES_PATH)
        headers = parse_headers(variables, "PHOENIX_CLIENT_HEADERS")
        if "PHOENIX_API_KEY" in variables:
            headers["authorization"] = f"Bearer {require_credential(variables, 'PHOENIX_API_KEY', 'Phoenix')}"
        hint = "Check PHOENIX_COLLECTOR_ENDPOINT and PHOENIX_API_KEY."
        endpoint = Endpoint("Phoenix", url, headers, hint, secrets=self._secrets)
        project_name = variables.get("PHOENIX_PROJECT") or variables.get("PHOENIX_PROJECT_NAME", "turntape")
        encoder = self._create_encoder(
            attributes.map_to_openinference, {"openinference.project.name": project_name}
        )
        is_grpc = urlsplit(url).port == _GRPC_PORT
        exporter = GrpcExporter(endpoint) if is_grpc else HttpExporter(endpoint, _TRACES_PATH)
        return _create_span_backend("phoenix", encoder, exporter)

    def _create_otlp(self) -> Backend:
        get_name = partial(get_otlp_name, self._variables)
        is_grpc = self._is_otlp_grpc()
        endpoint = Endpoint(
            "OTLP over gRPC" if is_grpc else "OTLP",
            self._get_otlp_grpc_url() if is_grpc else self._get_otlp_http_url(),
            parse_otlp_headers(self._variables),
            f"Check {get_name('ENDPOINT')}, {get_name('PROTOCOL')} and {get_name('HEADERS')}.",
            parse_otlp_options(self._variables),
            self._secrets,
        )
        exporter = GrpcExporter(endpoint) if is_grpc else HttpExporter(endpoint)
        return _create_span_backend("otlp", self._create_encoder(attributes.map_to_gen_ai), exporter)

    def _is_otlp_grpc(self) -> bool:
        has_grpc_port = get_otlp_value(self._variables, "ENDPOINT").rstrip("/").endswith(f":{_GRPC_PORT}")
        default_protocol = "grpc" if has_grpc_port else "http/protobuf"
        protocol = get_otlp_value(self._variables, "PROTOCOL", default_protocol).lower()
        if protocol not in ("grpc", "http/protobuf"):
            raise TurntapeError(f"{get_otlp_name(self._variables, 'PROTOCOL')}: use http/protobuf or grpc.")
        return protocol == "grpc"

    def _get_otlp_grpc_url(self) -> str:
        url = get_otlp_value(self._variables, "ENDPOINT", f"http://localhost:{_GRPC_PORT}")
        if "://" not in url:
            is_insecure = get_otlp_value(self._variables, "INSECURE").lower() == "true"
            url = f"http://{url}" if is_insecure else f"https://{url}"
        return parse_url(get_otlp_name(self._variables, "ENDPOINT"), url)

    def _get_otlp_http_url(self) -> str:
        variable_name = get_otlp_name(self._variables, "ENDPOINT")
        url = self._get_url(variable_name, f"http://localhost:{_HTTP_PORT}")
        has_path = "TRACES" in variable_name or url.endswith(_TRACES_PATH)
        return url if has_path else url + _TRACES_PATH

    def _get_url(self, variable_name: str, default: str) -> str:
        return parse_url(variable_name, self._variables.get(variable_name, default))

    def _create_encoder(
        self, map_attributes: attributes.AttributeMapper, backend_resource: Mapping[str, str] | None = None
    ) -> Encoder:
        resource = {"service.name": "turntape"} | parse_key_values(
            self._variables, "OTEL_RESOURCE_ATTRIBUTES"
        )
        if "OTEL_SERVICE_NAME" in self._variables:
            resource["service.name"] = self._variables["OTEL_SERVICE_NAME"]
        resource.update(backend_resource or {})
        return Encoder(map_attributes, resource, self._trace_settings.trace_text, self._secrets)


_CREATE_METHODS = {
    "coval": BackendFactory._create_coval,
    "datadog": BackendFactory._create_datadog,
    "freeplay": BackendFactory._create_freeplay,
    "weave": BackendFactory._create_weave,
    "phoenix": BackendFactory._create_phoenix,
    "otlp": BackendFactory._create_otlp,
}
BACKEND_NAMES = ("langfuse", *_CREATE_METHODS)


def _validate_backend_name(name: str) -> str:
    if name.lower() not in BACKEND_NAMES:
        raise TurntapeError(f"{name!r} is not a trace back end. Choose from {', '.join(BACKEND_NAMES)}.")
    return name.lower()


def _create_span_backend(name: str, encoder: Encoder, exporter: Exporter) -> Backend:
    """Create a back end that receives only spans."""
    destination = SpanDestination(name, encoder, exporter)
    return Backend(name, exporter, (destination,), lambda: exporter.export(encoder.encode_empty_request()))
