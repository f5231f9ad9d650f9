"""The facts stored about callers."""

from fastapi import APIRouter

from turntape import memory
from turntape.dashboard.api.inputs import Limit, Offset, RequestBody, ShortText, StoreDependency
from turntape.dashboard.api.paging import UncountedPage

router = APIRouter(tags=["memory"])


class FactUpdate(RequestBody):
    text: str


class NewFact(FactUpdate):
    caller: ShortText


@router.get("/callers")
def list_callers(
    store: StoreDependency, limit: Limit = 50, offset: Offset = 0
) -> UncountedPage[memory.Caller]:
    """List the callers that have stored facts."""
    return UncountedPage.from_rows(memory.callers(store, limit + 1, offset), offset, limit)


@router.get("/memories")
def list_facts(
    store: StoreDependency,
    caller: ShortText | None = None,
    session: ShortText | None = None,
    limit: Limit = 50,
    offset: Offset = 0,
) -> UncountedPage[memory.Fact]:
    """List facts, newest first."""
    facts = memory.facts(store, caller, session_id=session, limit=limit + 1, offset=offset)
    return UncountedPage.from_rows(facts, offset, limit)


@router.post("/memories", status_code=201)
def add_fact(store: StoreDependency, body: NewFact) -> memory.Fact:
    """Add a fact about a caller."""
    return memory.add(store, body.caller, body.text)


@router.put("/memories/{fact_id}")
def edit_fact(store: StoreDependency, fact_id: ShortText, body: FactUpdate) -> memory.Fact:
    """Replace the text of a fact."""
    return memory.edit(store, fact_id, body.text)


@router.delete("/memories/{fact_id}", status_code=204)
def delete_fact(store: StoreDependency, fact_id: ShortText) -> None:
    """Delete a fact."""
    memory.delete(store, fact_id)
