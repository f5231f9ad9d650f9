"""The typed rows and the explicit column mappings agree with the tables."""

import dataclasses
from typing import get_args, get_type_hints

import orjson
import pytest
from sqlalchemy import JSON

from turntape.store import schema
from turntape.store.calls import build_call_row, build_turn_row
from turntape.store.raw import RawCall
from turntape.store.rows import ToolCallRow, TurnRow, get_stage_durations
from turntape.store.spool import Spool
from turntape.store.spool import read_spool_file as read_spool_file
from turntape.turns.records import STAGES, Call, Stages, Turn

CALL = Call(session_id="s", started_at=100.0)
RAW_CALL = RawCall(id="r", started_at=1.0, provider="openai", method="POST", path="/v1/responses")
# `legacy_import` fills these, so readers never see NULL.
BACKFILLED_COLUMNS = ("audio_start_s", "audio_end_s")


@pytest.mark.parametrize(
    ("row_type", "table"), [(TurnRow, schema.conversation_turn), (ToolCallRow, schema.tool_call)]
)
def test_row_type_matches_table(row_type, table):
    type_hints = get_type_hints(row_type)
    assert list(type_hints) == table.c.keys()
    for column in table.c:
        if isinstance(column.type, JSON):
            continue
        expected = {column.type.python_type}
        if column.nullable and column.name not in BACKFILLED_COLUMNS:
            expected.add(type(None))
        hint = type_hints[column.name]
        assert set(get_args(hint) or [hint]) == expected, column.name


def test_call_row_has_every_column():
    assert list(build_call_row(CALL)) == schema.conversation.c.keys()


def test_turn_row_maps_fields_to_same_named_columns():
    names = [
        field.name
        for field in dataclasses.fields(Turn)
        if field.name in schema.conversation_turn.c and field.name != "errors"
    ]
    values = {name: index for index, name in enumerate([*names, *STAGES], 1)}
    stage_values = {stage: values[stage] for stage in STAGES}
    row = build_turn_row(
        Turn(call=CALL, stages=Stages(**stage_values), **{name: values[name] for name in names})
    )
    assert list(row) == schema.conversation_turn.c.keys()
    assert row.items() >= values.items()
    assert list(get_stage_durations(row).items()) == list(stage_values.items())


def test_raw_call_round_trips_every_field():
    call = RawCall(**{field.name: index for index, field in enumerate(dataclasses.fields(RawCall))})
    assert RawCall.from_dict(call.as_dict()) == call
    assert set(schema.raw_call.c.keys()) == {*call.as_dict(), "parsed", "response_id", "heads"}


def test_spool_header_with_missing_key_is_corrupt(tmp_path):
    spool = Spool(tmp_path)
    spool.write([RAW_CALL])
    (path,) = tmp_path.rglob("*.calls")
    header = orjson.loads(path.read_bytes())
    del header["method"]
    path.write_bytes(orjson.dumps(header) + b"\n")
    with pytest.raises(ValueError, match="lacks the key 'method'"):
        read_spool_file(path)
