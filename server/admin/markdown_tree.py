"""Markdown as a tree that the chat page builds elements from. Run as a program, it answers line by line.

A node is a text, or `[tag, attributes, children]`. Nothing in a tree is markup, and nothing in it is fetched.
"""

import itertools
import json
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

Node = str | list[Any]
BUDGET_S = 2.0  # of CPU time for parsing, and as much again for colouring
_DEEPEST = 32
_GROWTH = 100  # bytes of tree for a character: a short reference or table row can stand for very much
_NODE_BYTES = 16
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINE_END = re.compile(r"\r\n?|\n")
_COLOURS = {
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.Name.Tag: "keyword",
    kinds.String: "string",
    kinds.Generic.Inserted: "string",
    kinds.Generic.Deleted: "deleted",
    kinds.Number: "number",
    kinds.Name.Function: "name",
    kinds.Name.Class: "name",
    kinds.Name.Builtin: "name",
}
_PARSER = MarkdownIt("js-default", {"maxNesting": _DEEPEST})


class _TooMuch(BaseException):
    """Not an Exception, which the libraries might catch."""


@contextmanager
def _within_budget() -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _TooMuch

    before = signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, BUDGET_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


class _Builder:
    def __init__(self, room: int) -> None:
        self._room = room
        self.code: list[list[Any]] = []  # the blocks of code, to be coloured

    def nodes(self, tokens: Sequence[Token], depth: int = 0) -> list[Node]:
        open_lists: list[list[Node]] = [[]]
        for token in tokens:
            self._room -= _NODE_BYTES + len(str(token.attrs))
            if self._room < 0:
                raise _TooMuch
            siblings, level = open_lists[-1], depth + len(open_lists)
            if token.nesting < 0:
                open_lists.pop()
            elif token.nesting == 0:
                siblings += self._leaf(token, level)
            elif token.hidden or level > _DEEPEST or (attributes := _attributes(token)) is None:
                open_lists.append(siblings)
            else:
                open_lists.append([])
                siblings.append([token.tag, attributes, open_lists[-1]])
        return open_lists[0]

    def _leaf(self, token: Token, depth: int) -> list[Node]:
        match token.type:
            case "inline":
                return self.nodes(token.children or (), depth)
            case "fence" | "code_block":
                language = next(iter(token.info.split()), "")[:40]
                self.code.append(["pre", {"language": language}, [token.content.removesuffix("\n")]])
                return [self.code[-1]]
            case "code_inline":
                return [["code", {}, [token.content]]]
            case "softbreak" | "hardbreak" | "hr":
                return [[token.tag, {}, []]]
            case "image":
                label, address = f"[image: {token.content or 'no description'}]", str(token.attrs["src"])
                return [["a", {"href": address}, [label]] if _LINK.match(address) else label]
        return [token.content] if token.content else []


def _attributes(token: Token) -> dict[str, object] | None:
    """None for a link that must not be followed."""
    if token.tag == "a":
        return {"href": token.attrs["href"]} if _LINK.match(str(token.attrs["href"])) else None
    if "style" in token.attrs:
        return {"align": str(token.attrs["style"]).removeprefix("text-align:")}
    return {"start": token.attrs["start"]} if "start" in token.attrs else {}


def _coloured(code: str, language: str) -> list[Node]:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return [code]

    def colour(piece: tuple[Any, str]) -> str | None:
        return next((name for kind, name in _COLOURS.items() if piece[0] in kind), None)

    runs = [
        (name, "".join(text for _, text in pieces))
        for name, pieces in itertools.groupby(lexer.get_tokens(code + "\n"), colour)
    ]
    if "".join(text for _, text in runs) != code + "\n":  # some lexers drop or rewrite text
        return [code]
    runs[-1] = runs[-1][0], runs[-1][1][:-1]
    return [["span", {"colour": name}, [text]] if name else text for name, text in runs if text]


def _last_block(tokens: Sequence[Token], text: str) -> tuple[int, int]:
    """The token and the character at which the text may still change its meaning as more is written."""
    starts = [0, *(found.end() for found in _LINE_END.finditer(text))]
    for index, token in reversed(list(enumerate(tokens))):
        # A line that has not ended may yet turn out to continue the block before it.
        if token.level == 0 and token.map and token.map[0] < len(starts) - 1:
            return index, starts[token.map[0]]
    return 0, 0


def tree(text: str) -> dict[str, Any]:
    """`settled` are the blocks that more text leaves alone, and `open` the others, written as `rest`."""
    builder = _Builder(_GROWTH * (len(text) + 100))
    try:
        with _within_budget():
            tokens = _PARSER.parse(text)
            if any(token.level >= _DEEPEST - 1 for token in tokens):  # the parser drops what lies deeper
                raise _TooMuch
            index, start = _last_block(tokens, text)
            settled, last = builder.nodes(tokens[:index]), builder.nodes(tokens[index:])
    except (_TooMuch, RecursionError):
        return {"settled": [], "open": [["plain", {}, [text]]], "rest": text}
    with suppress(_TooMuch), _within_budget():
        for block in builder.code:
            block[2] = _coloured(block[2][0], block[1]["language"])
    return {"settled": settled, "open": last, "rest": text[start:]}


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(tree(json.loads(line)), separators=(",", ":")), flush=True)
