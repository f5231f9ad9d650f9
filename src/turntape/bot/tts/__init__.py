"""Pipecat's TTS services, extended so that errors keep their cause and text follows the played audio."""
