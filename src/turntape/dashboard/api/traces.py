"""LLM requests, and the graph of their messages."""

from dataclasses import dataclass
from typing import Annotated, Self

from fastapi import APIRouter, Query

from turntape.analysis import Analysis, NotFoundError, graph
from turntape.analysis.graph import LoggedRequest, TreeRow
from turntape.core.errors import TurntapeError
from turntape.core.messages import Block, Node
from turntape.core.settings import Settings
from turntape.dashboard.api.inputs import (
    AnalysisDependency,
    Limit,
    Seconds,
    SettingsDependency,
    ShortText,
    StoreDependency,
)
from turntape.store.raw import RawCall
from turntape.tracing import langfuse

_MAX_BODY_BYTES = 200_000
router = APIRouter(tags=["traces"])


@dataclass(frozen=True)
class RequestPage:
    items: list[LoggedRequest]
    next_before: float | None


@dataclass(frozen=True)
class MessageView:
    hash: str
    role: str
    content: tuple[Block, ...]

    @classmethod
    def from_node(cls, node: Node) -> Self:
        return cls(node.hash, node.message.role, node.message.content)


@dataclass(frozen=True)
class HttpMessageView:
    headers: list[tuple[str, str]]
    body: str  # Truncated to `_MAX_BODY_BYTES`.
    body_bytes: int

    @classmethod
    def from_bytes(cls, headers: list[tuple[str, str]], body: bytes) -> Self:
        header_tuples = [(name, value) for name, value in headers]
        return cls(header_tuples, body[:_MAX_BODY_BYTES].decode(errors="replace"), len(body))


@dataclass(frozen=True)
class AttemptView:
    method: str
    path: str
    status: int | None
    ending: str
    problem: str | None
    duration_s: float
    request: HttpMessageView
    response: HttpMessageView

    @classmethod
    def from_raw_call(cls, raw_call: RawCall) -> Self:
        return cls(
            method=raw_call.method,
            path=raw_call.path,
            status=raw_call.status,
            ending=raw_call.ending,
            problem=raw_call.problem,
            duration_s=raw_call.duration_s,
            request=HttpMessageView.from_bytes(raw_call.request_headers, raw_call.request_body),
            response=HttpMessageView.from_bytes(raw_call.response_headers, raw_call.response_body),
        )


@dataclass(frozen=True)
class RequestView:
    summary: LoggedRequest
    context: list[MessageView]
    reply: MessageView | None
    attempts: list[AttemptView]
    trace_url: str | None


@dataclass(frozen=True)
class MessageTree:
    items: list[TreeRow]


@router.get("/requests")
def list_requests(
    store: StoreDependency,
    session: ShortText | None = None,
    outcome: ShortText | None = None,
    limit: Limit = 50,
    before: Annotated[Seconds | None, Query(description="The previous page's `next_before`.")] = None,
) -> RequestPage:
    """List LLM requests, newest first."""
    requests = graph.list_logged_requests(
        store, limit=limit + 1, before=before, session_id=session, outcome=outcome
    )
    if len(requests) <= limit:
        return RequestPage(requests, None)
    # A page must not end among requests with equal `started_at`, or the next page would skip the others.
    page = [request for request in requests if request.started_at > requests[-1].started_at] or requests[
        :limit
    ]
    return RequestPage(page, page[-1].started_at)


@router.get("/requests/{request_id:path}")
def get_request(
    settings: SettingsDependency, analysis: AnalysisDependency, request_id: ShortText
) -> RequestView:
    """Get a request's messages and, if it went through the proxy, the raw HTTP of each attempt."""
    detail = graph.load_request_detail(analysis.store, request_id)
    return RequestView(
        summary=detail.summary,
        context=[MessageView.from_node(node) for node in detail.context],
        reply=MessageView.from_node(detail.reply) if detail.reply else None,
        attempts=[AttemptView.from_raw_call(raw_call) for raw_call in detail.attempts],
        trace_url=_find_trace_url(settings, analysis, detail.summary),
    )


@router.get("/tree")
def get_message_tree(
    store: StoreDependency, message: ShortText | None = None, session: ShortText | None = None
) -> MessageTree:
    """Get the messages of `session`, or the conversation of `message` with its branches, in display order."""
    if session:
        return MessageTree(graph.load_session_tree(store, session))
    if message:
        return MessageTree(graph.load_tree(store, message))
    raise TurntapeError("Pass `message` (a hash) or `session`.")


def _find_trace_url(settings: Settings, analysis: Analysis, request: LoggedRequest) -> str | None:
    if request.session_id is None or request.turn_number is None:
        return None
    try:
        trace_id = analysis.turn(request.session_id, request.turn_number).turn["trace_id"]
    except NotFoundError:
        return None
    return langfuse.get_trace_url(settings, trace_id) if trace_id else None
