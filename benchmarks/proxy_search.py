"""Search and the request log over many messages, in the store that the settings name. Give it an empty one:

    TURNTAPE_DATA_DIR=/tmp/search python benchmarks/proxy_search.py --messages 100000

The texts are made up from word lists. A second run reuses them and their index.
"""

import argparse
import random
import statistics
import subprocess
import sys
import time

from sqlalchemy import func, select

from turntape.analysis import graph
from turntape.analysis.search import SearchIndex
from turntape.core.messages import Message, build_chain
from turntape.store import Store
from turntape.store.llm import LlmCallReport, save_llm_calls
from turntape.store.schema import message
from turntape.turns.records import LlmCall

PARTS = [
    part.split("|")
    for part in (
        "Could you|I need to|Please|We have to|They told me to|Help me|It is time to|Nobody would",
        "cancel|book|refund|move|repair|track|insure|return|pay for|upgrade|clean|deliver",
        "the flight|my order|the table|our boiler|the parcel|a bicycle|the puppy's visit|my phone|the bill",
        "to Lisbon|before Friday|at the harbour|for my mother|next spring|by card|after the storm|in town",
    )
]
QUERIES = (
    "the",
    "refund",
    "refund parcel Lisbon",
    '"my order"',
    "73412",
    "dog at the vet",
    "zebra",
    "money back",
)


def fill_store(store: Store, count: int, seed: int) -> None:
    draw = random.Random(seed)
    for batch in range(0, count, 2000):
        reports = []
        for number in range(batch, min(batch + 2000, count), 10):
            spoken = (
                f"{' '.join(map(draw.choice, PARTS))}, number {draw.randrange(10**5)}." for _ in range(10)
            )
            nodes = build_chain(map(Message.of, ("user", "assistant") * 5, spoken, strict=False))
            for end in range(1, 10, 2):
                about = {
                    "provider": "openai",
                    "model": "gpt-4o",
                    "outcome": "ok",
                    "started_at": time.time() - 86400 * (count > 10),
                }
                call = LlmCall(
                    id=f"{seed}-{number + end}", context=tuple(nodes[:end]), reply=nodes[end], **about
                )
                reports.append(LlmCallReport(call, f"{seed}-{number}"))
        with store.write() as connection:
            save_llm_calls(connection, reports)


def time_searches(work, *arguments, **options) -> float:
    started_at = time.perf_counter()
    work(*arguments, **options)
    return 1e3 * (time.perf_counter() - started_at)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--messages", type=int, default=100_000)
    expected, store = parser.parse_args().messages, Store.open()
    with store.read() as connection:
        present = connection.scalar(select(func.count()).select_from(message))
    fill_store(store, expected - present, seed=present)
    index = SearchIndex(store)
    print(f"{max(expected, present):,} messages. Times in ms.")
    print(f"  indexing and loading      {time_searches(index.update):9.0f}")
    index.search("warm")
    for mode in ("words", "meaning", "both"):
        times = [
            statistics.median(time_searches(index.search, query, mode) for _ in range(3)) for query in QUERIES
        ]
        print(f"  by {mode:<8} median, worst {statistics.median(times):9.1f} {max(times):7.1f}")
    fill_store(store, 10, seed=time.time_ns())
    print(f"  right after new messages  {time_searches(index.search, 'refund'):9.1f}")
    print(f"  a page of the log         {time_searches(graph.list_logged_requests, store):9.1f}")
    newest = graph.list_conversations(store, 1)[0].reply_hash
    print(f"  a tree                    {time_searches(graph.load_tree, store, newest):9.1f}")
    for arguments in ("log", "search refund --by words", "search refund"):
        command = [sys.executable, "-m", "turntape", *arguments.split()]
        took_ms = time_searches(subprocess.run, command, check=True, capture_output=True)
        print(f"  turntape {arguments:<26} {took_ms:.0f}")


if __name__ == "__main__":
    main()
