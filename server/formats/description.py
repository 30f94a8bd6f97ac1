"""One description of how a family writes a turn. The reader, the grammar and the history all follow it.

    turn  = [thought_start THOUGHT thought_end] [answer_start ANSWER answer_end] [calls] turn_end
    calls = start head ARGUMENTS tail [separator head ARGUMENTS tail]... end

Each part is a pattern: literal text with holes. Any may be empty.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

NAME, KEY, ID, INDEX = HOLES = "\ufde0\ufde1\ufde2\ufde3"  # noncharacters, so no template holds them

TAG = rf"<[^<>\s{HOLES}]{{1,64}}>|\[/?[A-Z][A-Z_ ]{{2,40}}\]"
_UNIT = re.compile(rf"{TAG}|\w+|\S")
_PIECE = re.compile(rf"(?={TAG}|<)")
_ENVELOPE = re.compile(rf'([^{HOLES}]*?)\{{[^{{}}]*"(\w+)":\s*"{NAME}"[^{{}}]*"(\w+)":\s*')


@lru_cache(maxsize=4096)
def units(pattern: str) -> tuple[str, ...]:
    """Its tags, words, holes and other characters, without the white space between them."""
    return tuple(_UNIT.findall(pattern))


def pieces(pattern: str) -> list[str]:
    """Cut before each tag. A model that slips leaves out whole pieces."""
    return [piece for piece in _PIECE.split(pattern) if piece.strip()]


def begins_with_tag(pattern: str) -> bool:
    return bool(re.match(TAG, pattern.lstrip()))


def trigger(pattern: str) -> str:
    """The text to look for, to find where the pattern may begin."""
    found = re.match(rf"{TAG}|[^\s{HOLES}]+", pattern.lstrip())
    return found[0] if found else ""


@dataclass(frozen=True)
class Expression:
    """Arguments as one bracketed expression: JSON, `(city='Oslo')`, `{city:<q>Oslo<q>}`."""

    brackets: str = "{}"
    assign: str = ": "
    comma: str = ", "
    quote: str = '"'  # one of several characters takes raw text, with no escapes

    @property
    def raw(self) -> bool:
        return len(self.quote) > 1


JSON = Expression()


@dataclass(frozen=True)
class Tagged:
    """Each argument is `key KEY middle VALUE close`. A string is bare text, and any other value JSON."""

    key: str
    middles: dict[str, str] = field(hash=False)  # by the value's type in JSON Schema; some formats tell it
    close: str
    separator: str = ""
    wrap: tuple[str, str] | None = None  # around a string that holds markup, as CDATA
    item: str | None = None  # objects and arrays nest as tags too, and this is the key of an array's items

    @property
    def tells_strings(self) -> bool:
        return self.middles["string"] != self.middles["number"]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    start: str = ""
    heads: tuple[str, ...]  # the first is what we write. Each holds NAME
    arguments: Expression | Tagged = JSON
    tail: str = ""
    separator: str | None = ""  # None if a turn holds one call
    end: str = ""
    bare: bool = False  # the prompt, or the thought's end, has written the first call's opening already
    slips: tuple[str, ...] = ()  # heads that are read, but that no grammar allows

    @property
    def patterns(self) -> list[str]:
        syntax = self.arguments
        inner = (
            [syntax.key, syntax.close, *syntax.middles.values(), *(syntax.wrap or ())]
            if isinstance(syntax, Tagged)
            else [syntax.quote]
        )
        return [self.start, *self.heads, *self.slips, *inner, self.tail, self.separator or "", self.end]

    @cached_property
    def opener(self) -> str:
        return trigger(self.start + self.heads[0])

    @cached_property
    def envelope(self) -> tuple[str, str, str] | None:
        """For a call that is one JSON object: what comes before that, and its keys for name and arguments."""
        found = _ENVELOPE.fullmatch(self.start + self.heads[0]) if self.arguments == JSON else None
        return (found[1], found[2], found[3]) if found else None


@dataclass(frozen=True, kw_only=True)
class Format:
    thought_start: str = ""  # empty for a model that does not think
    thought_end: str = ""
    answer_start: str = ""
    answer_end: str = ""
    before_calls: str = ""  # ends the answer where calls follow it, if the answer has an end
    other_answer_starts: tuple[str, ...] = ()
    turn_ends: tuple[str, ...] = ()
    calls: CallFormat | None = None  # None if it has none of its own

    writes_thoughts: bool = False  # the template does; otherwise only the vocabulary suggests them
    has_switch: bool = False  # the template writes a closed thought into the prompt when thinking is off
    needs_effort: bool = False  # it thinks only when it is given a reasoning effort
    efforts: tuple[str, ...] = ()  # the reasoning efforts that it knows, if not all
    shows_tools: bool = False  # the template presents the tools,
    shows_calls: bool = False  # past calls,
    shows_results: bool = False  # and their results
    fallback: str | None = None  # why it gets the generic prompt, though its template deals with tools

    @property
    def patterns(self) -> list[str]:
        """But those of its calls."""
        return [
            self.thought_start,
            self.thought_end,
            self.answer_start,
            self.answer_end,
            *self.other_answer_starts,
        ]
