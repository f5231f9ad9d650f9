"""HTTP requests and responses as the proxy relayed them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from sqlalchemy import Connection, Row

from turntape.store.database import insert_new
from turntape.store.schema import raw_call

# How the exchange ended: normally, closed by the client, closed by the upstream, or rejected by the proxy.
Ending = Literal["complete", "disconnected", "broken", "refused"]


@dataclass(slots=True, kw_only=True)
class RawCall:
    """One HTTP exchange. `as_dict` and `from_dict` define its stored names, in `raw_call` and the spool."""

    id: str
    started_at: float
    provider: str
    method: str
    path: str  # Includes the query string.
    api: str | None = None  # None if the path is not an LLM API. Then the bodies are not stored.
    call_id: str | None = None  # The `llm_call.id`. A retried request has several raw calls.
    session_id: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    request_headers: list[tuple[str, str]] = field(default_factory=list)
    request_body: bytes = b""
    status: int | None = None
    response_headers: list[tuple[str, str]] = field(default_factory=list)
    response_body: bytes = b""
    chunks: list[tuple[float, int]] = field(default_factory=list)  # Seconds since the start, and bytes.
    duration_s: float = 0.0
    ending: Ending = "complete"
    problem: str | None = None  # An error in relaying, storing or parsing the call.
    request_key: str | None = None  # Equal for equal requests, regardless of their JSON formatting.

    @classmethod
    def from_row(cls, row: Row[*tuple[Any, ...]]) -> Self:
        """Create a call from a `raw_call` row."""
        return cls.from_dict(row._asdict())

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Create a call from its stored values. Raises `KeyError` if one is missing."""
        return cls(
            id=values["id"],
            started_at=values["started_at"],
            provider=values["provider"],
            method=values["method"],
            path=values["path"],
            api=values["api"],
            call_id=values["call_id"],
            session_id=values["session_id"],
            tags=values["tags"],
            request_headers=values["request_headers"],
            request_body=values["request_body"],
            status=values["status"],
            response_headers=values["response_headers"],
            response_body=values["response_body"],
            chunks=values["chunks"],
            duration_s=values["duration_s"],
            ending=values["ending"],
            problem=values["problem"],
            request_key=values["request_key"],
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the values by their stored names."""
        return {
            "id": self.id,
            "started_at": self.started_at,
            "provider": self.provider,
            "method": self.method,
            "path": self.path,
            "api": self.api,
            "call_id": self.call_id,
            "session_id": self.session_id,
            "tags": self.tags,
            "request_headers": self.request_headers,
            "request_body": self.request_body,
            "status": self.status,
            "response_headers": self.response_headers,
            "response_body": self.response_body,
            "chunks": self.chunks,
            "duration_s": self.duration_s,
            "ending": self.ending,
            "problem": self.problem,
            "request_key": self.request_key,
        }

    def without_bodies(self, error_message: str) -> Self:
        """Return a copy with empty bodies and `error_message` as the reason."""
        return replace(self, request_body=b"", response_body=b"", chunks=[], problem=error_message)


def save_raw_calls(connection: Connection, calls: Sequence[RawCall]) -> None:
    """Insert new calls. A call with no `api` has nothing to parse, and is stored as parsed."""
    insert_new(connection, raw_call, [{**call.as_dict(), "parsed": call.api is None} for call in calls])
