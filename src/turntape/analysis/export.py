"""Export of turns as CSV, as JSON Lines, or as a chat-format data set."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any, cast

import orjson
from sqlalchemy import JSON, Connection, Text, select

from turntape.analysis import Analysis
from turntape.analysis.calls import StoredCall, read_calls
from turntape.analysis.filters import Filter
from turntape.analysis.results import AnnotatedTurn, TurnWithToolCalls
from turntape.analysis.turns import TURN_COLUMNS, annotate_turns
from turntape.core.messages import Message, create_tool_call_block, create_tool_result_block
from turntape.store.llm import load_chain
from turntape.store.schema import conversation_turn, llm_call

_CALL_FIELDS = (
    *("release", "environment", "prompt_hash", "caller_id"),
    *("stt_provider", "stt_model", "llm_provider", "llm_model", "tts_provider", "tts_model"),
)
_NESTED_FIELDS = ("tags", "tool_calls", "evals")
CSV_FIELDS = (*TURN_COLUMNS, "unspoken_text", "mark", "note", *_CALL_FIELDS, *_NESTED_FIELDS)
_JSON_FIELDS = (
    *(column.name for column in conversation_turn.c if isinstance(column.type, JSON)),
    *_NESTED_FIELDS,
)
_TEXT_FIELDS = (
    *(column.name for column in conversation_turn.c if isinstance(column.type, Text)),
    *("unspoken_text", "note", *_CALL_FIELDS),
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


class _ExportedTurn(TurnWithToolCalls, AnnotatedTurn):
    pass


_JsonObject = dict[str, Any]
# Takes a call, its turns and the requested mark, and yields the bytes of each record.
_Encoder = Callable[[Connection, StoredCall, list[_ExportedTurn], str | None], Iterator[bytes]]


def export_calls(analysis: Analysis, session_filter: Filter, output_format: str, file: IO[bytes]) -> int:
    """Write the matching calls to `file`, and return the number of records.

    `session_filter.mark` selects individual turns here, not only calls.
    """
    encode = _ENCODERS[output_format]
    if output_format == "csv":
        file.write(_encode_csv_line(CSV_FIELDS))
    record_count = 0
    for calls in read_calls(analysis, session_filter, "Exporting"):
        records: list[bytes] = []
        with analysis.store.read() as connection:
            annotated_turns = annotate_turns(connection, [turn for call in calls for turn in call.turns])
            remaining_turns = iter(cast(list[_ExportedTurn], annotated_turns))  # Copies keep `tool_calls`.
            for call in calls:
                turns = list(islice(remaining_turns, len(call.turns)))
                records += encode(connection, call, turns, session_filter.mark)
        file.write(b"".join(records))
        record_count += len(records)
    return record_count


def _build_records(call: StoredCall, turns: list[_ExportedTurn], mark: str | None) -> Iterator[_JsonObject]:
    call_values = {name: call.row[name] for name in (*_CALL_FIELDS, "tags")}
    for turn in turns:
        if not mark or turn["mark"] == mark:
            outcomes = {result.check: result.outcome for result in turn["evals"]}
            yield {**turn, **call_values, "evals": outcomes}


def _encode_jsonl(
    _: Connection, call: StoredCall, turns: list[_ExportedTurn], mark: str | None
) -> Iterator[bytes]:
    return map(_encode_json_line, _build_records(call, turns, mark))


def _encode_json_line(record: _JsonObject) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


def _encode_csv(
    _: Connection, call: StoredCall, turns: list[_ExportedTurn], mark: str | None
) -> Iterator[bytes]:
    for record in _build_records(call, turns, mark):
        for name in _JSON_FIELDS:
            record[name] = orjson.dumps(record[name]).decode() if record[name] else None
        for name in _TEXT_FIELDS:
            if (text := record[name]) and text.lstrip(" \n").startswith(_FORMULA_PREFIXES):
                record[name] = f"'{text}"  # Prevents formula injection in spreadsheets.
        yield _encode_csv_line([record[name] for name in CSV_FIELDS])


def _encode_csv_line(cells: Iterable[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().encode()


def _encode_chat(
    connection: Connection, call: StoredCall, turns: list[_ExportedTurn], mark: str | None
) -> Iterator[bytes]:
    """Yield the call in OpenAI's fine-tuning format. A response that is not a target has weight 0."""
    messages, tools = _load_prompt_and_tools(connection, call.session_id)
    last_target_end = 0
    for turn in turns:
        if turn["user_speech_text"]:
            messages.append({"role": "user", "content": turn["user_speech_text"]})
        is_target = _is_training_target(turn, mark)
        for message in _build_response_messages(turn):
            messages.append(message.to_openai())
            if message.role != "assistant":
                continue
            if is_target:
                last_target_end = len(messages)
            else:
                messages[-1]["weight"] = 0
    messages = messages[:last_target_end]
    if any(message["role"] == "user" for message in messages):
        record = {"messages": messages}
        if tools:
            record["tools"] = tools
        yield _encode_json_line(record)


def _is_training_target(turn: AnnotatedTurn, mark: str | None) -> bool:
    """True if `turn` has `mark`. Without `mark`: if it is not marked bad, nor unmarked and interrupted."""
    if mark:
        return turn["mark"] == mark
    if turn["mark"] is None:
        return not turn["interrupted"]
    return turn["mark"] != "bad"


def _load_prompt_and_tools(
    connection: Connection, session_id: str
) -> tuple[list[_JsonObject], list[_JsonObject]]:
    """Return the system messages and the tool definitions of the call's first LLM request."""
    query = (
        select(llm_call.c.context_hash, llm_call.c.tools)
        .where(llm_call.c.session_id == session_id, llm_call.c.turn_number > 0)
        .order_by(llm_call.c.turn_number)
        .limit(1)
    )
    first_call = connection.execute(query).first()
    if not first_call or not first_call.context_hash:
        return [], []
    context = load_chain(connection, first_call.context_hash)
    system_messages = [node.message.to_openai() for node in context if node.message.role == "system"]
    tools = [{"type": "function", "function": tool} for tool in first_call.tools or ()]
    return system_messages, tools


def _build_response_messages(turn: TurnWithToolCalls) -> Iterator[Message]:
    for tool in turn["tool_calls"]:
        yield Message.of(
            "assistant", "", [create_tool_call_block(tool["id"], tool["name"], tool["arguments"])]
        )
        result = tool["result"] if tool["outcome"] == "ok" else {"error": tool["error"] or tool["outcome"]}
        yield Message("tool", (create_tool_result_block(tool["id"], orjson.dumps(result).decode()),))
    spoken_message = Message.of("assistant", turn["llm_response_text"] or "")
    if spoken_message.content:
        yield spoken_message


_ENCODERS: dict[str, _Encoder] = {"csv": _encode_csv, "jsonl": _encode_jsonl, "chat": _encode_chat}
