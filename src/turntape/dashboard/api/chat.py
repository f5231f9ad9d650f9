"""Text chat through the proxy, which records it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, Literal

import orjson
from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from turntape import client
from turntape.analysis import NO_LIMIT, graph
from turntape.analysis.graph import LoggedRequest
from turntape.core.errors import TurntapeError
from turntape.core.messages import Message
from turntape.dashboard.api.inputs import RequestBody, SettingsDependency, ShortText, StoreDependency
from turntape.dashboard.api.traces import MessageView
from turntape.llm.routes import RouteSettings

_APP_TAG = "dashboard"
_MAX_MESSAGES = 2000
router = APIRouter(prefix="/chat", tags=["chat"])


class ChatMessage(RequestBody):
    role: Literal["system", "user", "assistant"]
    text: str


class ChatRequest(RequestBody):
    session: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$")]
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=_MAX_MESSAGES)]
    after: Annotated[
        ShortText | None, Field(description="The hash of a stored message that precedes `messages`.")
    ] = None
    model: ShortText | None = None
    provider: ShortText | None = None


@dataclass(frozen=True)
class ChatState:
    messages: list[MessageView]
    requests: list[LoggedRequest]  # The session's requests, oldest first.
    provider: str
    model: str
    proxy_is_up: bool


@router.get("")
def get_chat_state(
    settings: SettingsDependency,
    store: StoreDependency,
    session: ShortText | None = None,
    after: ShortText | None = None,
) -> ChatState:
    """Get the history up to the last reply of `session`, or else `after`. With neither, use the checkout."""
    requests = graph.list_logged_requests(store, session_id=session, limit=NO_LIMIT) if session else []
    last_answered = next((request for request in requests if request.reply_hash), None)
    if last_answered:
        head = last_answered.reply_hash
        provider, model = client.choose_model(last_answered.model, last_answered.provider, settings=settings)
    else:
        head = after if after or session else graph.get_checked_out_hash(store)
        provider, model = client.choose_model(settings=settings)
    nodes = graph.load_history(store, head) if head else []
    return ChatState(
        messages=[MessageView.from_node(node) for node in nodes],
        requests=requests[::-1],
        provider=provider,
        model=model,
        proxy_is_up=client.is_proxy_up(settings.get_section(RouteSettings).proxy_url),
    )


@router.post("", response_class=Response)
def send_chat(settings: SettingsDependency, store: StoreDependency, body: ChatRequest) -> StreamingResponse:
    """Stream a reply as JSON Lines: `{"text"}` for each chunk, and then `{"done"}` or `{"error"}`."""
    messages = [node.message for node in graph.load_history(store, body.after)] if body.after else []
    messages += (Message.of(message.role, message.text) for message in body.messages)
    answer = client.ask(
        messages,
        model=body.model,
        provider=body.provider,
        session=body.session,
        app=_APP_TAG,
        settings=settings,
    )
    events = _stream_events(answer)
    first_event = next(events)
    if "error" in first_event:
        raise HTTPException(502, first_event["error"])
    lines = (orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE) for event in chain([first_event], events))
    return StreamingResponse(lines, media_type="application/x-ndjson")


def _stream_events(answer: client.Answer) -> Iterator[dict[str, Any]]:
    try:
        for text in answer:
            yield {"text": text}
    except TurntapeError as error:
        yield {"error": str(error)}
        return
    yield {
        "done": {
            "reply_hash": answer.hash,
            "model": answer.model,
            "first_token_s": answer.first_token_s,
            "cost_usd": answer.cost_usd,
            "input_tokens": answer.usage.input_tokens if answer.usage else None,
            "output_tokens": answer.usage.output_tokens if answer.usage else None,
        }
    }
