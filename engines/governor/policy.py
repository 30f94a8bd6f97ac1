"""What the decode loop tells a drafting policy, and what it asks of it.

A round calls `begin`, `plan`, `drafted` for each pass of the plan, `choose`, and `verified`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

LOOKUP = "lookup"
GRAMMAR = "grammar"  # tokens that a grammar or a thinking budget forces


@dataclass(slots=True)
class Draft:
    source: str  # a drafter's kind, LOOKUP or GRAMMAR
    tokens: list[int]
    confidence: Sequence[float] = ()  # its source's own probability for each token
    match: int = 0  # lookup: how many tokens before the draft are the same
    recalled: bool = False  # lookup: found in an earlier answer
    usable: int = 2**30  # how many of the tokens the grammar and the caps allow
    groups: Sequence[int] = ()  # of a draft that is spliced with lookup's: who proposed each token
    lead: Sequence[int] = ()  # lookup's first tokens, if a drafter went on from those and not from its own

    @property
    def record(self) -> str:
        """The name under which its acceptance is learnt."""
        return f"{self.source}+{LOOKUP}" if self.groups else self.source


Follow = Callable[[Sequence[int]], Draft | None]  # lookup's draft, were these the next tokens


@dataclass(slots=True)
class Bet:
    """A draft, verified or not, being compared with the answer as that appears."""

    draft: Draft
    kind: str
    hits: int = 0


@dataclass(slots=True)
class RequestStats:
    """One request as the policy sees it. It lasts as long as the request."""

    kind: str = "prose"  # acceptance is learnt apart for each
    context: int = 0  # tokens
    remaining: int = 0  # tokens that the answer may still take
    answered: int = 0  # tokens so far
    behind: dict[str, int] = field(default_factory=dict)  # tokens that each drafter has yet to take in
    drafts: list[Draft] = field(default_factory=list)  # on offer in this round
    follow: Follow | None = None  # None where lookup is off
    allows: Callable[[list[int]], int] = len  # how many tokens of a draft are worth verifying
    bets: list[Bet] = field(default_factory=list)


class Pass(NamedTuple):
    """One run of a drafter over every row."""

    drafter: str
    depth: int
    blind: bool = False  # all of it is verified, so the host need not wait for it
    probe: bool = False  # run to learn, although it is not expected to pay
    spliced: bool = False  # with lookup's draft


class Choice(NamedTuple):
    draft: Draft | None
    width: int


class Policy(Protocol):
    reason: str  # the latest decision, in words

    def begin(self) -> None: ...

    def adopt(self, drafter: str, depth: int) -> None:
        """A drafter has new weights, or its first. It proposes at most `depth` tokens."""

    def plan(self, rows: Sequence[RequestStats]) -> list[Pass]:
        """The drafters to run, given the drafts that cost nothing."""

    def caught_up(self, drafter: str, tokens: int) -> None: ...

    def drafted(self, rows: Sequence[RequestStats], done: Pass) -> None: ...

    def choose(self, rows: Sequence[RequestStats]) -> list[Choice]: ...

    def verified(self, rows: Sequence[RequestStats], drafted: int | None) -> None:
        """The target has run over the rows and `drafted` more tokens in all.

        None says that a prompt shared the pass, whose time then tells nothing of the rows' cost.
        """

    def committed(self, row: RequestStats, tokens: Sequence[int], *, last: bool) -> None:
        """The tokens that follow the row's drafts."""

    def worked(self, seconds: float) -> None:
        """Time spent on prompts alone."""
