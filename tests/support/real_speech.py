"""Real speech with labelled word times, and noise to mix into it. docs/benchmarks.md names the sources."""

import json
from dataclasses import dataclass, replace

import numpy as np

from turntape.audio.speech_detection import detect_speech, select_foreground
from turntape.caller.speech import resample
from turntape.testing import RATE, Speech, Word

NOISE_KINDS = ("room", "white", "babble")
MIN_PAUSE_S = 1.0


@dataclass(frozen=True)
class Recording:
    """One speaker's channel. `spans` holds the start and end of each utterance that a pause follows."""

    speech: Speech
    spans: list[tuple[float, float]]


def load_questions(data_directory):
    labels = json.loads((data_directory / "questions/words.json").read_text())
    return [
        Speech(Speech.read(data_directory / "questions" / name).samples, tuple(Word(*word) for word in words))
        for name, words in labels.items()
    ]


def load_question_recordings(data_directory):
    room = Speech.read(data_directory / "questions/room.flac", end_s=2)
    padded = [room + question + room for question in load_questions(data_directory)]
    return [Recording(speech, [(speech.words[0].start_s, speech.words[-1].end_s)]) for speech in padded]


def load_phone_recordings(data_directory, calls=slice(None)):
    """Yield both channels of the selected calls, in the order of their file names."""
    labels = json.loads((data_directory / "phone-calls/labels.json").read_text())
    for name in sorted(labels)[calls]:
        for channel, role in enumerate(("caller", "agent")):
            samples = Speech.read(data_directory / "phone-calls" / name, channel=channel).samples
            segments = [segment for segment in labels[name] if segment["role"] == role]
            next_starts_s = [segment["start_s"] for segment in segments[1:]] + [len(samples) / RATE]
            words = []
            spans = []
            for segment, next_start_s in zip(segments, next_starts_s, strict=False):
                segment_words = [Word(*word) for word in segment["words"] or ()]
                words += segment_words
                ends_in_word = segment_words and segment_words[-1].text[0].isalpha()  # Not "[noise]".
                if ends_in_word and next_start_s - segment_words[-1].end_s >= MIN_PAUSE_S:
                    spans.append((segment_words[0].start_s, segment_words[-1].end_s))
            if spans:
                yield Recording(Speech(samples, tuple(words)), spans)


def load_meeting_recordings(data_directory):
    for name, labels in json.loads((data_directory / "speech/labels.json").read_text()).items():
        for channel, side in enumerate(("left", "right")):
            speech = Speech.read(data_directory / "speech" / name, channel=channel)
            spans = labels[side]["speech_s"]
            next_starts_s = [start_s for start_s, _ in spans[1:]] + [speech.duration_s]
            spans = [
                span for span, next_s in zip(spans, next_starts_s, strict=True) if next_s - span[1] > 0.5
            ]
            if spans:
                yield Recording(speech, spans)


def cut_utterance(recording, span):
    """Return one utterance with 0.5 s of its own line noise on each side."""
    start_s = max(0.0, span[0] - 0.5)
    samples = recording.speech.samples[round(start_s * RATE) : round((span[1] + 0.5) * RATE)]
    words = [
        word.with_offset(-start_s) for word in recording.speech.words if span[0] <= word.start_s < span[1]
    ]
    return Speech(samples, tuple(words))


def make_noise(data_directory, kind, sample_count, random):
    """Return noise with an RMS of 1. Babble is four people talking at once."""
    if kind == "white":
        return random.normal(size=sample_count)
    if kind == "room":
        sources = [Speech.read(data_directory / "questions/room.flac").samples]
    else:
        paths = sorted((data_directory / "speech").glob("*.wav"))[:4]
        sources = [Speech.read(path, channel=1).samples for path in paths]
    rolled = [np.roll(source / source.std(), random.integers(len(source))) for source in sources]
    noise = sum(np.resize(source, sample_count) for source in rolled)
    return noise / noise.std()


def mix_noise(speech, noise=0.0, gain=1.0):
    return replace(speech, samples=np.clip(speech.samples * gain + noise, -32768, 32767).astype(np.int16))


def add_noise(data_directory, recording, kind, snr_db, random):
    samples = recording.speech.samples
    utterances = [samples[round(start_s * RATE) : round(end_s * RATE)] for start_s, end_s in recording.spans]
    noise_rms = np.concatenate(utterances).std() / 10 ** (snr_db / 20)
    noise = noise_rms * make_noise(data_directory, kind, len(samples), random)
    return replace(recording, speech=mix_noise(recording.speech, noise))


def join_in_room(data_directory, utterances, pause_s):
    """Return a microphone signal with a pause before each utterance and room noise throughout."""
    microphone = Speech.silence(pause_s)
    for utterance in utterances:
        microphone += utterance + Speech.silence(pause_s)
    room = Speech.read(data_directory / "questions/room.flac").samples
    return mix_noise(microphone, np.resize(room, len(microphone.samples)))


def measure_end_errors_s(recording, sample_rate):
    """Return the detected minus the labelled end of each utterance."""
    segments = detect_speech(resample(recording.speech.samples, RATE, sample_rate), sample_rate)
    errors_s = []
    for start_s, end_s in recording.spans:
        # In a call, the transcript arrives about 0.3 s after the last word and excludes later sounds.
        nearby = [
            segment for segment in segments if segment.end_s > start_s - 1 and segment.start_s < end_s + 0.3
        ]
        foreground = select_foreground(nearby)
        errors_s.append((foreground[-1].end_s if foreground else start_s) - end_s)
    return errors_s


def locate_ends_s(utterances, samples, pause_s):
    """Return where each utterance's last word ends in `samples`, a recording of `join_in_room`.

    It uses waveform cross-correlation, so it shares nothing with the speech detector.
    """
    sample_rate = 8000
    recorded = np.diff(resample(samples, RATE, sample_rate).astype(float))
    ends_s = []
    search_start_s = 0.0
    for utterance in utterances:
        end_s = utterance.words[-1].end_s
        # Only the last 1.5 s, because a recording's clock can slip within a long utterance.
        tail = utterance.samples[round(max(0, end_s - 1.5) * RATE) : round(end_s * RATE)]
        template = np.diff(resample(tail, RATE, sample_rate).astype(float))
        offset = round(search_start_s * sample_rate)
        window = recorded[offset : offset + round((pause_s + utterance.duration_s + 3) * sample_rate)]
        spectrum = np.fft.rfft(window) * np.fft.rfft(template, len(window)).conj()
        lag = int(np.abs(np.fft.irfft(spectrum / (np.abs(spectrum) ** 0.5 + 1e-9))).argmax())
        search_start_s = (offset + lag + len(template)) / sample_rate
        ends_s.append(search_start_s)
    return ends_s


def load_room_noise(data_directory, duration_s):
    samples = Speech.read(data_directory / "questions/room.flac").samples
    return Speech(np.resize(samples, round(duration_s * RATE)))
