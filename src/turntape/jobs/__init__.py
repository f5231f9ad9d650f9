"""Maintenance work on stored calls. Entry points start it explicitly."""
