import time

from sqlalchemy import select
from support.analysis import add_call

from turntape.store.liveness import ABANDONED_AFTER_S, is_abandoned, is_live
from turntape.store.schema import conversation


def test_open_call_is_live_until_timeout(any_store):
    now = time.time()
    add_call(any_store, "live", [], ended_at=None, updated_at=now)
    add_call(any_store, "abandoned", [], ended_at=None, updated_at=now - ABANDONED_AFTER_S - 1)
    add_call(any_store, "ended", [], ended_at=now, updated_at=now)

    def select_ids(condition):
        with any_store.read() as connection:
            return set(connection.scalars(select(conversation.c.session_id).where(condition)))

    assert select_ids(is_live()) == {"live"}
    assert select_ids(is_abandoned()) == {"abandoned"}
    assert select_ids(is_live(include_abandoned=True)) == {"live", "abandoned"}
