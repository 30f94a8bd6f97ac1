"""How each dialect asks for the loop guard, and is told that it ended an answer."""

import logging

import pytest

from paceline.server.pool import Resumed
from tests.api.asking import HELLO, TEXT, ask, chunks, post, tool, whole
from tests.dialects.talk import call, ok
from tests.support.replay import encode, served

LOOP = "I think that the answer is the same as before. " * 60
DIALECTS = [
    ("/v1/chat/completions", {"messages": HELLO}, lambda r: r["choices"][0]["finish_reason"] == "length"),
    (
        "/v1/completions",
        {"prompt": "So", "max_tokens": -1},
        lambda r: r["choices"][0]["finish_reason"] == "length",
    ),
    ("/v1/responses", {"input": "Hello"}, lambda r: r["status"] == "incomplete"),
    ("/v1/messages", {"messages": HELLO}, lambda r: r["stop_reason"] == "max_tokens"),
    ("/api/chat", {"messages": HELLO, "stream": False}, lambda r: r["done_reason"] == "length"),
    ("/api/generate", {"prompt": "Hello", "stream": False}, lambda r: r["done_reason"] == "length"),
]


@pytest.mark.parametrize(("path", "body", "is_cut"), DIALECTS, ids=[row[0] for row in DIALECTS])
def test_it_is_off_until_asked_for_and_then_says_so(replay, path, body, is_cut):
    replay.pool.says(LOOP, width=64)
    for asked, looped in (({}, False), ({"loop_guard": True}, True)):
        reply = ok(replay.http.post(path, json=body | asked))
        assert (is_cut(reply), reply["timings"]["looped"]) == (looped, looped)


def test_neither_rounds_nor_a_resume_move_the_end(replay, caplog):
    caplog.set_level(logging.INFO, "paceline")
    replay.pool.says(LOOP, width=1)
    plain = whole(replay, loop_guard=True)
    assert LOOP.startswith(plain.text) and "loop guard ended an answer of qwen" in caplog.text
    tokens = encode(LOOP)
    replay.pool.says(tokens[:300], Resumed(""), tokens[300:], width=37)
    assert ask(replay, loop_guard=True) == plain
    last = chunks(replay, loop_guard=True)[-1]["timings"]
    assert (last["looped"], last["resumes"]) == (True, 1)


def test_a_thought_or_a_call_is_cut_as_by_the_limit(replay):
    for text, fields in (
        (LOOP, {"enable_thinking": True}),
        (call("note", text=LOOP), {"tools": [tool("note", text=TEXT)]}),
        (call("note", text=LOOP), {"tools": [tool("note", text=TEXT)], "tool_choice": "required"}),
        (f'{{"text": "{LOOP}"}}', {"response_format": {"type": "json_object"}}),
    ):
        replay.pool.says(text, width=64)
        guarded = ask(replay, loop_guard=True, **fields)
        assert guarded.reason == "length" and guarded.tokens < len(encode(LOOP))
        assert guarded == whole(replay, max_tokens=guarded.tokens, **fields)


def test_the_setting_yields_to_the_request(replay, model_root, monkeypatch):
    monkeypatch.setitem(replay.pool.models, "guarded", served(model_root, "guarded", loop_guard=True))
    replay.pool.says(LOOP, width=64)
    for fields, looped in (({}, True), ({"loop_guard": False}, False), ({"ignore_eos": True}, False)):
        assert ok(post(replay, model="guarded", **fields))["timings"]["looped"] is looped
