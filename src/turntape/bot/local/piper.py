"""Text to speech with Piper. Only this module imports piper-tts, which is under the GPL."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import soxr
from piper_tts import PiperConfig, PiperVoice

from turntape.bot.local import files
from turntape.core.errors import TurntapeError

_SETTING_NAME = "TURNTAPE_LOCAL_VOICE"
_VOICE_NAME_PATTERN = re.compile(
    r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<speaker>[^-/]+)-(?P<quality>\w+)"
)
_VOLUME = 0.8  # Piper's output is at full scale, and resampling overshoots.


class Piper:
    def __init__(self, name: str, thread_count: int) -> None:
        model, config = _get_voice_files(name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        with files.report_load_errors(model):
            self._voice = PiperVoice(
                session=onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"]),
                config=PiperConfig.from_dict(json.loads(config.read_bytes())),
            )

    def speak(self, text: str, sample_rate: int) -> bytes:
        """Return 16-bit mono audio, which is empty if `text` has nothing to pronounce."""
        # Piper interprets text in double brackets as phonemes.
        chunks = [chunk.audio_float_array for chunk in self._voice.synthesize(re.sub(r"\[+", "[", text))]
        if not chunks:
            return b""
        samples = soxr.resample(np.concatenate(chunks), self._voice.config.sample_rate, sample_rate)
        return bytes((np.clip(samples * _VOLUME, -1, 1) * 32767).astype(np.int16).tobytes())


def _get_voice_files(name: str) -> tuple[Path, Path]:
    if user_path := files.find_user_path(name):
        return user_path, user_path.with_name(f"{user_path.name}.json")
    if not (match := _VOICE_NAME_PATTERN.fullmatch(name)):
        raise TurntapeError(
            f"{_SETTING_NAME}: {name!r} is neither a Piper voice, such as en_US-john-medium, "
            "nor an .onnx file."
        )
    file = "{language}/{locale}/{speaker}/{quality}/{name}.onnx".format(name=name, **match.groupdict())
    config = files.download_file("rhasspy/piper-voices", f"{file}.json", _SETTING_NAME)
    return files.download_file("rhasspy/piper-voices", file, _SETTING_NAME), config
