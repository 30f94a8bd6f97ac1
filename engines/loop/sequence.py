"""One request inside the worker."""

from typing import Literal

import mlx.core as mx
import numpy as np

from paceline.engines.drafters.lookup import Lookup
from paceline.engines.governor import RequestStats
from paceline.engines.loop.arrival import Images
from paceline.engines.loop.errors import RequestError
from paceline.engines.loop.grammar import Constraint
from paceline.engines.loop.model import LoadedModel
from paceline.engines.loop.prompt import Keys, Prompt
from paceline.engines.loop.sampling import Sampler
from paceline.engines.loop.state import SequenceState
from paceline.engines.messages import Request, Started


def _check(request: Request, vocab_size: int) -> None:
    if not request.prompt:
        raise RequestError("The prompt is empty.")
    for name, tokens in (("prompt", request.prompt), ("logit_bias", request.sampling.logit_bias)):
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            bad = next(token for token in tokens if not 0 <= token < vocab_size)
            raise RequestError(f"{name} holds token {bad}, but this model's are 0 to {vocab_size - 1}.")


class Sequence:
    """While it decodes, its state covers every token but the last."""

    def __init__(self, request: Request, engine: LoadedModel, images: Images = ()) -> None:
        target = engine.target
        _check(request, target.vocab_size)
        self.id, self.request = request.id, request
        self.prompt = Prompt(request, target, images)
        self.tokens = list(self.prompt.tokens)
        size, room = len(self.tokens), engine.spec.max_context
        if (whole := size + self.prompt.skipped) >= room:
            message = f"The prompt has {whole} tokens, but the model's context holds {room} with the answer."
            raise RequestError(message, "context")
        self.limit = min(size + request.max_tokens, room - self.prompt.skipped)
        self.sampler = Sampler(
            target.backend, request.sampling, request.prompt if self.prompt.skipped else self.tokens
        )
        self.constraint = Constraint(request, engine.path, target.vocab_size)
        self.row = RequestStats()
        self.lookup: Lookup | None = None
        self.state: SequenceState | None = None
        self.cached = 0  # tokens that the state came with
        # The first row whose logits are still needed to score the prompt. An answer begins only after that.
        self.unscored = 0 if request.score_prompt and not request.generated else size - 1
        self.started = False
        self.decoding = False
        self.outcome: Literal["stop", "length"] | RequestError | None = None
        self.marks: list[int] = []  # lengths at which a later prompt is likely to resume
        self.snapshots: dict[int, list[mx.array]] = {}  # of opaque layers, not yet in the prefix cache
        self.commit(request.generated)

    def start_event(self) -> Started:
        prompt, sparse, size = self.prompt, self.request.sparse, len(self.prompt.tokens)
        return Started(
            id=self.id,
            prompt_tokens=size + prompt.skipped,
            cached_tokens=min(self.cached, size),
            kept=prompt.kept,
            choosing_s=sparse.choosing_s if sparse else 0.0,
        )

    @property
    def remaining(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.prompt.tokens) :]

    @property
    def keys(self) -> Keys:
        return np.concatenate([self.prompt.keys, np.array(self.answer, np.int64)])

    @property
    def scoring(self) -> bool:
        return self.unscored < len(self.prompt.tokens) - 1

    @property
    def reusable_keys(self) -> Keys:
        """The prefix cache may stand in for all of these but the last. It holds no logits to score with."""
        return self.keys[: self.unscored + 1] if self.scoring else self.keys

    @property
    def kind(self) -> str:
        phase = "thinking" if self.constraint.thinking else "tools" if self.request.has_tools else "prose"
        return f"sampled {phase}" if self.request.sampling.temperature else phase

    def allows(self, draft: list[int]) -> int:
        """How much of a draft is worth verifying. The model gives the answer's last token by itself."""
        stops = self.request.stop_tokens
        end = next((index for index, token in enumerate(draft) if token in stops), len(draft))
        return min(end, self.remaining - 1, self.constraint.allows(draft))

    def commit(self, tokens: list[int]) -> list[int]:
        """Appends the tokens as far as the answer goes on, and returns those."""
        tokens = tokens[: self.remaining]
        for index, token in enumerate(tokens):
            if token in self.request.stop_tokens:
                tokens, self.outcome = tokens[: index + 1], "stop"
                break
        try:
            tokens = self.constraint.commit(tokens)
        except RequestError as error:
            self.outcome = error
            return []
        self.tokens += tokens
        self.sampler.commit(tokens)
        if self.lookup is not None:
            self.lookup.extend(tokens)
        if self.outcome is None:
            self.outcome = "stop" if self.constraint.complete else None if self.remaining else "length"
        return tokens
