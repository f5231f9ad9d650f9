"""Events, messages, providers, settings, redaction and errors. Every other package may import these."""
