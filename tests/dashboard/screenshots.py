"""Generates the screenshots in docs/images from scripted calls: python tests/dashboard/screenshots.py"""

import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.calls import Exchange, store_call

from turntape import memory
from turntape.analysis import Analysis
from turntape.caller.speech import RATE
from turntape.store import Store
from turntape.store.files import get_wav_path
from turntape.testing import LINES, Browser, speak

IMAGE_DIRECTORY = Path(__file__).parents[2] / "docs" / "images"
GREETING = "Harbour Kitchen, how can I help?"
# The caller's words, the reply, and either a tool or the number of words after which it is cut off.
BOOKING = (
    ("I'd like a table on Friday evening.", "Of course. For how many people?", None),
    ("Four of us, around seven.", "I have seven fifteen on the terrace.", "tool"),
    (
        "Is the terrace heated?",
        "It is, and it's covered too, with blankets if it turns cold after sunset.",
        6,
    ),
    ("Perfect, my name is Alex.", "Thanks, Alex. Any allergies?", None),
    ("Remember that I'm allergic to walnuts.", "Noted. You're booked for Friday.", "tool"),
    ("Can we bring a cake?", "Yes, and there's no charge for it.", None),
    ("Is there parking nearby?", "There's a car park on Quay Street, two minutes away on foot.", 7),
    ("Do you do a set menu?", "We do, three courses for thirty euros.", None),
    ("What time does the kitchen close?", "At ten thirty on Fridays.", None),
    ("Could you text me the details?", "I've just sent them.", "tool"),
    ("Thank you, that's all.", "See you on Friday!", None),
)
OPENINGS = (
    *("Are you open on Sunday?", "I need to move my booking.", "Do you have vegan options?"),
    *("Can I order a takeaway?", "I left my umbrella there last night.", "Is there a table for two tonight?"),
    *("Do you sell gift vouchers?", "We're running twenty minutes late.", "Can I bring my dog?"),
    *("I'd like to cancel for Saturday.", "Do you cater for weddings?", "Is the entrance step-free?"),
)
CHANNEL_GAINS = (0.7, 0.85)
RELEASES = (("1.4.0", "gpt-4o", 0.42), ("1.5.0", "gpt-4o", 0.55), ("1.6.0", "gpt-4o-mini", 0.27))


def generate_exchanges(rng, llm_s, lines):
    for user_text, reply, tool_or_cutoff in lines:
        yield Exchange(
            user_text,
            reply,
            stt_s=rng.uniform(0.05, 0.16),
            llm_s=llm_s * rng.lognormvariate(0, 0.24),
            tts_s=rng.uniform(0.08, 0.17),
            leading_silence_s=rng.uniform(0.02, 0.07),
            network_s=rng.uniform(0.07, 0.13),
            tool_s=rng.uniform(0.08, 0.25) if tool_or_cutoff == "tool" else None,
            cut_after_words=tool_or_cutoff if isinstance(tool_or_cutoff, int) else None,
            cached_tokens=1024,
        )


def write_recording(store, session_id, turns):
    """Write a WAV with real speech in each speech interval. The words do not match the script."""
    voice = np.concatenate([speak(line).samples for line in LINES] * 8)
    audio = np.zeros((round(turns[-1].audio_end_s * RATE), 2), np.int16)
    offset = 0
    for turn in turns:
        for channel, span in enumerate((turn.timeline.caller_speech, turn.timeline.playback)):
            if span:
                segment = audio[round(span.start_s * RATE) : round(span.end_s * RATE), channel]
                segment[:] = voice[offset : offset + len(segment)] * CHANNEL_GAINS[channel]
                offset += len(segment)
    soundfile.write(get_wav_path(store.data_dir, session_id), audio, RATE)


def populate_store(store, call_count=160):
    """Store a week of calls. Returns the id of the newest, which has a recording."""
    rng = random.Random(4)
    for index in range(call_count):
        release, model, llm_s = RELEASES[index * len(RELEASES) // call_count]
        is_last = index == call_count - 1
        started_at = time.time() - 600 - (call_count - 1 - index) * 3700 - rng.uniform(0, 2000)
        session_id = f"{started_at:.0f}-{rng.getrandbits(24):06x}"
        middle = rng.sample(BOOKING[1:-1], rng.randint(2, 8))
        opening = (OPENINGS[index % len(OPENINGS)], "Let me help with that.", None)
        lines = BOOKING if is_last else (opening, *middle, BOOKING[-1])
        script = list(generate_exchanges(rng, llm_s, [(None, GREETING, None), *lines]))
        if is_last:
            script[3] = replace(script[3], llm_s=1.62)
        elif index % 23 == 17:
            script[2] = replace(script[2], fails="llm", cut_after_words=None)
        caller_id = f"{rng.getrandbits(128):032x}"
        labels = {"release": release, "model": model, "caller_id": caller_id, "environment": "production"}
        _, turns = store_call(
            store, script, wav=False, session_id=session_id, started_at=started_at, **labels
        )
    write_recording(store, session_id, turns)
    for text, number in (("Name is Alex", 5), ("Allergic to walnuts", 6)):
        memory.add(store, caller_id, text, source="pattern", session_id=session_id, turn_number=number)
    Analysis(store).mark(session_id, 4, "bad", "Slow, and then too wordy")
    return session_id


async def take_screenshot(url, name, ready_selector, size, scale, scheme):
    viewport = dict(zip(("width", "height"), size, strict=True))
    async with Browser(viewport=viewport, device_scale_factor=scale, color_scheme=scheme) as browser:
        await browser.page.goto(url)
        await browser.page.wait_for_selector(ready_selector)
        await browser.page.wait_for_selector("[aria-busy=true]", state="detached")
        await browser.page.screenshot(path=IMAGE_DIRECTORY / f"{name}.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data_directory, chdir(data_directory):
        Path(".env").touch()
        os.environ.pop("TURNTAPE_DATABASE_URL", None)
        os.environ["TURNTAPE_DATA_DIR"] = data_directory
        store = Store.open()
        turn_path = f"/sessions/{populate_store(store)}/turns/4"
        command = [sys.executable, "-m", "turntape", "dashboard", "--attached", "--port", "0"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            url = process.stdout.readline().strip()
            asyncio.run(take_screenshot(url + turn_path, "dashboard", ".lane path", (1360, 860), 1.5, "dark"))
            asyncio.run(take_screenshot(url, "dashboard-latency", ".column", (1360, 945), 1, "light"))
            asyncio.run(
                take_screenshot(url + turn_path, "dashboard-phone", ".lane path", (390, 844), 1.5, "light")
            )
        store.close()
