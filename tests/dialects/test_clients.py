"""The real client libraries, at their defaults, against the real program and a real worker."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.dialects.talk import ANSWER

QUESTION = "What is the weather in Oslo?"
ASK = [{"role": "user", "content": QUESTION}]
KEY = "secret"


class Place(BaseModel):
    """The model only acts out its script, so whatever fits this comes from the server's grammar."""

    city: Literal["Oslo"]
    country: Literal["Norway", "Norge"]


@pytest.fixture
def get_weather():
    def get_weather(city: Literal["Oslo"]) -> str:
        """The weather in a city."""
        get_weather.cities.append(city)
        return "3 degrees"

    get_weather.cities = []
    yield get_weather
    assert get_weather.cities == ["Oslo"]


def is_streamed(pieces):
    return "".join(pieces) == ANSWER and len(pieces) > 1


def test_openai_chat(real, get_weather):
    from openai import pydantic_function_tool

    class Arguments(BaseModel):
        city: Literal["Oslo"]

    chat, tools = real.client.chat.completions, [pydantic_function_tool(Arguments, name="get_weather")]
    with chat.stream(model="actor", messages=ASK, tools=tools) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": get_weather(call.function.parsed_arguments.city),
    }
    chunks = chat.create(model="actor", messages=[*ASK, message, result], tools=tools, stream=True)
    assert is_streamed([chunk.choices[0].delta.content or "" for chunk in chunks])
    assert chat.parse(model="actor", messages=ASK, response_format=Place).choices[0].message.parsed.city


def test_openai_responses(real, get_weather):
    import json

    responses = real.client.responses
    tools = [{"type": "function", "name": "get_weather", "parameters": {"type": "object"}}]
    first = responses.create(model="actor", input=QUESTION, tools=tools)
    (call,) = first.output
    output = get_weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    with responses.stream(
        model="actor", previous_response_id=first.id, input=[result], tools=tools
    ) as stream:
        assert is_streamed([event.delta for event in stream if event.type == "response.output_text.delta"])
        stored = stream.get_final_response()
    assert stored.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    echoed = responses.create(model="actor", input=[*ASK, *first.output, result], tools=tools)
    assert (echoed.output_text, echoed.usage.input_tokens) == (ANSWER, stored.usage.input_tokens)
    assert responses.retrieve(stored.id).output_text == ANSWER
    assert responses.parse(model="actor", input=QUESTION, text_format=Place).output_parsed.city == "Oslo"


def test_openai_agents(real, get_weather):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    async def run():
        provider = OpenAIProvider(base_url=f"{real.url}/v1", api_key=KEY)
        config = RunConfig(model="actor", model_provider=provider, tracing_disabled=True)
        agent = Agent("Forecaster", instructions="Be brief.", tools=[function_tool(get_weather)])
        result = Runner.run_streamed(agent, QUESTION, run_config=config)
        raw = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        assert is_streamed([event.delta for event in raw if event.type == "response.output_text.delta"])
        assert result.final_output == ANSWER
        placed = await Runner.run(Agent("Placer", output_type=Place), QUESTION, run_config=config)
        assert placed.final_output.city == "Oslo"

    asyncio.run(run())


@pytest.mark.parametrize("route", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(real, get_weather, monkeypatch, route):
    from pydantic_ai import Agent

    for name, value in {"OPENAI": f"{real.url}/v1", "ANTHROPIC": real.url}.items():
        monkeypatch.setenv(f"{name}_BASE_URL", value)
        monkeypatch.setenv(f"{name}_API_KEY", KEY)

    async def run():
        agent = Agent(
            f"{route}:actor", system_prompt="Be kind.", instructions="Be brief.", tools=[get_weather]
        )
        async with agent.run_stream(QUESTION) as result:
            assert is_streamed([text async for text in result.stream_text(delta=True, debounce_by=None)])
        assert (await Agent(f"{route}:actor", output_type=Place).run(QUESTION)).output.city == "Oslo"

    asyncio.run(run())


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(real, get_weather, responses):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="actor", base_url=f"{real.url}/v1", api_key=KEY, use_responses_api=responses)
    weather = tool(get_weather)
    first = model.bind_tools([weather]).invoke(ASK)
    (call,) = first.tool_calls
    chunks = model.bind_tools([weather]).stream([*ASK, first, weather.invoke(call)])
    assert is_streamed([str(chunk.text) for chunk in chunks])
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Place, method=method).invoke(ASK).city == "Oslo"


def test_anthropic(real, get_weather):
    import anthropic

    with anthropic.Anthropic(base_url=real.url, api_key=KEY, max_retries=0) as client:
        tools = [{"name": "get_weather", "input_schema": {"type": "object"}}]
        system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        common = {"model": "actor", "system": system, "tools": tools}
        with client.messages.stream(**common, max_tokens=200, messages=ASK) as stream:
            first = stream.get_final_message()
        (call,), usage = first.content, first.usage
        assert first.stop_reason == "tool_use"
        counted = client.messages.count_tokens(**common, messages=ASK).input_tokens
        assert counted == usage.input_tokens + usage.cache_read_input_tokens

        result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
        turns = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        with client.messages.stream(**common, max_tokens=200, messages=turns) as stream:
            assert is_streamed(list(stream.text_stream))
            assert stream.get_final_message().usage.cache_read_input_tokens >= counted
        parsed = client.messages.parse(model="actor", max_tokens=200, messages=ASK, output_format=Place)
        assert parsed.parsed_output.city == "Oslo"
        with pytest.raises(anthropic.AuthenticationError) as refused:
            client.with_options(api_key="wrong").messages.create(model="actor", max_tokens=1, messages=ASK)
        assert refused.value.body["error"]["type"] == "authentication_error"


def test_anthropics_tool_runner_resends_when_its_thread_is_refused(real, get_weather):
    import anthropic

    with anthropic.Anthropic(base_url=real.url, api_key=KEY, max_retries=0) as client:
        tools = [anthropic.beta_tool(get_weather)]
        first, last = client.beta.messages.tool_runner(
            model="actor", max_tokens=200, messages=ASK, tools=tools
        )
    assert last.content[0].text == ANSWER
    # The second turn held the whole conversation, not the tool's result alone.
    assert (
        last.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens
    )


def test_ollama(real, get_weather):
    import ollama

    client = ollama.Client(real.url, headers={"Authorization": f"Bearer {KEY}"})
    first = client.chat("actor:latest", ASK, tools=[get_weather]).message
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_name": "get_weather", "content": get_weather(**call.function.arguments)}
    chunks = client.chat("actor", [*ASK, first, result], tools=[get_weather], stream=True)
    assert is_streamed([chunk.message.content for chunk in chunks])
    placed = client.chat("actor", ASK, format=Place.model_json_schema()).message.content
    assert Place.model_validate_json(placed).city == "Oslo"
    assert client.generate("actor", QUESTION).response == ANSWER

    listed = {model.model: model for model in client.list().models}
    assert (listed["minilm"].details.family, listed["minilm"].details.parameter_size) == ("bert", "22.7M")
    assert client.show("actor").capabilities == ["completion", "tools"]
    assert client.show("minilm").modelinfo["bert.context_length"] == 256
    assert "actor" in [model.model for model in client.ps().models]
    assert [step.status for step in client.pull("actor", stream=True)] == ["success"]
    with pytest.raises(ollama.ResponseError, match="does not exist") as refused:
        client.pull("llama3")
    assert refused.value.status_code == 404


def test_claude_codes_billing_line_and_late_system_messages_keep_the_cache(real):
    def ask(serial, messages):
        system = [f"x-anthropic-billing-header: cc_version=2.1; cch={serial};", "You are a coding agent."]
        body = {"model": "actor", "system": [{"type": "text", "text": text} for text in system]}
        return real.http.post("/v1/messages?beta=true", json={**body, "messages": messages}).json()["usage"]

    first = ask("aaaaa", ASK)
    later = [
        {"role": "assistant", "content": ANSWER},
        *ASK,
        {"role": "system", "content": "Plan mode is on."},
    ]
    cached = ask("bbbbb", [*ASK, *later])["cache_read_input_tokens"]
    assert cached >= first["input_tokens"] + first["cache_read_input_tokens"] - 1  # the last is the cue
