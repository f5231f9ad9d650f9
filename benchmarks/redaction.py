"""What redaction finds in made-up transcripts, and how long it takes on a megabyte of worst-case text.

    python benchmarks/redaction.py

If presidio-analyzer is installed, its card, phone and e-mail recognisers are scored too.
"""

import re
import time
from importlib.util import find_spec
from pathlib import Path

from turntape.core import redaction

LINES = Path(__file__).with_name("redaction_held_out.txt").read_text("utf-8").splitlines()[1:]
WORST_CASE_INPUTS = (
    "1",
    "1 ",
    "one ",
    "123 x ",
    "a",
    "a ",
    "a.",
    "a@",
    "a at ",
    "a dot ",
    "a@b.cc ",
    "at aa bb cc ",
)


def find_with_turntape(text):
    return [(results.start, results.end) for results in redaction.find_sensitive_spans(text)]


def build_presidio_finder():
    import tldextract
    from presidio_analyzer.predefined_recognizers import (
        CreditCardRecognizer,
        EmailRecognizer,
        PhoneRecognizer,
    )

    tldextract.extract = tldextract.TLDExtract(suffix_list_urls=(), cache_dir=None)  # It would fetch a list.
    recognisers = [CreditCardRecognizer(), PhoneRecognizer(), EmailRecognizer()]
    return lambda text: [(r.start, r.end) for each in recognisers for r in each.analyze(text, [], None)]


def score_finder(name, find):
    complete, part, false_positives, wrong = 0, 0, 0, []
    for line in LINES:
        text, start, end = re.sub("[«»]", "", line), line.find("«"), line.find("»") - 1
        hidden = {offset for first, last in find(text) for offset in range(first, last)}
        unmasked = [offset for offset in range(start, end) if text[offset].isalnum() and offset not in hidden]
        if start < 0:
            false_positives += bool(hidden)
        else:
            complete += not unmasked
            part += bool(unmasked and hidden)
        wrong += [f"  {line}"] if unmasked or (start < 0 and hidden) else []
    secrets = sum("«" in line for line in LINES)
    print(f"{name}: of {secrets}, {complete} masked whole and {part} in part")
    print(f"{name}: of {len(LINES) - secrets} harmless lines, {false_positives} masked")
    return wrong


def time_one_megabyte_s(unit):
    text, started_at = unit * (1_000_000 // len(unit)), time.process_time()
    redaction.mask_text(text)
    return time.process_time() - started_at


if __name__ == "__main__":
    print(*score_finder("turntape", find_with_turntape), sep="\n")
    if find_spec("presidio_analyzer"):
        score_finder("Presidio", build_presidio_finder())
    print(f"1 MB of these transcripts: {time_one_megabyte_s(' '.join(LINES)):.2f} s of CPU")
    print(
        "1 MB of the worst: {:.2f} s ({!r} over and over)".format(
            *max((time_one_megabyte_s(u), u) for u in WORST_CASE_INPUTS)
        )
    )
