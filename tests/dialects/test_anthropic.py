"""Anthropic's Messages API, on replayed answers."""

import anthropic
import pytest

from paceline.server.errors import ApiError
from tests.api.asking import picture
from tests.dialects.talk import CITY, THOUGHT, call, events, ok, prompt
from tests.support.replay import accepts, served

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"name": "get_weather", "input_schema": CITY}
EVERYTHING = THOUGHT + "Checking.\n\n" + call(city="Oslo") + "\n" + call(city="Rome")


@pytest.fixture(scope="module")
def client(replay):
    with anthropic.Anthropic(base_url=replay.url, api_key="-", max_retries=0) as client:
        yield client


def post(server, **body):
    return server.http.post("/v1/messages", json={"max_tokens": 500, "messages": HELLO, **body})


def ask(client, **body):
    """The message, which must be the same whole and as the SDK joins its stream."""
    body = {"model": "qwen", "max_tokens": 500, "messages": HELLO, **body}
    whole = client.messages.create(**body)
    with client.messages.stream(**body) as stream:
        joined = stream.get_final_message()
    ids = {"id": True, "timings": True, "content": {"__all__": {"id"}}}
    assert joined.model_dump(exclude=ids, exclude_none=True) == whole.model_dump(
        exclude=ids, exclude_none=True
    )
    return whole


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_and_calls_come_as_blocks_and_go_back_as_they_were_written(replay, client, qwen, display):
    replay.pool.says(EVERYTHING)
    thinking = {"type": "enabled", "budget_tokens": 2000, "display": display}
    body = {"model": qwen, "tools": [WEATHER], "thinking": thinking}
    first = ask(client, **body)
    thought, _, *calls = first.content
    assert thought.thinking == ("" if display == "omitted" else "I should look.") and thought.signature
    assert ([use.input["city"] for use in calls], first.stop_reason) == (["Oslo", "Rome"], "tool_use")
    assert replay.pool.requests[-1].thinking.budget == 2000

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Cold"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No data", "is_error": True},
    ]
    turns = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    client.messages.create(**body, max_tokens=1, messages=turns)
    assert EVERYTHING in prompt(replay)
    assert all(f"<tool_response>\n{text}\n" in prompt(replay) for text in ("Cold", "Error:\nNo data"))


def test_a_stream_has_anthropics_order_of_events(replay):
    replay.pool.says(call(city="Oslo"), width=500)
    stream = events(post(replay, stream=True, tools=[WEATHER]))
    assert list(dict.fromkeys(event["type"] for event in stream)) == [
        *("message_start", "content_block_start", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    assert stream[0]["message"]["usage"]["input_tokens"] == len(replay.pool.requests[-1].prompt)
    assert stream[1]["content_block"]["input"] == {}


def test_thinking_is_off_unless_the_request_or_the_settings_ask(replay, model_root):
    replay.pool.add(served(model_root, "unset"))
    replay.pool.add(served(model_root, "thinker", enable_thinking=True))
    replay.pool.says("")

    def thinks(model, kind=None, **more):
        ok(post(replay, model=model, thinking=kind and {"type": kind}, **more))
        return replay.pool.requests[-1].thinking

    assert not thinks("unset") and thinks("thinker") and not thinks("thinker", "disabled")
    assert thinks("unset", "adaptive") and not thinks("qwen", "adaptive") and thinks("qwen", "enabled")
    assert thinks("unset", "adaptive", output_config={"effort": "low"}).budget == 1024


def test_claude_codes_next_prompt_begins_with_its_last(replay, qwen, caplog):
    def sent(serial, messages):
        billing = {
            "type": "text",
            "text": f"x-anthropic-billing-header: cc_version=2.1.{serial}; cch={serial};",
        }
        tools = [WEATHER, {"type": f"web_search_{qwen}", "name": "web_search"}]
        system = [billing, {"type": "text", "text": "Code."}]
        ok(
            post(
                replay,
                model=qwen,
                system=system,
                messages=messages,
                tools=tools,
                metadata={"user_id": serial},
            )
        )
        return prompt(replay).rpartition("<|im_start|>assistant")[0]

    later = [{"role": "assistant", "content": "Hi"}, *HELLO, {"role": "system", "content": "Plan mode."}]
    first, second = sent("1", HELLO), sent("2", [*HELLO, *later])
    assert second.startswith(first) and "Plan mode." in second and "billing" not in first
    assert caplog.text.count(f"Skipping the hosted tool 'web_search_{qwen}'") == 1


def test_stop_reasons(replay, client):
    replay.pool.says("One two three")
    assert ask(client).stop_reason == "end_turn"
    assert ask(client, max_tokens=2).stop_reason == "max_tokens"
    stopped = ask(client, stop_sequences=[" two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One",
        "stop_sequence",
        " two",
    )
    replay.pool.says("")
    assert ask(client).content[0].text == ""


def test_a_last_assistant_message_is_continued(replay):
    ok(post(replay, messages=[*HELLO, {"role": "assistant", "content": "The answer is"}]))
    assert prompt(replay).endswith("The answer is")


def test_choices_images_and_documents_reach_the_worker(replay):
    tools, both = [WEATHER, WEATHER | {"name": "other"}], call(city="x") + "\n" + call("other", city="x")
    for choice, allowed in {"any": [False, True, True], "tool": [False, True, False]}.items():
        ok(post(replay, tools=tools, tool_choice={"type": choice, "name": "get_weather"}))
        assert [accepts(replay.pool.requests[-1].grammar, t) for t in ("Hi", call(city="x"), both)] == allowed
    data = picture("red")["image_url"]["url"].partition(",")[2]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    ok(post(replay, messages=[*HELLO, {"role": "user", "content": [result, document, image]}]))
    assert len(replay.pool.requests[-1].images) == prompt(replay).count("<|image_pad|>") == 2
    assert "Notes" in prompt(replay) and "Buy milk." in prompt(replay)


def test_a_failure_in_a_stream_raises_in_the_sdk(replay, client):
    replay.pool.says("Hel", ApiError(503, "It broke."))
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(client.messages.create(model="qwen", max_tokens=9, messages=HELLO, stream=True))


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "claude-opus"}, 404, "no model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, 400, "messages[0].content[0]"),
        ({"tools": [{"name": "f"}]}, 400, "input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, 400, "name"),
        ({"model": "plain", "system": "word " * 2000}, 400, "prompt is too long"),
        ({"thread": {"type": "create"}}, 400, "thread_unsupported_request"),
    ],
)
def test_errors_have_anthropics_shape(replay, body, status, words):
    for stream in (False, True):
        response = post(replay, stream=stream, **body)
        assert (response.status_code, response.json()["type"]) == (status, "error")
        assert (
            response.json()["error"]["type"] == {400: "invalid_request_error", 404: "not_found_error"}[status]
        )
        assert words in response.text
