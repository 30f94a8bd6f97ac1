"""An answer's pieces as blocks that open, grow and close, one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from paceline.server.chat import events as ev

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    text: str = ""  # a call's arguments
    call_id: str = ""
    name: str = ""
    cut: bool = False  # the token limit ended it

    def arguments(self) -> dict[str, Any]:
        """As far as they have come."""
        try:
            value = from_json(self.text, allow_partial="trailing-strings", allow_inf_nan=False)
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}

    @property
    def is_whole_call(self) -> bool:
        """The limit may fall after a call's end and before the next one's name."""
        try:
            return self.kind == "call" and isinstance(from_json(self.text), dict)
        except ValueError:
            return False


@dataclass(frozen=True)
class Opened:
    block: Block


@dataclass(frozen=True)
class Grown:
    block: Block
    text: str


@dataclass(frozen=True)
class Closed:
    block: Block


Step = Opened | Grown | Closed


class Blocks:
    def __init__(self) -> None:
        self._open: Block | None = None
        self._count = 0

    def steps(self, event: ev.Event) -> Iterator[Step]:
        """An answer always has a block: an empty one is an empty text."""
        match event:
            case ev.CallBegun():
                yield from self._begin("call", event.id, event.name)
            case ev.Reasoning() | ev.Text() | ev.Arguments():
                kind = _KINDS[type(event)]
                if self._open is None or self._open.kind != kind:
                    yield from self._begin(kind)
                assert self._open is not None
                self._open.text += event.text
                yield Grown(self._open, event.text)
            case ev.Ended():
                if self._open is None:
                    yield from self._begin("text")
                assert self._open is not None
                self._open.cut = event.reason == "length" and not self._open.is_whole_call
                yield Closed(self._open)

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Step]:
        if self._open is not None:
            yield Closed(self._open)
        self._open = Block(kind, self._count, call_id=call_id, name=name)
        self._count += 1
        yield Opened(self._open)


_KINDS: dict[type, Kind] = {ev.Reasoning: "reasoning", ev.Text: "text", ev.Arguments: "call"}
