"""The llguidance grammar that holds an answer to its tool choice and its schemas."""

import json
import logging
import re
from collections.abc import Mapping
from functools import lru_cache

from llguidance import LLMatcher

from paceline.server.chat.request import Schema, Tool
from paceline.server.chat.tools.formats import CallFormat
from paceline.server.chat.tools.parser import CallRules
from paceline.server.chat.tools.schemas import ObjectSchema, Shape, ValueSchema
from paceline.server.chat.tools.xml_calls import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END
from paceline.server.errors import ApiError

log = logging.getLogger(__name__)

# Between two JSON tokens: a space, or one line break and its indent. A weak model would pad for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}", "lenient": True, "coerce_one_of": True}
_ANY = "/(?s:.*)/"
_CACHED_CHARS = 2**17
_MASK_BITS = 64  # of llguidance's rule parameter


def build_grammar(
    calls: CallRules | None, schema: Schema | None, forbidden: CallFormat | None, added: Mapping[str, int]
) -> str | None:
    """None if the answer is free. `forbidden` is the format of calls that may not be made."""
    lark = _Lark(added)
    if calls and calls.bound:
        start = lark.answer_with_calls(calls, schema)
    elif schema is not None:
        start = f"GAP? {lark.json(schema, 'response_format', 'The response schema')}"
    elif forbidden:
        openers = [forbidden.start, FUNCTION] if forbidden.syntax == "xml" else [forbidden.start]
        start = lark.define("PROSE", " & ".join([_ANY, *map(_without, openers)]))
    else:
        return None
    grammar = "\n".join([f"start: {start}", r"GAP: /[ \n]{1,2}/", *lark.lines])
    if problem := _compile(grammar):
        raise ApiError(400, f"The tools' schemas cannot be enforced: {problem}", param="tools")
    return grammar


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without(text: str) -> str:
    return f"~({_ANY} {_quote(text)} {_ANY})"


def _compile(grammar: str) -> str:
    """What is wrong with a grammar, if anything. Clients send the same schemas with every request."""
    return _checked(grammar) if len(grammar) < _CACHED_CHARS else _checked.__wrapped__(grammar)


@lru_cache(maxsize=512)
def _checked(grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        return re.sub(r"^at \d+\(\d+\): |\n\s+\d+ \|(?s:.*)", "", messages[0])[:400]
    for message in messages:
        if not message.startswith("no tokenizer"):  # token ids are checked in the worker
            _warn_once(message[:200])
    return ""


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    log.warning("Part of a schema is not enforced: %s", message)


class _Lark:
    def __init__(self, added: Mapping[str, int]) -> None:
        self._added = added
        self._names: dict[tuple[str, str], str] = {}
        self.lines: list[str] = []

    def define(self, stem: str, body: str, attributes: str = "") -> str:
        """Names a rule, or a terminal if `stem` is in capitals. Equal bodies share a name."""
        if (stem, body) not in self._names:
            name = self._names[stem, body] = f"{stem}_{len(self._names)}"
            self.lines.append(f"{name}{attributes}: {body}")
        return self._names[stem, body]

    def json(self, schema: Schema, param: str, what: str) -> str:
        body = "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)
        if problem := _compile(f"start: {body}"):
            raise ApiError(400, f"{what} cannot be enforced: {problem}", code="invalid_schema", param=param)
        return self.define("json", body)

    def answer_with_calls(self, rules: CallRules, schema: Schema | None) -> str:
        form = rules.format
        write = self._xml_call if form.syntax == "xml" else self._json_call
        bodies = " | ".join(write(tool, name in rules.exact) for name, tool in rules.tools.items())
        opener, closer, call = self._marker(form.start), self._marker(form.end), self.define("call", bodies)
        if form.native:
            block = f'"\\n" {call} "\\n" {closer}'
            calls = f"{block} (GAP? {opener} {block})* GAP?" if rules.parallel else block
        else:  # the generic prompt asks for one list
            more = f'("," GAP? {call})*' if rules.parallel else ""
            calls = f'"[" {call} {more} "]" {closer}'
        if rules.required:
            return f"GAP? {opener} {calls}"
        if schema is not None:
            return f"GAP? ({opener} {calls} | {self.json(schema, 'response_format', 'The response schema')})"
        # Prose runs up to the opener, be that its own token or spelled out.
        spelled = self.define("lead", f"{_ANY} {_quote(form.start)}", "[lazy]")
        prose = self.define("PROSE", _ANY)
        leads = f"{spelled} | {prose} {opener}" if form.start in self._added else spelled
        return f"{prose} | ({leads}) {calls}"

    def _marker(self, text: str) -> str:
        return f"<[{self._added[text]}]>" if text in self._added else _quote(text)

    def _arguments(self, tool: Tool) -> str:
        if tool.schema.get("type", "object") != "object":
            raise ApiError(400, f"The parameters of '{tool.name}' must be of type object.", param="tools")
        return self.json({"type": "object", **tool.schema}, "tools", f"The schema of '{tool.name}'")

    def _json_call(self, tool: Tool, exact: bool) -> str:
        head = _quote(f'{{"name": {_quote(tool.name)}, "arguments": ')
        return f'{head} {self._arguments(tool if exact else Tool(tool.name, parameters={}))} "}}"'

    def _xml_call(self, tool: Tool, exact: bool) -> str:
        if exact:
            _Lark(self._added)._arguments(tool)  # for its errors and warnings, which cover the whole schema
        schema = ObjectSchema(tool.schema if exact else {})
        shapes = " | ".join(self._xml_parameters(shape, schema, tool.name) for shape in schema.shapes)
        if not shapes:
            raise ApiError(400, f"No arguments fit the schema of '{tool.name}'.", param="tools")
        head = _quote(f"{FUNCTION}{tool.name}>\n")
        return f"{head} ({shapes}) {_quote(FUNCTION_END)}"

    def _xml_parameters(self, shape: Shape, schema: ObjectSchema, tool: str) -> str:
        """Parameters in any order, each at most once: the rule's parameter has a bit for each one seen."""
        heads, blocks = [], {}
        for key, part in shape.properties.items():
            if not re.fullmatch(r"[^<>\n]+", key) or key != key.strip():
                raise ApiError(
                    400, f"This model cannot write the parameter {key!r} of '{tool}'.", param="tools"
                )
            heads.append(_quote(f"{PARAMETER}{key}>\n"))
            if value := self._xml_value(ValueSchema(part, schema.root), tool):
                blocks[key] = f"{heads[-1]} {value}"
        extra = self._xml_value(ValueSchema(shape.extra, schema.root), tool)
        if extra:
            any_head = f'{_quote(PARAMETER)} /[A-Za-z0-9_.-]{{1,64}}/ ">\\n"'
            extra = self.define("KEY", " & ".join([f"({any_head})", *(f"~{h}" for h in heads)])) + " " + extra
        if len(blocks) > _MASK_BITS:
            ordered = [block if key in shape.required else f"({block})?" for key, block in blocks.items()]
            return " ".join([*ordered, f"({extra})*" if extra else ""])

        name = f"parameters_{len(self.lines)}"
        complete = "true"
        options = [f"{extra} {name}::_"] if extra else []
        for bit, (key, block) in enumerate(blocks.items()):
            options.append(f"{block} {name}::set_bit({bit}) %if bit_clear({bit})")
            if key in shape.required:
                complete = f"and(bit_set({bit}), {complete})"
        if not blocks:
            return f"({extra})*" if extra else '""'
        self.lines.append(f'{name}::_ : "" %if {complete} | ' + " | ".join(options))
        return f"{name}::0x0"

    def _xml_value(self, schema: ValueSchema, tool: str) -> str:
        """A value and its closing tag; empty if no value fits."""
        closer = _quote(f"\n{PARAMETER_END}")
        bounds = [(text.get("minLength", 0), text.get("maxLength", "")) for text in schema.texts]
        if (0, "") in bounds:  # any text will do, and the parser gives it the best type that is valid
            return self.define("text", f"{_ANY} {_quote(PARAMETER_END)}", "[lazy]") + ' "\\n"'
        options = [_quote(f"{word}\n{PARAMETER_END}") for word in schema.words]
        for low, high in bounds:
            options.append(
                self.define("TEXT", f"(/(?s:.{{{low},{high}}})/ & {_without(PARAMETER_END)}) {closer}")
            )
        if schema.others:
            options.append(self.json(schema.json_schema, "tools", f"The schema of '{tool}'") + " " + closer)
        return self.define("value", f'({" | ".join(options)}) "\\n"') if options else ""
