"""A partial index on failed and cancelled LLM calls."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    unfinished = sa.text("outcome = 'error' OR outcome = 'cancelled'")
    op.create_index(
        "ix_llm_call_unfinished",
        "llm_call",
        ["outcome", "started_at"],
        sqlite_where=unfinished,
        postgresql_where=unfinished,
    )
