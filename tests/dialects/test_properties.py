"""The parts of a request that are read by hand, not by a schema: any value gets an answer or a 400."""

import copy

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

TEXT = {"type": "text", "text": "Hi"}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
THINKING = {"type": "thinking", "thinking": "", "signature": "paceline.1:SGk="}
DOCUMENT = {"type": "document", "title": "T", "source": {"type": "content", "content": [TEXT]}}
CALL = {"call_id": "1", "name": "f", "namespace": "n"}
BODIES = {
    "/v1/responses": {
        "input": [
            {"type": "message", "role": "user", "content": [TEXT]},
            {"type": "reasoning", "summary": [TEXT], "content": [TEXT]},
            {"type": "function_call", "arguments": "{}", **CALL},
            {"type": "custom_tool_call", "input": "x", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": [TEXT]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}
        ],
        "tool_choice": {"type": "allowed_tools", "tools": [CALL]},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [DOCUMENT]},
            {"role": "assistant", "content": [THINKING, USE]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
        ],
    },
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "Hi", "images": []},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "tool", "tool_name": "f"},
        ],
        "options": {"seed": 1, "num_predict": 9, "stop": ["x"]},
        "format": "json",
        "stream": False,
    },
}
ODD = st.sampled_from(
    [None, True, -1, 2**70, 0.5, "", "paceline.1:é", [], [None], [[1]], {}, {"type": []}, TEXT]
)


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=80)
@given(data=st.data())
def test_an_odd_value_is_never_a_server_error(replay, path, data):
    replay.pool.says("")
    body = copy.deepcopy(BODIES[path])
    for owner, key in data.draw(st.lists(st.sampled_from(places(body)), max_size=3)):
        owner[key] = data.draw(ODD)
    assume(body.get("messages", "") not in (None, []))  # to Ollama, that is a request to load the model
    response = replay.http.post(path, json=body)
    assert response.status_code in ((200,) if body == BODIES[path] else (200, 400)), response.text
