"""Plans a request and reads an answer to it, with no server between."""

from dataclasses import replace

from paceline.config.settings import Defaults
from paceline.server.chat import ChatRequest, Choice, Message
from paceline.server.chat.plan import make_plan
from paceline.server.chat.reader import Reader
from tests.support.replay import encode


def plan_for(model, *, thinking=False, **fields):
    fields.setdefault("messages", (Message("user", ("Hello",)),))
    return make_plan(model, ChatRequest(options=Defaults(enable_thinking=thinking), **fields))


def read(plan, output, *, cut=False, rules=None):
    reader, choice = Reader(rules or plan.rules, plan.prompts[0]), Choice()
    for token in encode(output) if isinstance(output, str) else output:
        if not reader.satisfied:
            reader.feed(token)
        for piece in reader.take():
            choice.add(piece)
    ended = reader.finish(cut=cut)
    for event in (*reader.take(), ended):
        choice.add(event)
    choice.calls = [replace(call, id="") for call in choice.calls]
    return choice


def xml(function, /, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={function}>\n{parameters}</function>\n</tool_call>"


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
