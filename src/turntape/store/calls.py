"""Idempotent writes of calls, turns and events.

Each column is mapped explicitly, so that renaming a record's field cannot silently store NULL.
"""

import time
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, select, update

from turntape.core import events
from turntape.store.database import insert_new, upsert
from turntape.store.llm import save_llm_call
from turntape.store.rows import ErrorEntry, ToolCallRow, TurnRow
from turntape.store.schema import conversation, conversation_tag, conversation_turn, event, tool_call
from turntape.turns.records import Call, Turn


def build_call_row(call: Call) -> dict[str, Any]:
    """Return the `conversation` row of `call`, with `updated_at` set to the current time."""
    return {
        "session_id": call.session_id,
        "started_at": call.started_at,
        "ended_at": call.ended_at,
        "end_reason": call.end_reason,
        "updated_at": time.time(),
        "caller_id": call.caller_id,
        "release": call.release,
        "environment": call.environment,
        "prompt_hash": call.prompt_hash,
        "stt_provider": call.stt.provider if call.stt else None,
        "stt_model": call.stt.model if call.stt else None,
        "llm_provider": call.llm.provider if call.llm else None,
        "llm_model": call.llm.model if call.llm else None,
        "tts_provider": call.tts.provider if call.tts else None,
        "tts_model": call.tts.model if call.tts else None,
        "tts_voice": call.tts.voice if call.tts else None,
        "turn_count": call.turn_count,
        "cost_usd": call.cost_usd,
        "dropped": dict(call.dropped) or None,
    }


def build_turn_row(turn: Turn) -> TurnRow:
    """Return the `conversation_turn` row of `turn`."""
    stages = turn.stages
    timeline = turn.timeline
    errors = [ErrorEntry(at_s=error.at_s, stage=error.stage, message=error.message) for error in turn.errors]
    return {
        "session_id": turn.session_id,
        "turn_number": turn.turn_number,
        "turn_start_time": turn.turn_start_time,
        "turn_end_time": turn.turn_end_time,
        "user_speech_text": turn.user_speech_text,
        "llm_response_text": turn.llm_response_text,
        "voice_to_voice_response_time": turn.voice_to_voice_response_time,
        "interrupted": turn.interrupted,
        "llm_generated_text": turn.llm_generated_text,
        "spoken_text_estimated": turn.spoken_text_estimated,
        "server_gap_s": turn.server_gap_s,
        "latency_source": turn.latency_source,
        "latency_missing_reason": turn.latency_missing_reason,
        "audio_start_s": turn.audio_start_s,
        "audio_end_s": turn.audio_end_s,
        "caller_end_s": timeline.caller_speech.end_s if timeline.caller_speech else None,
        "bot_start_s": timeline.playback.start_s if timeline.playback else None,
        "interrupted_at_s": timeline.interrupted_at_s,
        "network_s": stages.network_s if stages else None,
        "end_of_speech_s": stages.end_of_speech_s if stages else None,
        "stt_s": stages.stt_s if stages else None,
        "turn_decision_s": stages.turn_decision_s if stages else None,
        "llm_s": stages.llm_s if stages else None,
        "tools_s": stages.tools_s if stages else None,
        "text_wait_s": stages.text_wait_s if stages else None,
        "tts_s": stages.tts_s if stages else None,
        "leading_silence_s": stages.leading_silence_s if stages else None,
        "output_s": stages.output_s if stages else None,
        "loop_stall_s": turn.loop_stall_s,
        "kept_talking_s": turn.kept_talking_s,
        "talked_over": turn.talked_over,
        "input_tokens": turn.input_tokens,
        "cached_tokens": turn.cached_tokens,
        "output_tokens": turn.output_tokens,
        "context_tokens": turn.context_tokens,
        "stt_audio_s": turn.stt_audio_s,
        "tts_characters": turn.tts_characters,
        "stt_cost_usd": turn.stt_cost_usd,
        "llm_cost_usd": turn.llm_cost_usd,
        "tts_cost_usd": turn.tts_cost_usd,
        "cost_usd": turn.cost_usd,
        "unheard_cost_usd": turn.unheard_cost_usd,
        "cost_estimated": turn.cost_estimated,
        "cost_missing_reason": turn.cost_missing_reason,
        "errors": errors or None,
        "trace_id": turn.trace_id,
    }


def build_tool_call_rows(turn: Turn) -> list[ToolCallRow]:
    """Return the `tool_call` rows of `turn`."""
    return [
        {
            "session_id": turn.session_id,
            "turn_number": turn.turn_number,
            "position": position,
            "id": call.id,
            "name": call.name,
            "started_at": call.started_at,
            "duration_s": call.duration_s,
            "outcome": call.outcome,
            "arguments": call.arguments,
            "result": call.result,
            "error": call.error,
        }
        for position, call in enumerate(turn.tool_calls)
    ]


def has_call(connection: Connection, session_id: str) -> bool:
    return connection.scalar(select(conversation.c.session_id).filter_by(session_id=session_id)) is not None


def save_call(connection: Connection, call: Call) -> None:
    """Insert or update the row of `call`, and add its tags."""
    upsert(connection, conversation, [build_call_row(call)])
    tag_rows = [{"session_id": call.session_id, "tag": tag} for tag in call.tags]
    insert_new(connection, conversation_tag, tag_rows)


def save_turn(connection: Connection, turn: Turn) -> None:
    """Store `turn` with its tool calls and LLM calls, and its call's state at the end of the turn."""
    save_call(connection, turn.call)
    for table in (conversation_turn, tool_call):
        connection.execute(table.delete().filter_by(session_id=turn.session_id, turn_number=turn.turn_number))
    connection.execute(conversation_turn.insert(), build_turn_row(turn))
    insert_new(connection, tool_call, build_tool_call_rows(turn))
    labels = {"tags": turn.call.tags, "environment": turn.call.environment}
    bucket = {name: value for name, value in labels.items() if value}
    for call in turn.llm_calls:
        save_llm_call(
            connection, call, session_id=turn.session_id, turn_number=turn.turn_number, bucket=bucket
        )


def replace_turns(connection: Connection, call: Call, turns: Iterable[Turn]) -> None:
    """Replace the stored turns of `call` with newly derived `turns`."""
    for table in (conversation_turn, tool_call):
        connection.execute(table.delete().filter_by(session_id=call.session_id))
    dropped = connection.scalar(select(conversation.c.dropped).filter_by(session_id=call.session_id))
    for turn in turns:
        save_turn(connection, turn)
    save_call(connection, call)
    # The sinks' drop counts cannot be derived from events, so the stored value is preserved.
    connection.execute(update(conversation).filter_by(session_id=call.session_id).values(dropped=dropped))


def save_events(connection: Connection, session_id: str, batch: Iterable[events.Event]) -> None:
    """Append the events of `batch` that are not stored yet."""
    rows = []
    for data in map(events.serialize_event, batch):
        columns = {name: data.pop(name) for name in ("seq", "at_s", "kind")}
        rows.append({"session_id": session_id, **columns, "data": data})
    insert_new(connection, event, rows)


def load_events(connection: Connection, session_id: str) -> list[events.Event]:
    """Return a session's events in sequence order."""
    rows = connection.execute(select(event).filter_by(session_id=session_id).order_by(event.c.seq))
    return [
        events.parse_event({"seq": row.seq, "at_s": row.at_s, "kind": row.kind, **row.data}) for row in rows
    ]
