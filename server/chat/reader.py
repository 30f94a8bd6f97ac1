"""One choice's tokens, read into reasoning, text and calls.

The pieces, once joined, do not depend on how the output was cut into tokens or rounds.
"""

import codecs
import secrets
from dataclasses import dataclass, field

from paceline.server.chat.events import Arguments, CallBegun, Ended, Piece, Reasoning, Text
from paceline.server.chat.loops import LoopGuard
from paceline.server.chat.prompt import Prompt
from paceline.server.chat.stops import Stops
from paceline.server.chat.tools.cursor import TextCursor
from paceline.server.chat.tools.parser import CallRules
from paceline.server.chat.turn import TurnParser
from paceline.server.chat.vocabulary import Vocabulary
from paceline.server.formats.description import Format


@dataclass(frozen=True, kw_only=True)
class ReadRules:
    vocabulary: Vocabulary
    hidden: frozenset[int] = frozenset()  # tokens that have no text in an answer
    markers: dict[int, str] = field(default_factory=dict)  # the added tokens that the format uses
    turn: Format = field(default_factory=Format)
    calls: CallRules | None = None
    stop: tuple[str, ...] = ()
    loop_guard: bool = False


class Reader:
    def __init__(self, rules: ReadRules, prompt: Prompt) -> None:
        self._rules = rules
        # Bytes that form no character are dropped, so U+FFFD appears only where the model wrote it.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._stops = Stops(rules.stop)
        self._cursor = TextCursor(rules.markers.values())
        self._cursor.shaped = bool(rules.calls and rules.calls.bound)
        self._parser = TurnParser(
            rules.turn, rules.calls, self, self._cursor, prompt.think, prompt.needs_space
        )
        self._pieces: list[Piece] = []
        self._calls = 0
        self._guard = LoopGuard(rules.vocabulary.data) if rules.loop_guard else None
        self._looped = False
        self.reasoning_tokens = 0

    @property
    def satisfied(self) -> bool:
        """Further tokens would add nothing."""
        return self._complete or self._looped

    @property
    def _complete(self) -> bool:
        """A stop string came, or the one call allowed is whole."""
        return self._stops.hit is not None or self._parser.satisfied

    def feed(self, token: int) -> None:
        thinking = self._parser.thinking
        if token not in self._rules.hidden:
            text = self._utf8.decode(self._rules.vocabulary.data(token))
            self._cursor.add(text, token=token in self._rules.markers)
            self._parser.advance()
        self.reasoning_tokens += thinking or self._parser.thinking
        if self._guard and not self._complete and self._guard.stuck_after(token):
            self._looped = True

    def finish(self, *, cut: bool) -> Ended:
        self._cursor.ended, self._cursor.cut = True, (cut or self._looped) and not self._complete
        self._parser.advance()
        self._add(Text(self._stops.flush()))
        if self._cursor.cut and self._stops.hit is None:
            return Ended("length", looped=self._looped)
        return Ended("tool_calls" if self._calls else "stop", self._stops.hit)

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def prose(self, text: str) -> None:
        self._add(Text(self._stops.feed(text)))

    def reasoning(self, text: str) -> None:
        self._add(Reasoning(text))

    def begin_call(self, name: str) -> None:
        if self._stops.hit is not None:
            return
        self._add(Text(self._stops.flush()))
        self._pieces.append(CallBegun(self._calls, f"call_{secrets.token_hex(12)}", name))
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
