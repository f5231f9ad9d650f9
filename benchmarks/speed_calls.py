"""The two bots, the providers' profiles and the conversations that benchmarks/speed.py measures."""

import asyncio
import json
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from turntape.testing import LINES, RATE, BotProcess, Browser, Caller, OtlpReceiver, Rig, Speech, speak

ROOT = Path(__file__).resolve().parent.parent
BOTS = {"stock": ROOT / "tests/testing/stock_bot.py", "turntape": ROOT / "bots/003-bot-sqlite.py"}
PROFILES = {
    "fast": {"stt_s": 0.08, "llm_s": 0.2, "tts_s": 0.06, "tokens_per_s": 150},
    "typical": {"stt_s": 0.15, "llm_s": 0.4, "tts_s": 0.12, "tokens_per_s": 60},
    "slow": {"stt_s": (0.15, 0.45), "llm_s": (0.5, 1.1), "tts_s": (0.12, 0.36), "tokens_per_s": 35},
}
# One for each of LINES. Half open with a short clause and half don't, and no two open alike.
REPLIES = (
    "My name is Sam and I answer the phone here.",
    "Sure, you rolled a three and a five.",
    "Once upon a time there was a very small lighthouse.",
    "You're welcome, and have a lovely day.",
    "We open at nine in the morning on weekdays.",
    "Okay, I'll stop and wait for you.",
    "I have a table free at seven on Friday.",
    "Well, that comes to twelve dollars a month.",
    "Nice to meet you, Alex from Lisbon.",
    "The capital of France is Paris.",
)
REPLY_TO = dict(zip(LINES, REPLIES, strict=True))
REPLY_TIMEOUT_S = 7  # Longer than the 3 s that Smart Turn waits when it thinks that the caller will go on.


@dataclass
class BotUnderTest:
    """A bot, with providers of its own."""

    name: str
    rig: Rig
    bot: BotProcess
    ready_s: float


@contextmanager
def run_bot(name, env=(), **timing):
    with ExitStack() as stack:
        rig = stack.enter_context(Rig(process=True, **timing))
        for line, reply in REPLY_TO.items():
            rig.answer(line, reply)
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        Path(directory, ".env").touch()
        env = rig.env | dict(env) | {"TURNTAPE_GREETING": "Hello there.", "TURNTAPE_MAX_CALLS": "100"}
        env["PYTHONDONTWRITEBYTECODE"] = ""  # Or each start would compile our source again.
        env |= stack.enter_context(OtlpReceiver()).langfuse_env
        started_at = time.perf_counter()
        bot = stack.enter_context(BotProcess(BOTS[name], env=env, cwd=directory))
        yield BotUnderTest(name, rig, bot, time.perf_counter() - started_at)


async def measure_concurrently(measure, **timing):
    with ExitStack() as stack:
        sides = [stack.enter_context(run_bot(name, **timing)) for name in BOTS]
        return dict(zip(BOTS, await asyncio.gather(*map(measure, sides)), strict=True))


async def measure_sequentially(measure, **timing):
    results = {}
    for name in BOTS:
        with run_bot(name, **timing) as side:
            results[name] = await measure(side)
    return results


def get_lines(call, turns):
    """Calls at once are at different lines, so that a provider's request can be traced to its turn."""
    return [speak(LINES[(3 * call + turn) % len(LINES)]) for turn in range(turns)]


async def hold_call(side, speeches, *, after_s=0.0, **options):
    await asyncio.sleep(after_s)
    async with Caller(side.bot.url, **options) as caller:
        await caller.listen(quiet_s=0.4)
        for speech in speeches:
            await caller.ask(speech, quiet_s=0.5, timeout_s=REPLY_TIMEOUT_S)
    return caller


async def run_caller_turns(side, calls, turns, **options):
    """(line, when it ended in epoch seconds, the latency or None) for each turn of so many calls at once."""
    conversations = (
        hold_call(side, get_lines(n, turns), after_s=4.3 * n / calls, **options) for n in range(calls)
    )
    return [
        (exchange.text, caller.clock.started_at + exchange.end_s, exchange.latency_s)
        for caller in await asyncio.gather(*conversations)
        for exchange in caller.exchanges
    ]


_PLAIN_CALL = """async () => {
  const peer = (window.peer = new RTCPeerConnection());
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  const openedAt = Date.now() / 1000;
  peer.addTrack(microphone.getAudioTracks()[0]);
  peer.createDataChannel("chat");
  window.speaker = new Audio();
  peer.ontrack = ({ track }) => { speaker.srcObject = new MediaStream([track]); speaker.play(); };
  await peer.setLocalDescription();
  await new Promise((resolve) => setTimeout(resolve, 300));
  const headers = { "content-type": "application/json" };
  const body = JSON.stringify(peer.localDescription);
  const answer = await fetch("/api/offer", { method: "POST", headers, body });
  await peer.setRemoteDescription(await answer.json());
  return openedAt;
}"""


async def run_chromium_turns(side, call, turns, pause_s):
    """The same, from a bare page that is the same for both bots. Its microphone plays on a fixed schedule."""
    speeches = get_lines(call, turns)
    microphone, starts_s = Speech.silence(7 + 2 * call), []
    for speech in speeches:
        starts_s.append(microphone.duration_s)
        microphone += speech + Speech.silence(pause_s)
    async with Browser(microphone, record=True) as browser:
        await browser.page.route("**/bare", lambda route: route.fulfill(body="<p>", content_type="text/html"))
        await browser.page.goto(f"{side.bot.url}/bare")
        await asyncio.sleep(4)  # A browser that is still starting stutters, and then keeps a deep buffer.
        opened_at = await browser.page.evaluate(_PLAIN_CALL)
        await asyncio.sleep(microphone.duration_s)
        tape = await browser.tape()
    results = []
    for speech, start_s in zip(speeches, starts_s, strict=True):
        spoken = [sound for sound in tape.caller.sounds if -1 < sound[0] - start_s < speech.duration_s + 1]
        next_s = start_s + speech.duration_s + pause_s
        exchange = tape.bot.exchange(speech.text, (spoken[0][0], spoken[-1][1]), next_s)
        results.append((speech.text, opened_at + exchange.end_s, exchange.latency_s))
    return results


def get_provider_delay_s(requests, line, ended_at, latency_s):
    """The delays that the providers drew for this turn's last words, its LLM request and its first speech."""
    near = [request for request in requests if -1 < request.at - ended_at < latency_s + 1 and request.text]
    stt = [r for r in near if r.stage == "stt" and line.endswith(r.text)]
    llm = [r for r in near if r.stage == "llm" and line.endswith(r.body["messages"][-1]["content"])]
    tts = [r for r in near if r.stage == "tts" and REPLY_TO[line].startswith(r.text)]
    return stt[-1].delay_s + llm[-1].delay_s + tts[0].delay_s if stt and llm and tts else None


def make_paused_lines():
    """Each length of pause at six places in mid-sentence."""
    positions = [(LINES[6], 4), (LINES[6], 7), (LINES[8], 4), (LINES[8], 7), (LINES[4], 5), (LINES[9], 3)]
    return [
        speak(line).pause_after(words, ms / 1000) for ms in range(200, 801, 100) for line, words in positions
    ]


def load_meeting_speech(directory):
    """Each speaker's stretches of talk in the AMI clips, as loud as a headset would send them."""
    for name, label in json.loads((directory / "labels.json").read_text()).items():
        for channel, side in enumerate(("left", "right")):
            complete = Speech.read(directory / name, channel=channel).labelled(
                label[side]["text"], label[side]["speech_s"]
            )
            utterances = []
            for word in complete.words:
                if not utterances or word.start_s - utterances[-1][-1].end_s > 1:
                    utterances.append([])
                utterances[-1].append(word)
            for words in utterances:
                start_s = words[0].start_s
                samples = complete.samples[round(start_s * RATE) : round(words[-1].end_s * RATE)]
                louder = (samples * (12000 / np.abs(samples).max())).astype(np.int16)
                yield Speech(louder, tuple(word.with_offset(-start_s) for word in words))
