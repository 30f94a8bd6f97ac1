"""Tokens per round on answers that are already written.

Drafting never changes an answer, so the server's own drafters, with its seeds, can run without the target.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import mlx.core as mx

from paceline.engines.backends.protocol import Backend
from paceline.engines.drafters.base import Asking, Drafter
from paceline.engines.drafters.lookup import LEAD, Answers, Lookup
from paceline.engines.loop.sampling import Sampler
from paceline.engines.loop.verifier import as_ints
from paceline.engines.messages import Sampling
from paceline.engines.offline.training.job import Group
from paceline.engines.offline.training.store import Example, Examples
from paceline.engines.offline.training.tree import rows

_TOGETHER = 8
_CHUNK = 2048  # rows of a prompt


def _gain(draft: Sequence[int], rest: Sequence[int]) -> int:
    """The tokens that agree and the target's own next one, as far as the answer goes."""
    agreeing = next((i for i, (a, b) in enumerate(zip(draft, rest, strict=False)) if a != b), len(draft))
    return min(agreeing + 1, len(rest))


def per_round(examples: Sequence[Example], rounds: Sequence[int]) -> dict[Group | None, float]:
    """An answer's first token comes from the prefill, so it does not count."""
    tokens: Counter[Group | None] = Counter()
    taken: Counter[Group | None] = Counter()
    for example, count in zip(examples, rounds, strict=True):
        tokens[example.group] += len(example.anchors)
        taken[example.group] += count
    return {group: tokens[group] / taken[group] for group in tokens}


class Replay:
    def __init__(
        self, store: Examples, sampling: Callable[[Example], Sampling], backend: Backend, depth: int
    ) -> None:
        self._store, self._sampling, self._backend, self._depth = store, sampling, backend, depth

    def _known(self, example: Example) -> tuple[list[int], int]:
        """Its tokens from the first that is known, and how many of those are its prompt."""
        return self._store.tokens(example)[example.first :].tolist(), example.prompt_size - example.first

    def drafter(
        self, drafter: Drafter, examples: Sequence[Example], go_on: Callable[[int], bool]
    ) -> list[int]:
        """Each example's rounds, for as long as `go_on`, which is told how many are done."""
        rounds: list[int] = []
        while len(rounds) < len(examples) and go_on(len(rounds)):
            rounds += self._together(drafter, examples[len(rounds) : len(rounds) + _TOGETHER])
        return rounds

    def _observe(self, asking: Asking, example: Example) -> None:
        features, own = (
            asking.session.features,
            rows(example.route)[example.first :][: len(asking.tokens) - 1],
        )
        while features.length < len(own):
            features.add([self._store.read(own[features.length : features.length + _CHUNK])])

    def _together(self, drafter: Drafter, examples: Sequence[Example]) -> list[int]:
        whole, asking = [], []
        for example in examples:
            tokens, size = self._known(example)
            sampler = Sampler(self._backend, self._sampling(example), tokens[:size])
            sampler.commit([tokens[size]])
            whole.append(tokens)
            asking.append(one := Asking(drafter.start(), tokens[: size + 1], sampler))
            self._observe(one, example)
            while one.session.behind > 1:
                drafter.catch_up(one.session, one.tokens, _CHUNK)
                mx.eval(one.session.arrays())
        rounds = [0] * len(examples)
        while active := [i for i, one in enumerate(asking) if len(one.tokens) < len(whole[i])]:
            proposals = drafter.propose([asking[i] for i in active], min(self._depth, drafter.depth))
            mx.eval([proposal.tokens for proposal in proposals])
            for index, proposal in zip(active, proposals, strict=True):
                one = asking[index]
                rest = whole[index][len(one.tokens) :]
                kept = rest[: _gain(as_ints(proposal.tokens), rest)]
                one.tokens.extend(kept)
                one.sampler.commit(kept)
                self._observe(one, examples[index])
                rounds[index] += 1
        return rounds

    def lookup(self, served: Iterable[Example], examples: Sequence[Example]) -> list[int]:
        """With the store of earlier answers that a server would have after `served`."""
        answers, rounds = Answers(), []
        answers.add(self._store.tokens(one)[max(0, one.prompt_size - LEAD) :].copy() for one in served)
        for example in examples:
            tokens, size = self._known(example)
            lookup, rest = Lookup(tokens[: size + 1], answers), tokens[size + 1 :]
            rounds.append(0)
            while rest:
                draft = lookup.propose()
                gain = _gain(draft.tokens[: self._depth] if draft else [], rest)
                lookup.extend(rest[:gain])
                rest = rest[gain:]
                rounds[-1] += 1
        return rounds
