"""Sends each turn as an OpenTelemetry trace to Langfuse and other back ends."""
