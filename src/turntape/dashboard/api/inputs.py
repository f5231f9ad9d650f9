"""Validated parameter types and dependencies shared by the routes."""

from typing import Annotated

from fastapi import Depends, Path, Query, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from turntape.analysis import Analysis, Filter, parse_time
from turntape.core.messages import sanitize_json
from turntape.core.settings import Settings
from turntape.store import Store

_MAX_PAGE_SIZE = 200
_MAX_INT32 = 2**31 - 1

ShortText = Annotated[str, Field(max_length=200), AfterValidator(sanitize_json)]
TurnNumber = Annotated[int, Path(ge=0, le=_MAX_INT32)]
Limit = Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)]
Offset = Annotated[int, Query(ge=0, le=_MAX_INT32)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid")


async def _get_settings(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


async def _get_analysis(request: Request) -> Analysis:
    analysis: Analysis = request.app.state.analysis
    return analysis


async def _get_store(request: Request) -> Store:
    store: Store = request.app.state.analysis.store
    return store


def _parse_timestamp(text: str | None) -> float | None:
    """Parse a time. An age such as `7d` is rounded to the second, so that requests share a cache entry."""
    if not text:
        return None
    timestamp = parse_time(text)
    is_absolute = text[-1] in "0123456789Zz"
    return timestamp if is_absolute else round(timestamp)


async def _build_filter(
    session: ShortText | None = None,
    search: Annotated[
        ShortText | None, Query(description="Words of the transcript, or part of an id.")
    ] = None,
    since: Annotated[
        ShortText | None, Query(description="7d, today, an ISO date or time, or a Unix time.")
    ] = None,
    until: ShortText | None = None,
    tag: Annotated[tuple[ShortText, ...], Query(max_length=20)] = (),
    model: ShortText | None = None,
    release: ShortText | None = None,
    prompt: ShortText | None = None,
    environment: ShortText | None = None,
    caller: ShortText | None = None,
    mark: Annotated[
        ShortText | None, Query(description="good or bad: calls in which a turn has this mark.")
    ] = None,
) -> Filter:
    return Filter(
        since=_parse_timestamp(since),
        until=_parse_timestamp(until),
        tags=tag,
        model=model,
        release=release,
        prompt=prompt,
        environment=environment,
        caller_id=caller,
        session_id=session,
        search=search,
        mark=mark,
    )


SettingsDependency = Annotated[Settings, Depends(_get_settings)]
AnalysisDependency = Annotated[Analysis, Depends(_get_analysis)]
StoreDependency = Annotated[Store, Depends(_get_store)]
FilterDependency = Annotated[Filter, Depends(_build_filter)]
