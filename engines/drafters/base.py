"""What the decode loop needs from a drafter with weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx

from paceline.engines.backends.protocol import Backend, KeyValues
from paceline.engines.drafters.features import Features
from paceline.engines.loop.sampling import Sampler
from paceline.engines.models.base import Ends
from paceline.engines.models.state import ModelState

_RIVALS = 10  # a confidence is a probability among this many best tokens, as in llama.cpp


@dataclass
class LayerCache:
    """A drafter layer's keys and values for the tokens from `start` to `end`."""

    entries: KeyValues
    window: int | None = None
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + self.entries.length

    def cut(self, end: int) -> None:
        if end < self.end:
            self.start = min(self.start, end)
            self.entries.length = end - self.start


@dataclass
class Session:
    """One sequence's state in a drafter. Only the features must be kept."""

    features: Features
    layers: list[LayerCache]
    target: ModelState | None = None  # of the same sequence, for a drafter that attends to its keys
    shift: int = 0  # a new token's position in the target, minus its index
    # The next tokens, if lookup is sure of them. A stepwise drafter goes on from those.
    lead: Sequence[int] = ()
    stepwise: bool = False  # it has drafted so

    @property
    def behind(self) -> int:
        """The tokens to take in before the next draft."""
        length = self.features.length
        return max((min(length - layer.end, layer.window or length) for layer in self.layers), default=0)

    def begin(self, tokens: list[int], marks: Sequence[int], *, reuse: bool) -> None:
        """After the first token. `tokens` grows with the answer; a later prompt may resume at `marks`."""

    def end(self) -> None:
        """When the sequence gives up its state."""

    def rewind(self, length: int) -> None:
        self.features.rewind(length)
        for layer in self.layers:
            layer.cut(max(length - 1, 0))  # MTP's last entry depends on the token after it

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.entries.arrays()]


class Asking(NamedTuple):
    session: Session
    tokens: list[int]  # one more than the session has features for
    sampler: Sampler


class Proposal(NamedTuple):
    tokens: mx.array  # [depth] int32
    confidence: mx.array  # [depth]; computed only if it is read


class Drafter(Protocol):
    kind: str
    name: str  # for messages
    identity: str  # of its weights, for the prefix cache
    taps: tuple[int, ...]  # the target's hidden states that it reads; with none, it needs only tokens
    depth: int  # the longest draft
    weight_bytes: int
    token_bytes: int  # of session, for each token

    def start(self) -> Session: ...

    def catch_up(self, session: Session, tokens: list[int], most: int) -> None:
        """Takes in some of the tokens that the session is behind by. `propose` does the rest."""

    def propose(self, asking: Sequence[Asking], depth: int) -> list[Proposal]:
        """Samples with the target's own noise, so that the two agree at any temperature."""


def working_dtype(ends: Ends, weights: mx.Dtype) -> mx.Dtype:
    """A bf16 drafter stays in bf16 beside an fp16 target: its activations can overflow fp16."""
    return mx.float32 if ends.embed(mx.array([0])).dtype == mx.float32 else weights


def confidence(backend: Backend, logits: mx.array, tokens: mx.array) -> mx.array:
    rivals = mx.logsumexp(backend.top(logits, min(_RIVALS, logits.shape[1]))[1], axis=1)
    return mx.exp(mx.take_along_axis(logits, tokens[:, None], axis=1)[:, 0] - rivals)
