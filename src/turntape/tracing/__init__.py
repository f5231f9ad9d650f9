"""Converts turns to OpenTelemetry spans, and sends them to trace back ends."""
