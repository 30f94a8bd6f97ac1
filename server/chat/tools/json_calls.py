"""Calls written as {"name": ..., "arguments": {...}}, alone or in a list."""

import json
import re
from collections.abc import Callable, Container

from paceline.server.chat.tools.tape import Read, Sink, Tape
from paceline.server.chat.tools.values import parse_json

_NAME = re.compile(r'[^"\\\n]*')
_WORD = re.compile(r"""[^\s,:{}\[\]"'<]*""")
_HEX = re.compile(r"[0-9a-fA-F]*")
_PLAIN = {quote: re.compile(rf"""[^{quote}"\\\x00-\x1f]*""") for quote in "\"'"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ARGUMENT_KEYS = ("arguments", "parameters")

Emit = Callable[[str], None]


def read_json_calls(tape: Tape, sink: Sink, declared: Container[str], *, wrapped: bool) -> Read[bool]:
    listed = yield from tape.take("[")
    found, end = False, tape.at
    while True:
        yield from tape.spaces()
        start = tape.at
        if not (yield from _streamed_call(tape, sink, declared, wrapped)):
            tape.at = start
            if not (wrapped and (yield from _whole_call(tape, sink))):
                break
        found, end = True, tape.at
        if not (listed and (yield from tape.take_after_spaces(","))):
            break
    tape.at = end
    if found and listed:
        yield from tape.take_after_spaces("]")
    return found


def _take_all(tape: Tape, *literals: str) -> Read[bool]:
    for literal in literals:
        if not (yield from tape.take_after_spaces(literal)):
            return False
    return True


def _streamed_call(tape: Tape, sink: Sink, declared: Container[str], wrapped: bool) -> Read[bool]:
    """The usual order, name first, which can be passed on as it comes."""
    if not (yield from _take_all(tape, "{", '"name"', ":", '"')):
        return False
    name = yield from tape.span(_NAME)
    if not name or not (wrapped or name in declared) or not (yield from _take_all(tape, '"', ",", '"')):
        return False
    if (yield from tape.span(_NAME)) not in _ARGUMENT_KEYS or not (yield from _take_all(tape, '"', ":")):
        return False
    yield from tape.spaces()
    if (yield from tape.peek()) != "{":
        return False
    sink.begin_call(name)
    yield from copy_object(tape, sink.arguments)
    if (yield from tape.take_after_spaces(",")):  # keys after the arguments mean nothing
        yield from _copy_members(tape, lambda _: None)
    else:
        yield from tape.take_after_spaces("}")
    return True


def _whole_call(tape: Tape, sink: Sink) -> Read[bool]:
    """Any other order, arguments inside a string, or none at all."""
    if (yield from tape.peek()) != "{":
        return False
    parts: list[str] = []
    yield from copy_object(tape, parts.append)
    try:
        call = parse_json("".join(parts))
        arguments: object = next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), {})
        if isinstance(arguments, str):
            arguments = parse_json(arguments)
    except ValueError:
        return False
    name = call.get("name")
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return False
    if not arguments and set(call) - {"name", "id", "type", *_ARGUMENT_KEYS}:
        return False  # whatever the other keys hold would be lost
    sink.begin_call(name)
    sink.arguments(json.dumps(arguments, ensure_ascii=False))
    return True


def copy_object(tape: Tape, emit: Emit) -> Read[None]:
    """Passes an object on as it comes, and always as valid JSON, unless the token limit cuts it.

    What is sent cannot be taken back, so slips are mended on the way: Python's quotes and words,
    raw line breaks, bad escapes, missing or spare commas, and brackets left open.
    """
    tape.at += 1
    emit("{")
    yield from _copy_members(tape, emit)


def _copy_members(tape: Tape, emit: Emit) -> Read[None]:
    closers, counts = ["}"], [0]  # for each open container; an object counts its keys and its values
    while closers:
        yield from tape.spaces()
        char = yield from tape.peek()
        if not char and tape.cut:
            return
        in_object = closers[-1] == "}"
        wants_value = in_object and counts[-1] % 2 == 1
        if char in (",", ":"):
            tape.at += 1
        elif char in ("}", "]", "<", ""):  # "<" begins the closing wrapper
            tape.at += char in ("}", "]")
            emit((": null" if wants_value else "") + closers.pop())
            counts.pop()
        else:
            emit(": " if wants_value else ", " if counts[-1] else "")
            counts[-1] += 1
            is_key = in_object and not wants_value
            if char in "\"'":
                yield from _copy_string(tape, emit, char)
            elif char in "{[":
                tape.at += 1
                emit('"": ' + char if is_key else char)
                counts[-1] += is_key
                closers.append("}" if char == "{" else "]")
                counts.append(0)
            else:
                word = yield from tape.span(_WORD)
                value = _PYTHON.get(word, word)
                emit(
                    value if not is_key and _SCALAR.fullmatch(value) else json.dumps(word, ensure_ascii=False)
                )


def _copy_string(tape: Tape, emit: Emit, quote: str) -> Read[None]:
    tape.at += 1
    emit('"')
    while True:
        yield from tape.span(_PLAIN[quote], emit)
        char = yield from tape.peek()
        tape.at += len(char)
        if char in (quote, ""):
            emit('"' if char or not tape.cut else "")
            return
        emit((yield from _escape(tape)) if char == "\\" else json.dumps(char)[1:-1])


def _escape(tape: Tape) -> Read[str]:
    start = tape.at
    char = yield from tape.peek()
    tape.at += len(char)
    if char == "'":
        return char
    if char and char in '"\\/bfnrt':
        return "\\" + char
    if char == "u" and len(digits := (yield from tape.span(_HEX))) >= 4:
        return "\\u" + digits
    tape.at = start
    return "\\\\"
