"""The error in the end of real speech, beside Silero VAD's. docs/benchmarks.md has the method.

python benchmarks/speech_detection.py DATA_DIRECTORY
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from pipecat.audio.vad.silero import SileroVADAnalyzer

from turntape.caller.speech import resample
from turntape.testing import RATE

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import real_speech

NOISE_SNR_DB = {"room": 10, "white": 25, "babble": 20}


def measure_silero_errors_s(recording, sample_rate):
    """Silero's end of speech is the end of its last window with a confidence above 0.5."""
    vad = SileroVADAnalyzer(sample_rate=sample_rate)
    vad.set_sample_rate(sample_rate)
    size = vad.num_frames_required()
    samples = resample(recording.speech.samples, RATE, sample_rate)
    windows = samples[: len(samples) // size * size].reshape(-1, size)
    is_speech = [np.ravel(vad.voice_confidence(window.tobytes()))[0] > 0.5 for window in windows]
    runs_s = np.flatnonzero(np.diff([0, *is_speech, 0])).reshape(-1, 2) * size / sample_rate
    return [
        max((run_end_s for run_start_s, run_end_s in runs_s if run_start_s < end_s + 0.3), default=start_s)
        - end_s
        for start_s, end_s in recording.spans
    ]


def make_conditions(data_directory, recordings):
    random = np.random.default_rng(1)
    yield "as recorded", recordings
    yield (
        "12 dB softer",
        [replace(each, speech=real_speech.mix_noise(each.speech, gain=0.25)) for each in recordings],
    )
    for kind, snr_db in NOISE_SNR_DB.items():
        noisy = [real_speech.add_noise(data_directory, each, kind, snr_db, random) for each in recordings]
        yield f"{kind} noise, {snr_db} dB down", noisy


def main(data_directory):
    corpora = {
        "Questions, 16 kHz": (real_speech.load_question_recordings(data_directory), 16000),
        # The detector's constants were chosen on the other half of the calls.
        "Phone calls, 8 kHz": (real_speech.load_phone_recordings(data_directory, slice(1, None, 2)), 8000),
        "Meetings, 16 kHz": (real_speech.load_meeting_recordings(data_directory), 16000),
    }
    print("| Speech | Condition | Ends | Median, ms | p90 | Silero's median | Silero's p90 |")
    print("|---" * 7 + "|")
    for corpus, (recordings, sample_rate) in corpora.items():
        for condition, varied in make_conditions(data_directory, list(recordings)):
            cells = []
            for measure in (real_speech.measure_end_errors_s, measure_silero_errors_s):
                errors_ms = 1000 * np.abs(np.concatenate([measure(each, sample_rate) for each in varied]))
                cells += [f"{value:.0f}" for value in np.percentile(errors_ms, [50, 90])]
            print(f"| {corpus} | {condition} | {len(errors_ms)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    main(parser.parse_args().data_directory)
