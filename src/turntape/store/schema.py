"""Definitions of all tables. The migrations create them, and the schema reference documents each column."""

from enum import Enum, auto

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

from turntape.turns.records import STAGES

metadata = MetaData()
Json = JSON(none_as_null=True)

CALL_LEVEL_TURN_NUMBER = -1  # The `eval_result.turn_number` of a call-level result.


class SessionLink(Enum):
    """How a table's rows belong to a session. Each table declares one as `info={"session_link": ...}`."""

    COLUMN = auto()  # By its `session_id` column. The rows are deleted with the session.
    REFERENCE = auto()  # Through another table's rows. A row is deleted with the last row that refers to it.
    NONE = auto()  # The rows outlive any session.


def get_tables(session_link: SessionLink, schema: MetaData = metadata) -> tuple[Table, ...]:
    """Return the tables that declare `session_link`, in order of definition.

    Raises:
        LookupError: A table has no declaration, so deleting a session could miss its rows.
    """
    for table in schema.tables.values():
        if not isinstance(table.info.get("session_link"), SessionLink):
            raise LookupError(f'Table {table.name} must declare info={{"session_link": SessionLink...}}.')
    return tuple(table for table in schema.tables.values() if table.info["session_link"] is session_link)


# Must be defined first, so that it is deleted first: writers of the other tables look up this row and
# lock it until they commit.
conversation = Table(
    "conversation",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("started_at", Double, nullable=False, index=True),
    Column("ended_at", Double),
    Column("end_reason", Text),
    Column("updated_at", Double, nullable=False, index=True),
    Column("caller_id", Text, index=True),
    Column("release", Text),
    Column("environment", Text),
    Column("prompt_hash", Text),
    Column("stt_provider", Text),
    Column("stt_model", Text),
    Column("llm_provider", Text),
    Column("llm_model", Text),
    Column("tts_provider", Text),
    Column("tts_model", Text),
    Column("tts_voice", Text),
    Column("turn_count", Integer, nullable=False),
    Column("cost_usd", Double),
    Column("dropped", Json),
    Index(
        "ix_conversation_open",
        "updated_at",
        sqlite_where=text("ended_at IS NULL"),
        postgresql_where=text("ended_at IS NULL"),
    ),
    info={"session_link": SessionLink.COLUMN},
)

conversation_tag = Table(
    "conversation_tag",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("tag", Text, primary_key=True, index=True),
    info={"session_link": SessionLink.COLUMN},
)

# No primary key: a table created by another program has none, and may contain duplicate turns.
conversation_turn = Table(
    "conversation_turn",
    metadata,
    Column("session_id", Text, nullable=False),
    Column("turn_number", Integer, nullable=False),
    Column("turn_start_time", Double, nullable=False),
    Column("turn_end_time", Double, nullable=False),
    Column("user_speech_text", Text),
    Column("llm_response_text", Text),
    Column("voice_to_voice_response_time", Double),
    Column("interrupted", Boolean, nullable=False),
    Column("llm_generated_text", Text),
    Column("spoken_text_estimated", Boolean),
    Column("server_gap_s", Double),
    Column("latency_source", Text),
    Column("latency_missing_reason", Text),
    Column("audio_start_s", Double),
    Column("audio_end_s", Double),
    Column("caller_end_s", Double),
    Column("bot_start_s", Double),
    Column("interrupted_at_s", Double),
    *(Column(stage, Double) for stage in STAGES),
    Column("loop_stall_s", Double),
    Column("kept_talking_s", Double),
    Column("talked_over", Boolean),
    Column("input_tokens", Integer),
    Column("cached_tokens", Integer),
    Column("output_tokens", Integer),
    Column("context_tokens", Integer),
    Column("stt_audio_s", Double),
    Column("tts_characters", Integer),
    Column("stt_cost_usd", Double),
    Column("llm_cost_usd", Double),
    Column("tts_cost_usd", Double),
    Column("cost_usd", Double),
    Column("unheard_cost_usd", Double),
    Column("cost_estimated", Boolean),
    Column("cost_missing_reason", Text),
    Column("errors", Json),
    Column("trace_id", Text),
    Index("ix_conversation_turn", "session_id", "turn_number"),
    # Finds rows written by another program that `legacy_import` has not processed.
    Index(
        "ix_conversation_turn_foreign",
        "session_id",
        sqlite_where=text("audio_start_s IS NULL"),
        postgresql_where=text("audio_start_s IS NULL"),
    ),
    info={"session_link": SessionLink.COLUMN},
)

event = Table(
    "event",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("seq", Integer, primary_key=True),
    Column("at_s", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("data", Json, nullable=False),
    info={"session_link": SessionLink.COLUMN},
)

tool_call = Table(
    "tool_call",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("turn_number", Integer, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("duration_s", Double),
    Column("outcome", Text),
    Column("arguments", Json),
    Column("result", Json),
    Column("error", Text),
    info={"session_link": SessionLink.COLUMN},
)

# The message graph. Sessions with a common prefix share nodes, which `llm_call` and `raw_call` reference.
message = Table(
    "message",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("parent_hash", Text, index=True),
    Column("role", Text, nullable=False),
    Column("content", Json, nullable=False),
    Column("text", Text, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    info={"session_link": SessionLink.REFERENCE},
)

llm_call = Table(
    "llm_call",
    metadata,
    Column("id", Text, primary_key=True),
    Column("session_id", Text),
    Column("turn_number", Integer),
    Column("started_at", Double, nullable=False, index=True),
    Column("provider", Text, nullable=False),
    Column("model", Text),
    Column("response_model", Text),
    Column("outcome", Text, nullable=False),
    Column("stop_reason", Text),
    Column("error", Text),
    Column("first_token_s", Double),
    Column("duration_s", Double),
    Column("input_tokens", BigInteger),
    Column("cached_tokens", BigInteger),
    Column("cache_write_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("reasoning_tokens", BigInteger),
    Column("cost_usd", Double),
    Column("estimated", Boolean),
    Column("context_hash", Text, index=True),
    Column("reply_hash", Text, index=True),
    Column("parameters", Json),
    Column("tools", Json),
    Column("bucket", Json),
    Index("ix_llm_call_turn", "session_id", "turn_number"),
    Index(
        "ix_llm_call_unfinished",
        "outcome",
        "started_at",
        sqlite_where=text("outcome = 'error' OR outcome = 'cancelled'"),
        postgresql_where=text("outcome = 'error' OR outcome = 'cancelled'"),
    ),
    info={"session_link": SessionLink.COLUMN},
)

# HTTP requests and responses as the proxy relayed them.
raw_call = Table(
    "raw_call",
    metadata,
    Column("id", Text, primary_key=True),
    Column("started_at", Double, nullable=False, index=True),
    Column("provider", Text, nullable=False),
    Column("method", Text, nullable=False),
    Column("path", Text, nullable=False),
    Column("api", Text),
    Column("call_id", Text, index=True),
    Column("session_id", Text, index=True),
    Column("tags", Json, nullable=False),
    Column("status", Integer),
    Column("duration_s", Double, nullable=False),
    Column("ending", Text, nullable=False),
    Column("problem", Text),
    Column("request_key", Text, index=True),
    # Set by the parser. `heads` lists the last message of each chain that this call added to the graph.
    Column("parsed", Boolean, nullable=False),
    Column("response_id", Text, index=True),
    Column("heads", Json),
    # Large columns come last, because SQLite reads through a row to reach a later column.
    Column("request_headers", Json, nullable=False),
    Column("response_headers", Json, nullable=False),
    Column("chunks", Json, nullable=False),
    Column("request_body", LargeBinary, nullable=False),
    Column("response_body", LargeBinary, nullable=False),
    Index(
        "ix_raw_call_unparsed",
        "started_at",
        sqlite_where=text("parsed = 0"),
        postgresql_where=text("NOT parsed"),
    ),
    info={"session_link": SessionLink.COLUMN},
)

# Facts about callers.
memory = Table(
    "memory",
    metadata,
    Column("id", Text, primary_key=True),
    Column("caller_id", Text, nullable=False, index=True),
    Column("text", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("session_id", Text, index=True),
    Column("turn_number", Integer),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False, index=True),
    info={"session_link": SessionLink.COLUMN},
)

turn_mark = Table(
    "turn_mark",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("turn_number", Integer, primary_key=True),
    Column("mark", Text),
    Column("note", Text),
    Column("marked_at", Double, nullable=False),
    info={"session_link": SessionLink.COLUMN},
)

eval_result = Table(
    "eval_result",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("turn_number", Integer, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("outcome", Text, nullable=False),
    Column("reason", Text),
    Column("definition", Text, nullable=False),  # Hash of the check. Only equal ones are comparable.
    Column("checked_at", Double, nullable=False),
    Column("sent", Boolean, nullable=False),  # Langfuse has this result as a score.
    Index("ix_eval_result_check", "name", "checked_at"),
    info={"session_link": SessionLink.COLUMN},
)

judge_cache = Table(
    "judge_cache",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("request_hash", Text, primary_key=True, index=True),
    Column("passed", Boolean, nullable=False),
    Column("reason", Text, nullable=False),
    info={"session_link": SessionLink.COLUMN},
)

# The turns that each trace back end has received. Turn 0 is the call, if the back end assigns it an id.
trace_delivery = Table(
    "trace_delivery",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("destination", Text, primary_key=True),
    Column("turn_number", Integer, primary_key=True),
    Column("delivered_at", Double, nullable=False),
    Column("remote_id", Text),
    info={"session_link": SessionLink.COLUMN},
)

# Per-session caches of the analysis layer, rebuilt if deleted. There are three tables so that sorting,
# statistics and text search each scan only the columns that they need.
session_summary = Table(
    "session_summary",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("started_at", Double, nullable=False, index=True),
    Column("stamp", BigInteger, nullable=False, index=True),  # The call's `updated_at`, in microseconds.
    Column("turn_count", Integer, nullable=False, index=True),
    Column("first_turn_at", Double),
    Column("p50_s", Double),
    Column("p95_s", Double),
    Column("worst_s", Double, index=True),
    Column("worst_turn", Integer),
    Column("cost_usd", Double, index=True),
    Column("opening", Text),
    info={"session_link": SessionLink.COLUMN},
)

session_series = Table(
    "session_series",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("totals", LargeBinary, nullable=False),
    Column("turns", LargeBinary, nullable=False),
    info={"session_link": SessionLink.COLUMN},
)

session_words = Table(
    "session_words",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("words", Text, nullable=False),
    info={"session_link": SessionLink.COLUMN},
)

# A message, or one side of a voice turn. Full-text index: `search_words` (SQLite) or GIN (PostgreSQL).
search_entry = Table(
    "search_entry",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("hash", Text, index=True),
    Column("session_id", Text),
    Column("turn_number", Integer),
    Column("role", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("embedded", Boolean, nullable=False),
    Column("text", Text, nullable=False),
    Index("ix_search_entry_turn", "session_id", "turn_number"),
    Index(
        "ix_search_entry_waiting",
        "id",
        sqlite_where=text("embedded = 0"),
        postgresql_where=text("NOT embedded"),
    ),
    sqlite_autoincrement=True,
    info={"session_link": SessionLink.COLUMN},
)

search_vector = Table(
    "search_vector",
    metadata,
    Column("id", Integer, primary_key=True),  # Increases, so that a reader can fetch only new rows.
    Column("entry_id", Integer, nullable=False, index=True),
    Column("vector", LargeBinary, nullable=False),
    sqlite_autoincrement=True,
    info={"session_link": SessionLink.REFERENCE},
)

# Tombstones. Another host may still have a deleted call's journal or audio, and would store them again.
forgotten = Table(
    "forgotten",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("at", Double, nullable=False, index=True),
    info={"session_link": SessionLink.NONE},
)

# Pending deletions outside the database. Written in the transaction that deletes the rows, so that
# neither a crash nor an outage loses them.
owed_deletion = Table(
    "owed_deletion",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    info={"session_link": SessionLink.NONE},
)

# The deletion lists.
SESSION_TABLES = get_tables(SessionLink.COLUMN)
REFERENCED_TABLES = get_tables(SessionLink.REFERENCE)
