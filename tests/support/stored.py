"""Reads the database of a bot in another process with plain SQL."""

import sqlite3
from contextlib import closing


def read_stored_rows(table, order="rowid", **expected_values):
    with closing(sqlite3.connect("db-and-recordings/conversation_turns.db")) as database:
        database.row_factory = sqlite3.Row
        all_rows = map(dict, database.execute(f"SELECT * FROM {table} ORDER BY {order}"))
        return [row for row in all_rows if expected_values.items() <= row.items()]
