"""The one verifier: run the target over each sequence's draft, and keep what it would have said anyway.

The target is sampled at every position with that position's own noise, penalties and mask. A draft token
is accepted when it equals that sample, so drafts decide only how far a round gets.
"""

from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from paceline.engines.backends.protocol import Backend
from paceline.engines.loop.sampling import Sampler, masked, pick_all
from paceline.engines.loop.sequence import Sequence
from paceline.engines.messages import Logprob, Tokens
from paceline.engines.models.base import Feed, rows_of
from paceline.engines.models.target import Target


@dataclass(slots=True)
class Trial:
    """One sequence's part in a pass: its last token and a draft, or a chunk of its prompt."""

    sequence: Sequence
    source: str | None = None
    draft: list[int] | mx.array = field(default_factory=list)  # an array if the host has not seen it
    unread: mx.array | None = None  # [1]: the last token, when the step that makes it has not been read
    is_chunk: bool = False
    fed: Feed | None = None  # given from the start for a chunk
    picked: mx.array | None = None  # [wanted]: the target's token at each position
    logprobs: list[mx.array] = field(default_factory=list)
    scored: list[int] = field(default_factory=list)  # tokens of the prompt that the first wanted rows predict
    scores: list[mx.array] = field(default_factory=list)  # their logprobs

    def feed(self) -> Feed:
        sequence = self.sequence
        if self.fed is not None:
            return self.fed
        assert sequence.state is not None
        state = sequence.state.target
        if self.unread is not None:
            tokens = self.unread
        elif isinstance(self.draft, list):
            tokens = mx.array([sequence.tokens[-1], *self.draft], mx.int32)
        else:
            tokens = mx.concatenate([mx.array(sequence.tokens[-1:], mx.int32), self.draft])
        tentative = self.unread is not None or tokens.size > 1
        return Feed(state, tokens, state.length + sequence.prompt.shift, tokens.size, tentative)

    def asking(self, logits: mx.array, *, ahead: bool) -> tuple[Sampler, mx.array, int]:
        """The arguments of a pick. `ahead` says that the sequence has yet to commit its unread token."""
        assert self.fed is not None
        sampler, constraint = self.sequence.sampler, self.sequence.constraint
        if ahead:
            return sampler, sampler.adjust(logits, self.unread), 1
        width = logits.shape[0] - 1
        logits = sampler.adjust(logits, self.fed.tokens[1:] if width and sampler.adjusts else None)
        if not constraint.is_free(width):
            assert isinstance(self.draft, list)
            logits = masked(logits, constraint.masks(self.draft))
        return sampler, logits, 0


def _logprobs(backend: Backend, logits: mx.array, picked: mx.array, count: int) -> list[mx.array]:
    total = backend.logsumexp(logits)[:, None]
    chosen = mx.take_along_axis(logits, picked[:, None], axis=1) - total
    if not count:
        return [chosen]
    tokens, values = backend.top(logits, count)
    return [chosen, tokens, values - total]


class Step:
    """A pass of the target, queued on the device when it is made."""

    def __init__(self, target: Target, taps: frozenset[int], trials: list[Trial]) -> None:
        self.trials, self._backend, self._tapped = trials, target.backend, taps
        self._feeds = [trial.feed() for trial in trials]
        for trial, feed in zip(trials, self._feeds, strict=True):
            trial.fed = feed
        ahead = trials[0].unread is not None
        eager = target.backend.gpu is not None and not ahead and not trials[0].is_chunk
        self._logits, self._taps = target.forward(self._feeds, taps, eager=eager)
        self._results: list[mx.array] = []
        free = all(
            trial.sequence.constraint.is_free(feed.wanted - 1 + ahead)
            for trial, feed in zip(trials, self._feeds, strict=True)
        )
        if self._logits is not None and not free:
            mx.async_eval(self._logits)  # the masks are computed meanwhile
        self._picked = False
        if free or not ahead:
            self.pick(ahead=ahead)

    def pick(self, *, ahead: bool = False) -> None:
        """Queues the sampling, once. A mask needs the token before, so it may wait for that to be read."""
        if self._picked:
            return
        logits, start, picking = self._logits, 0, []
        self._picked, self._logits = True, None
        for trial, feed in zip(self.trials, self._feeds, strict=True):
            count, known = trial.sequence.request.top_logprobs, len(trial.scored)
            if logits is not None and known:
                given = mx.array(trial.scored, mx.int32)
                trial.scores = _logprobs(self._backend, rows_of(logits, start, known), given, count or 0)
                self._results += trial.scores
            first, start = start + known, start + feed.wanted
            if logits is None or first == start:
                self._results += [*feed.state.arrays(), *(self._taps[tap] for tap in self._tapped)]
            elif trial.sequence.outcome is None:
                picking.append((trial, rows_of(logits, first, start - first)))
        picks = pick_all(self._backend, [trial.asking(own, ahead=ahead) for trial, own in picking])
        for (trial, own), picked in zip(picking, picks, strict=True):
            trial.picked = picked
            if (count := trial.sequence.request.top_logprobs) is not None:
                trial.logprobs = _logprobs(self._backend, own, picked, count)
            self._results += [picked, *trial.logprobs]
        mx.async_eval(self._results)

    def wait(self) -> None:
        mx.eval(self._results)

    def commit(self, *, followed: bool = False) -> list[tuple[Trial, Tokens]]:
        """After `wait`. `followed` says that the next step is already queued on these sequences."""
        results, start = [], 0
        for trial, feed in zip(self.trials, self._feeds, strict=True):
            sequence, first = trial.sequence, start
            start += feed.tokens.size
            if sequence.outcome is not None:  # it ended in the step before
                continue
            assert sequence.state is not None
            if trial.picked is None:
                sequence.state.observe(self._taps, first, feed.tokens.size)
                continue
            picked = as_ints(trial.picked)
            trial.draft = draft = trial.draft if isinstance(trial.draft, list) else as_ints(trial.draft)
            agreed = 0
            while agreed < len(draft) and draft[agreed] == picked[agreed]:
                agreed += 1
            tokens = sequence.commit(picked[: agreed + 1])
            if kept := feed.tokens.size - len(picked) + len(tokens):
                sequence.state.observe(self._taps, first, kept)
            if tokens and (sequence.outcome is not None or not followed):
                feed.state.trim(len(sequence.tokens) - 1)
            event = Tokens(
                id=sequence.id,
                tokens=tokens,
                logprobs=read_logprobs(trial.logprobs)[: len(tokens)] if trial.logprobs else None,
                drafter=trial.source if draft else None,
                drafted=len(draft),
                accepted=min(agreed, len(tokens)),
            )
            results.append((trial, event))
        return results


def as_ints(array: mx.array) -> list[int]:
    return array.tolist()  # type: ignore[return-value]


def read_logprobs(arrays: list[mx.array]) -> list[Logprob]:
    chosen, *top = (np.array(array).tolist() for array in arrays)
    return [
        Logprob(value, list(zip(top[0][row], top[1][row], strict=True)) if top else [])
        for row, (value,) in enumerate(chosen)
    ]
