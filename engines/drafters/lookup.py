"""Drafts that need no weights: what most often followed the last tokens, here and in earlier answers.

This is suffix decoding (arXiv 2411.04975) without its trees: the tokens lie in flat arrays, four bytes each,
and the places that match are found anew in each round. Each place votes for what follows it.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from paceline.engines.governor import LOOKUP, Draft

Tokens = npt.NDArray[np.int32]
Places = npt.NDArray[np.intp]

LONGEST_DRAFT = 63
LEAD = 32  # tokens of its prompt are stored with an answer, so that its beginning can be found
STORED_TOKENS = 2**17
_LONGEST_MATCH = 64  # a longer one is no surer
_VOTERS = 96  # of the request, and as many of earlier answers: the longest matches, then the latest
_TIED, _FURTHEST = 16, 1024  # of the request's matches that are that long, so many are followed so far back
_SIFTED = 4096  # places that share the last two tokens; the latest
_SHARPNESS = 3  # a vote weighs as its match's length to this power
_PRIOR_VOTES = 2.0
_HOPELESS = 0.02
_END = -1  # of a stored answer, and the padding that keeps every window inside its array
_PADDING = np.full(_LONGEST_MATCH, _END, np.int32)
_BACK, _ON = np.arange(_LONGEST_MATCH), np.arange(LONGEST_DRAFT)
# By the length of a match: how often the one token that is known to have followed it does so again.
_PRIORS: list[float] = np.interp(
    np.arange(_LONGEST_MATCH + 1),
    (1, 2, 3, 4, 6, 8, 12, 20, 32, 64),
    (0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.92, 0.96, 0.98),
).tolist()


class Answers:
    """A model's latest answers, within a bound."""

    def __init__(self) -> None:
        self.tokens: Tokens = np.concatenate([_PADDING, _PADDING])

    def add(self, answers: Iterable[Tokens]) -> None:
        """Each with its lead, the oldest first."""
        ended = (part for answer in answers for part in (answer, _PADDING[:1]))
        kept = np.concatenate([self.tokens[_LONGEST_MATCH:-_LONGEST_MATCH], *ended])[-STORED_TOKENS:]
        self.tokens = np.concatenate([_PADDING, kept, _PADDING])


def _matches(within: Tokens, backwards: Tokens) -> tuple[Places, Places]:
    """The index after each of the best matches of some last tokens, in order; and the matches' lengths."""
    ends = np.flatnonzero(within == backwards[0])
    for back in range(1, len(backwards)):
        if len(ends) <= _VOTERS:
            break
        longer = within[ends - back] == backwards[back]
        if (spare := _VOTERS - np.count_nonzero(longer)) > 0:
            longer[np.flatnonzero(~longer)[-spare:]] = True
        ends = ends[longer][-_SIFTED:]
    ends = ends[-_VOTERS:]
    same = within[ends[:, None] - _BACK[: len(backwards)]] == backwards
    return ends + 1, np.where(same.all(axis=1), len(backwards), same.argmin(axis=1))


def _longest(text: Tokens, starts: Places, lengths: Places) -> tuple[Places, Places]:
    """Those matches of a text's end that go back furthest. What it copies from outvotes all that is alike."""
    longest = int(lengths.max(initial=0))
    starts = starts[lengths == longest]
    if longest == _LONGEST_MATCH:
        starts, back = starts[-_TIED:], np.arange(longest + 1, min(_FURTHEST, len(text)))
        same = text.take(starts[:, None] - back, mode="clip") == text[len(text) - back]
        further = np.where(same.all(axis=1), len(back), same.argmin(axis=1))
        starts, longest = starts[further == further.max()], longest + int(further.max())
    return starts, np.full(len(starts), longest)


def _vote(tokens: list[int], weights: list[float]) -> tuple[int, float]:
    """The token with the most weight, and that. Of equals, it is the one that came last."""
    totals: dict[int, float] = {}
    for token, weight in zip(reversed(tokens), reversed(weights), strict=True):
        totals[token] = totals.get(token, 0.0) + weight
    winner = max(totals, key=totals.__getitem__)
    return winner, totals[winner]


def _chance(votes: float, total: float, match: int) -> float:
    """The longest match's own vote counts only for what its length promises."""
    return (votes - 1 + _PRIOR_VOTES * _PRIORS[min(match, _LONGEST_MATCH)]) / (total - 1 + _PRIOR_VOTES)


def _follow(rows: Tokens, lengths: Places) -> tuple[list[int], list[float]]:
    """The most frequent way on through `rows`, [places, tokens that follow], and each step's chance."""
    tokens: list[int] = []
    chances: list[float] = []
    alive = 1.0
    while (at := len(tokens)) < LONGEST_DRAFT and alive > _HOPELESS:
        longest = int(lengths.max()) + at
        weights = ((lengths + at) / longest) ** _SHARPNESS
        total, agreed = float(weights.sum()), (rows[:, at:] == rows[0, at:]).all(axis=0)
        if agreed[0]:
            run = rows[0, at : LONGEST_DRAFT if agreed.all() else at + agreed.argmin()].tolist()
            votes = total
        else:
            winner, votes = _vote(rows[:, at].tolist(), weights.tolist())
            run, following = [winner], rows[:, at] == winner
            rows, lengths = rows[following], lengths[following]
        for index, token in enumerate(run):
            if token == _END or alive <= _HOPELESS:
                return tokens, chances
            tokens.append(token)
            chances.append(_chance(votes, total, longest + index))
            alive *= chances[-1]
    return tokens, chances


class Lookup:
    def __init__(self, tokens: Sequence[int], answers: Answers | None) -> None:
        self._tokens: Tokens = np.concatenate([_PADDING, np.array(tokens, np.int32)])
        self._end, self._answers = len(self._tokens), answers

    def _write(self, tokens: Sequence[int]) -> int:
        """After those that are committed. Returns the index after them."""
        if (end := self._end + len(tokens)) > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * end)
        self._tokens[self._end : end] = tokens
        return end

    def extend(self, tokens: Sequence[int]) -> None:
        self._end = self._write(tokens)

    def propose(self, after: Sequence[int] = ()) -> Draft | None:
        """What follows the committed tokens, and then those of `after`."""
        end = self._write(after)
        own = self._tokens[:end]
        backwards = own[: max(end - _LONGEST_MATCH, _LONGEST_MATCH) - 1 : -1]
        starts, lengths = _matches(own[:-1], backwards)
        starts, lengths = _longest(own, starts, lengths)
        # A match that runs into the present is a repetition, which goes on repeating.
        rows = own[starts[:, None] + _ON % (end - starts)[:, None]]
        recalled = False
        if self._answers is not None:
            stored = self._answers.tokens
            starts, more = _matches(stored, backwards)
            recalled = bool(more.max(initial=0) > lengths.max(initial=0))
            rows = np.concatenate([stored[starts[:, None] + _ON], rows])
            lengths = np.concatenate([more, lengths])
        tokens, chances = _follow(rows, lengths) if len(rows) else ([], [])
        return Draft(LOOKUP, tokens, chances, int(lengths.max()), recalled) if tokens else None

    def remember(self, prompt_size: int) -> None:
        if self._answers is not None:
            self._answers.add([self._tokens[_LONGEST_MATCH + max(0, prompt_size - LEAD) : self._end]])
