"""Summaries of calls, marks on turns, eval results and the judge's cache."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# A turn that is edited or deleted with plain SQL moves its call's `updated_at`, so its summary is rebuilt.
BUMP_UPDATED_AT = "UPDATE conversation SET updated_at = updated_at + 0.001 WHERE session_id = OLD.session_id"
UPDATE_EVENT = """UPDATE OF session_id, turn_number, turn_start_time, turn_end_time, user_speech_text,
    llm_response_text, voice_to_voice_response_time, interrupted, cost_usd"""


def create_triggers() -> None:
    action = f"BEGIN {BUMP_UPDATED_AT}; END"
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            "CREATE FUNCTION turntape_touch() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN {BUMP_UPDATED_AT}; RETURN NULL; END $$"
        )
        action = "EXECUTE FUNCTION turntape_touch()"
    for name, change in (("turn_edited", UPDATE_EVENT), ("turn_deleted", "DELETE")):
        op.execute(f"CREATE TRIGGER {name} AFTER {change} ON conversation_turn FOR EACH ROW {action}")


def upgrade() -> None:
    create_triggers()
    op.create_table(
        "session_summary",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("stamp", sa.BigInteger(), nullable=False),
        sa.Column("turn_count", sa.Integer(), nullable=False),
        sa.Column("first_turn_at", sa.Double()),
        sa.Column("p50_s", sa.Double()),
        sa.Column("p95_s", sa.Double()),
        sa.Column("worst_s", sa.Double()),
        sa.Column("worst_turn", sa.Integer()),
        sa.Column("cost_usd", sa.Double()),
        sa.Column("opening", sa.Text()),
        sa.PrimaryKeyConstraint("session_id"),
    )
    op.create_index(op.f("ix_session_summary_cost_usd"), "session_summary", ["cost_usd"])
    op.create_index(op.f("ix_session_summary_stamp"), "session_summary", ["stamp"])
    op.create_index(op.f("ix_session_summary_started_at"), "session_summary", ["started_at"])
    op.create_index(op.f("ix_session_summary_turn_count"), "session_summary", ["turn_count"])
    op.create_index(op.f("ix_session_summary_worst_s"), "session_summary", ["worst_s"])
    op.create_table(
        "session_series",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("totals", sa.LargeBinary(), nullable=False),
        sa.Column("turns", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("session_id"),
    )
    op.create_table(
        "session_words",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("words", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("session_id"),
    )
    op.create_table(
        "turn_mark",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("turn_number", sa.Integer(), nullable=False),
        sa.Column("mark", sa.Text()),
        sa.Column("note", sa.Text()),
        sa.Column("marked_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("session_id", "turn_number"),
    )
    op.create_table(
        "eval_result",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("turn_number", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("definition", sa.Text(), nullable=False),
        sa.Column("checked_at", sa.Double(), nullable=False),
        sa.Column("sent", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("session_id", "turn_number", "name"),
    )
    op.create_index("ix_eval_result_check", "eval_result", ["name", "checked_at"])
    op.create_table(
        "judge_cache",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("request_hash", sa.Text(), nullable=False),
        sa.Column("passed", sa.Boolean(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("session_id", "request_hash"),
    )
    op.create_index(op.f("ix_judge_cache_request_hash"), "judge_cache", ["request_hash"])
