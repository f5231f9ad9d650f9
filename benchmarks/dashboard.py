"""The dashboard in Chromium: python benchmarks/dashboard.py DIRECTORY fill|views|hour|call

`fill` stores 1,000,000 turns in DIRECTORY, each with a request, and one call of an hour.
`views` times each view's data, `hour` the long call's page, and `call` a
live call's latency with and without browsing.
"""

import argparse
import asyncio
import itertools
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean, median, stdev

import analysis_data
from sqlalchemy import Text, cast, func, literal, select

from turntape import memory
from turntape.analysis import Analysis
from turntape.store import Store
from turntape.store.files import get_wav_path
from turntape.store.schema import conversation, conversation_turn, llm_call
from turntape.testing import LINES, BotProcess, Browser, Caller, Rig, speak

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.calls import Exchange, store_call  # noqa: E402

HOUR = "an-hour"
RUNS = 3
# Milliseconds from the view's first request to its last answer, and to its being drawn.
VISIT = """async (path) => {
    const busy = () => document.querySelector("[aria-busy=true]") || !document.querySelector("[aria-busy]");
    performance.clearResourceTimings();
    const started = performance.now();
    (await import("/static/js/lib/router.js")).go(path);
    do await new Promise(requestAnimationFrame); while (busy());
    await new Promise((done) => setTimeout(done));
    const failure = document.querySelector(".empty .icon-alert");
    if (failure) throw new Error(failure.closest(".empty").textContent);
    const asked = performance.getEntriesByType("resource").filter(({ name }) => !name.includes("/changes"));
    return [Math.max(...asked.map((entry) => entry.responseEnd)) - started, performance.now() - started];
}"""
PLAY_TURN = """() => new Promise((done) => {
    const clicked = performance.now();
    document.querySelector("audio").onplaying = () => done(performance.now() - clicked);
    document.querySelectorAll(".exchange")[400].click();
})"""
# The usual way to draw a waveform in a page.
DECODE = """async (url) => {
    const started = performance.now();
    const bytes = await (await fetch(url)).arrayBuffer();
    await new OfflineAudioContext(2, 1, 24000).decodeAudioData(bytes);
    return performance.now() - started;
}"""


def fill_store(store):
    analysis_data.fill_store(store, 50_000)
    turn, call = conversation_turn.c, conversation.c
    requests = {
        "id": turn.session_id + "-" + cast(turn.turn_number, Text),
        "started_at": turn.turn_start_time,
        "provider": call.llm_provider,
        "model": call.llm_model,
        "outcome": literal("ok"),
        "first_token_s": turn.llm_s,
        "duration_s": turn.llm_s + 0.4,
        **{name: turn[name] for name in ("session_id", "turn_number", "input_tokens", "output_tokens")},
    }
    with store.write() as connection:
        rows = select(*requests.values()).where(call.session_id == turn.session_id)
        connection.execute(llm_call.insert().from_select(list(requests), rows))
    for caller, number in itertools.product(range(2000), range(5)):
        memory.add(store, f"caller-{caller}", f"Has ordered item {number}")
    exchanges = [Exchange(f"What is the capital of country {number}?") for number in range(582)]
    store_call(store, exchanges, session_id=HOUR, started_at=time.time() - 7200, sample_rate=24_000)
    Analysis(store).warm()


@contextmanager
def run_dashboard():
    command = [sys.executable, "-m", "turntape", "dashboard", "--attached", "--port", "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def list_view_paths(store):
    with store.read() as connection:
        call = conversation.c
        session_id = connection.scalar(select(call.session_id).filter_by(turn_count=20).offset(500).limit(1))
        turns = connection.scalar(select(func.count()).select_from(conversation_turn))
    print(f"{turns:,} turns")
    tabs = ("/latency", "/cost", "/memory", "/anomalies", "/traces")
    return [
        *tabs,
        *(f"{tab}?session={session_id}" for tab in tabs),
        *(
            f"/latency?{query}"
            for query in ("sort=worst", "skip=40000", "since=7d", "tag=web", "search=refund")
        ),
        *("/cost?model=gpt-4o", "/anomalies?search=refund+table", "/anomalies?offset=10000"),
        f"/sessions/{session_id}/turns/3",
    ]


async def measure_views(store, page, url):
    started = time.perf_counter()
    await page.goto(url)
    await page.wait_for_selector(".tiles")
    print(f"From the dashboard's start to its first view: {time.perf_counter() - started:.1f} s")
    paths = list_view_paths(store)
    times = {(path, live): [] for path in paths for live in (False, True)}
    for _, live, path in itertools.product(range(RUNS), (False, True), paths):
        if live:  # Nothing that was worked out before is of use as it stands.
            store_call(store, session_id=f"new-{time.time()}", started_at=time.time(), wav=False)
        times[path, live].append(await page.evaluate(VISIT, path))
    print(f"{'Median of ' + str(RUNS) + ', ms':50}{'data':>6}{'drawn':>7}{'data, after a write':>21}")
    for path in paths:
        (data, drawn), (written, _) = (
            map(median, zip(*times[path, live], strict=True)) for live in (False, True)
        )
        print(f"{path:50}{data:6.0f}{drawn:7.0f}{written:21.0f}")


async def measure_long_call(store, page, url):
    await page.goto(url)
    await page.wait_for_selector(".tiles")
    network = await page.context.new_cdp_session(page)
    await network.send("Network.enable")
    await network.send("Network.setCacheDisabled", {"cacheDisabled": True})
    received = []
    network.on("Network.dataReceived", lambda event: received.append(event["dataLength"]))
    drawn = (
        "() => document.querySelector('.session-page:has(.lane path):has(.exchange)') && performance.now()"
    )
    opened = []
    for _ in range(RUNS):
        received.clear()
        await page.goto(f"{url}/sessions/{HOUR}")
        opened.append(await (await page.wait_for_function(drawn)).json_value())
    length, size = await page.inner_text(".readout"), get_wav_path(store.data_dir, HOUR).stat().st_size
    print(f"{length}, {await page.locator('.exchange').count()} turns, a WAV of {size / 1e6:.0f} MB")
    print(f"Opens in {median(opened):.0f} ms with {sum(received) / 1e6:.1f} MB received")
    received.clear()
    heard_ms = await page.evaluate(PLAY_TURN)
    await page.wait_for_function("() => document.querySelector('audio').paused")
    print(f"Turn 401 sounds {heard_ms:.0f} ms after the click; playing it takes {sum(received) / 1e6:.1f} MB")
    decoded = await page.evaluate(DECODE, f"/api/sessions/{HOUR}/audio")
    print(f"Downloading and decoding the WAV: {decoded:.0f} ms, {decoded / median(opened):.1f} times as long")


async def measure_live_call(store, page, url, turns=20):
    """One call, whose turns alternate between an idle machine and a new view every third of a second."""
    paths, visits = itertools.cycle(list_view_paths(store)[:-1]), 0
    await page.goto(url)
    await page.wait_for_selector(".tiles")

    async def browse():
        nonlocal visits
        await page.goto(url)
        await page.wait_for_selector(".sessions")
        while True:
            await asyncio.gather(page.evaluate(VISIT, next(paths)), asyncio.sleep(1 / 3))
            visits += 1

    latencies = {False: [], True: []}
    with Rig(process=True) as rig, BotProcess(ROOT / "bots/003-bot-sqlite.py", env=rig.env) as bot:
        rig.answer("", "Yes.")
        async with Caller(bot.url) as caller:
            await caller.listen()
            await caller.ask(speak(LINES[0]))
            for browsing in itertools.islice(itertools.cycle((False, True, True, False)), turns):
                task = asyncio.create_task(browse() if browsing else page.goto("about:blank"))
                latencies[browsing].append(1000 * (await caller.ask(speak(LINES[0]))).latency_s)
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task  # If browsing failed, so does the benchmark.
    for browsing, results in latencies.items():
        label = f"Browsing ({visits} views)" if browsing else "Not browsing"
        print(
            f"{label}: median {median(results):.0f} ms, longest {max(results):.0f} ms, {len(results)} turns"
        )
    margin = 2 * sum(stdev(results) ** 2 / len(results) for results in latencies.values()) ** 0.5
    print(f"Difference of the means: {mean(latencies[True]) - mean(latencies[False]):+.0f} ± {margin:.0f} ms")


async def run_job(job, store):
    async with Browser(viewport={"width": 1440, "height": 900}) as browser:
        with run_dashboard() as url:
            await job(store, browser.page, url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("job", choices=["fill", "views", "hour", "call"])
    options = parser.parse_args()
    if (options.job == "fill") == options.directory.exists():
        parser.error("`fill` needs a new directory, and the others one that it has filled")
    options.directory.mkdir(parents=True, exist_ok=True)
    os.chdir(options.directory)
    Path(".env").touch()  # A project of its own, away from the developer's keys and database.
    os.environ.pop("TURNTAPE_DATABASE_URL", None)
    os.environ["TURNTAPE_DATA_DIR"] = str(Path.cwd())
    if options.job == "fill":
        fill_store(Store.open())
    else:
        asyncio.run(
            run_job(
                {"views": measure_views, "hour": measure_long_call, "call": measure_live_call}[options.job],
                Store.open(),
            )
        )
