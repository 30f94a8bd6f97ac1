"""One choice's tokens, read into reasoning, text and calls.

The pieces, once joined, do not depend on how the output was cut into tokens or rounds.
"""

import codecs
import secrets
from dataclasses import dataclass

from paceline.server.chat.events import Arguments, CallBegun, Ended, Piece, Reasoning, Text
from paceline.server.chat.model import ThinkTags
from paceline.server.chat.prompt import Prompt
from paceline.server.chat.stops import Stops
from paceline.server.chat.tools.parser import CallParser, CallRules
from paceline.server.chat.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class ReadRules:
    vocabulary: Vocabulary
    hidden: frozenset[int] = frozenset()  # tokens that have no text in an answer
    think: ThinkTags | None = None
    calls: CallRules | None = None
    stop: tuple[str, ...] = ()


class Reader:
    def __init__(self, rules: ReadRules, prompt: Prompt) -> None:
        self._rules = rules
        self._think = prompt.think
        self._start = self._end = -1
        if rules.think and prompt.think != "closed":
            self._start, self._end = (rules.vocabulary.added[t] for t in (rules.think.start, rules.think.end))
        # Bytes that form no character are dropped, so U+FFFD appears only where the model wrote it.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._stops = Stops(rules.stop)
        self._parser = self._new_parser()
        self._pieces: list[Piece] = []
        self._blank = ""  # whitespace held back: it is dropped if the thinking begins or ends next
        self._label = ""  # what is still to come of the thinking's label
        self._fresh = True  # no reasoning so far
        self._strip = " " if prompt.needs_space else ""  # off the front of the text
        self._calls = 0
        self.reasoning_tokens = 0

    @property
    def satisfied(self) -> bool:
        """Further tokens would add nothing: a stop string came, or the one call allowed is complete."""
        return self._stops.hit is not None or bool(self._parser and self._parser.satisfied)

    def feed(self, token: int) -> None:
        if self._think == "possible" and token == self._start:
            assert self._rules.think
            self._think, self._blank, self._label = "open", "", self._rules.think.label
            self._parser = self._new_parser()
        self.reasoning_tokens += self._think == "open"
        if token == self._end and self._think == "open":
            self._finish_parser(cut=False)
            self._close_thinking()
            self._end = -1
            self._parser = self._new_parser()
        elif token == self._end and self._calls and not (self._parser and self._parser.in_call):
            self._end = -1  # a call had ended the thinking already
        elif token == self._start and self._think == "open" and self._fresh:
            pass
        elif token not in self._rules.hidden:
            self._read(self._utf8.decode(self._rules.vocabulary.data(token)))

    def finish(self, *, cut: bool) -> Ended:
        cut = cut and not self.satisfied
        if self._think == "possible":
            self._think = "closed"
            self._read(self._blank)
        self._finish_parser(cut=cut)
        self._add(Text(self._stops.flush()))
        if cut and self._stops.hit is None:
            return Ended("length")
        return Ended("tool_calls" if self._calls else "stop", self._stops.hit)

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _new_parser(self) -> CallParser | None:
        rules = self._rules.calls
        return CallParser(rules, self, thinking=self._think == "open") if rules else None

    def _finish_parser(self, *, cut: bool) -> None:
        if self._parser:
            self._parser.finish(cut=cut)

    def _close_thinking(self) -> None:
        self._think, self._blank, self._strip = "closed", "", "\n"

    def _read(self, text: str) -> None:
        if self._think == "possible":
            self._blank += text
            if not self._blank.strip():
                return
            self._think, text, self._blank = "closed", self._blank, ""
        if self._parser:
            self._parser.feed(text)
        else:
            self.prose(text)

    def prose(self, text: str) -> None:
        if self._think == "open":
            self._reason(text)
            return
        if self._strip and text:
            text = text.removeprefix(" ") if self._strip == " " else text.lstrip("\n")
            self._strip = "" if text or self._strip == " " else self._strip
        self._add(Text(self._stops.feed(text)))

    def _reason(self, text: str) -> None:
        while self._label and text:
            matches = text[0] == self._label[0]
            text, self._label = (text[1:], self._label[1:]) if matches else (text, "")
        text = text.lstrip() if self._fresh else self._blank + text
        words = text.rstrip()
        self._blank = text[len(words) :]
        self._fresh = self._fresh and not words
        self._add(Reasoning(words))

    def begin_call(self, name: str, id: str | None = None) -> None:
        if self._stops.hit is not None:
            return
        if self._think == "open":
            self._close_thinking()
        self._add(Text(self._stops.flush()))
        self._pieces.append(CallBegun(self._calls, id or f"call_{secrets.token_hex(12)}", name))
        self._calls += 1

    def arguments(self, text: str) -> None:
        if self._stops.hit is None:
            self._add(Arguments(self._calls - 1, text))

    def _add(self, piece: Reasoning | Text | Arguments) -> None:
        last = self._pieces[-1] if self._pieces else None
        if isinstance(last, type(piece)):
            last.text += piece.text
        elif piece.text:
            self._pieces.append(piece)
