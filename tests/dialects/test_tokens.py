"""/tokenize and /detokenize."""

import pytest

from tests.dialects.talk import ok
from tests.support.replay import encode

TEXT = "Turn on the é light<|im_end|>"


def test_text_goes_there_and_back_in_llama_cpps_and_vllms_fields(replay):
    for field in ("content", "prompt"):
        reply = ok(replay.http.post("/tokenize", json={field: TEXT}))
        assert reply == {"tokens": encode(TEXT), "count": len(encode(TEXT)), "max_model_len": 30_000}
        assert ok(replay.http.post("/detokenize", json={"tokens": reply["tokens"]}))[field] == TEXT
    pieces = ok(replay.http.post("/tokenize", json={"content": "aé", "with_pieces": True}))["tokens"]
    assert [piece["piece"] for piece in pieces] == ["a", [0xC3], [0xA9]]


def test_messages_give_the_prompt_that_a_chat_would_send(replay):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f"}}]}
    replay.pool.says("")
    ok(replay.http.post("/v1/chat/completions", json=body))
    assert ok(replay.http.post("/tokenize", json=body))["tokens"] == replay.pool.requests[-1].prompt


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "content"),
        ("/tokenize", {"content": "a", "prompt": "b"}, "content"),
        ("/tokenize", {"messages": [{"role": "robot"}]}, "messages[0].role"),
        ("/detokenize", {"tokens": [1, 2**70]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_a_bad_request_names_its_field(replay, path, body, param):
    response = replay.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
