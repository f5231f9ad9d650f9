"""Langfuse's settings and REST API: scores, media, links and deletion. Spans are sent by `sinks.otel`."""

import base64
import hashlib
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import batched
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx2

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings, get_secret_values
from turntape.tracing.endpoint import Endpoint, RequestRejectedError, send_with_retry
from turntape.tracing.settings import (
    ConnectionOptions,
    TraceSettings,
    Variables,
    get_otlp_name,
    get_otlp_value,
    parse_otlp_headers,
    parse_otlp_options,
    parse_url,
    require_credential,
)

EU_CLOUD_URL = "https://cloud.langfuse.com"
OTLP_PATH = "/api/public/otel/v1/traces"
# The back end names of the first and the second project that `get_projects` returns.
BACKEND_NAMES = ("langfuse", "otlp")
# With comments of the maximum length, a request stays under Langfuse's limit of 1 MB for scores.
MAX_SCORES_PER_REQUEST = 100
MAX_DELETIONS_PER_REQUEST = 50  # Langfuse's recommended maximum.
_MAX_COMMENT_LENGTH = 1000
_MAX_ENVIRONMENT_LENGTH = 40
_OTLP_URL_PATTERN = re.compile(r"(.+)/api/public/otel(/v1/traces)?/*")
_KEY_VARIABLES = ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY")
_REGION_HINT = (
    f"Keys work only in their own region: {EU_CLOUD_URL} is the EU, https://us.cloud.langfuse.com the US."
)


@dataclass(frozen=True, kw_only=True)
class Score:
    """A score of a trace or, without `trace_id`, of a call. One with the same name and time replaces it."""

    name: str
    value: float | bool
    session_id: str
    at: float
    trace_id: str | None = None
    comment: str | None = None
    environment: str | None = None

    def to_json(self) -> dict[str, Any]:
        target = {"traceId": self.trace_id} if self.trace_id else {"sessionId": self.session_id}
        body = {
            "id": get_score_id(self.trace_id or self.session_id, self.name),
            "name": self.name,
            "value": float(self.value),
            "dataType": "BOOLEAN" if isinstance(self.value, bool) else "NUMERIC",
            "timestamp": format_timestamp(self.at),
            "comment": self.comment and self.comment[:_MAX_COMMENT_LENGTH],
            "environment": normalize_environment(self.environment),
        }
        return target | {name: value for name, value in body.items() if value is not None}


def get_score_id(target_id: str, name: str) -> str:
    """Derive a score's id from its trace or session id and its name, so it can be replaced or deleted."""
    return hashlib.sha256(f"{target_id}/{name}".encode()).hexdigest()[:32]


class LangfuseProject:
    """The REST client of one project. Only the deletion methods retry."""

    def __init__(
        self, url: str, headers: Mapping[str, str], hint: str, options: ConnectionOptions | None = None
    ) -> None:
        self.url = url
        self.endpoint = Endpoint(
            "Langfuse", url, headers, f"{hint} {_REGION_HINT}", options, get_secret_values()
        )
        self._supports_score_lists = True

    def fetch_name(self) -> str | None:
        projects = self.endpoint.request_json("GET", "/api/public/projects").get("data")
        return self.endpoint.sanitize_text(str(projects[0].get("name"))) if projects else None

    def post_scores(self, scores: Sequence[Score]) -> None:
        """Send up to `MAX_SCORES_PER_REQUEST` scores in one request."""
        bodies = [score.to_json() for score in scores]
        if self._supports_score_lists:
            try:
                response = self.endpoint.request_json("POST", "/api/public/scores", json=bodies)
            except RequestRejectedError:
                response = self._post_score_events(bodies)
                self._supports_score_lists = False
        else:
            response = self._post_score_events(bodies)
        if errors := response.get("errors"):
            reason = self.endpoint.sanitize_text(str(errors[0].get("message")))
            raise RequestRejectedError(f"{self.endpoint.where} rejected some scores ({reason}).")

    def upload_wav(self, wav: bytes, trace_id: str, span_id: str) -> str:
        """Upload audio. Return the media token, which Langfuse renders as a player in the span's output."""
        digest = hashlib.sha256(wav).digest()
        checksum = base64.b64encode(digest).decode()
        body = {
            "traceId": trace_id,
            "observationId": span_id,
            "field": "output",
            "contentType": "audio/wav",
            "contentLength": len(wav),
            "sha256Hash": checksum,
        }
        response = self.endpoint.request_json("POST", "/api/public/media", json=body)
        media_id = response.get("mediaId", base64.urlsafe_b64encode(digest).decode()[:22])
        if upload_url := response.get("uploadUrl"):
            status = self._put_media(upload_url, wav, checksum)
            confirmation = {"uploadedAt": format_timestamp(time.time()), "uploadHttpStatus": status}
            self.endpoint.request("PATCH", f"/api/public/media/{quote(media_id, safe='')}", json=confirmation)
        return f"@@@langfuseMedia:type=audio/wav|id={media_id}|source=bytes@@@"

    def delete_traces(self, trace_ids: Sequence[str]) -> tuple[list[str], str | None]:
        """Request the deletion of traces. Return the ids that remain, and the error that stopped it."""
        deleted_count = 0
        for batch in batched(trace_ids, MAX_DELETIONS_PER_REQUEST, strict=False):
            body = {"traceIds": batch}
            try:
                send_with_retry(partial(self.endpoint.request, "DELETE", "/api/public/traces", json=body))
            except TurntapeError as error:
                return list(trace_ids[deleted_count:]), str(error)
            deleted_count += len(batch)
        return [], None

    def delete_score(self, score_id: str) -> None:
        send_with_retry(partial(self.endpoint.request, "DELETE", f"/api/public/scores/{score_id}"))

    def _post_score_events(self, bodies: list[dict[str, Any]]) -> dict[str, Any]:
        """Use the ingestion API, the only way to send several scores to an older self-hosted server."""
        events = [
            {"id": str(uuid4()), "type": "score-create", "timestamp": body["timestamp"], "body": body}
            for body in bodies
        ]
        return self.endpoint.request_json("POST", "/api/public/ingestion", json={"batch": events})

    def _put_media(self, url: str, wav: bytes, checksum: str) -> int:
        """Upload to a presigned URL of a storage service, which must not receive the project's keys."""
        headers = {"content-type": "audio/wav"}
        if "storage.googleapis.com" not in url:
            headers |= {"x-amz-checksum-sha256": checksum, "x-ms-blob-type": "BlockBlob"}
        try:
            response = self.endpoint.client.put(url, content=wav, headers=headers)
        except httpx2.RequestError as error:
            raise self.endpoint.create_connection_error(
                f"its media storage: {type(error).__name__}"
            ) from None
        if not response.is_success:
            raise self.endpoint.create_connection_error(f"its media storage: HTTP {response.status_code}")
        return response.status_code


def get_projects(settings: Settings, *, include_disabled: bool = False) -> list[LangfuseProject]:
    """Return the projects that Langfuse's variables, OpenTelemetry's variables, or both configure.

    The list is empty if tracing is disabled, unless `include_disabled` is set.
    """
    variables = settings.variables
    trace_settings = settings.get_section(TraceSettings)
    is_langfuse_disabled = variables.get("LANGFUSE_TRACING_ENABLED", "").lower() == "false"
    if (trace_settings.disabled_reason or is_langfuse_disabled) and not include_disabled:
        return []
    if include_disabled and get_url_from_otlp_endpoint(variables):
        is_otlp_enabled = "authorization" in parse_otlp_headers(variables)
    else:
        is_otlp_enabled = bool(trace_settings.enable_tracing) or "otlp" in map(
            str.lower, trace_settings.traces
        )
    return _create_projects(settings, is_otlp_enabled=is_otlp_enabled)


def _create_projects(settings: Settings, *, is_otlp_enabled: bool) -> list[LangfuseProject]:
    variables = settings.variables
    authorization = _build_authorization(variables)
    otlp_url = get_url_from_otlp_endpoint(variables) if authorization or is_otlp_enabled else None
    otlp_headers = parse_otlp_headers(variables) if otlp_url else {}
    has_same_keys = authorization is not None and otlp_headers.get("authorization") in (None, authorization)
    projects = []

    if authorization:
        url_name = next((name for name in ("LANGFUSE_BASE_URL", "LANGFUSE_HOST") if name in variables), None)
        if url_name:
            url = _remove_otlp_path(parse_url(url_name, variables[url_name]))
        elif otlp_url and has_same_keys:
            url = otlp_url
        else:
            url = EU_CLOUD_URL
        headers = {"authorization": authorization}
        options = None
        if url == otlp_url:
            headers = otlp_headers | headers
            options = parse_otlp_options(variables)
        hint = f"Check {', '.join(_KEY_VARIABLES)} and {url_name or 'LANGFUSE_BASE_URL'}."
        projects.append(LangfuseProject(url, headers, hint, options))

    is_separate_project = not has_same_keys and all(project.url != otlp_url for project in projects)
    if otlp_url and is_otlp_enabled and is_separate_project:
        if "authorization" not in otlp_headers:
            raise TurntapeError(f"Langfuse at {otlp_url} needs keys. Set {' and '.join(_KEY_VARIABLES)}.")
        hint = f"Check {get_otlp_name(variables, 'HEADERS')} and {get_otlp_name(variables, 'ENDPOINT')}."
        projects.append(LangfuseProject(otlp_url, otlp_headers, hint, parse_otlp_options(variables)))
    return projects


def get_url_from_otlp_endpoint(variables: Variables) -> str | None:
    """Return Langfuse's base URL if the OTLP endpoint is that of a Langfuse server."""
    match = _OTLP_URL_PATTERN.fullmatch(get_otlp_value(variables, "ENDPOINT"))
    return parse_url(get_otlp_name(variables, "ENDPOINT"), match[1]) if match else None


def _remove_otlp_path(url: str) -> str:
    match = _OTLP_URL_PATTERN.fullmatch(url)
    return match[1] if match else url


def _build_authorization(variables: Variables) -> str | None:
    if not any(name in variables for name in _KEY_VARIABLES):
        return None
    public_key, secret_key = (require_credential(variables, name, "Langfuse") for name in _KEY_VARIABLES)
    if public_key.startswith("sk-") and secret_key.startswith("pk-"):
        raise TurntapeError(f"{' and '.join(_KEY_VARIABLES)} are swapped: the public key begins with pk-.")
    return "Basic " + base64.b64encode(f"{public_key}:{secret_key}".encode()).decode()


def get_trace_url(settings: Settings, trace_id: str) -> str | None:
    """Return a URL that Langfuse redirects to the trace's page, or None if Langfuse is not in use."""
    try:
        projects = get_projects(settings)
    except TurntapeError:
        return None
    return f"{projects[0].url}/trace/{quote(trace_id, safe='')}" if projects else None


def send_scores(settings: Settings, scores: Sequence[Score]) -> int:
    """Send `scores` in batches, with retries. Return the number sent, which is 0 if tracing is disabled."""
    if not settings.get_section(TraceSettings).trace_text:
        scores = [replace(score, comment=None) for score in scores]
    projects = get_projects(settings)
    for project in projects:
        for batch in batched(scores, MAX_SCORES_PER_REQUEST, strict=False):
            send_with_retry(partial(project.post_scores, batch))
    return len(scores) if projects else 0


def normalize_environment(name: str | None) -> str | None:
    """Convert `name` to one that Langfuse allows. Traces and scores are shown together only if it matches."""
    normalized_name = re.sub(r"[^a-z0-9_-]", "-", (name or "").lower())
    return re.sub(r"^(langfuse[_-]*)+", "", normalized_name)[:_MAX_ENVIRONMENT_LENGTH] or None


def format_timestamp(timestamp: float) -> str:
    """Format a Unix time as ISO 8601 in UTC, with milliseconds."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
