"""Typed rows of `conversation_turn` and `tool_call`. The keys are the column names, in table order."""

from typing import Any, TypedDict


class ErrorEntry(TypedDict):
    """One element of the JSON column `conversation_turn.errors`."""

    at_s: float
    stage: str
    message: str


class TurnRow(TypedDict):
    """A row of `conversation_turn`. `None` means unknown."""

    session_id: str
    turn_number: int
    turn_start_time: float
    turn_end_time: float
    user_speech_text: str | None
    llm_response_text: str | None
    voice_to_voice_response_time: float | None
    interrupted: bool
    llm_generated_text: str | None
    spoken_text_estimated: bool | None
    server_gap_s: float | None
    latency_source: str | None
    latency_missing_reason: str | None
    # Nullable in the table, but `legacy_import` sets both when the store is opened.
    audio_start_s: float
    audio_end_s: float
    caller_end_s: float | None
    bot_start_s: float | None
    interrupted_at_s: float | None
    network_s: float | None
    end_of_speech_s: float | None
    stt_s: float | None
    turn_decision_s: float | None
    llm_s: float | None
    tools_s: float | None
    text_wait_s: float | None
    tts_s: float | None
    leading_silence_s: float | None
    output_s: float | None
    loop_stall_s: float | None
    kept_talking_s: float | None
    talked_over: bool | None
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    context_tokens: int | None
    stt_audio_s: float | None
    tts_characters: int | None
    stt_cost_usd: float | None
    llm_cost_usd: float | None
    tts_cost_usd: float | None
    cost_usd: float | None
    unheard_cost_usd: float | None
    cost_estimated: bool | None
    cost_missing_reason: str | None
    errors: list[ErrorEntry] | None
    trace_id: str | None


class ToolCallRow(TypedDict):
    """A row of `tool_call`."""

    session_id: str
    turn_number: int
    position: int
    id: str
    name: str
    started_at: float
    duration_s: float | None
    outcome: str | None
    arguments: Any
    result: Any
    error: str | None


def get_stage_durations(turn: TurnRow) -> dict[str, float | None]:
    """Return the seconds that each stage contributed to the latency of `turn`, in `STAGES` order."""
    return {
        "network_s": turn["network_s"],
        "end_of_speech_s": turn["end_of_speech_s"],
        "stt_s": turn["stt_s"],
        "turn_decision_s": turn["turn_decision_s"],
        "llm_s": turn["llm_s"],
        "tools_s": turn["tools_s"],
        "text_wait_s": turn["text_wait_s"],
        "tts_s": turn["tts_s"],
        "leading_silence_s": turn["leading_silence_s"],
        "output_s": turn["output_s"],
    }


def sum_stage_costs(turn: TurnRow) -> float:
    """Return the sum of the known STT, LLM and TTS costs of `turn`, in USD."""
    return sum(cost or 0 for cost in (turn["stt_cost_usd"], turn["llm_cost_usd"], turn["tts_cost_usd"]))
