"""Extracts facts from finished turns, so that a discarded response cannot become a memory."""

import re
from collections.abc import Callable

from turntape.core import redaction
from turntape.core.settings import Settings
from turntape.memory import records
from turntape.memory.parsed_facts import parse_fact
from turntape.memory.patterns import contains_secret, extract_facts
from turntape.memory.tags import Tag, extract_tags
from turntape.store.database import Store
from turntape.turns.records import Turn

_BOT_SUBJECT = re.compile(r"(i|my|we|our|(the )?(ai|assistant|bot))\b", re.I)


class MemorySink:
    """Stores the facts of one call. It calls `on_change`, on the sink's thread, after a turn with facts."""

    name = "memory"

    def __init__(
        self, settings: Settings, *, reads_tags: bool = True, on_change: Callable[[], object] = lambda: None
    ) -> None:
        self._settings = settings
        self._reads_tags = reads_tags
        self._on_change = on_change
        self._previous_bot_text = ""

    def write(self, turn: Turn) -> None:
        if turn.call.caller_id and turn.user_speech_text:
            new_facts = self._extract_facts(turn)
            for source, fact in new_facts:
                records.add(
                    Store.from_settings(self._settings),
                    turn.call.caller_id,
                    fact.text,
                    source=source,
                    session_id=turn.session_id,
                    turn_number=turn.turn_number,
                    replacing=fact.replaces,
                )
            if new_facts:
                self._on_change()
        self._previous_bot_text = turn.llm_response_text or ""

    def _extract_facts(self, turn: Turn) -> list[tuple[records.Source, Tag]]:
        # On a speakerphone, the bot's speech can echo into the caller's transcript.
        echoed_facts = {text.casefold() for text in extract_facts(self._previous_bot_text)}
        stated_facts = [
            text for text in extract_facts(turn.user_speech_text or "") if text.casefold() not in echoed_facts
        ]
        candidates: list[tuple[records.Source, Tag]] = [("pattern", Tag(text)) for text in stated_facts]
        if self._reads_tags:
            # If a tag contradicts the caller's statement in the same turn, the statement takes precedence.
            candidates += [
                ("model", tag)
                for tag in _extract_model_tags(turn)
                if not any(_contradicts_fact(tag.text, text) for text in stated_facts)
            ]
        return [(source, fact) for source, fact in candidates if _is_storable(fact.text)]


def _extract_model_tags(turn: Turn) -> list[Tag]:
    replies = [call.reply.message.text for call in turn.llm_calls if call.outcome == "ok" and call.reply]
    return [tag for reply in replies for tag in extract_tags(reply) if not _BOT_SUBJECT.match(tag.text)]


def _contradicts_fact(text: str, other_text: str) -> bool:
    fact = parse_fact(text)
    other_fact = parse_fact(other_text)
    return fact != other_fact and fact.replaces(other_fact)


def _is_storable(text: str) -> bool:
    return (
        bool(records.normalize_fact_text(text))
        and len(text) <= records.MAX_FACT_LENGTH
        and not contains_secret(text)
        and not redaction.is_masked(text)
    )
