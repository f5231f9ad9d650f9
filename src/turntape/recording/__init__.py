"""The lifecycle of a recording: its thread, privacy filter and dispatcher. Nothing here imports Pipecat."""
