"""Connects a Pipecat worker to a recording, and converts its frames to events and audio."""
