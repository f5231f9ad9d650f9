"""Regenerates the clips in turntape.caller. Needs the `local` extra and `onnx`.

Piper's output is random, so this keeps the sample with Smart Turn's highest end-of-turn probability.
"""

import json
from itertools import groupby
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
from piper_tts import PiperVoice

CLIPS_DIRECTORY = Path(__file__).parents[2] / "src/turntape/caller/clips"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16_000
LINES = [
    "What is your name?",
    "Please roll two dice.",
    "Tell me a long story.",
    "Thank you, that is all.",
    "What time do you open tomorrow?",
    "Wait, stop right there.",
    "I would like to book a table on Friday evening.",
    "How much does it cost?",
    "My name is Alex and I live in Lisbon.",
    "Which city is France's capital?",
]


def synthesize_line(voice, text):
    (chunk,) = voice.synthesize(text, include_alignments=True)
    audio = soxr.resample(chunk.audio_float_array, chunk.sample_rate, RATE) * 0.6
    audible_times_s = np.flatnonzero(np.abs(audio) > 0.01) / RATE
    ends = np.cumsum([phoneme.num_samples for phoneme in chunk.phoneme_alignments]) / chunk.sample_rate
    timed = zip(chunk.phoneme_alignments, [0, *ends], ends, strict=False)
    words = [
        list(group) for gap, group in groupby(timed, lambda item: item[0].phoneme in " ^$,.?") if not gap
    ]
    assert len(words) == len(text.split()), text
    start_s = max(0, audible_times_s[0] - 0.02)
    end_s = audible_times_s[-1] + 0.03
    times = np.clip([[word[0][1], word[-1][2]] for word in words], audible_times_s[0], audible_times_s[-1])
    times[-1, 1] = audible_times_s[-1]
    return audio[round(start_s * RATE) : round(end_s * RATE)], (times - start_s).round(3).tolist()


def get_end_of_turn_probability(analyzer, audio):
    noise = np.random.default_rng(0).normal
    padded_clips = [np.pad(audio, (RATE // 2, round(after_s * RATE))) for after_s in (0.2, 0.3)]
    return min(
        analyzer._predict_endpoint((sound + noise(0, level, len(sound))).astype(np.float32))["probability"]
        for sound in padded_clips
        for level in (0, 1e-4)
    )


if __name__ == "__main__":
    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    voice = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", VOICE), include_alignments=True)
    analyzer = LocalSmartTurnAnalyzerV3()
    word_times = {}
    for number, text in enumerate(LINES):
        audio, word_times[text] = max(
            (synthesize_line(voice, text) for _ in range(6)),
            key=lambda candidate: get_end_of_turn_probability(analyzer, candidate[0]),
        )
        soundfile.write(CLIPS_DIRECTORY / f"{number}.ogg", audio, RATE)
        print(f"{get_end_of_turn_probability(analyzer, audio):.2f} {text}")
    rows = ",\n".join(f"{json.dumps(text)}: {json.dumps(times)}" for text, times in word_times.items())
    (CLIPS_DIRECTORY / "lines.json").write_text(f"{{\n{rows}\n}}\n")
