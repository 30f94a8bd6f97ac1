"""A head that predicts token t + 2 from the target's hidden states at t and token t + 1.

That pair sits at position t of the head's own cache. Deeper drafts feed its output back in place of the
target's, and are then dropped from the cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import mlx.core as mx

from paceline.engines.backends.protocol import Backend, Rows, Span
from paceline.engines.drafters.base import Asking, Proposal, Session
from paceline.engines.drafters.chain import Steps, draw, proposal_of
from paceline.engines.models.base import join


class Stepwise(ABC):
    depth = 15  # it can go on for ever; acceptance decides
    _backend: Backend

    @abstractmethod
    def _run(
        self, hidden: mx.array, tokens: mx.array, rows: Rows, sessions: Sequence[Session], *, output: bool
    ) -> mx.array:
        """What is fed back. Without `output`, it need go only as far as the last layer's keys and values."""

    @abstractmethod
    def _logits(self, hidden: mx.array) -> mx.array:
        """From a result of `_run`."""

    def catch_up(self, session: Session, tokens: list[int], most: int) -> None:
        first = session.layers[0].end
        if (last := min(session.features.length - 1, first + most)) > first:  # the last pair begins a draft
            following = mx.array(tokens[first + 1 : last + 1], mx.int32)
            rows = Rows([Span(0, last - first, first)])
            self._run(session.features.rows(first, last), following, rows, [session], output=False)

    def steps(self, asking: Sequence[Asking], depth: int) -> list[Steps]:
        sessions = [one.session for one in asking]
        for session, tokens, _ in asking:
            self.catch_up(session, tokens, len(tokens))
        lasts = [session.features.length - 1 for session in sessions]
        hidden = join([one.features.rows(last, last + 1) for one, last in zip(sessions, lasts, strict=True)])
        aside: dict[object, object] = {}

        def advance(step: int, ids: mx.array) -> mx.array:
            nonlocal hidden
            spans = [Span(index, 1, last + step) for index, last in enumerate(lasts)]
            hidden = self._run(hidden, ids, Rows(spans, aside=aside if step else None), sessions, output=True)
            return self._logits(hidden)

        made = draw(asking, depth, advance)
        for session, last in zip(sessions, lasts, strict=True):
            for layer in session.layers:
                layer.cut(last)
        return made

    def propose(self, asking: Sequence[Asking], depth: int) -> list[Proposal]:
        return [proposal_of(self._backend, own) for own in self.steps(asking, depth)]
