"""Calls, turns, events, LLM requests and the message graph."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from turntape.core.errors import TurntapeError

revision = "0001"
down_revision = None

NODES = """
CREATE VIEW nodes AS
SELECT m.hash, m.parent_hash, m.role, CAST(m.content AS TEXT) AS content, m.text,
       c.model, c.provider, c.prompt_tokens, c.completion_tokens,
       c.prompt_tokens + c.completion_tokens AS total_tokens,
       c.total_duration_ns, c.prompt_duration_ns, c.stop_reason, c.bucket,
       'message' AS type, m.created_at
FROM message m LEFT JOIN (
    SELECT reply_hash, model, max(provider) AS provider,
           CAST(sum(input_tokens) AS BIGINT) AS prompt_tokens,
           CAST(sum(output_tokens) AS BIGINT) AS completion_tokens,
           CAST(avg(duration_s) * 1e9 AS BIGINT) AS total_duration_ns,
           CAST(avg(first_token_s) * 1e9 AS BIGINT) AS prompt_duration_ns,
           max(stop_reason) AS stop_reason, max(CAST(bucket AS TEXT)) AS bucket
    FROM llm_call GROUP BY reply_hash, model
) c ON c.reply_hash = m.hash
"""


def create_or_extend_table(table: str, *columns: sa.Column[Any]) -> None:
    """Create `table`. If another program has created it, add the missing columns and preserve its rows."""
    inspector = sa.inspect(op.get_bind())
    if not inspector.has_table(table):
        op.create_table(table, *columns)
        return
    existing_names = {column["name"].lower() for column in inspector.get_columns(table)}
    missing = [column for column in columns if column.name not in existing_names]
    if required_names := [column.name for column in missing if not column.nullable]:
        raise TurntapeError(
            f"The table {table} lacks {', '.join(required_names)}. "
            "Add these columns, or set TURNTAPE_DATA_DIR to another directory."
        )
    for column in missing:
        op.add_column(table, column)


def upgrade() -> None:
    op.create_table(
        "conversation",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("ended_at", sa.Double()),
        sa.Column("end_reason", sa.Text()),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("caller_id", sa.Text()),
        sa.Column("release", sa.Text()),
        sa.Column("environment", sa.Text()),
        sa.Column("prompt_hash", sa.Text()),
        sa.Column("stt_provider", sa.Text()),
        sa.Column("stt_model", sa.Text()),
        sa.Column("llm_provider", sa.Text()),
        sa.Column("llm_model", sa.Text()),
        sa.Column("tts_provider", sa.Text()),
        sa.Column("tts_model", sa.Text()),
        sa.Column("tts_voice", sa.Text()),
        sa.Column("turn_count", sa.Integer(), nullable=False),
        sa.Column("cost_usd", sa.Double()),
        sa.Column("dropped", sa.JSON(none_as_null=True)),
        sa.PrimaryKeyConstraint("session_id"),
    )
    op.create_index(op.f("ix_conversation_caller_id"), "conversation", ["caller_id"])
    op.create_index(
        "ix_conversation_open",
        "conversation",
        ["updated_at"],
        sqlite_where=sa.text("ended_at IS NULL"),
        postgresql_where=sa.text("ended_at IS NULL"),
    )
    op.create_index(op.f("ix_conversation_started_at"), "conversation", ["started_at"])
    op.create_index(op.f("ix_conversation_updated_at"), "conversation", ["updated_at"])
    op.create_table(
        "conversation_tag",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("tag", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("session_id", "tag"),
    )
    op.create_index(op.f("ix_conversation_tag_tag"), "conversation_tag", ["tag"])
    create_or_extend_table(
        "conversation_turn",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("turn_number", sa.Integer(), nullable=False),
        sa.Column("turn_start_time", sa.Double(), nullable=False),
        sa.Column("turn_end_time", sa.Double(), nullable=False),
        sa.Column("user_speech_text", sa.Text()),
        sa.Column("llm_response_text", sa.Text()),
        sa.Column("voice_to_voice_response_time", sa.Double()),
        sa.Column("interrupted", sa.Boolean(), nullable=False),
        sa.Column("llm_generated_text", sa.Text()),
        sa.Column("spoken_text_estimated", sa.Boolean()),
        sa.Column("server_gap_s", sa.Double()),
        sa.Column("latency_source", sa.Text()),
        sa.Column("latency_missing_reason", sa.Text()),
        sa.Column("audio_start_s", sa.Double()),
        sa.Column("audio_end_s", sa.Double()),
        sa.Column("caller_end_s", sa.Double()),
        sa.Column("bot_start_s", sa.Double()),
        sa.Column("interrupted_at_s", sa.Double()),
        sa.Column("network_s", sa.Double()),
        sa.Column("end_of_speech_s", sa.Double()),
        sa.Column("stt_s", sa.Double()),
        sa.Column("turn_decision_s", sa.Double()),
        sa.Column("llm_s", sa.Double()),
        sa.Column("tools_s", sa.Double()),
        sa.Column("text_wait_s", sa.Double()),
        sa.Column("tts_s", sa.Double()),
        sa.Column("leading_silence_s", sa.Double()),
        sa.Column("output_s", sa.Double()),
        sa.Column("loop_stall_s", sa.Double()),
        sa.Column("kept_talking_s", sa.Double()),
        sa.Column("talked_over", sa.Boolean()),
        sa.Column("input_tokens", sa.Integer()),
        sa.Column("cached_tokens", sa.Integer()),
        sa.Column("output_tokens", sa.Integer()),
        sa.Column("context_tokens", sa.Integer()),
        sa.Column("stt_audio_s", sa.Double()),
        sa.Column("tts_characters", sa.Integer()),
        sa.Column("stt_cost_usd", sa.Double()),
        sa.Column("llm_cost_usd", sa.Double()),
        sa.Column("tts_cost_usd", sa.Double()),
        sa.Column("cost_usd", sa.Double()),
        sa.Column("unheard_cost_usd", sa.Double()),
        sa.Column("cost_estimated", sa.Boolean()),
        sa.Column("cost_missing_reason", sa.Text()),
        sa.Column("errors", sa.JSON(none_as_null=True)),
        sa.Column("trace_id", sa.Text()),
    )
    op.create_index("ix_conversation_turn", "conversation_turn", ["session_id", "turn_number"])
    op.create_index(
        "ix_conversation_turn_foreign",
        "conversation_turn",
        ["session_id"],
        sqlite_where=sa.text("audio_start_s IS NULL"),
        postgresql_where=sa.text("audio_start_s IS NULL"),
    )
    op.create_table(
        "event",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("seq", sa.Integer(), nullable=False),
        sa.Column("at_s", sa.Double(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("data", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("session_id", "seq"),
    )
    op.create_table(
        "message",
        sa.Column("hash", sa.Text(), nullable=False),
        sa.Column("parent_hash", sa.Text()),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("content", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("hash"),
    )
    op.create_index(op.f("ix_message_created_at"), "message", ["created_at"])
    op.create_index(op.f("ix_message_parent_hash"), "message", ["parent_hash"])
    op.create_table(
        "llm_call",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("session_id", sa.Text()),
        sa.Column("turn_number", sa.Integer()),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("provider", sa.Text(), nullable=False),
        sa.Column("model", sa.Text()),
        sa.Column("response_model", sa.Text()),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("stop_reason", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("first_token_s", sa.Double()),
        sa.Column("duration_s", sa.Double()),
        sa.Column("input_tokens", sa.BigInteger()),
        sa.Column("cached_tokens", sa.BigInteger()),
        sa.Column("cache_write_tokens", sa.BigInteger()),
        sa.Column("output_tokens", sa.BigInteger()),
        sa.Column("reasoning_tokens", sa.BigInteger()),
        sa.Column("cost_usd", sa.Double()),
        sa.Column("estimated", sa.Boolean()),
        sa.Column("context_hash", sa.Text()),
        sa.Column("reply_hash", sa.Text()),
        sa.Column("parameters", sa.JSON(none_as_null=True)),
        sa.Column("tools", sa.JSON(none_as_null=True)),
        sa.Column("bucket", sa.JSON(none_as_null=True)),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_llm_call_context_hash"), "llm_call", ["context_hash"])
    op.create_index(op.f("ix_llm_call_reply_hash"), "llm_call", ["reply_hash"])
    op.create_index(op.f("ix_llm_call_started_at"), "llm_call", ["started_at"])
    op.create_index("ix_llm_call_turn", "llm_call", ["session_id", "turn_number"])
    op.create_table(
        "tool_call",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("turn_number", sa.Integer(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("duration_s", sa.Double()),
        sa.Column("outcome", sa.Text()),
        sa.Column("arguments", sa.JSON(none_as_null=True)),
        sa.Column("result", sa.JSON(none_as_null=True)),
        sa.Column("error", sa.Text()),
        sa.PrimaryKeyConstraint("session_id", "turn_number", "position"),
    )
    op.execute(NODES)
