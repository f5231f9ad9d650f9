"""Extracts the facts that a caller states explicitly, in English. It favors precision over recall.

A pattern must match a complete clause, which excludes questions, conditions and reported speech.
"""

import re
from collections.abc import Iterator

from turntape.core.text import collapse_whitespace
from turntape.memory import words
from turntape.memory.parsed_facts import NUMBER
from turntape.memory.words import FAMILY_MEMBER, OCCUPATION, PERSONAL_ATTRIBUTE

_MAX_CLAUSE_LENGTH = 300
_MAX_SUFFIX_LENGTH = 60
_NORMALIZATIONS = [
    (re.compile(pattern, re.I), replacement)
    for pattern, replacement in [
        (r",? ?\b(?:um+|uh+|erm?)\b,?", ""),
        (r"\bi'm\b", "I am"),
        (r"\bi(?:'ve| have) got\b|\bi've\b", "I have"),
        (r"\bname's\b", "name is"),
        (r"\bdon't\b", "do not"),
        (r"\b(hi|hello|hey|morning|afternoon|evening)[,.]? this is\b", r"\1, I am"),
    ]
]
_DISCOURSE_PREFIX = re.compile(rf"[, ]*(?:{words.DISCOURSE_PREFIX}[, ]*)*", re.I)
_DISCOURSE_SUFFIX = re.compile(rf"(?:,? {words.DISCOURSE_SUFFIX})+$", re.I)
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])(?<!\bDr\.)(?<!\bMr\.)(?<!\bMs\.)(?<!\bSt\.)(?<!\bMrs\.) ")
_CLAUSE_BOUNDARY = re.compile(
    rf", so |(?:,? (?:and|but|so|because|though)|[,;]) (?=(?:now |actually )?{words.CLAUSE_OPENER})", re.I
)
_NON_FACTUAL_MARKER = re.compile(rf'"|\u201c|\b{words.NON_FACTUAL_MARKER}', re.I)
_RETRACTION = re.compile(rf"\b{words.RETRACTION}", re.I)
_SECRET = re.compile(r"\b(?:password|passcode|pin|cvv|social security|card number)\b|(?:\d[ -]?){14}", re.I)
_REMEMBER_REQUEST = re.compile(
    r"(?:(?:can|could|would|will) you (?:please )?|i (?:want|need|would like) you to )?"
    r"(?:remember|do not forget|keep in mind|bear in mind|(?:make a )?note(?= that))"
    r"(?: this| that)?[,:]? (?P<fact>.+)",
    re.I,
)
_STATEMENT = re.compile(
    r"(?:i|we) \w+ \w|(?:my|our|the) (?:\S+ ){1,4}?(?:is|are|has|have|\w+s) \w"
    r"|(?-i:[A-Z])\w+ (?:is|are|has|do) \w",
    re.I,
)
_PAST_EVENT_OR_BOT_REFERENCE = re.compile(r"^the (?:time|day|night)\b|\byour?\b", re.I)

_CAPITAL = r"(?-i:(?![a-z]))"
_NAME_WORD = rf"(?!{words.FUNCTION_WORD}|{words.NOT_A_NAME})[^\W\d_][\w'-]*"
_TITLE = r"(?:(?:Dr|Mr|Mrs|Ms)\.? )?"
_NAME = rf"{_TITLE}{_NAME_WORD}(?: (?:(?:van|von|de|der|da|del|bin) )*{_CAPITAL}{_NAME_WORD}){{0,3}}"
_LOWER_NAME = rf"(?-i:(?=[a-z' -]+$)){_NAME_WORD} {_NAME_WORD}"  # Some STT output is lower case.
_PROPER_NAME = rf"{_CAPITAL}(?!\w+(?:ing|'s)\b|(?-i:[A-Z]{{3}})|(?:\w+[ -])?{words.DEMONYM}){_NAME}"
_WORD = rf"(?!{words.FUNCTION_WORD}|(?-i:{words.VAGUE_NOUN}))[\w&][\w&'.+-]*"
_NOUN = rf"(?:(?:the|a|an) )?{_WORD}(?: (?:(?:of|and|the) )?{_WORD}){{0,4}}"
_LOCATION = rf"{_NOUN}(?:, {_CAPITAL}{_NOUN})?"
_HOUR = rf"(?:{NUMBER}|noon|midnight|dawn)(?:$|:| (?:[ap]\.?m|o'clock|to|on|in|every|this|{NUMBER}))"
_NOT_A_STEP = r"(?!(?:plan|step|stage|phase|option)\b)"
_MODIFIER = r"(?:,? (?:in|with|as|on|near|since|for|from|at|which|where|last|this) .+)?"
_I = r"i (?:(?:really|actually|currently|now|still|also|just|absolutely|recently) )*"
_I_AM = r"i am (?:(?:actually|currently|now|still|also|severely|very|really|originally) )*"
_NEGATION = r"(?:do not|no longer) "

_FACT_TEMPLATES = [
    (re.compile(pattern, re.I), template)
    for pattern, template in [
        (
            rf"my (?:first |full )?name is (?:actually )?({_NAME}|{_LOWER_NAME})(?:,.*| from .+)?",
            "Name is {}",
        ),
        (rf"(?:(?:you can|just|everyone|people|my friends) )*calls? me ({_PROPER_NAME})", "Name is {}"),
        (rf"(?:i am(?: called)?|i go by|the name is) ({_PROPER_NAME})(?:,.*| from .+)?", "Name is {}"),
        (rf"(?:this is|it's) ({_PROPER_NAME}) (?:speaking|calling)(?: .+)?", "Name is {}"),
        (
            rf"(?:{_I}work|{_I_AM}working|{_I}started working) (at|for) (?!{_HOUR})({_NOUN}){_MODIFIER}",
            "Works {} {}",
        ),
        (rf"{_I}work as an? {_NOUN} (at|for) ({_NOUN}){_MODIFIER}", "Works {} {}"),
        (
            rf"{_I_AM}an? (?:{_WORD} ){{0,2}}{OCCUPATION} (at|for) ({_NOUN}){_MODIFIER}",
            "Works {} {}",
        ),
        (
            rf"{_I}work (?:(?:at|for) {_NOUN} )?as (an? {_NOUN}){_MODIFIER}",
            "Works as {}",
        ),
        (
            rf"{_I_AM}(an? (?!bad|good|terrible|great|slow)(?:{_WORD} ){{0,2}}{OCCUPATION}){_MODIFIER}",
            "Works as {}",
        ),
        (rf"{_I}{_NEGATION}work (at|for) ({_NOUN})", "No longer works {} {}"),
        (rf"(?:{_I}live|we live|{_I_AM}(?:living|based)) in ({_LOCATION}){_MODIFIER}", "Lives in {}"),
        (
            rf"(?:{_I}|we )(?:have )?(?:just )?moved to {_NOT_A_STEP}({_CAPITAL}{_LOCATION}){_MODIFIER}",
            "Lives in {}",
        ),
        (rf"{_I}{_NEGATION}live in ({_LOCATION})", "No longer lives in {}"),
        (rf"(?:{_I_AM}|{_I}come )from ((?:the )?{_CAPITAL}{_LOCATION})", "Is from {}"),
        (rf"{_I_AM}({NUMBER}) years old", "Is {} years old"),
        (rf"{_I}turned ({NUMBER})(?: (?:last|this) \w+| yesterday| today)?", "Is {} years old"),
        (rf"{_I_AM}(not |no longer |)allergic to ({_NOUN})", "Is {}allergic to {}"),
        (rf"{_I}have an? (?:severe |mild )?({_WORD}) allergy", "Is allergic to {}"),
        (rf"{_I_AM}(not |no longer |)(?:a )?(vegan|vegetarian|pescatarian|diabetic|married)", "Is {}{}"),
        (rf"{_I}(?:like|love|enjoy) (?!the |an? )({_NOUN})", "Likes {}"),
        (
            rf"{_I}(?:{_NEGATION}(?:really )?(?:like|enjoy)|hate|dislike) (?!the |an? )({_NOUN})",
            "Does not like {}",
        ),
        (rf"{_I_AM}a (?:big |huge )?fan of ({_NOUN})", "Likes {}"),
        (rf"my (favou?rite \w+(?: \w+)?) (is|are) ({_NOUN})", "{} {} {}"),
        (rf"my ({FAMILY_MEMBER})(?:'s name is| is called| is named) ({_NAME})", "Has a {} called {}"),
        (rf"{_I}have a ({FAMILY_MEMBER}) (?:called|named) ({_NAME})", "Has a {} called {}"),
        (rf"{_I}have ({NUMBER} (?:kids|children|sons?|daughters?|dogs?|cats?))", "Has {}"),
        (
            rf"my ({PERSONAL_ATTRIBUTE}) (is|are) ((?=.*(?:\d|@| dot |/|\b{NUMBER}(?:th)?\b))(?!not ).+)",
            "{} {} {}",
        ),
    ]
]


def extract_facts(utterance: str) -> list[str]:
    """Return the distinct facts in `utterance`, without those that contain a secret."""
    text = collapse_whitespace(utterance.replace("\u2019", "'"))
    if _RETRACTION.search(text):
        return []
    for pattern, replacement in _NORMALIZATIONS:
        text = pattern.sub(replacement, text)
    facts = (fact for sentence in _SENTENCE_BOUNDARY.split(text) for fact in _extract_from_sentence(sentence))
    return list(dict.fromkeys(fact[0].upper() + fact[1:] for fact in facts if not contains_secret(fact)))


def contains_secret(fact: str) -> bool:
    return bool(_SECRET.search(fact))


def _extract_from_sentence(sentence: str) -> Iterator[str]:
    is_question = sentence.endswith("?")
    sentence = _strip_discourse_markers(sentence)
    if request := _REMEMBER_REQUEST.fullmatch(sentence):
        # "Remember that song?" asks what the bot recalls. "Can you remember that I ...?" is a request.
        if not is_question or re.match(r"\w+ you (please )?remember that ", sentence, re.I):
            yield from _extract_from_request(request["fact"])
        return
    clauses = _CLAUSE_BOUNDARY.split(sentence)
    for clause in clauses[:-1] if is_question else clauses:
        facts = _extract_from_clause(clause)
        if not facts and _NON_FACTUAL_MARKER.search(clause):
            return
        yield from facts


def _extract_from_request(statement: str) -> Iterator[str]:
    for clause in re.split(r",? and (?:that )?(?=i |my )", statement, flags=re.I):
        if facts := _extract_from_clause(clause):
            yield from facts
        elif _STATEMENT.match(clause) and not _PAST_EVENT_OR_BOT_REFERENCE.search(clause):
            yield _remove_subject(_strip_discourse_markers(clause))


def _extract_from_clause(clause: str) -> list[str]:
    clause = _strip_discourse_markers(clause)
    if len(clause) > _MAX_CLAUSE_LENGTH:
        return []
    matches = ((pattern.fullmatch(clause), template) for pattern, template in _FACT_TEMPLATES)
    return [template.format(*match.groups()) for match, template in matches if match]


def _strip_discourse_markers(clause: str) -> str:
    prefix = _DISCOURSE_PREFIX.match(clause)
    clause = clause[prefix.end() if prefix else 0 :].rstrip(".!?, ")
    return clause[:-_MAX_SUFFIX_LENGTH] + _DISCOURSE_SUFFIX.sub("", clause[-_MAX_SUFFIX_LENGTH:])


def _remove_subject(statement: str) -> str:
    """Convert "I prefer my tea black" to "prefers their tea black"."""
    subject, verb, *rest = statement.split()
    if subject.lower() == "i":
        adverbs = []
        while rest and re.fullmatch(
            r"always|never|usually|often|only|sometimes|also|really|still", verb, re.I
        ):
            adverbs.append(verb)
            verb, *rest = rest
        parts = [*adverbs, _conjugate_third_person(verb.lower()), *rest]
    else:
        parts = [verb, *rest] if subject.lower() in ("my", "our") else [subject, verb, *rest]
    return " ".join({"my": "their", "me": "them", "myself": "themselves"}.get(word, word) for word in parts)


def _conjugate_third_person(verb: str) -> str:
    if re.fullmatch(
        r"\w+[^e]ed|\w+n't|can|cannot|could|will|would|must|might|should|was|had|left|lost|got", verb
    ):
        return verb
    if verb in ("am", "have"):
        return "is" if verb == "am" else "has"
    if re.search(r"[^aeiou]y$", verb):
        return verb[:-1] + "ies"
    return verb + ("es" if re.search(r"(s|sh|ch|x|o)$", verb) else "s")
