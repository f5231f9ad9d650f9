"""Persistent storage: SQLite by default, or PostgreSQL by URL, and the files in the data directory."""

from turntape.store.database import Store

__all__ = ["Store"]
