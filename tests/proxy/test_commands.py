"""The log, checkout, chat, replay and search commands."""

import itertools
import json
import time

import pytest
from sqlalchemy import delete, text, update
from support.calls import Exchange, store_call
from support.proxy import get_unreachable_url
from support.waiting import block_until

from turntape.analysis import graph, search
from turntape.analysis.search import SearchIndex
from turntape.core.errors import TurntapeError
from turntape.core.messages import Message, build_chain, create_tool_call_block
from turntape.store.llm import save_llm_call
from turntape.store.schema import conversation_turn, message, search_vector
from turntape.store.search import delete_stale_entries
from turntape.turns.records import LlmCall

call_counter = itertools.count()


def store_conversation(store, *texts, session=None, started_at=None, model="gpt-4o", system="Be brief."):
    """Store a request whose reply is the last of `texts`. Return the hashes of its messages."""
    roles = itertools.cycle(("user", "assistant"))
    messages = (
        item if isinstance(item, Message) else Message.of(role, item)
        for item, role in zip(texts, roles, strict=False)
    )
    nodes = build_chain([Message.of("system", system), *messages])
    *context, reply = nodes
    fields = {"provider": "openai", "model": model, "outcome": "ok", "started_at": started_at or time.time()}
    with store.write() as connection:
        call = LlmCall(id=f"c{next(call_counter)}", context=tuple(context), reply=reply, **fields)
        save_llm_call(connection, call, session_id=session, bucket={"app": "shop"} if session else None)
    return [node.hash for node in nodes]


def test_log_lists_filters_and_pages(any_store, turntape):
    assert "No requests yet" in turntape("log").err
    for number in range(5):
        store_conversation(
            any_store, f"Question {number}", "[red]\x1b[2JAnswer", session="s" if number % 2 else None
        )
    output = turntape("log", "-n", "2").out
    assert output.index("Question 3") < output.index("Question 4")
    assert ("Question 2" in output, "\x1b" in output, "[red]" in output) == (False, False, True)
    for filter_arguments in (("--session", "s"), ("--app", "shop")):
        assert [item["asked"] for item in json.loads(turntape("log", *filter_arguments, "--json").out)] == [
            "Question 3",
            "Question 1",
        ]
    before = graph.list_logged_requests(any_store, limit=4)[-1].started_at
    assert [item.asked for item in graph.list_logged_requests(any_store, before=before)] == ["Question 0"]


def test_follow_yields_each_request_once(any_store):
    store_conversation(any_store, "Old", "A")
    batches = graph.follow_logged_requests(any_store, 10, pause_s=0)
    assert [item.asked for item in next(batches)] == ["Old"]
    assert next(batches) == []
    store_conversation(any_store, "Slow", "A", started_at=time.time() - 100)
    store_conversation(any_store, "New", "A")
    assert [item.asked for item in next(batches)] == ["Slow", "New"]


def test_tree_shows_only_own_branches(any_store, turntape):
    store_conversation(any_store, "Unrelated", "A")
    first = store_conversation(any_store, "Hi", "Hello", "Tea?", "Yes")
    store_conversation(any_store, "Hi", "Hello", "Coffee?", "No")
    turntape("checkout", first[-1][:8])
    lines = turntape("log", first[1][:8].upper()).out.splitlines()
    assert [line[:3] for line in lines[3:]] == ["├─ ", "│  ", "└─ ", "   "]
    assert lines[4].endswith("Yes (gpt-4o, checked out)")
    assert turntape("log", "--tree").out.splitlines() == lines
    assert [item.replied for item in graph.list_conversations(any_store)] == ["No", "Yes", "A"]


def test_tree_size_is_bounded(store):
    hashes = [store_conversation(store, "Hi", f"Reply {number}") for number in range(30)]
    rows = graph.load_tree(store, hashes[0][-1])
    assert (len(rows), rows[1].hidden_branches, rows[2].on_path) == (15, 17, True)
    long = store_conversation(store, *map(str, range(1500)))
    assert len(graph.load_tree(store, long[-1])) == 1501
    assert len(graph.load_tree(store, long[1], limit=40)) == 42


def test_checkout_accepts_unique_prefix(any_store, turntape):
    hashes = [store_conversation(any_store, "Hi", str(number))[-1] for number in range(17)]
    shared_prefix = next(a[0] for a, b in itertools.combinations(hashes, 2) if a[0] == b[0])
    for prefix, reason in (
        (shared_prefix, "Several hashes"),
        ("f" * 30, "No message"),
        ("%", "not a message's hash"),
    ):
        result = turntape("checkout", prefix)
        assert (result.status, reason in result.err) == (2, True)
    assert json.loads(turntape("checkout", hashes[3][:9], "--json").out)[-1] == {
        "role": "assistant",
        "content": "3",
    }
    assert graph.get_checked_out_hash(any_store) == hashes[3]
    turntape("checkout")
    assert graph.get_checked_out_hash(any_store) is None


def test_chat_branches_from_checkout(rig_proxy, turntape, session):
    store = rig_proxy.proxy.store
    first = turntape(
        "chat", "--system", session, "--session", session, stdin="\ufeffOne\r\n\r\nTwo\n/exit\nNever\n"
    )
    assert first.out == "Sure, I can help with that.\n" * 2
    rig_proxy.proxy.wait_for_calls(session, 2)
    rows = graph.load_session_tree(store, session)
    assert rows[-1].hash[:10] in first.err
    turntape("checkout", rows[2].hash[:8])
    assert turntape("chat", "--model", "claude-haiku-4-5", stdin="Other\n").status == 0
    raw_calls, _ = rig_proxy.proxy.wait_for_calls(session, 3)
    assert [row.guide + row.text for row in graph.load_tree(store, rows[2].hash) if row.role == "user"] == [
        *("One", "├─ Two", "└─ Other")
    ]
    assert "POST /v1/messages" in turntape("log", "--raw", raw_calls[-1].id).out


def test_chat_resumes_after_tool_call_or_user_message(rig_proxy, turntape, session):
    tool_call_message = Message.of("assistant", "", [create_tool_call_block("c1", "roll", {})])
    hashes = store_conversation(rig_proxy.proxy.store, session, tool_call_message)
    for head, stdin, roles in ((2, "Go on\n", ["assistant", "tool", "user"]), (1, "\n", [])):
        turntape("checkout", hashes[head])
        turntape("chat", stdin=stdin)
        assert [item["role"] for item in rig_proxy.rig.requests("llm")[-1].body["messages"][2:]] == roles


def test_chat_reports_missing_proxy(turntape):
    result = turntape("chat", stdin="Hi\n")
    assert (result.status, get_unreachable_url() in result.err) == (2, True)


def test_replay_requests_each_step_from_another_model(rig_proxy, turntape, session, monkeypatch):
    head = store_conversation(
        rig_proxy.proxy.store, "First?", "Old one", "Second?", "Old two", system=session, session=session
    )[-1]
    request_count = len(rig_proxy.rig.requests("llm"))
    assert "Old one" in turntape("replay", head[:8]).out
    assert len(rig_proxy.rig.requests("llm")) == request_count
    steps = json.loads(turntape("replay", head[:8], "--model", "claude-haiku-4-5", "--json").out)
    assert [bool(step["replayed"]) for step in steps] == [False, False, True, False, True]
    assert rig_proxy.rig.requests("llm")[-1].body["messages"][1]["content"][0]["text"] == "Old one"
    block_until(
        lambda: (
            steps[-1]["replayed"]["hash"]
            in {row.hash for row in graph.load_tree(rig_proxy.proxy.store, head)}
        )
    )
    monkeypatch.setenv("TURNTAPE_PROXY_URL", get_unreachable_url())
    direct = turntape("replay", head[:8], "--model", "gpt-4o-mini")
    assert "not recorded" in direct.err
    assert any("Old two" in line and "Sure, I can" in line for line in direct.out.splitlines())


def search_texts(index, query, mode="words"):
    return [hit.text for hit in index.search(query, mode).hits]


def test_word_search_matches_stems_and_phrases(any_store):
    store_conversation(any_store, "My parcels were late", "Write to help@example.com about order 12.5")
    store_conversation(any_store, "Late or not, the parcel came", "東京に行きます")
    index = SearchIndex(any_store)
    assert len(search_texts(index, "PARCEL late")) == 2
    assert search_texts(index, '"parcel came"') == ["Late or not, the parcel came"]
    assert [len(search_texts(index, query)) for query in ("help@example.com", "12.5", "東京")] == [1, 1, 1]
    for query in ('"', "zebra* NEAR(", "'; DROP TABLE message; --", "%", "\x00\ud800", "text:zebra", "\\"):
        assert search_texts(index, query) == []
    with pytest.raises(TurntapeError, match="up to 1,000"):
        index.search("word " * 300)


def test_search_hits_have_context_and_no_duplicates(any_store, turntape):
    call, _ = store_call(
        any_store,
        [Exchange(None, "Hello."), Exchange("Is the ferry running?", "It leaves at nine.")],
        wav=False,
    )
    hashes = store_conversation(any_store, "Hi", "Take the ferry", "Thanks", "Bye")
    hits = {hit.role: hit for hit in SearchIndex(any_store).search("ferry", "words").hits}
    assert {role: (hit.before.text, hit.after.text) for role, hit in hits.items()} == {
        "caller": ("Hello.", "It leaves at nine."),
        "assistant": ("Hi", "Thanks"),
    }
    output = turntape("search", "ferry", "--by", "words").out
    assert output.count("Is the ferry running?") == 1
    assert f"turntape play {call.session_id} 2" in output
    assert f"turntape checkout {hashes[2][:10]}" in output


def test_index_follows_inserts_and_updates(any_store):
    index = SearchIndex(any_store)
    assert search_texts(index, "anything", "both") == []
    store_call(any_store, [Exchange("Apricot", "Fine.")], wav=False)
    store_conversation(any_store, "Banana", "A", started_at=1e9)
    assert (search_texts(index, "apricot"), search_texts(index, "banana")) == (["Apricot"], ["Banana"])
    with any_store.write() as connection:
        connection.execute(update(conversation_turn).values(llm_response_text="Cherry"))
    assert search_texts(SearchIndex(any_store), "cherry") == ["Cherry"]


def test_semantic_search_matches_and_deletion_removes_vectors(any_store):
    secret = store_conversation(any_store, "My puppy Zanzibarq has been vomiting all night", "One moment")
    store_conversation(any_store, "I was charged twice on my card", "I will refund it")
    index = SearchIndex(any_store)
    assert search_texts(index, "sick dog") == []
    assert "puppy" in search_texts(index, "sick dog", "both")[0]
    assert "charged twice" in search_texts(index, "double billing", "meaning")[0]
    assert search_texts(index, "volcanic geology", "both") == []
    with any_store.write() as connection:
        connection.execute(delete(message).where(message.c.hash.in_(secret[1:])))
        assert delete_stale_entries(connection) == 2
        assert len(connection.execute(search_vector.select()).all()) == 3
    assert search_texts(index, "sick dog", "both") == []
    if any_store.is_sqlite:
        with any_store.engine.connect() as connection:
            connection.execute(text("PRAGMA wal_checkpoint(TRUNCATE)"))
        stored_bytes = b"".join(file.read_bytes() for file in any_store.data_dir.iterdir()).lower()
        assert (b"refund" in stored_bytes, b"anzibarq" in stored_bytes) == (True, False)


def test_word_search_works_without_embedder(store, monkeypatch):
    def raise_missing_extra():
        raise TurntapeError("This needs turntape's 'local' extra.")

    monkeypatch.setattr(search, "load_embedder", raise_missing_extra)
    store_conversation(store, "Ferry", "A")
    results = SearchIndex(store).search("ferry")
    assert (len(results.hits), "'local' extra" in results.note) == (1, True)
    with pytest.raises(TurntapeError, match="'local' extra"):
        SearchIndex(store).search("ferry", "meaning")
