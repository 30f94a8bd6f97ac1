"""What a governor knows, as plain data that outlasts its worker. It holds nothing of any request's text."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=1)]
Tally = tuple[Annotated[float, Meta(ge=0)], Annotated[float, Meta(ge=0)]]  # hits and trials


class Timings(Struct, frozen=True):
    drafter: str | None  # None for the model's own pass
    load: tuple[int, int]  # see `load_of`
    cells: dict[Annotated[int, Meta(ge=0)], tuple[Seconds, Count]]  # by the number of draft tokens


class Rates(Struct, frozen=True):
    source: str
    kind: str
    drafts: float
    by_position: Annotated[list[Tally], Meta(min_length=1)]
    by_level: dict[int, Tally]
    by_both: list[tuple[int, int, Tally]]
    lifts: dict[int, tuple[float, Count]] = {}  # what the drafter has added to free drafts


class Learnt(Struct, frozen=True):
    timings: list[Timings] = []
    catching_up: dict[str, Seconds] = {}  # for each token
    rates: list[Rates] = []
