from pathlib import Path

import pytest

from turntape.memory.parsed_facts import parse_fact
from turntape.memory.patterns import extract_facts


def load_labeled_utterances(name):
    lines = (Path(__file__).parent / name).read_text("utf-8").splitlines()
    parts = (line.partition(" => ") for line in lines if not line.startswith("#"))
    return {utterance: facts.split(" | ") if facts else [] for utterance, _, facts in parts}


def test_tuning_utterances_yield_labeled_facts():
    expected = load_labeled_utterances("tuning.txt")
    assert {utterance: extract_facts(utterance) for utterance in expected} == expected


def test_held_out_set_is_disjoint_from_tuning_set():
    held_out = load_labeled_utterances("held_out.txt")
    assert len(held_out) >= 100
    assert not held_out.keys() & load_labeled_utterances("tuning.txt").keys()


@pytest.mark.parametrize("filler", ["so ", "I like a of the ", "A ", "1 ", ", "])
def test_overlong_sentence_is_skipped(filler):
    assert extract_facts(f"I like {filler * 20_000}. My name is Ada.") == ["Name is Ada"]


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("Name is Alex", "The caller's name is Alexis."),
        ("name: Alex", "Prefers to be called Al"),
        ("Lives in Lisbon", "Has moved to Porto"),
        ("Lives in Lisbon", "No longer lives in Lisbon"),
        ("No longer lives in Lisbon", "Lives in Lisbon"),
        ("Works at Acme", "User now works for Globex"),
        ("Works at Acme", "Doesn't work at Acme anymore"),
        ("Is 34 years old", "Is thirty-five years old"),
        ("Likes jazz", "Does not like jazz"),
        ("Loves jazz", "Hates jazz"),
        ("Is allergic to peanuts", "Is not allergic to peanuts"),
        ("Has a peanut allergy", "Isn't allergic to peanuts"),
        ("Is vegan", "Is vegetarian"),
        ("Favourite colour is red", "Favorite colour is blue"),
        ("Flight is on Tuesday", "Flight is on Friday"),
        ("Has two cats", "Has one cat"),
        ("Eats meat", "Does not eat meat"),
        ("Has a car", "Does not have a car"),
    ],
)
def test_contradicting_fact_replaces_older(older, newer):
    assert parse_fact(newer).replaces(parse_fact(older))


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("Lives in Berlin", "No longer lives in Paris"),
        ("Lives in Berlin", "Is from Paris"),
        ("Works at Acme", "Works as a nurse"),
        ("Likes jazz", "Likes hiking"),
        ("Is allergic to peanuts", "Is allergic to latex"),
        ("Name is Alex", "Dog's name is Rex"),
        ("Has a son called Tom", "Has a son called Ben"),
        ("Has two cats", "Has three dogs"),
        ("Daughter is six", "Daughter is allergic to nuts"),
        ("Favorite color is red", "Favorite food is rice"),
        ("Order 12 is late", "Order 13 is late"),
    ],
)
def test_compatible_fact_does_not_replace_older(older, newer):
    assert not parse_fact(newer).replaces(parse_fact(older))
