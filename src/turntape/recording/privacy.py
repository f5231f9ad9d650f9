"""Removes text and audio while a recording is paused, and applies redaction."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turntape.core import events as ev
from turntape.core import redaction
from turntape.core.messages import Block, Message
from turntape.core.settings import mask_secrets
from turntape.turns.records import Audio, Events, Interval, Record, Turn

HIDDEN_TEXT = "[not recorded]"
BYTES_PER_STEREO_SAMPLE = 4
_SPEECH_MARGIN_S = 0.25
# A frame that arrives just after a pause begins is placed before it, by up to this much.
_MAX_FRAME_S = 0.1
_MAX_PREVIOUS_TEXT_LENGTH = 200
_CALLER_CHANNEL = 0
# Their text arrives in fragments, so one number can span several events.
_FRAGMENT_EVENT_TYPES = (ev.Transcript, ev.TextPlayed, ev.SpeechRequested, ev.TtsSpeakRequested)


class PrivacyFilter:
    """Filters everything before a sink receives it. Used only on the recorder's thread."""

    def __init__(self, *, redacts: bool) -> None:
        self._is_redaction_enabled = redacts
        self._pauses: list[Interval] = []
        self._is_hiding_text = False
        self._is_hiding_history = False
        self._hidden_messages: list[Message] = []
        self._seen_message_keys: set[int] = set()
        self._types_with_placeholder: set[type] = set()
        self._previous_text_by_type: dict[type, str] = {}
        self._buffered_audio: deque[Audio] = deque()
        self._redacted_fragments: list[ev.Event] = []
        self._unredacted_caller_speech: list[Interval] = []
        self._redacted_playback: list[Interval] = []

    @property
    def _is_paused(self) -> bool:
        return bool(self._pauses) and self._pauses[-1].end_s == math.inf

    def filter_event(self, event: ev.Event) -> ev.Event:
        """Return `event` with its text hidden or masked. Fragments are masked later, by `redact_turn`."""
        self._update_pause_state(event)
        if not self._is_hiding_text:
            if self._is_redaction_enabled or isinstance(event, ev.ToolFinished):
                return _map_content(event, self._mask_value)
            return event
        if isinstance(event, _FRAGMENT_EVENT_TYPES):
            text = "" if type(event) in self._types_with_placeholder else HIDDEN_TEXT
            self._types_with_placeholder.add(type(event))
            return replace(event, text=text)
        return _map_content(event, _hide_value)

    def filter_messages(self, new_messages: Sequence[Message]) -> Iterator[Message]:
        """Filter the messages that are new in an LLM request, which still has the text of a pause."""
        self._mark_paused_messages(new_messages)
        self._mark_inserted_summaries(new_messages)
        for message in new_messages:
            yield self._filter_message(message)

    def redact_turn(self, events: list[ev.Event]) -> list[ev.Event]:
        """Return a complete turn's `events` with their text fragments masked."""
        if not self._is_redaction_enabled:
            return events
        redacted_by_seq: dict[int, ev.Event] = {}
        for event_type in _FRAGMENT_EVENT_TYPES:
            fragments = [event for event in events if isinstance(event, event_type)]
            separator = "" if all(getattr(fragment, "spaced", False) for fragment in fragments) else " "
            texts = self._mask_continuation(event_type, [fragment.text for fragment in fragments], separator)
            for fragment, text in zip(fragments, texts, strict=True):
                redacted_by_seq[fragment.seq] = replace(fragment, text=text)
        self._redacted_fragments += redacted_by_seq.values()
        return [redacted_by_seq.get(event.seq, event) for event in events]

    def release(
        self, records: Sequence[Record], get_complete_until_s: Callable[[], float]
    ) -> Iterator[Record]:
        """Yield the records that sinks may receive now, from `records` and from the buffered ones.

        With redaction, audio is buffered until `get_complete_until_s()` shows that its turn is complete.
        """
        turns = [record for record in records if isinstance(record, Turn)]
        for record in records:
            if isinstance(record, Audio):
                self._buffered_audio.append(record)
            elif isinstance(record, Events):
                yield _remove_fragments(record) if self._is_redaction_enabled else record
        if self._is_redaction_enabled and turns:
            yield Events(turns[0].session_id, tuple(self._redacted_fragments))
            self._redacted_fragments = []
            for turn in turns:
                self._classify_turn_audio(turn)
        complete_until_s = get_complete_until_s() if self._is_redaction_enabled else math.inf
        while self._buffered_audio and _get_interval(self._buffered_audio[0]).end_s <= complete_until_s:
            audio = self._buffered_audio.popleft()
            if not self._is_in_initial_pause(audio):
                yield self._mute_audio(audio)
        yield from turns

    def _update_pause_state(self, event: ev.Event) -> None:
        match event:
            case ev.RecordingPaused() if not self._is_paused:
                self._pauses.append(Interval(max(0.0, event.at_s - _MAX_FRAME_S), math.inf))
                self._is_hiding_text = True
                self._is_hiding_history = True
            case ev.RecordingResumed() if self._is_paused:
                self._pauses[-1] = Interval(self._pauses[-1].start_s, event.at_s)
            case ev.CallerTurnStarted() | ev.Transcript(typed=True):
                # Transcripts lag speech, so text stays hidden until the caller's next turn.
                self._is_hiding_text = self._is_paused
                self._types_with_placeholder.clear()

    def _mark_paused_messages(self, new_messages: Sequence[Message]) -> None:
        if not (self._is_hiding_history and new_messages):
            return
        ends_with_unpaused_message = not self._is_hiding_text and new_messages[-1].role == "user"
        paused_messages = new_messages[:-1] if ends_with_unpaused_message else new_messages
        self._hidden_messages += [message for message in paused_messages if message.role != "system"]
        self._is_hiding_history = self._is_hiding_text

    def _mark_inserted_summaries(self, new_messages: Sequence[Message]) -> None:
        """Hide a "user" message that precedes earlier ones: it is a summary, possibly of paused text."""
        keys = [hash((message.role, message.text)) for message in new_messages]
        if self._pauses:
            seen_indexes = (index for index, key in enumerate(keys) if key in self._seen_message_keys)
            for index in range(max(seen_indexes, default=0)):
                if new_messages[index].role == "user" and keys[index] not in self._seen_message_keys:
                    self._hidden_messages.append(new_messages[index])
        self._seen_message_keys.update(keys)

    def _filter_message(self, message: Message) -> Message:
        if message in self._hidden_messages:
            return Message(message.role, tuple(map(_hide_block, message.content)))
        if (
            self._is_redaction_enabled
            and message.role == "user"
            and len(message.content) == 1
            and message.text
        ):
            return Message.of("user", self._mask_continuation(Message, [message.text], " ")[0])
        if self._is_redaction_enabled or message.role == "tool":
            return Message(message.role, tuple(self._mask_value(message.content)))
        return message

    def _mask_continuation(self, source_type: type, fragments: list[str], separator: str) -> list[str]:
        """Mask `fragments` as a continuation of the caller's previous text, since a number can span turns."""
        texts = [self._previous_text_by_type.get(source_type, ""), *fragments]
        masked_fragments = redaction.mask_pieces(texts, separator)[1:]
        if fragments and source_type in (Message, ev.Transcript):
            self._previous_text_by_type[source_type] = separator.join(texts)[-_MAX_PREVIOUS_TEXT_LENGTH:]
        return masked_fragments

    def _mask_value(self, value: Any) -> Any:
        """Mask API keys, which a tool's result can quote in a failed request's URL, and apply redaction."""
        value = json.loads(mask_secrets(json.dumps(value)))
        return redaction.mask_json(value) if self._is_redaction_enabled else value

    def _classify_turn_audio(self, turn: Turn) -> None:
        speech = turn.timeline.caller_speech
        if speech and turn.user_speech_text and not redaction.is_masked(turn.user_speech_text):
            self._unredacted_caller_speech.append(speech)
        playback = turn.timeline.playback
        if playback and (redaction.is_masked(turn.llm_response_text) or redaction.is_masked(turn.tts_text)):
            self._redacted_playback.append(playback)

    def _is_in_initial_pause(self, audio: Audio) -> bool:
        """A call that is paused from its start has no audio file until it is resumed."""
        if not self._pauses:
            return False
        return self._pauses[0].start_s == 0 and self._pauses[0].end_s > _get_interval(audio).end_s

    def _mute_audio(self, audio: Audio) -> Audio:
        if not (self._is_redaction_enabled or self._pauses):
            return audio
        stereo = np.frombuffer(audio.pcm, np.int16).reshape(-1, 2).copy()
        # Both channels, since each can contain the other's echo.
        stereo[_select_samples(audio, self._pauses, 0.0)] = 0
        stereo[_select_samples(audio, self._redacted_playback, _SPEECH_MARGIN_S)] = 0
        if self._is_redaction_enabled:  # Speech that was never transcribed may contain anything.
            is_safe = _select_samples(audio, self._unredacted_caller_speech, _SPEECH_MARGIN_S)
            stereo[~is_safe, _CALLER_CHANNEL] = 0
        return replace(audio, pcm=stereo.tobytes())


def _map_content(event: ev.Event, transform: Callable[[Any], Any]) -> ev.Event:
    """Apply `transform` to each field of `event` that is not a fragment and may quote the caller."""
    match event:
        case ev.LlmFinished():
            calls = tuple(call | {"arguments": transform(call["arguments"])} for call in event.tool_calls)
            return replace(event, text=transform(event.text), tool_calls=calls)
        case ev.ToolStarted():
            return replace(event, arguments=transform(event.arguments))
        case ev.ToolFinished():
            return replace(event, result=transform(event.result), error=transform(event.error))
        case ev.ErrorReported():
            return replace(event, message=transform(event.message))
    return event


def _hide_value(value: Any) -> Any:
    return HIDDEN_TEXT if value else value


def _hide_block(block: Block) -> Block:
    identifiers = {key: block[key] for key in ("type", "id", "name") if key in block}
    content_key = "arguments" if block["type"] == "tool_call" else "text"
    return identifiers | {content_key: HIDDEN_TEXT}


def _remove_fragments(batch: Events) -> Events:
    events = tuple(event for event in batch.events if not isinstance(event, _FRAGMENT_EVENT_TYPES))
    return replace(batch, events=events)


def _get_interval(audio: Audio) -> Interval:
    start_s = audio.first_sample / audio.sample_rate
    return Interval(start_s, start_s + len(audio.pcm) / BYTES_PER_STEREO_SAMPLE / audio.sample_rate)


def _select_samples(audio: Audio, intervals: list[Interval], margin_s: float) -> NDArray[np.bool_]:
    """Return a mask of the samples of `audio` that are within `margin_s` of any of `intervals`."""
    audio_interval = _get_interval(audio)
    sample_count = len(audio.pcm) // BYTES_PER_STEREO_SAMPLE
    times_s = audio_interval.start_s + np.arange(sample_count) / audio.sample_rate
    mask = np.zeros(sample_count, bool)
    for interval in intervals:
        start_s = interval.start_s - margin_s
        end_s = interval.end_s + margin_s
        if start_s < audio_interval.end_s and end_s > audio_interval.start_s:
            mask |= (times_s >= start_s) & (times_s < end_s)
    return mask
