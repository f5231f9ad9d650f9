"""The log of turns delivered to trace back ends."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "trace_delivery",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("turn_number", sa.Integer(), nullable=False),
        sa.Column("delivered_at", sa.Double(), nullable=False),
        sa.Column("remote_id", sa.Text()),
        sa.PrimaryKeyConstraint("session_id", "destination", "turn_number"),
    )
