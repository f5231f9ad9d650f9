"""CPU time and word errors of the local STT, against faster-whisper on the same weights and one thread."""

import argparse
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from faster_whisper import WhisperModel

from turntape.bot import local
from turntape.bot.local import convert, files
from turntape.caller.speech import resample
from turntape.testing import LINES, Speech, speak


def load_meeting_clips(directory: Path) -> Iterator[tuple[Speech, str]]:
    for name, label in json.loads((directory / "labels.json").read_bytes()).items():
        for channel, side in enumerate((label["left"], label["right"])):
            start_s, end_s = max(0, side["speech_s"][0][0] - 0.5), side["speech_s"][-1][1] + 0.2
            yield Speech.read(directory / name, channel=channel, start_s=start_s, end_s=end_s), side["text"]


def split_words(text: str) -> list[str]:
    return [word for word in re.findall(r"[\w']+", text.lower()) if word not in ("um", "uh")]


def count_word_errors(spoken: list[str], transcribed: list[str]) -> int:
    row = list(range(len(transcribed) + 1))
    for word in spoken:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(transcribed):
            row.append(min(row[-1] + 1, above[index + 1] + 1, above[index] + (word != other)))
    return row[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, help="a directory of stereo WAVs, with their labels.json")
    options = parser.parse_args()
    name = local.prepare_stt()
    turntape_side = local.stt.models.get(name)
    directory = files.get_converted_model_directory(
        name, "TURNTAPE_LOCAL_STT_MODEL", convert.WHISPER_FILES, convert.convert_whisper
    )
    reference = WhisperModel(str(directory), device="cpu", compute_type="int8", cpu_threads=1)

    def faster_whisper(samples: np.ndarray) -> str:
        fastest_options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
        return " ".join(
            part.text for part in reference.transcribe(samples / np.float32(32768), **fastest_options)[0]
        )

    engines = {
        "ours": lambda s: turntape_side.transcribe(s.tobytes(), 16_000, "en"),
        "faster-whisper": faster_whisper,
    }
    faster_whisper(np.zeros(16_000, np.int16))
    sets = {"synthetic": [(Speech.silence(0.7) + speak(line) + Speech.silence(0.2), line) for line in LINES]}
    if options.speech:
        sets["recorded"] = list(load_meeting_clips(options.speech))
    for title, clips in sets.items():
        cpu_s, wrong = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0)
        for speech, text in clips:
            samples = resample(speech.samples, 48_000, 16_000)
            for engine, transcribe in engines.items():
                started_at = time.process_time()
                transcribed = transcribe(samples)
                cpu_s[engine] += time.process_time() - started_at
                wrong[engine] += count_word_errors(split_words(text), split_words(transcribed))
        print(f"{title}: {len(clips)} clips, {sum(len(split_words(text)) for _, text in clips)} words")
        for engine in engines:
            print(f"  {engine:15}{cpu_s[engine] / len(clips) * 1000:5.0f} ms a clip, {wrong[engine]} errors")
        print(f"  {cpu_s['faster-whisper'] / cpu_s['ours']:.1f} times as fast")


if __name__ == "__main__":
    main()
