"""Writes a call as JSON Lines: one line for each turn, and one for the call when it ends."""

from dataclasses import asdict
from pathlib import Path
from typing import override

from turntape.core.settings import Settings
from turntape.sinks.base import Sink, SinkContext, SinkFactory, check_writable
from turntape.store.calls import build_call_row, build_turn_row
from turntape.store.files import JsonLinesFile, get_jsonl_path
from turntape.store.llm import build_llm_call_row
from turntape.turns.records import Call, Turn


class JsonlSink:
    name = "jsonl"
    accepts = (Call, Turn)

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._file: JsonLinesFile | None = None

    def write(self, record: Call | Turn) -> None:
        if isinstance(record, Turn):
            line = {
                "type": "turn",
                **build_turn_row(record),
                "llm_calls": [build_llm_call_row(call) for call in record.llm_calls],
                "tool_calls": [asdict(call) for call in record.tool_calls],
            }
        elif record.ended_at is not None:
            line = {"type": "call", **build_call_row(record), "tags": record.tags}
        else:
            return
        if self._file is None:
            self._file = JsonLinesFile(get_jsonl_path(self._data_dir, record.session_id))
        self._file.append([line])

    def close(self) -> None:
        if self._file:
            self._file.close()


class JsonlSinkFactory(SinkFactory):
    @override
    def prepare(self, settings: Settings) -> list[str]:
        check_writable(settings.data_dir)
        return [f"JSON Lines: {settings.data_dir}"]

    @override
    def create_sinks(self, context: SinkContext) -> list[Sink]:
        return [JsonlSink(context.settings.data_dir)]

    @override
    def has_session(self, context: SinkContext, session_id: str) -> bool:
        return get_jsonl_path(context.settings.data_dir, session_id).exists()
