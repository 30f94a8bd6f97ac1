"""A smaller model with the same tokenizer, of any architecture. It runs as a target does.

It needs nothing of the target but the tokens, so it can read them any time after the first token, or never.
What it has read goes to a prefix cache of its own, since that may be less than the target has read.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np

from paceline.config.checkpoint import Checkpoint, CheckpointError
from paceline.config.drafters import DRAFT_MODEL, draft_model_bits
from paceline.config.vocabulary import difference, ordinary_tokens
from paceline.engines.backends.protocol import Backend
from paceline.engines.cache import PrefixCache
from paceline.engines.drafters.base import Asking, Proposal, Session
from paceline.engines.drafters.chain import Steps, draw, proposal_of, taken
from paceline.engines.drafters.features import Features
from paceline.engines.loop.prompt import Keys
from paceline.engines.loop.state import SequenceState
from paceline.engines.messages import EngineSpec
from paceline.engines.models.base import Feed, LoadError, join, rows_of
from paceline.engines.models.identity import checkpoint_identity
from paceline.engines.models.loading import load_target
from paceline.engines.models.target import Target

_DEPTH = 15  # it can go on for ever; acceptance decides
_WITH_A_DRAFT = 64  # unread tokens that the first pass of a draft takes along


class Reading(Session):
    """How far the draft model has read one sequence. Where that outgrows its context, it skips the start."""

    def __init__(self, owner: "DraftModel") -> None:
        super().__init__(Features(lambda taps: taps), [])
        self._owner = owner
        self._tokens: list[int] = []
        self._marks: Sequence[int] = ()
        self._cache: PrefixCache | None = None
        self._state: SequenceState | None = None
        self._snapshots: dict[int, list[mx.array]] = {}
        self._first = self._done = 0  # it has read these tokens of the sequence
        self._guessed: mx.array | None = None  # drafted tokens that the state has also taken in...
        self._before: Any = None  # ...and its opaque layers from before those

    def begin(self, tokens: list[int], marks: Sequence[int], *, reuse: bool) -> None:
        self._tokens, self._marks, self._cache = tokens, marks, self._owner.cache if reuse else None
        self._open()

    def _open(self) -> None:
        self._first, self._guessed, self._snapshots = self._wanted_first(), None, {}
        if self._cache is None:
            self._state = SequenceState(self._owner.model, ())
        else:
            self._state = self._cache.restore(self._keys(len(self._tokens)))[0]
        self._done = self._first + self._state.length

    def _wanted_first(self) -> int:
        context = self._owner.context
        step, excess = max(context // 2, 1), len(self._tokens) + self._owner.depth - context
        return max(0, -(-excess // step) * step)

    def _keys(self, end: int) -> Keys:
        return np.array(self._tokens[self._first : end], np.int64)

    @property
    def behind(self) -> int:
        first = self._wanted_first()
        return max(0, len(self._tokens) - 1 - (self._done if first == self._first else first))

    def _take_back(self) -> None:
        """Keeps the drafted tokens that came true, if the layers can be cut there."""
        if self._state is None or self._guessed is None:
            return
        if not self._before:
            guessed = cast(list[int], self._guessed.tolist())
            for guess, token in zip(guessed, self._tokens[self._done : -1], strict=False):
                if guess != token:
                    break
                self._done += 1
        self._state.target.roll_back(self._done - self._first, self._before)
        self._guessed = self._before = None

    def settle(self) -> int:
        """Makes the state that of true tokens alone. Gives the length at which it must next pause."""
        self._take_back()
        if self._wanted_first() != self._first or self._done >= len(self._tokens):
            self._open()
        assert self._state is not None
        self._state.target.slide()
        if not (self._cache and self._owner.model.state_size.fixed):
            return len(self._tokens)
        if self._done in self._marks and self._done > self._first:
            self._snapshots[self._state.length] = self._state.target.snapshot()
        return min([len(self._tokens), *(mark for mark in self._marks if mark > self._done)])

    def reading(self, most: int, wanted: int) -> Feed:
        """Its next unread tokens, which it then counts as read."""
        tokens = self._tokens[self._done : self._done + most]
        self._done += len(tokens)
        return self.feed(mx.array(tokens, mx.int32), wanted)

    def feed(self, tokens: mx.array, wanted: int) -> Feed:
        assert self._state is not None
        return Feed(self._state.target, self._owner.known(tokens), self._state.length, wanted)

    def guessing(self) -> None:
        """Before the state takes in drafted tokens."""
        assert self._state is not None
        self._before = self._state.target.checkpoint()

    def guessed(self, tokens: mx.array) -> None:
        self._guessed = tokens

    def rewind(self, length: int) -> None:
        """It holds nothing between `end` and `begin`."""

    def arrays(self) -> list[mx.array]:
        return self._state.target.arrays() if self._state else []

    def end(self) -> None:
        self._take_back()
        if self._cache and self._state and self._state.length:
            mx.eval(self.arrays())
            self._cache.save(self._keys(self._done), self._state, self._snapshots, keep=True)
        self._tokens, self._state, self._snapshots, self._first, self._done = [], None, {}, 0, 0


class DraftModel:
    kind = DRAFT_MODEL.name
    taps: tuple[int, ...] = ()
    token_bytes = 0  # beside the target's state; its own is `model.state_size`

    def __init__(self, name: str, identity: str, model: Target, context: int, vocab_size: int) -> None:
        """`vocab_size` is the target's."""
        self.name, self.identity, self.model, self.context = name, identity, model, context
        self.depth, self.weight_bytes = max(1, min(_DEPTH, context // 4)), model.weight_bytes
        self.cache: PrefixCache | None = None
        self._vocab_size = vocab_size

    def known(self, tokens: mx.array) -> mx.array:
        """The target's table may be longer. Any token stands in for those beyond."""
        size = self.model.vocab_size
        return tokens if self._vocab_size <= size else mx.minimum(tokens, size - 1)

    def _fitted(self, logits: mx.array) -> mx.array:
        if (missing := self._vocab_size - logits.shape[1]) > 0:
            return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf)
        return logits[:, : self._vocab_size] if missing else logits

    def start(self) -> Reading:
        return Reading(self)

    def catch_up(self, session: Session, tokens: list[int], most: int) -> None:
        assert isinstance(session, Reading)
        pause = session.settle()
        if size := min(most, session.behind - max(0, len(tokens) - 1 - pause)):
            self.model.forward([session.reading(size, 0)])

    def steps(self, asking: Sequence[Asking], depth: int) -> list[Steps]:
        sessions = [cast(Reading, one.session) for one in asking]
        for session, (_, tokens, _) in zip(sessions, asking, strict=True):
            while session.settle() < len(tokens) or session.behind > _WITH_A_DRAFT:
                self.catch_up(session, tokens, _WITH_A_DRAFT)

        def advance(step: int, ids: mx.array) -> mx.array:
            feeds = []
            for index, session in enumerate(sessions):
                if step == 1:
                    session.guessing()
                latest = rows_of(ids, index, 1)
                feeds.append(session.feed(latest, 1) if step else session.reading(_WITH_A_DRAFT + 1, 1))
            return self._fitted(cast(mx.array, self.model.forward(feeds).logits))

        made = draw(asking, depth, advance)
        for session, one, own in zip(sessions, asking, made, strict=True):
            if depth > 1:
                session.guessed(join(taken(one, own[:-1])))
        return made

    def propose(self, asking: Sequence[Asking], depth: int) -> list[Proposal]:
        return [proposal_of(self.model.backend, own) for own in self.steps(asking, depth)]


def load_draft_model(
    name: str,
    checkpoint: Checkpoint,
    spec: EngineSpec,
    vocab_size: int,
    backend: Backend,
    progress: Callable[[str], None],
    warn: Callable[[str], None],
) -> DraftModel:
    try:
        if how := difference(ordinary_tokens(checkpoint.path), ordinary_tokens(Path(spec.path))):
            raise LoadError(
                f"its tokenizer is not the model's ({how}). Choose a smaller model of the same family"
            )
    except CheckpointError as error:
        raise LoadError(str(error)) from error
    bits = draft_model_bits(spec.draft_quantize, spec.quantize, checkpoint.bits)
    model = load_target(
        checkpoint.path,
        backend,
        bits=bits,
        kv_bits=spec.kv_bits,
        images=False,
        progress=lambda stage: progress(f"{name}: {stage}"),
        warn=lambda sentence: warn(f"about the draft model {name}: {sentence}"),
    )
    return DraftModel(name, checkpoint_identity(checkpoint.path, bits), model, checkpoint.context, vocab_size)
