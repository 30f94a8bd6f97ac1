"""Messages as clients send them, reshaped into what a template accepts.

Each change looks only at a message and those before it, so a longer conversation keeps its prefix.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paceline.server.chat.request import Call, Image, Message, Tool
from paceline.server.chat.template import Template, Turn
from paceline.server.chat.tools.values import parse_json

# One list, not a block for each call: small models close a list, but repeat blocks until the token limit.
# It does not name the tag of results, which they would then put around their calls.
_TOOLS_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>

When a function serves the user's request, the output must be a list of calls in exactly this format:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
Answer any other question yourself, in plain words."""
_AFTER_RESULTS = "If that completes the request, answer the user in plain words."
_NO_CALLS = "\nCall no function now. Answer in plain words."


def place_system(messages: Sequence[Message], template: Template) -> list[Message]:
    """Leading system messages merge. A late one stays where it is, as a user's if it must."""
    count = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    placed = [_merge(messages[:count])] if count else []
    if placed and not template.takes_system:
        placed = [replace(placed[0], role="user")]
    for message in messages[count:]:
        if message.role == "system" and not template.takes_late_system:
            message = _quoted(message, "system")
        elif message.role == "tool" and (not placed or placed[-1].role == "system"):
            message = _quoted(message, "tool_response")
        placed.append(message)
    return placed


def describe_tools(messages: Sequence[Message], tools: Sequence[Tool], may_call: bool) -> list[Message]:
    """The generic prompt. Tools go first, because system messages tend to differ near their end."""
    lines = (json.dumps(tool.declaration()["function"], ensure_ascii=False) for tool in tools)
    messages = [  # without this, small models answer with a result of their own making
        replace(m, parts=(*m.parts, _AFTER_RESULTS)) if m.text.endswith("</tool_response>") else m
        for m in messages
    ]
    if not may_call:  # said last, so that the cached prefix holds
        *earlier, last = messages
        messages = [*earlier, replace(last, parts=(*last.parts, _NO_CALLS))]
    return [Message("system", (_TOOLS_PROMPT.format(tools="\n".join(lines)),)), *messages]


def spell_out_calls(messages: Sequence[Message]) -> list[Message]:
    """Past calls and their results as ordinary text, in the generic prompt's form."""
    spelled: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message.role == "tool":
            message = _quoted(message, "tool_response")
            if before and before.role == "tool":
                message = _merge([spelled.pop(), message], "\n")
        elif message.calls:
            calls = [{"name": call.name, "arguments": _arguments(call)} for call in message.calls]
            block = f"<tool_call>{json.dumps(calls, ensure_ascii=False)}</tool_call>"
            message = replace(message, parts=(*filter(None, message.parts), block), calls=())
        spelled.append(message)
    return spelled


def alternate(messages: Sequence[Message]) -> list[Message]:
    """The form that the strictest templates take: a user first, then strictly in turn."""
    lead = [message for message in messages[:1] if message.role == "system"]
    runs: list[list[Message]] = []
    for message in spell_out_calls(messages[len(lead) :]):
        if message.role == "system":
            message = _quoted(message, "system")
        if runs and runs[-1][0].role == message.role:
            runs[-1].append(message)
        else:
            runs.append([message])
    turns = [_merge(run) for run in runs]
    if not turns or turns[0].role != "user" or turns[0].text.startswith("<tool_response>"):
        turns.insert(0, Message("user", ("",)))
    return lead + turns


def to_turns(messages: Sequence[Message], *, short_ids: bool = False) -> list[Turn]:
    def call_id(id: str) -> str:
        return hashlib.sha256(id.encode()).hexdigest()[:9] if short_ids else id

    names: dict[str | None, str] = {}
    turns = []
    for message in messages:
        turn: Turn = {"role": message.role, "content": _content(message)}
        if message.reasoning:
            turn["reasoning_content"] = turn["thinking"] = message.reasoning
        for call in message.calls:
            names[call.id] = call.name
            function = {"name": call.name, "arguments": _arguments(call)}
            entry = {"id": call_id(call.id), "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(entry)
        if message.role == "tool":
            turn["tool_call_id"] = call_id(message.call_id or "")
        if name := message.name or names.get(message.call_id):
            turn["name"] = name
        turns.append(turn)
    return turns


def _content(message: Message) -> str | list[dict[str, str]]:
    if not message.images:
        return message.text
    return [{"type": "image"} if isinstance(p, Image) else {"type": "text", "text": p} for p in message.parts]


def _arguments(call: Call) -> dict[str, Any]:
    """Templates want a mapping. What is none is shown whole, so that the model sees its mistake."""
    try:
        value = parse_json(call.arguments) if call.arguments.strip() else {}
    except ValueError:
        value = call.arguments
    return value if isinstance(value, dict) else {"arguments": call.arguments}


def _quoted(message: Message, tag: str) -> Message:
    return Message("user", (f"<{tag}>", *message.parts, f"</{tag}>"))


def _merge(messages: Sequence[Message], joint: str = "\n\n") -> Message:
    if len(messages) == 1:
        return messages[0]
    if any(message.images for message in messages):
        return replace(messages[0], parts=tuple(part for message in messages for part in message.parts))
    return replace(messages[0], parts=(joint.join(filter(None, (message.text for message in messages))),))
