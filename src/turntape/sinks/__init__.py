"""Destinations of a call's records. `registry` finds them by name."""
