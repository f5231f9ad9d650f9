"""Builds the events of a call, for tests that need stored data but no pipeline."""

import itertools
import json
from dataclasses import dataclass, replace

import numpy as np
import soundfile

from turntape.core import events as ev
from turntape.core.messages import (
    Message,
    Usage,
    build_chain,
    create_tool_call_block,
    create_tool_result_block,
)
from turntape.store.calls import replace_turns, save_events
from turntape.store.files import get_wav_path, make_private_directory
from turntape.turns import derive

GREETING = "I am here and ready to help!"
PROMPT = "You are a helpful voice assistant. Keep your replies short."
STT = ev.Service("deepgram", "nova-3-general")
LLM = ev.Service("openai", "gpt-4o")
TTS = ev.Service("cartesia", "sonic-3.6", "a-voice")
TOOLS = ({"name": "roll_dice", "description": "Roll a die.", "parameters": {"type": "object"}},)
WORD_S = 0.3


@dataclass(frozen=True)
class Exchange:
    """The text and the stage durations of one scripted turn."""

    said: str | None = "What is the capital of France?"  # None: the bot speaks first.
    reply: str = "The capital of France is Paris."
    stt_s: float = 0.15
    llm_s: float = 0.4
    tts_s: float = 0.12
    leading_silence_s: float = 0.0
    network_s: float | None = 0.14  # None: the caller's page reports nothing.
    tool_s: float | None = None
    cut_after_words: int | None = None  # The next exchange's caller barges in.
    fails: str | None = None  # "llm" or "tts"
    cached_tokens: int = 0
    stall_s: float | None = None


CONVERSATION = (
    Exchange(None, GREETING),
    Exchange(),
    Exchange("Roll a die for me.", "You rolled a four.", tool_s=0.2),
    Exchange("Tell me a story.", "Once upon a time there lived a very patient fox.", cut_after_words=4),
    Exchange("Thanks, goodbye.", "Goodbye!", leading_silence_s=0.15),
)


class CallScript:
    """Appends events to `events` while it advances `now_s`."""

    def __init__(self, session_id, llm):
        self.session_id = session_id
        self.llm = llm
        self.events = []
        self.now_s = 0.3
        self._stt_billed_until_s = 0.0
        self._messages = [Message.of("system", PROMPT)]
        self._logged_hashes = set()
        self._id_counter = itertools.count(1)

    def emit_at(self, at_s, kind, **fields):
        self.events.append(kind(at_s=at_s, seq=len(self.events), **fields))

    def emit_after(self, elapsed_s, kind, **fields):
        self.now_s += elapsed_s
        self.emit_at(self.now_s, kind, **fields)

    def add_utterance(self, exchange):
        """Emit the caller's side of `exchange`, and return the end of the speech."""
        start_s = self.now_s
        end_s = start_s + WORD_S * len(exchange.said.split())
        self.emit_at(start_s, ev.CallerSoundStarted)
        self.emit_after(0.2, ev.VoiceStarted, delay_s=0.2)
        self.emit_after(0.001, ev.CallerTurnStarted)
        self.emit_after(0.001, ev.Interrupted)
        self.emit_at(end_s, ev.CallerSound, start_s=start_s)
        self.emit_after(end_s + 0.3 - self.now_s, ev.VoiceStopped, delay_s=0.2)
        audio_s = self.now_s - self._stt_billed_until_s
        self.emit_after(exchange.stt_s, ev.SttUsageReported, service=STT, audio_s=audio_s)
        self._stt_billed_until_s = self.now_s
        self.emit_after(0, ev.Transcript, text=exchange.said)
        self.emit_after(0.01, ev.CallerTurnEnded)
        self._messages.append(Message.of("user", exchange.said))
        return end_s

    def add_llm_request(self):
        """Emit `LlmRequested`, and return its id."""
        nodes = build_chain(self._messages)
        new_nodes = tuple(node for node in nodes if node.hash not in self._logged_hashes)
        self._logged_hashes.update(node.hash for node in new_nodes)
        request_id = f"{self.session_id}-{next(self._id_counter)}"
        context = {"context_hash": nodes[-1].hash, "new_nodes": new_nodes, "tools": TOOLS}
        self.emit_after(0, ev.LlmRequested, request_id=request_id, service=self.llm, **context)
        return request_id

    def add_llm_response(self, exchange, text="", tool_calls=()):
        """Emit a complete LLM request, and return its id."""
        request_id = self.add_llm_request()
        self.emit_after(exchange.llm_s, ev.LlmFirstToken, request_id=request_id)
        input_tokens = 80 + sum(len(message.text) // 4 for message in self._messages) + exchange.cached_tokens
        usage = Usage(input_tokens, 5 + len(text) // 4, exchange.cached_tokens)
        self.emit_after(0.1, ev.LlmUsageReported, request_id=request_id, usage=usage)
        self.emit_after(0, ev.LlmFinished, request_id=request_id, text=text, tool_calls=tool_calls)
        return request_id

    def add_tool_call(self, exchange):
        call_id = f"call_{next(self._id_counter)}"
        arguments = {"sides": 6}
        result = {"rolled": 4}
        call = create_tool_call_block(call_id, "roll_dice", arguments)
        self.add_llm_response(exchange, tool_calls=(call,))
        self.emit_after(0, ev.ToolStarted, call_id=call_id, name="roll_dice", arguments=arguments)
        self.emit_after(exchange.tool_s, ev.ToolFinished, call_id=call_id, name="roll_dice", result=result)
        result_message = Message("tool", (create_tool_result_block(call_id, json.dumps(result)),))
        self._messages += [Message.of("assistant", "", [call]), result_message]

    def add_tts_request(self, text, request_id):
        """Emit `SpeechRequested`, in the request's own TTS context."""
        ids = {"request_id": request_id, "context_id": get_context_id(request_id)}
        self.emit_after(0, ev.SpeechRequested, service=TTS, text=text, characters=len(text), **ids)

    def add_playback(self, exchange, request_id, speech_end_s=None):
        """Emit the synthesis and playback of `exchange.reply`, and the client's report of it."""
        context_id = get_context_id(request_id)
        ids = {"request_id": request_id, "context_id": context_id}
        words = exchange.reply.split()
        played_words = words[: exchange.cut_after_words]
        silence_s = exchange.leading_silence_s
        self.emit_after(exchange.tts_s, ev.SpeechStarted, **ids)
        self.emit_at(self.now_s + 0.2, ev.SpeechFinished, audio_s=silence_s + WORD_S * len(words), **ids)
        self.emit_after(0.01, ev.PlaybackStarted, context_id=context_id)
        self.emit_after(silence_s, ev.BotSoundStarted, after_silence_s=silence_s)
        if speech_end_s and exchange.network_s is not None:
            gap_s = self.now_s - speech_end_s + exchange.network_s
            self.emit_at(self.now_s + 0.1, ev.CallerReported, gap_s=gap_s)
        for index, word in enumerate(played_words):
            self.emit_at(self.now_s + index * WORD_S, ev.TextPlayed, text=word, context_id=context_id)
        sound_s = WORD_S * len(played_words)
        self.emit_after(sound_s, ev.BotSoundStopped)
        self.emit_after(0, ev.PlaybackStopped, played_s=silence_s + sound_s, context_id=context_id)
        self._messages.append(Message.of("assistant", " ".join(played_words)))
        self.now_s += -0.22 if exchange.cut_after_words else 1.2

    def add_exchange(self, exchange):
        speech_end_s = self.add_utterance(exchange) if exchange.said else None
        if exchange.stall_s:
            self.emit_at(self.now_s + 0.05, ev.LoopStalled, duration_s=exchange.stall_s)
        if exchange.tool_s is not None:
            self.add_tool_call(exchange)
        if exchange.fails == "llm":
            request_id = self.add_llm_request()
            error = {"stage": "llm", "message": "Error code: 500", "request_id": request_id}
            self.emit_after(exchange.llm_s, ev.ErrorReported, **error)
            self.emit_after(0, ev.LlmFinished, request_id=request_id)
        else:
            request_id = self.add_llm_response(exchange, exchange.reply)
            self.add_tts_request(exchange.reply, request_id)
            if not exchange.fails:
                self.add_playback(exchange, request_id, speech_end_s)
                return
            self.emit_after(exchange.tts_s, ev.ErrorReported, stage="tts", message="The socket closed")
        self.now_s += 3


def get_context_id(request_id):
    return f"tts-{request_id}"


def start_call_script():
    """Return a `CallScript` that holds only `CallStarted`."""
    start = create_scripted_call([])[0]
    script = CallScript(start.session_id, start.llm)
    script.events.append(start)
    return script


def remove_join_ids(events):
    """Return `events` as release 0.1.0 stored them, without the ids that link TTS and playback events."""

    def remove_id(event):
        match event:
            case ev.TtsSpeakRequested() | ev.SpeechRequested() | ev.SpeechStarted() | ev.SpeechFinished():
                return replace(event, request_id=None)
            case ev.PlaybackStarted() | ev.PlaybackStopped() | ev.TextPlayed():
                return replace(event, context_id=None)
        return event

    return list(map(remove_id, events))


def create_scripted_call(
    exchanges=CONVERSATION,
    *,
    session_id="1800000000-abc123",
    started_at=1.8e9,
    model="gpt-4o",
    ended=True,
    **call,
):
    """Return the events of a call. `call` takes caller_id, tags, release, environment and prompt_hash."""
    llm = ev.Service("anthropic" if model.startswith("claude") else "openai", model)
    script = CallScript(session_id, llm)
    script.emit_at(
        0.0, ev.CallStarted, session_id=session_id, started_at=started_at, stt=STT, llm=llm, tts=TTS, **call
    )
    for exchange in exchanges:
        script.add_exchange(exchange)
    if ended:
        script.emit_after(0.5, ev.CallEnded, reason="hangup")
    return script.events


def store_call(store, exchanges=CONVERSATION, *, wav=True, sample_rate=16000, **call):
    """Write a scripted call's events, rows and WAV. Returns its Call and Turns."""
    events = create_scripted_call(exchanges, **call)
    derived_call, turns = derive(events)
    if not call.get("ended", True):
        derived_call = replace(derived_call, ended_at=None, end_reason=None)
    if wav:  # First, so that a page that sees the rows also finds their audio.
        make_private_directory(store.data_dir)
        audio = synthesize_turn_audio(turns, max(event.at_s for event in events), sample_rate)
        soundfile.write(
            get_wav_path(store.data_dir, derived_call.session_id), audio, sample_rate, subtype="PCM_16"
        )
    with store.write() as connection:
        save_events(connection, derived_call.session_id, events)
        replace_turns(connection, derived_call, turns)
    return derived_call, turns


def synthesize_turn_audio(turns, duration_s, sample_rate):
    """Return stereo audio: 150 Hz on the left for the caller's speech, 230 Hz on the right for playback."""
    audio = np.zeros((round(duration_s * sample_rate), 2), np.float32)
    for turn in turns:
        for channel, span in enumerate((turn.timeline.caller_speech, turn.timeline.playback)):
            if span:
                samples = audio[round(span.start_s * sample_rate) : round(span.end_s * sample_rate), channel]
                time_s = np.arange(len(samples)) / sample_rate
                envelope = 0.08 + 0.3 * np.abs(np.sin(11 * time_s) * np.cos(2.3 * time_s + turn.turn_number))
                samples[:] = envelope * np.sin(2 * np.pi * (150, 230)[channel] * time_s)
    return audio
