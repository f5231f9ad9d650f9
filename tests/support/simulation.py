"""A long call on a simulated clock, through the real recorder and sinks, with a drifting caller clock."""

import itertools
from dataclasses import replace

import numpy as np
import soundfile
from support.calls import LLM, Exchange, create_scripted_call

from turntape.audio.stereo_mixer import AudioChunk, StereoMixer
from turntape.core import events as ev
from turntape.core.settings import Settings
from turntape.observer.context_log import ContextLog, ContextSnapshot
from turntape.recording.privacy import PrivacyFilter
from turntape.recording.recorder import STEP_INTERVAL_S, Recorder
from turntape.sinks.registry import create_sinks

INPUT_RATE = 16000
OUTPUT_RATE = 24000
INPUT_FRAME_S = 0.02
OUTPUT_FRAME_S = 0.04
OUTPUT_WRITE_DELAY_S = 0.03
STEPS_PER_FLUSH = 40
AUDIBLE_AMPLITUDE = 328  # -40 dBFS
# The recorder creates these itself, so the script's copies are skipped.
RECORDER_EVENT_TYPES = (
    ev.CallStarted,
    ev.CallEnded,
    ev.CallerSoundStarted,
    ev.CallerSound,
    ev.BotSoundStarted,
    ev.BotSoundStopped,
)


def create_tone(sample_rate, duration_s):
    times_s = np.arange(round(sample_rate * duration_s)) / sample_rate
    return (6000 * np.sin(2 * np.pi * 200 * times_s)).astype(np.int16).tobytes()


class LongCall:
    """Repeats one exchange. `caller_intervals` and `bot_intervals` have each sound's true (start, end)."""

    def __init__(self, drift=200e-6, jitter_s=0.03, session_id="long"):
        self.now_s = 0.0
        self.drift = drift
        self.jitter_s = jitter_s
        self.caller_intervals = []
        self.bot_intervals = []
        self.recorder = Recorder(PrivacyFilter(redacts=False), clock=lambda: self.now_s)
        self._context_log = ContextLog(self.recorder.privacy_filter)
        self._messages = []
        self._random = np.random.default_rng(0)
        self._input_frame_indexes = itertools.count()
        self._received_until_s = 0.0
        self._played_until_s = 0.0
        self._script = sorted(create_scripted_call([Exchange(network_s=None)]), key=lambda event: event.at_s)
        self._scheduled_events = []
        settings = Settings.load()
        for name in ("store", "wav"):
            for sink in create_sinks(name, settings):
                self.recorder.add_sink(sink)
        started_at = self.recorder.start_clock(StereoMixer(INPUT_RATE, OUTPUT_RATE))
        self.recorder.open(ev.CallStarted(at_s=0.0, session_id=session_id, started_at=started_at, llm=LLM))

    def run_until(self, end_s):
        while self.now_s < end_s:
            if not self._scheduled_events:
                self._schedule_exchange()
            self.now_s += STEP_INTERVAL_S
            self._add_input_audio()
            self._add_output_audio()
            while self._scheduled_events and self._scheduled_events[0].at_s <= self.now_s:
                self._emit_event(self._scheduled_events.pop(0))
            self.recorder.step()
            if round(self.now_s / STEP_INTERVAL_S) % STEPS_PER_FLUSH == 0:
                self.recorder.dispatcher.flush()  # In real time the sinks keep up without this.

    def end(self):
        self.recorder.end("hangup")
        self.recorder.step(is_final=True)
        self.recorder.close()

    def _schedule_exchange(self):
        start_s = self.now_s + 0.5
        exchange_index = len(self.caller_intervals)
        for event in self._script:
            ids = {
                name: f"{getattr(event, name)}-{exchange_index}"
                for name in ("request_id", "context_id")
                if getattr(event, name, None)
            }
            self._scheduled_events.append(replace(event, at_s=start_s + event.at_s, **ids))
        time_by_type = {type(event): event.at_s for event in self._scheduled_events}
        self.caller_intervals.append((time_by_type[ev.CallerSoundStarted], time_by_type[ev.CallerSound]))
        self.bot_intervals.append((time_by_type[ev.BotSoundStarted], time_by_type[ev.BotSoundStopped]))
        self._played_until_s = time_by_type[ev.BotSoundStarted]

    def _emit_event(self, event):
        if isinstance(event, ev.Transcript | ev.LlmFinished):
            role = "user" if isinstance(event, ev.Transcript) else "assistant"
            self._messages.append({"role": role, "content": event.text})
        if isinstance(event, ev.LlmRequested):
            messages = [dict(message) for message in self._messages]
            event = self._context_log.attach_context(event, ContextSnapshot(messages, []))
        if not isinstance(event, RECORDER_EVENT_TYPES):
            self.recorder.defer(self.recorder.record, event)

    def _add_input_audio(self):
        start_s, end_s = self.caller_intervals[-1]
        frame_s = INPUT_FRAME_S * (1 + self.drift)
        while self._received_until_s < self.now_s - self.jitter_s - frame_s:
            midpoint_s = (next(self._input_frame_indexes) + 0.5) * frame_s
            arrival_s = midpoint_s + frame_s / 2 + self.jitter_s * self._random.random() ** 3
            self._received_until_s = max(self._received_until_s, arrival_s)
            pcm = create_tone(INPUT_RATE, INPUT_FRAME_S) if start_s <= midpoint_s < end_s else bytes(640)
            self.recorder.add_input_audio(AudioChunk(self._received_until_s, pcm, INPUT_RATE, 1))

    def _add_output_audio(self):
        start_s, end_s = self.bot_intervals[-1]
        while self._played_until_s < min(self.now_s - OUTPUT_WRITE_DELAY_S, end_s - OUTPUT_FRAME_S / 2):
            pcm = create_tone(OUTPUT_RATE, OUTPUT_FRAME_S)
            chunk = AudioChunk(self._played_until_s + OUTPUT_WRITE_DELAY_S, pcm, OUTPUT_RATE, 1)
            self.recorder.add_output_audio(chunk, start_s)
            self._played_until_s += OUTPUT_FRAME_S


def measure_max_drift_s(call, wav_path):
    """Return the largest offset between a sound's onset in the WAV and its true time, in the last minute."""
    lead_s = 0.4
    errors_s = []
    for channel, intervals in enumerate((call.caller_intervals, call.bot_intervals)):
        for start_s, _ in intervals[-11:-1]:
            first_sample = round((start_s - lead_s) * OUTPUT_RATE)
            audio, _ = soundfile.read(wav_path, frames=OUTPUT_RATE, start=first_sample, dtype="int16")
            onset_s = np.argmax(np.abs(audio[:, channel]) > AUDIBLE_AMPLITUDE) / OUTPUT_RATE
            errors_s.append(abs(onset_s - lead_s))
    return max(errors_s)
