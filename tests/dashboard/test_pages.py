"""The pages, in Chromium."""

import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect
from support.calls import CONVERSATION, Exchange, store_call

from turntape import memory
from turntape.analysis import STAGE_COLOURS
from turntape.store.files import get_wav_path, make_private_directory
from turntape.store.schema import conversation_turn, eval_result

SESSION_ID = "1800000000-abc123"
SESSION_PATH = f"/sessions/{SESSION_ID}"
TABS = ("latency", "cost", "memory", "anomalies", "traces")
SLOW_CONVERSATION = (CONVERSATION[0], Exchange("Where is my parcel?", "On its way.", llm_s=2.5), Exchange())
MARKUP = '<img src=x onerror="document.title=1"><b class=injected>&amp;</b>'


def wait_until_loaded(page):
    page.locator("[aria-busy], .bubble").first.wait_for(state="attached")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def assert_playback_starts_at(page, start_s):
    """Assert the playback position, with a tolerance for a late `playing` event on a busy machine."""
    position_s = page.wait_for_function("() => window.playingFrom").json_value()["s"]
    assert start_s - 0.01 <= position_s < start_s + 1.5


def test_slowest_turn_plays_in_two_clicks_and_stops_at_its_end(store, page):
    _, turns = store_call(store, SLOW_CONVERSATION, session_id="slow", started_at=1.7e9)
    store_call(store)
    page.goto("/")
    page.get_by_role("link", name="Max latency").click()
    expect(page.locator(".session-link").first).to_have_text("Where is my parcel?")
    page.get_by_role("link", name="Play the slowest turn").first.click()
    expect(page).to_have_url("/sessions/slow/turns/2")
    assert_playback_starts_at(page, turns[1].audio_start_s)
    expect(page.locator(".waterfall-row.slowest")).to_have_text("LLM first token2,500 ms")
    expect(page.locator(".inspector .notice").first).to_contain_text("Slow round trip")
    for _ in range(2):
        page.get_by_label("Playback speed").click()
    expect(page.get_by_role("button", name="Play", exact=True)).to_be_visible()
    assert (
        turns[1].audio_end_s
        <= page.evaluate("document.querySelector('audio').currentTime")
        < turns[2].audio_end_s
    )
    expect(page).to_have_url("/sessions/slow/turns/2")


def test_waveform_positions_match_timeline(store, page):
    _, turns = store_call(store)
    page.goto(SESSION_PATH)
    expect(page.locator(".band")).to_have_count(5)
    expect(page.locator(".marks .cut")).to_have_count(1)
    expect(page.locator(".gap b")).to_have_text(
        [f"{turn.voice_to_voice_response_time:.2f} s" for turn in turns[1:]]
    )
    scope = page.locator(".viewport").bounding_box()
    duration_s = max(soundfile.info(get_wav_path(store.data_dir, SESSION_ID)).duration, turns[-1].audio_end_s)
    for selector, start_s in [
        (".lane.bot path", turns[0].timeline.playback.start_s),
        (".lane.caller path", turns[1].timeline.caller_speech.start_s),
        (".gap", turns[1].timeline.caller_speech.end_s),
    ]:
        left = page.locator(selector).first.evaluate("node => node.getBoundingClientRect().left")
        assert (left - scope["x"]) / scope["width"] * duration_s == pytest.approx(start_s, abs=0.12), selector


def test_transcript_and_url_follow_playback(store, page):
    store_call(store)
    page.goto(f"{SESSION_PATH}/turns/1")
    expect(page.locator(".inspector h2")).to_have_text("Turn 1")
    page.keyboard.press("Space")
    expect(page.locator(".line.caller.speaking")).to_be_visible()
    page.keyboard.press("Space")
    expect(page.locator(".speaking")).to_have_count(0)
    number = page.url.rpartition("/")[2]
    assert int(number) > 1
    expect(page.locator(".exchange[aria-current] .when b")).to_have_text(number)
    expect(page.locator(".inspector h2")).to_have_text(f"Turn {number}")


def test_inspector_shows_context_tools_and_evals(store, page):
    store_call(store)
    result_columns = {
        "name": "is polite",
        "outcome": "fail",
        "reason": "Too curt.",
        "definition": "",
        "sent": False,
    }
    with store.write() as connection:
        connection.execute(
            eval_result.insert(),
            {"session_id": SESSION_ID, "turn_number": 3, "checked_at": 0, **result_columns},
        )
    page.goto(f"{SESSION_PATH}/turns/3")
    inspector = page.locator(".inspector")
    for text in ("roll_dice", '"rolled": 4', "Too curt."):
        expect(inspector).to_contain_text(text)
    inspector.get_by_role("button", name="earlier message").last.click()
    expect(inspector.get_by_text("You are a helpful voice assistant").last).to_be_visible()
    page.keyboard.press("j")
    expect(inspector.locator("del")).to_have_text("there lived a very patient fox.")


def test_mark_is_stored_and_exported(store, page):
    store_call(store)
    page.goto(f"{SESSION_PATH}/turns/2")
    page.get_by_label("Note").fill("Wrong tone")
    page.get_by_role("button", name="Bad").click()
    expect(page.locator(".exchange[aria-current] .chip.bad")).to_have_text("Bad")
    page.reload()
    expect(page.get_by_role("button", name="Bad")).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_label("Note")).to_have_value("Wrong tone")
    subprocess.run([sys.executable, "-m", "turntape", "export", "-o", "turns.jsonl"], check=True)
    exported = json.loads((store.data_dir.parent / "turns.jsonl").read_text("utf-8").splitlines()[1])
    assert (exported["mark"], exported["note"]) == ("bad", "Wrong tone")


def test_live_call_updates_without_reload(store, page):
    page.goto("/")
    expect(page.get_by_text("Make your first call")).to_be_visible()
    _, initial_turns = store_call(store, CONVERSATION[:2], ended=False)
    expect(page.locator("a.column")).to_have_count(2)
    page.get_by_role("link", name="1 live call").click()
    page.locator(".exchange").last.click()
    assert_playback_starts_at(page, initial_turns[1].audio_start_s)
    _, turns = store_call(store)
    expect(page.locator(".exchange")).to_have_count(5)
    expect(page.locator(".chip.live")).to_have_count(0)
    page.locator(".exchange").last.click()
    page.wait_for_function("start => playingFrom.s > start - 0.01", arg=turns[-1].audio_start_s)


def test_missing_session_opens_once_stored(store, page):
    page.goto(SESSION_PATH)
    expect(page.get_by_text("Not found")).to_be_visible()
    store_call(store, ended=False)
    expect(page.locator(".exchange")).to_have_count(5)


def test_stage_colours_are_consistent(store, page):
    store_call(store)
    colour = "rgb({}, {}, {})".format(*bytes.fromhex(STAGE_COLOURS["llm_s"][1:]))
    for path, selector in [
        (f"/latency?session={SESSION_ID}", ".legend li:has-text('LLM') .swatch"),
        (f"/cost?session={SESSION_ID}", ".legend li:has-text('LLM') .swatch"),
        (f"{SESSION_PATH}/turns/2", ".waterfall-row.slowest .track i"),
    ]:
        page.goto(path)
        expect(page.locator(selector)).to_have_css("background-color", colour)


def test_estimated_and_unknown_costs_are_marked(store, page):
    _, turns = store_call(store)
    with store.write() as connection:
        update_where = conversation_turn.update().filter_by
        connection.execute(update_where(turn_number=2).values(cost_estimated=True))
        connection.execute(
            update_where(turn_number=3).values(cost_usd=None, cost_missing_reason="no price for x")
        )
    page.set_viewport_size({"width": 1400, "height": 1400})
    page.goto(f"/cost?session={SESSION_ID}")
    totals = page.locator(".card:has(h2:text-is('Each turn')) td:last-child")
    costs = [f"${turn.cost_usd:.6f}" for turn in turns]
    expect(totals).to_have_text([costs[0], f"≈{costs[1]}", "—", *costs[3:]])
    expect(page.locator(".tile .value").first).to_contain_text("≥")
    expect(page.locator(".stack.striped")).to_have_count(1)
    totals.nth(2).locator("span").hover()
    expect(page.get_by_role("tooltip")).to_have_text("no price for x")


def test_memory_page_links_edits_and_deletes_fact(store, page):
    store_call(store, caller_id="alex")
    memory.add(store, "alex", "Lives in Lisbon", source="pattern", session_id=SESSION_ID, turn_number=2)
    memory.add(store, "sam", "Likes chess")
    page.goto(f"/memory?session={SESSION_ID}")
    expect(page.get_by_role("link", name="Play turn 2")).to_have_attribute("href", f"{SESSION_PATH}/turns/2")
    page.get_by_label("Edit").click()
    page.get_by_label("Fact").fill("Lives in Porto")
    page.keyboard.press("Enter")
    expect(page.locator(".fact b")).to_have_text(["Lives in Porto"])
    page.get_by_label("Delete").click()
    page.get_by_role("button", name="Forget").click()
    expect(page.get_by_text("Nothing is known about this caller.")).to_be_visible()
    assert [fact.text for fact in memory.facts(store)] == ["Likes chess"]


def test_keyboard_navigation_and_back_button(store, page):
    store_call(store, SLOW_CONVERSATION, session_id="slow", started_at=1.7e9)
    store_call(store)
    page.goto("/")
    wait_until_loaded(page)
    page.keyboard.press("/")
    page.keyboard.type("parcel")
    expect(page.locator(".session-link")).to_have_count(1)
    for key in ("Escape", "j", "4"):
        page.keyboard.press(key)
    expect(page).to_have_url("/anomalies?search=parcel&session=slow")
    page.locator("a.finding").first.press("Enter")
    expect(page.locator(".inspector h2")).to_have_text("Turn 2")
    page.go_back()
    expect(page.get_by_label("Search sessions")).to_have_value("parcel")
    expect(page.locator(".tabs [aria-current]")).to_have_text("Anomalies")


def test_theme_follows_system_until_toggled(page):
    page.emulate_media(color_scheme="dark")
    page.goto("/")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 14, 19)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 244, 247)")


def test_markup_is_escaped_and_fits_phone_viewport(store, page):
    text = MARKUP + "w" * 120
    labels = {"tags": (text,), "release": text, "model": text, "caller_id": text}
    _, turns = store_call(
        store, [Exchange(text, text, llm_s=3), replace(SLOW_CONVERSATION[1], fails="llm")], **labels
    )
    memory.add(store, text, text, session_id=SESSION_ID, turn_number=1)
    page.request.put(f"/api{SESSION_PATH}/turns/1/mark", data={"mark": "bad", "note": text})
    page.set_viewport_size({"width": 360, "height": 740})
    request = turns[0].llm_calls[0]
    for path in (
        *(f"/{tab}{scope}" for tab in TABS for scope in ("", f"?session={SESSION_ID}")),
        *(f"{SESSION_PATH}/turns/1", f"/traces?request={request.id}", f"/chat?from={request.reply.hash}"),
    ):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        wait_until_loaded(page)
        expect(page.locator(".injected, main img, .empty .icon-alert")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_empty_store_shows_hint_on_every_tab(page):
    page.goto("/")
    for tab, expected_text in zip(
        TABS,
        ("turntape up", "turntape up", "004-bot-memory", "No anomalies", "turntape proxy"),
        strict=True,
    ):
        page.locator(".tabs").get_by_text(tab).click()
        expect(page.locator(".empty")).to_contain_text(expected_text)
    page.goto("/sessions/nobody")
    expect(page.locator(".empty")).to_contain_text("There is no session 'nobody'")


def test_long_call_opens_without_fetching_wav(store, page):
    store_call(store, [Exchange()] * 60, sample_rate=8000)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(f"{SESSION_PATH}/turns/55")
    expect(page.locator(".band.selected")).to_have_text("Turn 55")
    expect(page.locator(".exchange[aria-current]")).to_be_in_viewport()
    expect(page.locator(".lane.bot path")).to_have_attribute("d", re.compile("^M"))
    assert not [url for url in requested_urls if "/audio" in url]


def test_course_database_with_mono_wav_opens(store, page):
    make_private_directory(store.data_dir)
    soundfile.write(get_wav_path(store.data_dir, "old"), 0.3 * np.sin(np.arange(80_000) / 9), 8000)
    with closing(sqlite3.connect(store.location)) as database, database:
        columns = ", ".join(conversation_turn.c.keys()[:8])
        rows = [("old", 1, 100, 104, "", "Hello", 0, 0), ("old", 2, 104, 109, "Hi", "Yes?", 0.8, 0)]
        database.executemany(f"INSERT INTO conversation_turn ({columns}) VALUES (?,?,?,?,?,?,?,?)", rows)
    store.close()
    for tab in reversed(TABS):
        page.goto(f"/{tab}?session=old")
        wait_until_loaded(page)
        expect(page.locator(".empty .icon-alert")).to_have_count(0)
        assert not re.search("NaN|undefined|null", page.locator("main").inner_text()), tab
    page.get_by_label("Turn 2, 0.80 s").click()
    expect(page.locator(".lane.both")).to_be_visible()
    assert_playback_starts_at(page, 4)


def test_token_in_url_authorizes_pages_and_audio(store, monkeypatch, request):
    monkeypatch.setenv("TURNTAPE_TOKEN", "a-long-token")
    page = request.getfixturevalue("page")
    _, turns = store_call(store)
    assert page.goto(SESSION_PATH).status == 401
    page.goto(f"{SESSION_PATH}?token=a-long-token")
    expect(page).to_have_url(SESSION_PATH)
    page.locator(".exchange").nth(1).click()
    assert_playback_starts_at(page, turns[1].audio_start_s)
