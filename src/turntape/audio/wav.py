"""In-memory WAV encoding."""

import io
import wave

_SAMPLE_WIDTH_BYTES = 2


def encode_wav(pcm: bytes, sample_rate: int, channel_count: int) -> bytes:
    """Return interleaved 16-bit `pcm` as the contents of a WAV file."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(channel_count)
        writer.setsampwidth(_SAMPLE_WIDTH_BYTES)
        writer.setframerate(sample_rate)
        writer.writeframes(pcm)
    return file.getvalue()
