"""Precision and recall of the memory patterns, on model-labelled utterances.

A fact counts as correct only if it makes the same claim, word for word, as one of the utterance's labels.
"""

import argparse
import math
from pathlib import Path

from turntape.memory.parsed_facts import parse_fact
from turntape.memory.patterns import extract_facts

HELD_OUT = Path(__file__).parent.parent / "tests" / "memory" / "held_out.txt"


def format_rate(hits: int, total: int) -> str:
    """With Wilson's 95% interval."""
    z, rate = 1.96, hits / total
    spread = z * math.sqrt(rate * (1 - rate) / total + (z / total / 2) ** 2)
    low, high = ((rate + z**2 / total / 2 + side) / (1 + z**2 / total) for side in (-spread, spread))
    return f"{hits}/{total} = {rate:.1%} ({low:.0%} to {high:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=HELD_OUT)
    parser.add_argument("--mistakes", action="store_true", help="list them; don't tune on the held-out ones")
    options = parser.parse_args()
    lines = [line for line in options.file.read_text("utf-8-sig").splitlines() if line and line[0] != "#"]
    correct = predicted = expected = 0
    for line in lines:
        utterance, _, labels = line.partition(" => ")
        facts = extract_facts(utterance)
        learned = set(map(parse_fact, facts))
        labelled = {parse_fact(label) for label in labels.split(" | ") if label}
        correct += len(learned & labelled)
        predicted += len(learned)
        expected += len(labelled)
        if options.mistakes and learned != labelled:
            print(f"{line}   learnt: {facts}")
    print(f"{len(lines)} utterances")
    print(f"precision {format_rate(correct, predicted)}")
    print(f"recall    {format_rate(correct, expected)}")


if __name__ == "__main__":
    main()
