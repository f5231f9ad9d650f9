"""The call page, in Chromium."""

import pytest
from playwright.async_api import expect
from support.serving import TurnCollector, serve_bot, serve_numbered_bot
from support.waiting import wait_until

from turntape.testing import Browser, Rig, Speech, speak
from turntape.testing.browser import find_chromium

MARKUP = "<img src=x> is <b>bold</b>."
# What Chromium does on a machine whose only interface is loopback.
NO_CANDIDATES = """Object.defineProperty(RTCPeerConnection.prototype, "localDescription",
    { get: () => ({ type: "offer", sdp: "v=0" }) })"""


@pytest.fixture(autouse=True)
def chromium(needs):
    needs(find_chromium(), "Chromium is not installed")
    expect.set_options(timeout=60_000)


@pytest.mark.realtime
@pytest.mark.parametrize("transport", ["webrtc", "websocket"])
async def test_keyboard_call_shows_escaped_transcript_and_latency(monkeypatch, transport):
    sink = TurnCollector()
    # The question repeats, since under load the call may still be connecting the first time.
    microphone = sum([Speech.silence(3) + speak("What is your name?")] * 8, Speech.silence(0))
    with Rig(llm_s=0.5, seconds_per_character=0.02) as rig:
        rig.answer("name", MARKUP)
        async with (
            serve_numbered_bot(rig, monkeypatch, sink) as server,
            Browser(microphone, record=transport == "webrtc") as browser,
        ):
            page = browser.page
            if transport == "websocket":
                await page.add_init_script(NO_CANDIDATES)
            await page.goto(server.url)
            await expect(page.locator("#stages")).to_contain_text("OpenAI gpt-6-luna")
            await expect(page.locator("#notice")).to_contain_text("recorded as text")
            await expect(page.get_by_role("button", name="Start call")).to_be_focused()
            await page.keyboard.press("Enter")

            await expect(page.locator(".line.bot", has_text=MARKUP).first).to_be_visible()
            await expect(page.locator(".line.you").last).to_contain_text("your name?")
            displayed_s = float((await page.locator(".wait").first.inner_text()).split()[1])
            assert await page.locator("#transcript img, #transcript b").count() == 0
            assert await page.locator("#fallback").is_visible() == (transport == "websocket")
            if transport == "webrtc":
                measured_latencies_s = [turn.latency_s for turn in (await browser.tape()).exchanges()]
                assert pytest.approx(displayed_s, abs=0.05) in measured_latencies_s
            link = await page.locator("#dashboard").get_attribute("href")
            await page.keyboard.press("Escape")
            await expect(page.locator("#status")).to_have_text("Call ended")
            await wait_until(lambda: any(turn.latency_source == "caller" for turn in sink.turns))
            assert (browser.errors, browser.foreign_requests) == ([], [])

    turn = next(turn for turn in sink.turns if turn.latency_source == "caller")
    assert turn.voice_to_voice_response_time == pytest.approx(displayed_s, abs=0.006)
    assert link == f"http://127.0.0.1:1/sessions/{turn.session_id}"
    assert turn.call.caller_id


async def test_page_shows_call_errors(monkeypatch):
    async def assert_call_fails(expected_text):
        await page.get_by_role("button", name="Start call").click()
        await expect(page.get_by_role("alert")).to_contain_text(expected_text)
        await expect(page.get_by_role("button", name="Start call")).to_be_visible()

    with Rig() as rig:
        async with Browser() as browser:
            page = browser.page
            async with serve_numbered_bot(rig, monkeypatch) as server:
                await page.goto(server.url)
                rig.fail("tts", "refuse")
                await assert_call_fails("Cartesia (voice) refused the key. Check CARTESIA_API_KEY")
                server.call_manager.max_calls = 0
                await assert_call_fails("The bot is busy")
                server.call_manager.config_error = "OPENAI_API_KEY is not set."
                await page.reload()
                await expect(page.get_by_role("alert")).to_have_text("OPENAI_API_KEY is not set.")
            await assert_call_fails("The bot is not answering")


async def test_denied_microphone_error_fits_narrow_viewport():
    async with (
        serve_bot(None) as server,
        Browser(allow_microphone=False, viewport={"width": 320, "height": 640}) as browser,
    ):
        await browser.page.goto(server.url)
        await browser.page.get_by_role("button", name="Start call").click()
        await expect(browser.page.get_by_role("alert")).to_contain_text("The microphone is blocked")
        assert await browser.page.evaluate("document.documentElement.scrollWidth") == 320


FIND_ONSETS_SCRIPT = """async ({ bot, events }) => {
  const { AudioAnalyzer } = await import("./audio-analyzer.js");
  const { ResponseOnsetMatcher } = await import("./latency.js");
  const onsets = [];
  const matcher = new ResponseOnsetMatcher((onset) => onsets.push(onset));
  const analyzer = new AudioAnalyzer(44100, (event) => {
    if (event.type === "onset") matcher.onAudioOnset(event, event.timeS * 1000);
  });
  const makeBlock = (start, spans) => Float32Array.from({ length: 128 }, (_, index) => {
    const timeS = (start + index) / 44100;
    return spans.some(([from, to]) => timeS >= from && timeS < to) ? 0.1 : 0;
  });
  for (let start = 0; start < 8 * 44100; start += 128) {
    while (events[0]?.[0] <= start / 44100) {
      const [timeS, name] = events.shift();
      matcher[name](timeS * 1000);
    }
    analyzer.processBlock(makeBlock(start, [[1, 2]]), makeBlock(start, bot));
  }
  return onsets;
}"""
ONE_TURN = {"bot": [[3.004, 4]], "events": [[1.2, "onCallerStarted"], [2.9, "onBotStarted"]]}
TURN_VARIANTS = {
    "plain": {},
    "a second sentence": {"bot": [[3.004, 4], [4.6, 5]]},
    "the message after the sound": {"events": [[1.2, "onCallerStarted"], [3.1, "onBotStarted"]]},
    "an interruption": {"bot": [[0, 0.9], [1.25, 1.4], [3.004, 4]]},
}


async def test_page_reports_microphone_levels_up_to_response_onset():
    async with serve_bot(None) as server, Browser() as browser:
        await browser.page.goto(server.url)
        for name, changes in TURN_VARIANTS.items():
            (onset,) = await browser.page.evaluate(FIND_ONSETS_SCRIPT, ONE_TURN | changes)
            assert (onset["timeS"], onset["afterS"]) == pytest.approx((3.004, 0.004), abs=0.0001), name
            assert onset["levelsDb"] == [0] * 100 + [70] * 100 + [0] * 100, name
        greeting = ONE_TURN | {"events": [[2.9, "onBotStarted"]]}
        assert await browser.page.evaluate(FIND_ONSETS_SCRIPT, greeting) == []
