"""Qwen's calls: <function=NAME>, then <parameter=KEY> blocks whose values are bare text."""

import json
import re
from collections.abc import Container, Mapping

from paceline.server.chat.request import Tool
from paceline.server.chat.tools.schemas import ObjectSchema, ValueSchema
from paceline.server.chat.tools.tape import Read, Sink, Tape
from paceline.server.chat.tools.values import is_surely_text, typed_json

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
_CALL_END = "</tool_call>"
_NAME = re.compile(r"[^<>\n]*")


def read_xml_call(
    tape: Tape, sink: Sink, tools: Mapping[str, Tool], exact: Container[str], *, wrapped: bool
) -> Read[bool]:
    name = yield from _tag(tape, FUNCTION)
    if not name or not (wrapped or name in tools):
        return False
    if not (yield from _goes_on(tape)) or (not wrapped and not tape.text[tape.at :].strip()):
        return False
    sink.begin_call(name)
    schema = ObjectSchema(tools[name].schema if name in tools else {})
    unseen = set(schema.keys)
    lead = "{"
    while key := (yield from _tag(tape, PARAMETER)):
        unseen.discard(key)
        sink.arguments(f"{lead}{json.dumps(key, ensure_ascii=False)}: ")
        lead = ", "
        value = _Value(sink, schema.value(key), exact=name in exact)
        yield from tape.take("\n")
        closed = yield from (_read_exact(tape, value) if name in exact else _read_loose(tape, value, unseen))
        value.finish(cut=tape.cut and not closed)
    if not (yield from tape.take_after_spaces(FUNCTION_END)) and tape.cut and _is_stub(tape):
        tape.at = len(tape.text)
        sink.arguments("{" if lead == "{" else "")
    else:
        sink.arguments("{}" if lead == "{" else "}")
    return True


def _tag(tape: Tape, opener: str) -> Read[str]:
    """The name in a tag such as <parameter=NAME>. Moves nothing unless there is one."""
    start = tape.at
    if (yield from tape.take_after_spaces(opener)):
        name = (yield from tape.span(_NAME)).strip()
        if name and (yield from tape.take(">")):
            return name
    tape.at = start
    return ""


def _is_stub(tape: Tape) -> bool:
    """Whether the output has ended with at most the beginning of a tag."""
    rest = tape.text[tape.at :].lstrip()
    return tape.ended and (
        any(tag.startswith(rest) and tag != rest for tag in (PARAMETER, FUNCTION_END, _CALL_END))
        or (rest.startswith(PARAMETER) and bool(_NAME.fullmatch(rest, len(PARAMETER))))
    )


def _goes_on(tape: Tape) -> Read[bool]:
    """Whether what follows is more of a call's structure. Moves nothing."""
    start = tape.at
    fits = (
        bool((yield from _tag(tape, PARAMETER)))
        or (yield from _ends_call(tape))
        or (yield from tape.take_after_spaces(_CALL_END))
    )
    tape.at = start
    return fits or _is_stub(tape)


def _ends_call(tape: Tape) -> Read[bool]:
    """Whether </function> follows, and after it a tag, a new line or nothing. Moves nothing."""
    start = tape.at
    fits = (yield from tape.take_after_spaces(FUNCTION_END)) and (
        "\n" in (yield from tape.spaces()) or (yield from tape.peek()) in ("<", "")
    )
    tape.at = start
    return fits


class _Value:
    """Sends a string as it comes, and anything else once it is whole and can be given its type."""

    def __init__(self, sink: Sink, schema: ValueSchema, *, exact: bool) -> None:
        self._sink, self.schema, self._exact = sink, schema, exact
        self._held = ""
        self._streaming = False

    def add(self, text: str) -> None:
        self._held += text
        ready = self._held.removesuffix("\n")  # the last line break belongs to the closing tag
        if self._streaming or is_surely_text(ready, self.schema, exact=self._exact):
            self._held = self._held[len(ready) :]
            self._send(ready)

    def finish(self, *, cut: bool) -> None:
        rest = self._held.removesuffix("\n")
        if self._streaming or is_surely_text(rest, self.schema, exact=self._exact):
            self._send(rest)
            self._sink.arguments("" if cut else '"')
        else:
            self._sink.arguments(rest if cut else typed_json(rest, self.schema, exact=self._exact))

    def _send(self, text: str) -> None:
        self._sink.arguments(("" if self._streaming else '"') + json.dumps(text, ensure_ascii=False)[1:-1])
        self._streaming = True


def _read_exact(tape: Tape, value: _Value) -> Read[bool]:
    """As the grammar reads it: bare text ends at the first closing tag, JSON at the first on a new line."""
    closer = PARAMETER_END if value.schema.texts else "\n" + PARAMETER_END
    yield from tape.until([closer], value.add, drop_stub=True)
    return (yield from tape.take(closer))


def _read_loose(tape: Tape, value: _Value, unseen: Container[str]) -> Read[bool]:
    """A tag ends the value only if the call's structure goes on from it. Models do leave out closing tags."""
    markers = [PARAMETER_END, PARAMETER, FUNCTION_END, FUNCTION]
    while marker := (yield from tape.until(markers, value.add, drop_stub=True)):
        start = tape.at
        on_new_line = tape.text[start - 1] == "\n"
        if marker == PARAMETER_END:
            tape.at += len(marker)
            if (yield from _goes_on(tape)):
                return True
        elif marker == FUNCTION:
            if (yield from _skip_quoted_call(tape)):
                value.add(tape.text[start : tape.at])
                continue
        elif on_new_line:
            if marker == PARAMETER:
                ends = (yield from _tag(tape, PARAMETER)) in unseen
            else:
                tape.at += len(marker)
                ends = (yield from tape.take_after_spaces(_CALL_END)) or _is_stub(tape)
            tape.at = start
            if ends:
                return True
        tape.at = start + len(marker)
        value.add(marker)
    return False


def _skip_quoted_call(tape: Tape) -> Read[bool]:
    """Passes a whole call inside a value, as in a file about this format, if the value closes after it."""
    if not ((yield from _tag(tape, FUNCTION)) and (yield from _goes_on(tape))):
        return False
    yield from tape.until([FUNCTION_END])
    if not (yield from tape.take(FUNCTION_END)):
        return False
    end = tape.at
    while (marker := (yield from tape.until([PARAMETER_END, FUNCTION]))) == FUNCTION:
        yield from tape.until([FUNCTION_END])
    tape.at = end
    return bool(marker)
