import io
import re
import sqlite3
from contextlib import closing

import pytest
import soundfile
from support.calls import CONVERSATION, Exchange, store_call

from turntape import memory
from turntape.store.files import get_wav_path

SESSION_ID = "1800000000-abc123"
SESSION_PATH = f"/api/sessions/{SESSION_ID}"
TOKEN = "a-long-token"


def get_session_ids(response):
    return [item["session_id"] for item in response.raise_for_status().json()["items"]]


def test_sessions_search_filter_sort_and_paging(any_store, any_api):
    store_call(any_store, [Exchange("Where is my parcel?", llm_s=2)], session_id="a", started_at=1.7e9)
    store_call(any_store, session_id="b", started_at=1.71e9, tags=("vip",), release="2")
    store_call(any_store, session_id="c", started_at=1.72e9, release="2")

    def list_sessions(**query):
        return get_session_ids(any_api.get("/api/sessions", params=query))

    assert list_sessions() == ["c", "b", "a"]
    assert list_sessions(sort="worst", limit=1) == list_sessions(search="PARCEL") == ["a"]
    assert list_sessions(limit=1, offset=1) == list_sessions(tag="vip") == ["b"]
    assert list_sessions(release="2", since="2024-06-01") == ["c"]
    assert list_sessions(search="\0%") == list_sessions(caller="\0") == []
    assert any_api.get("/api/sessions/%00").status_code == 404


def test_marks_are_filtered_by_search(store, api):
    for session_id, user_text in (("a", "Where is my parcel?"), ("b", "Hello?")):
        store_call(store, [Exchange(user_text)], session_id=session_id, wav=False)
        api.put(f"/api/sessions/{session_id}/turns/1/mark", json={"mark": "bad"})
    assert get_session_ids(api.get("/api/marks")) == ["b", "a"]
    assert get_session_ids(api.get("/api/marks?search=parcel")) == ["a"]


def test_session_turns_are_paged(store, api):
    store_call(store)
    turns = api.get(SESSION_PATH, params={"limit": 2, "offset": 2}).json()["turns"]
    assert [turn["turn_number"] for turn in turns["items"]] == [3, 4]
    assert turns["total"] == len(CONVERSATION)


def test_turn_has_context_and_tool_calls(store, api):
    store_call(store)
    detail = api.get(f"{SESSION_PATH}/turns/3").json()
    assert detail["trace_url"] is None
    assert detail["llm_calls"][0]["context"][-1]["text"] == "Roll a die for me."
    assert detail["tool_calls"][0]["result"] == {"rolled": 4}


def test_turn_links_to_langfuse_trace(store, monkeypatch, request):
    _, turns = store_call(store)
    monkeypatch.setenv("LANGFUSE_PUBLIC_KEY", "pk-lf-1234")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "sk-lf-1234")
    monkeypatch.setenv("LANGFUSE_BASE_URL", "http://127.0.0.1:3000")
    detail = request.getfixturevalue("api").get(f"{SESSION_PATH}/turns/3").json()
    assert detail["trace_url"] == f"http://127.0.0.1:3000/trace/{turns[2].trace_id}"


def test_changes_reports_version_and_live_count(any_store, any_api):
    idle = any_api.get("/api/changes").json()
    store_call(any_store, ended=False)
    live = any_api.get("/api/changes").json()
    store_call(any_store)
    ended = any_api.get("/api/changes").json()
    assert [(state["live"], state["newest_live"]) for state in (idle, live, ended)] == [
        (0, None),
        (1, SESSION_ID),
        (0, None),
    ]
    assert len({state["version"] for state in (idle, live, ended)}) == 3


def test_memory_crud(any_store, any_api):
    for text in ("Lives in Lisbon", "Likes sailing"):
        fact = any_api.post("/api/memories", json={"caller": "alex", "text": text}).json()
    memory.add(any_store, "sam", "Likes chess")
    first = any_api.get("/api/memories", params={"caller": "alex", "limit": 1}).json()
    assert (first["items"], first["more"]) == ([fact], True)
    any_api.put(f"/api/memories/{fact['id']}", json={"text": "Likes rowing"})
    assert [stored_fact.text for stored_fact in memory.facts(any_store, "alex")] == [
        "Likes rowing",
        "Lives in Lisbon",
    ]
    assert [any_api.delete(f"/api/memories/{fact['id']}").status_code for _ in range(2)] == [204, 404]


def test_request_paging_handles_equal_timestamps(any_store, any_api):
    for session_id in "ab":
        store_call(any_store, session_id=session_id, wav=False)
    request_ids = []
    query = {"limit": 3}
    while query.get("before", 0) is not None:
        page = any_api.get("/api/requests", params=query).json()
        request_ids += [request["id"] for request in page["items"]]
        query["before"] = page["next_before"]
    assert len(request_ids) == len(set(request_ids)) == 12


def test_recording_supports_range_requests(store, api):
    store_call(store)
    wav = get_wav_path(store.data_dir, SESSION_ID).read_bytes()
    for range_header, status, content in [
        ("bytes=0-", 206, wav),
        ("bytes=100-300099", 206, wav[100:300100]),
        ("bytes=-10", 206, wav[-10:]),
        ("bytes=44-999999999999", 206, wav[44:]),
        ("bytes=0-1,5-6", 200, wav),
        ("bytes=" + "9" * 5000 + "-", 200, wav),
    ]:
        response = api.get(f"{SESSION_PATH}/audio", headers={"Range": range_header})
        assert (response.status_code, response.content == content) == (status, True), range_header[:30]
    assert (
        api.get(f"{SESSION_PATH}/audio", headers={"Range": "bytes=2-3"}).headers["content-range"]
        == f"bytes 2-3/{len(wav)}"
    )
    out_of_range = api.get(f"{SESSION_PATH}/audio", headers={"Range": f"bytes={len(wav)}-"})
    assert (out_of_range.status_code, out_of_range.headers["content-range"]) == (416, f"bytes */{len(wav)}")


def test_turn_audio_is_padded_stereo_wav(store, api):
    _, turns = store_call(store)
    wav_info = soundfile.info(io.BytesIO(api.get(f"{SESSION_PATH}/turns/2/audio").content))
    assert wav_info.channels == 2
    assert wav_info.duration == pytest.approx(turns[1].audio_end_s - turns[1].audio_start_s + 2, abs=0.01)


def test_session_opens_with_corrupt_recording(store, api):
    store_call(store)
    get_wav_path(store.data_dir, SESSION_ID).write_bytes(b"not a WAV")
    assert api.get(SESSION_PATH).json()["recorded_s"] is None
    assert "damaged" in api.get(f"{SESSION_PATH}/waveform").json()["detail"]


def test_invalid_requests_get_short_errors(store, api):
    store_call(store)
    mark = f"{SESSION_PATH}/turns/1/mark"
    for method, path, body, status, expected_detail in [
        ("GET", "/api/sessions?limit=201", None, 422, "query.limit"),
        ("GET", f"/api/sessions?offset={10**30}", None, 422, "query.offset"),
        ("GET", "/api/sessions?sort=;drop", None, 422, "query.sort"),
        ("GET", f"/api/sessions?search={'x' * 5000}", None, 422, "200"),
        ("GET", f"/api/stats?{'tag=a&' * 500}", None, 422, "query.tag"),
        ("GET", "/api/stats?since=soon", None, 400, "as a time"),
        ("GET", "/api/anomalies?kind=odd", None, 400, "odd"),
        ("GET", "/api/sessions/nobody", None, 404, "no session"),
        ("GET", f"{SESSION_PATH}/turns/99", None, 404, "1 to 5"),
        ("GET", f"{SESSION_PATH}/turns/{10**30}", None, 422, "turn_number"),
        ("GET", f"{SESSION_PATH}/waveform?points=999999999", None, 422, "points"),
        ("GET", f"{SESSION_PATH}/waveform?start_s=nan", None, 422, "finite"),
        ("GET", f"{SESSION_PATH}/waveform?start_s=5&end_s=1", None, 400, "before"),
        ("GET", "/api/sessions/..%5Cconversation_turns.db/audio", None, 404, "no recording"),
        ("GET", "/static/%2e%2e/app.py", None, 404, "Not Found"),
        ("GET", "/static/%00", None, 404, "Not Found"),
        ("PUT", mark, b'{"mark": "so-so"}', 422, "body.mark"),
        ("PUT", mark, b'{"mark": "bad", "notes": "typo"}', 422, "body.notes"),
        ("PUT", mark, b'{"mark": "bad", "note": "%s"}' % (b"x" * 4001), 400, "4,000"),
        ("PUT", mark, b'{"mark": ', 422, "JSON"),
        ("PUT", mark, b"\xff\xfe\xfd", 400, "body"),
        ("PUT", mark, b"[" * 500_000, 400, "body"),
        ("PUT", mark, b" " * 2_000_000, 413, "limit"),
        ("GET", "/api/tree", None, 400, "hash"),
        ("GET", "/api/requests/none", None, 404, "no request"),
        ("POST", "/api/chat", b'{"session": "a\\r\\nX: y", "messages": []}', 422, "body.session"),
        ("POST", "/api/chat", b'{"session": "a", "messages": [%s0]}' % (b"0," * 400_000), 422, "2000"),
        ("POST", "/api/memories", b'{"caller": "a", "text": " "}', 400, "empty"),
    ]:
        response = api.request(method, path, content=body, headers={"Content-Type": "application/json"})
        assert response.status_code == status, path[:80]
        assert expected_detail in response.json()["detail"], path[:80]
        assert len(response.text) < 300
    assert api.get("/api/marks").json()["total"] == 0


def test_unavailable_store_returns_503(store, api):
    store_call(store)
    with closing(sqlite3.connect(store.location)) as other:
        other.execute("ALTER TABLE turn_mark RENAME TO renamed")
    response = api.get("/api/marks")
    assert (response.status_code, "unavailable" in response.json()["detail"]) == (503, True)


def test_foreign_host_or_origin_returns_403(store, api):
    store_call(store)
    assert api.get("/api/sessions", headers={"Host": "rebound.example"}).status_code == 403
    assert api.get(f"{SESSION_PATH}/audio", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    forged = api.put(
        f"{SESSION_PATH}/turns/1/mark", json={"mark": "bad"}, headers={"Origin": "http://other.example"}
    )
    assert forged.status_code == 403


def test_token_is_required_except_for_health(store, monkeypatch, request):
    monkeypatch.setenv("TURNTAPE_TOKEN", TOKEN)
    api = request.getfixturevalue("api")
    store_call(store)
    token_headers = {"X-Turntape-Token": TOKEN}
    routes = api.get("/api/openapi.json", headers=token_headers).json()["paths"]
    for path, methods in {**routes, "/": ["get"], "/static/js/app.js": ["get"]}.items():
        for method in methods:
            assert api.request(method, path.replace("{session_id}", SESSION_ID)).status_code == 401, path
    assert api.get(f"{SESSION_PATH}/audio", headers=token_headers).status_code == 200
    assert str(store.data_dir) not in api.get("/health").raise_for_status().text


def test_api_responses_are_not_cached(store, api):
    store_call(store)
    assert {api.get(path).headers["cache-control"] for path in (SESSION_PATH, f"{SESSION_PATH}/audio")} == {
        "no-store"
    }


def test_docs_list_every_route(api, repo):
    routes = api.get("/api/openapi.json").json()["paths"]
    served = {(method.upper(), re.sub(r"{\w+}", "X", path)) for path in routes for method in routes[path]}
    documented = re.findall(
        r"^\| `([A-Z]+) (/api/\S+)`", (repo / "docs/reference/http-api.md").read_text("utf-8"), re.M
    )
    assert {(method, re.sub(r"{\w+}", "X", path)) for method, path in documented} == served
