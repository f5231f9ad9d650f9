"""Parses a fact into a topic and a value, so that a newer fact can replace one that it contradicts.

A fact is a short sentence without a subject, such as "Lives in Berlin", whatever its source.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from turntape.core.text import collapse_whitespace

NUMBER = (
    r"(?:\d+|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh"
    r"|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty(?:[- ](?:one|two|three|four|five|six|seven"
    r"|eight|nine))?)"
)
_SUBJECT = re.compile(r"^(?:(?:the )?(?:caller|user|customer)(?:'s)?|they|he|she|their|his|her|my|i) ")
_FILLER = re.compile(r"\b(?:a|an|the|now|currently|really|actually|just|recently|still|any ?more)\b")
_NEGATION = re.compile(r"\b(?:(?:does|do|did) ?(?:not|n't)|no longer|not|never)\b|n't\b")
_ATTRIBUTE = (
    r"name|number|address|e-?mail|birthday|anniversary|code|zone|size|type|budget|language|pronouns|seat"
    r"|appointment|flight|meeting|reservation|booking|deadline|wedding|exam|interview"
)

# Topics that have one value at a time. If the topic is None, the pattern's groups name it.
_SINGLE_VALUED_PATTERNS: list[tuple[str | None, str]] = [
    ("name", r"(?:(?:first |full )?name is|(?:is )?(?:called|named)|goes by|\w+ to be called) (?P<value>.+)"),
    ("employer", r"(?:works?|(?:is )?(?:working|employed)) (?:at|for|by) (?P<value>.+)"),
    ("employer", r"employer is (?P<value>.+)"),
    ("job", r"(?:works? as|(?:job|occupation|profession) is) (?P<value>.+)"),
    ("home", r"(?:(?:lives?|resides|(?:is )?(?:living|based)) in|(?:has )?moved to|home is) (?P<value>.+)"),
    ("origin", r"(?:is|comes?) (?:originally )?from (?P<value>.+)"),
    ("birthplace", r"was born in (?P<value>\D+)"),
    ("age", rf"(?:(?:age )?is |turned )?(?P<value>{NUMBER})(?: years old)?"),
    ("diet", r"(?:is )?(?P<value>vegan|vegetarian|pescatarian)"),
    ("marriage", r"(?:is |got )?(?P<value>single|engaged|married|divorced|widowed)"),
    (None, r"(?P<topic>favorite [\w ]+?) (?:is|are) (?P<value>.+)"),
    (
        None,
        rf"(?P<topic>(?:\S+ ){{0,3}}?(?:{_ATTRIBUTE})) (?:is|are|has moved to|moved to) (?P<value>.+)",
    ),
    (None, rf"(?P<topic>has) (?P<value>no|{NUMBER}) (?P<things>\w+?)s?"),
]
_LIKES = re.compile(r"(?:likes?|loves?|enjoys?|(?P<dislikes>dislikes?|hates?)) (?P<value>.+)")
_ALLERGY = re.compile(r"(?:(?:is )?allergic to|has allergy to) (.+?)s?|has (.+?) allergy")


@dataclass(frozen=True, slots=True)
class ParsedFact:
    topic: str
    value: str
    is_negated: bool = False
    is_single_valued: bool = False

    def replaces(self, older: ParsedFact) -> bool:
        """Return whether this fact repeats or contradicts `older`.

        "Lives in Paris" contradicts "Lives in Berlin", but "Does not live in Paris" does not.
        """
        if self.topic != older.topic:
            return False
        return self.value == older.value or (
            self.is_single_valued and not self.is_negated and not older.is_negated
        )


@lru_cache(maxsize=4096)
def parse_fact(text: str) -> ParsedFact:
    """Parse `text`. Different wordings of one fact give equal results."""
    text, is_negated = _normalize_sentence(text)
    for topic, pattern in _SINGLE_VALUED_PATTERNS:
        if match := re.fullmatch(pattern, text):
            topic_words = (match.groupdict().get(group) for group in ("topic", "things"))
            topic = topic or " ".join(filter(None, topic_words))
            return ParsedFact(topic, match["value"], is_negated, is_single_valued=True)
    if match := _LIKES.fullmatch(text):
        return ParsedFact("likes", match["value"], is_negated != bool(match["dislikes"]))
    if match := _ALLERGY.fullmatch(text):
        return ParsedFact("allergy", match[1] or match[2], is_negated)
    # Stem the verb, so that "Does not eat meat" and "Eats meat" have the same value.
    text = re.sub(r"^have\b", "has", text)
    return ParsedFact("", re.sub(r"^(\w+?)e?s?\b", r"\1", text), is_negated)


def _normalize_sentence(text: str) -> tuple[str, bool]:
    """Return `text` without subject, filler words or negation, and whether it was negated."""
    text = text.casefold().replace("\u2019", "'").replace("favourite", "favorite").rstrip(".! ")
    text = _SUBJECT.sub("", re.sub(r"^([\w' ]+?) ?: ", r"\1 is ", text))
    text, negation_count = _NEGATION.subn(" ", text.replace("can't", "can not").replace("cannot", "can not"))
    return collapse_whitespace(_FILLER.sub(" ", text)), negation_count > 0
