"""Works out how calls and their arguments are written."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from paceline.server.formats.description import (
    ID,
    INDEX,
    JSON,
    KEY,
    NAME,
    CallFormat,
    Expression,
    Format,
    Tagged,
)
from paceline.server.formats.probing import KEYS, NAMES, STRINGS, VALUES, Probe, says, without_start
from paceline.server.formats.writing import write_arguments

_SAMPLES = {
    "integer": 917,
    "number": 91.5,
    "boolean": True,
    "null": None,
    "array": [917],
    "object": {"x": 917},
}
_MARKUP = 'Probe <b> & "c"\n  d'


class Unclear(Exception):
    """The message says what about the template's calls does not fit a description."""


class _Calls:
    def __init__(self, probe: Probe, header: str, turn: Format) -> None:
        self._probe, self._header, self._turn = probe, header, turn
        self.before_calls = ""

    def written(self, *calls: dict[str, Any]) -> str:
        """A turn of these calls and nothing else, with holes for their names and ids."""
        probe, turn = self._probe, self._turn
        text = probe.after(says("", *calls))
        text = text.removeprefix(probe.common_start(text, self._header))
        # A tag of the header that no call has used can only begin another turn.
        ends = [
            *turn.turn_ends,
            *(
                tag
                for tag in probe.tags(self._header)
                if tag not in text.rpartition(NAMES[len(calls) - 1])[0]
            ),
        ]
        text = (
            without_start(without_start(text, turn.thought_start), turn.thought_end)
            if turn.thought_start
            else text
        )
        if (rest := without_start(text, turn.answer_start)) != text:
            self.before_calls = probe.common_start(rest, turn.answer_end)
            text = rest.removeprefix(self.before_calls)
        for hole, words in ((ID, probe.ids()), (NAME, NAMES)):
            for word in words:
                text = text.replace(word, hole)
        last = text.rfind(NAME)
        return text[: min((at for end in ends if (at := text.find(end, last)) >= 0), default=None)]

    def arguments(self) -> tuple[Expression | Tagged, str]:
        """Their syntax, and how it writes the two strings."""
        probe, text = self._probe, self.written(STRINGS)
        for brace in re.finditer(r"\{", text):
            with suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(text, brace.start())
                if value == STRINGS:
                    return JSON, text[brace.start() : end]
        found = re.fullmatch(rf"(.*?){KEYS[0]}(.*?){VALUES[0]}(.*?){KEYS[1]}\2{VALUES[1]}(.*)", text, re.S)
        if not found:
            raise Unclear("its arguments are not keys with values")
        before, middle, between, after = found.groups()
        between, after = between.replace(KEYS[0], KEY), after.replace(KEYS[1], KEY)
        key = probe.common_end(before, between).lstrip(">\"'")
        close = probe.common_start(between.removesuffix(key), after)
        separator = between.removesuffix(key).removeprefix(close)
        syntax: Expression | Tagged
        if close and before.endswith(("{", "(")) and middle.endswith(close) and not key.strip():
            brackets = before[-1] + after[len(close) :][:1]
            syntax = Expression(brackets, middle.removesuffix(close), separator + key, close)
        elif close.strip() and (key + separator).strip():
            syntax = self._tagged(
                Tagged(key, {"string": middle}, close, separator), before, after[len(close) :]
            )
        else:
            raise Unclear("nothing marks where an argument ends")
        return syntax, write_arguments(syntax, STRINGS)

    def _tagged(self, syntax: Tagged, before: str, after: str) -> Tagged:
        def written(value: object) -> str:
            """With its middle."""
            text = self.written({KEYS[0]: value}).removeprefix(before + KEYS[0])
            return text.removesuffix((syntax.close + after).replace(KEY, KEYS[0]))

        middles = dict.fromkeys(["string", *_SAMPLES], syntax.middles["string"])
        for kind, value in _SAMPLES.items():
            text = written(value)
            for spelling in (json.dumps(value), json.dumps(value, separators=(",", ":")), str(value)):
                if text.endswith(spelling):
                    middles[kind] = text.removesuffix(spelling)
        if middles["null"] == middles["string"]:  # it was left out, if not written as a string is
            middles["null"] = middles["boolean"]
        nested = re.match(rf"{re.escape(middles['array'] + syntax.key)}(\w+)", written([917]))
        opening, found, closing = written(_MARKUP).removeprefix(middles["string"]).partition(_MARKUP)
        if not found:
            raise Unclear("it escapes the text of arguments")
        wrap = (opening, closing) if opening and closing else None
        return replace(syntax, middles=middles, wrap=wrap, item=nested[1] if nested else None)

    def numbered(self, text: str) -> str:
        return "".join(INDEX if unit.isdecimal() else unit for unit in self._probe.units(text))


def learn_calls(probe: Probe, header: str, turn: Format) -> Format:
    calls = _Calls(probe, header, turn)
    syntax, arguments = calls.arguments()
    count = 1 if probe.manners.one_call else 2
    parts = [calls.numbered(part) for part in calls.written(*[STRINGS] * count).split(arguments)]
    if len(parts) != count + 1 or NAME not in parts[0]:
        raise Unclear("its calls are not a name followed by arguments")
    first, last = parts[0].lstrip("\n"), parts[-1]
    if count == 1:
        form = CallFormat(heads=(first,), arguments=syntax, tail=last.rstrip(), separator=None)
    else:
        tail = probe.common_start(parts[1], last).rstrip()
        head = probe.common_end(first, parts[1].removeprefix(tail))
        if head.count(NAME) != first.count(NAME):
            raise Unclear("it writes a second call otherwise than the first")
        separator, end = parts[1].removeprefix(tail).removesuffix(head), last.removeprefix(tail).rstrip()
        start = first.removesuffix(head)
        if not start and probe.tags(end) == [end]:  # it closes nothing, so it ends the turn
            turn, end = replace(turn, turn_ends=(*turn.turn_ends, end)), ""
        form = CallFormat(
            start=start, heads=(head,), arguments=syntax, tail=tail, separator=separator, end=end
        )
    if not form.opener:
        form = replace(form, start=form.separator or "")
    if not form.opener:
        raise Unclear("nothing marks where a call begins")
    lead = (form.start + form.heads[0]).partition(NAME)[0]
    slips = (re.sub(rf"(<[^<>]*>|\[[^][]*\]){ID}", "", form.heads[0]),) if ID in form.heads[0] else ()
    form = replace(form, bare=header.rstrip().endswith(lead.strip()), slips=slips)
    return replace(turn, calls=form, before_calls=calls.before_calls)
