from sqlalchemy import select

from turntape.store.schema import conversation_turn


def read_rows(store, table=conversation_turn):
    """Return every row of `table`."""
    with store.read() as connection:
        return connection.execute(select(table)).all()
