"""What the dialects' tests say, and how they read streams."""

import json

from tests.support.replay import decode

ANSWER = "It is 3 degrees in Oslo."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT = "I should look.\n</think>\n\n"


def call(name="get_weather", /, **arguments):
    """In Qwen's format."""
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def prompt(replay):
    return decode(replay.pool.requests[-1].prompt)


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def events(response):
    """Server-sent events, each named by its type."""
    assert response.status_code == 200, response.text
    found = []
    for frame in filter(None, response.text.split("\n\n")):
        name, data = frame.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found
