"""Where the bits go. Pure arithmetic on each matrix's options."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

BITS, GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)  # that Metal has kernels for


class Option(NamedTuple):
    bits: int
    group: int
    size: int  # bytes
    loss: float  # the KL divergence that it is expected to add


Options = Mapping[str, Sequence[Option]]


def allocate(options: Options, budget: float) -> tuple[dict[str, Option], float]:
    """From the smallest, always the step that saves most loss for its bytes, as long as one fits.

    Also gives the price of a byte: what the first step that did not fit would have saved for each.
    """
    chosen = {path: min(own, key=lambda one: (one.size, one.loss)) for path, own in options.items()}
    left, price = budget - sum(one.size for one in chosen.values()), 0.0
    steps: list[tuple[float, str, Option]] = []

    def offer(path: str, most: float) -> None:
        now = chosen[path]
        larger = (one for one in options[path] if 0 < one.size - now.size <= most and one.loss <= now.loss)
        if own := [((one.loss - now.loss) / (one.size - now.size), path, one) for one in larger]:
            heapq.heappush(steps, min(own))

    for path in options:
        offer(path, float("inf"))
    while steps:
        slope, path, option = heapq.heappop(steps)
        if option.size - chosen[path].size <= left:
            left -= option.size - chosen[path].size
            chosen[path] = option
            offer(path, float("inf"))
        else:
            price = price or -slope
            offer(path, left)
    return chosen, price


def worth_trying(options: Sequence[Option], chosen: Option, price: float, doubt: float) -> list[Option]:
    """The chosen one, and those that would be if the losses were wrong by that factor either way."""
    others = (min(options, key=lambda one: one.loss * by + price * one.size) for by in (1 / doubt, doubt))
    return sorted({chosen, *others})
