"""Sends a response's first clause to the TTS service without waiting for the rest of its sentence."""

import re
from collections.abc import AsyncIterator

from pipecat.utils.text.base_text_aggregator import Aggregation, BaseTextAggregator

# After a letter only: "1,000" and "10:30" are no clauses. A colon needs its space, because of "https:".
_CLAUSE_END = re.compile(r"[^\W\d_]([,;!?\u2014\u3001\uff0c]|: )$")
_WORD_END = re.compile(r"(?<!\S)[^\W\d_]+('[a-z]+)? $")
_MIN_SEGMENT_WORDS = 4
_MARKUP_CHARACTERS = '<[({*`"\u201c'


class FirstClauseAggregator(BaseTextAggregator):
    """Splits each response's first sentence at a clause, and delegates the rest to `sentence_aggregator`.

    With `splits_at_words`, a long clause is split after a few words. With `is_slow_llm`, the rest of the
    sentence would not be generated before so short a segment has played, so each later segment is split at
    twice the number of words before it.
    """

    def __init__(
        self, sentence_aggregator: BaseTextAggregator, splits_at_words: bool, is_slow_llm: bool = False
    ) -> None:
        super().__init__(
            aggregation_type=sentence_aggregator.aggregation_type, language=sentence_aggregator.language
        )
        self._sentence_aggregator = sentence_aggregator
        self._splits_at_words = splits_at_words
        self._is_slow_llm = is_slow_llm
        self._start_response()

    @property
    def text(self) -> Aggregation:
        return self._sentence_aggregator.text

    def set_language(self, language: str | None) -> None:
        super().set_language(language)
        self._sentence_aggregator.set_language(language)

    async def aggregate(self, text: str) -> AsyncIterator[Aggregation]:
        for index, character in enumerate(text):
            self._segment_text += character
            self._may_split &= character not in _MARKUP_CHARACTERS
            async for sentence in self._sentence_aggregator.aggregate(character):
                yield self._record_segment(sentence)
            has_more_punctuation = text[index + 1 : index + 2] in ("!", "?")
            should_split = self._may_split and not has_more_punctuation and self._is_at_split_point()
            if should_split and (clause := await self._sentence_aggregator.flush()):
                yield self._record_segment(clause)

    async def flush(self) -> Aggregation | None:
        self._start_response()
        return await self._sentence_aggregator.flush()

    async def handle_interruption(self) -> None:
        self._start_response()
        await self._sentence_aggregator.handle_interruption()

    async def reset(self) -> None:
        self._start_response()
        await self._sentence_aggregator.reset()

    def _start_response(self) -> None:
        self._segment_text = ""
        self._sent_word_count = 0
        self._may_split = True

    def _record_segment(self, segment: Aggregation) -> Aggregation:
        self._sent_word_count += len(segment.text.split())
        self._segment_text = self._sentence_aggregator.text.text  # The next sentence may have begun.
        self._may_split &= self._is_slow_llm
        return segment

    def _is_at_split_point(self) -> bool:
        word_count = len(self._segment_text.split())
        if _CLAUSE_END.search(self._segment_text[-3:]):
            return word_count >= self._sent_word_count
        is_long_enough = self._splits_at_words and word_count >= max(
            _MIN_SEGMENT_WORDS, 2 * self._sent_word_count
        )
        return is_long_enough and bool(_WORD_END.search(self._segment_text))
