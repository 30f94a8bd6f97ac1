"""The real program with real workers: what the front end asks for is what the engines do."""

import json
import os
import signal

import jsonschema
import pydantic
import pytest
from PIL import Image, ImageDraw

from tests.api.asking import CHAT, HELLO, TEXT, about, ask, chunks, picture, post, tool, whole
from tests.chat.reading import xml
from tests.support.server import serve

WEATHER = tool("weather", city=TEXT, days={"type": "integer"})
SCRIPT = "Ask the tool.\n</think>\n\n" + xml("weather", city="Tromsø", days=2)
RULES = "Keep the kitchen light on, and the bedroom lamp off. " * 16  # about 300 tokens
SMALL = {"type": "object", "additionalProperties": False, "required": ["on", "room"]}
SMALL["properties"] = {"on": {"type": "boolean"}, "room": {"enum": ["kitchen", "hall"]}}


@pytest.fixture(scope="module")
def server(tiny, smol, download):
    models = {
        "hybrid": f'path = "{tiny.hybrid}"\ndraft_model = "{tiny.dflash(tiny.hybrid)}"\ndraft_tokens = 3',
        "scripted": f'path = "{tiny.scripted(SCRIPT)}"',
        "smol": f'path = "{smol}"',
        "eyes": f'path = "{download("HuggingFaceTB/SmolVLM-256M-Instruct")}"',
    }
    sections = "".join(f"[models.{name}]\n{lines}\n" for name, lines in models.items())
    with serve("--model", "hybrid", "--max-context", 4096, "--max-parallel", 2, config=sections) as running:
        yield running


def chat(server, messages, **body):
    """The answer's text, the share of the prompt that was cached, and the timings."""
    response = post(server, messages=messages, **({"model": "hybrid:no-think", "max_tokens": 12} | body))
    assert response.status_code == 200, response.text
    reply = response.json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached + reply["timings"]["prompt_n"] == reply["usage"]["prompt_tokens"]
    return (
        reply["choices"][0]["message"]["content"],
        cached / reply["usage"]["prompt_tokens"],
        reply["timings"],
    )


def conversation(system, *turns):
    roles = ["system", *["user", "assistant"] * len(turns)]
    return [{"role": role, "content": text} for role, text in zip(roles, [system, *turns], strict=False)]


def test_sampling_settings_all_apply_while_drafting(server):
    """Temperature, penalty, bias and logprobs together, on a prompt that the look-up drafter has seen."""
    body = {"model": "smol", "temperature": 0.8, "presence_penalty": 1.5, "seed": 3, "max_tokens": 24}
    body |= {"logprobs": True, "logit_bias": {"2": -100}, "messages": HELLO}
    first, again = (post(server, **body).json() for _ in range(2))
    assert first["choices"] == again["choices"]
    assert again["usage"]["completion_tokens"] == len(again["choices"][0]["logprobs"]["content"]) == 24
    assert again["timings"]["draft_n_accepted"] > 0
    for change in ({"temperature": 0}, {"presence_penalty": -2}, {"logit_bias": {"2": 100}}):
        assert post(server, **body | change).json()["choices"] != first["choices"]


def test_equal_seeds_repeat_and_the_rest_differ(server):
    texts = [chat(server, HELLO, temperature=1, seed=seed)[0] for seed in (1, 2, 1, None, None)]
    assert texts[0] == texts[2]
    assert len(set(texts)) == 4


def test_a_short_system_prompt_is_reused_and_warm_equals_cold(server):
    a, b = (conversation(f"A. {RULES}", question) for question in ("Is it on?", "What is the weather like?"))
    cold, none, _ = chat(server, b, cache_prompt=False)
    shares = [chat(server, a)[1]]
    for _ in range(2):
        text, share, timings = chat(server, b)
        assert text == cold
        assert timings["draft_n"] > 0
        shares.append(share)
    assert none == shares[0] == 0
    assert 0.85 < shares[1] < shares[2] < 1


def test_a_second_turn_hits_although_the_template_rewrites_the_first(server):
    turns = [f"B. {RULES}", "Is it on?"]
    answer, _, first = chat(server, conversation(*turns))
    text, _, second = chat(server, conversation(*turns, answer, "Why?"))
    assert second["cache_n"] > first["prompt_n"] - 12
    assert text == chat(server, conversation(*turns, answer, "Why?"), cache_prompt=False)[0]


def test_satellites_that_differ_near_the_end_share_by_the_third(server):
    rooms = ("hall", "bedroom", "garage")
    shares = [chat(server, conversation(f"C. {RULES * 2}You are in the {room}.", "On"))[1] for room in rooms]
    assert shares[2] > 0.95


def test_images_are_told_apart_drafted_cached_and_resumed(server):
    red, blue = (about(picture(colour), "What is this?") for colour in ("red", "blue"))
    (red_text, _, cold), (blue_text, _, other), (again, _, warm) = (chat(server, m) for m in (red, blue, red))
    assert red_text == again != blue_text
    assert other["cache_n"] < warm["cache_n"] > cold["prompt_n"] - 12
    assert warm["draft_n"] > 0

    body = {"model": "hybrid:no-think", "messages": red, "max_tokens": 1000, "ignore_eos": True}
    expected, pid, parts = whole(server, **body).text, server.status("hybrid")["pid"], []
    with server.http.stream("POST", CHAT, json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                parts.append(json.loads(line.removeprefix("data: ")))
                if len(parts) == 3:
                    os.kill(pid, signal.SIGKILL)
    assert "".join(part["choices"][0]["delta"].get("content", "") for part in parts) == expected
    assert parts[-1]["timings"]["resumes"] == 1


def test_a_thinking_model_calls_a_tool_unless_it_may_not(server):
    reply = ask(server, model="scripted", tools=[WEATHER])
    assert (reply.reasoning, reply.text) == ("Ask the tool.", "")
    assert reply.calls == [("weather", {"city": "Tromsø", "days": 2})]
    barred = ask(server, model="scripted", tools=[WEATHER], tool_choice="none", max_tokens=60)
    assert barred.calls == []
    assert "<tool_call>" not in barred.text


def test_a_random_model_keeps_to_its_thinking_budget_and_then_to_the_schema(server):
    switch = {"type": "function", "function": {"name": "switch", "parameters": SMALL}}
    body = {"model": "hybrid", "thinking_budget": 5, "temperature": 1, "seed": 0, "max_tokens": 300}
    reply = ask(server, tools=[switch], tool_choice="required", parallel_tool_calls=False, **body)
    jsonschema.validate(reply.calls[0][1], SMALL)
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": SMALL}}
    last = chunks(server, response_format=form, stream_options={"include_usage": True}, **body)[-1]
    assert last["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5 + 2  # and its forced close
    assert last["timings"]["draft_n_accepted"] > 0  # what the grammar forces
    jsonschema.validate(json.loads(whole(server, response_format=form, **body).text), SMALL)


def test_a_real_model_answers_calls_and_fills_a_schema_through_the_sdk(server):
    class Capital(pydantic.BaseModel):
        city: str

    ask_it = {"model": "smol", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    completions = server.client.chat.completions
    assert "Paris" in completions.create(**ask_it, max_tokens=20).choices[0].message.content
    assert "Paris" in completions.parse(**ask_it, response_format=Capital).choices[0].message.parsed.city
    strict = {"type": "function", "function": {"name": "switch", "parameters": SMALL}}
    named = {"type": "function", "function": {"name": "switch"}}
    (call,) = completions.create(**ask_it, tools=[strict], tool_choice=named).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SMALL)


def test_a_real_model_sees(server):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    reply = whole(
        server, model="eyes", messages=about(picture(image), "What colour is the circle?"), max_tokens=10
    )
    assert "red" in reply.text.lower()
    assert not reply.text.startswith(" ")
