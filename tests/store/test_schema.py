"""The deletion lists that are derived from each table's session link."""

import pytest
from sqlalchemy import Column, MetaData, Table, Text

from turntape.store import schema
from turntape.store.schema import SessionLink, get_tables


@pytest.mark.parametrize("table", schema.metadata.tables.values(), ids=str)
def test_session_link_matches_columns(table):
    assert (table.info["session_link"] is SessionLink.COLUMN) == ("session_id" in table.c)


def test_table_without_session_link_is_rejected():
    metadata = MetaData()
    Table("undeclared", metadata, Column("session_id", Text))
    with pytest.raises(LookupError, match="Table undeclared must declare"):
        get_tables(SessionLink.COLUMN, metadata)


def test_conversation_is_deleted_first():
    assert schema.SESSION_TABLES[0] is schema.conversation
