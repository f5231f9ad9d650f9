"""The colour of each stage in the terminal and the dashboard, legible on light and dark backgrounds."""

# Grey for transport, blues for speech input, violets for the LLM, warm colours for speech output.
STAGE_COLOURS = {
    "network_s": "#8793a5",
    "end_of_speech_s": "#2fb5a3",
    "stt_s": "#3584e4",
    "turn_decision_s": "#6cc3ee",
    "llm_s": "#8f63e8",
    "tools_s": "#dd5fb4",
    "text_wait_s": "#bfa6f2",
    "tts_s": "#ee8434",
    "leading_silence_s": "#e3bb3c",
    "output_s": "#7fb04a",
}
