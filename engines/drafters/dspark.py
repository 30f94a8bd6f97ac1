"""DSpark: DFlash, with each position's logits corrected by the token that was drafted before it."""

from collections.abc import Sequence

import mlx.core as mx
from mlx import nn

from paceline.engines.backends.protocol import Backend, Module
from paceline.engines.drafters.base import Asking, Proposal
from paceline.engines.drafters.chain import Steps, draw, proposal_of
from paceline.engines.drafters.dflash import DFlash, config_for, open_block
from paceline.engines.drafters.dflash_config import DFlashConfig
from paceline.engines.drafters.shape import flattened, group, linear
from paceline.engines.drafters.source import DrafterSource, fill
from paceline.engines.messages import EngineSpec
from paceline.engines.models.base import Ends, tensors


class _Markov:
    """A low-rank table of bigrams. Two variants also read the position's hidden state."""

    def __init__(self, module: Module, backend: Backend) -> None:
        self.rows, self.output = module.markov_w1, backend.linear(module.markov_w2)
        self._gate, self._joint = (
            backend.linear(module[name]) if name in module else None for name in ("gate_proj", "joint_proj")
        )
        mx.eval(table := list(tensors(self.rows.parameters()).values()))
        self.weight_bytes = backend.settle(self.output, self._gate, self._joint) + sum(
            one.nbytes for one in table
        )

    def step(self, before: mx.array, hidden: mx.array, state: mx.array) -> tuple[mx.array, mx.array]:
        """From the table's rows for the tokens before: what the logits gain, and the next state."""
        if self._gate is not None:
            before = before * mx.sigmoid(self._gate(mx.concatenate([hidden, before], axis=1)))
        elif self._joint is not None:
            gate, new, out = mx.split(self._joint(mx.concatenate([state, before, hidden], axis=1)), 3, axis=1)
            state, before = mx.sigmoid(gate) * state + mx.sigmoid(-gate) * mx.tanh(new), mx.tanh(out)
        return self.output(before), state


class DSpark(DFlash):
    kind = "dspark"

    def __init__(
        self, name: str, identity: str, module: Module, config: DFlashConfig, ends: Ends, backend: Backend
    ) -> None:
        super().__init__(name, identity, module, config, ends, backend)
        self._markov = _Markov(module.markov_head, backend) if "markov_head" in module else None
        self.weight_bytes += self._markov.weight_bytes if self._markov else 0
        self._judge = module.get("confidence_head")  # predicts whether each token will be accepted
        mx.eval(self._judge.parameters() if self._judge else ())

    def steps(self, asking: Sequence[Asking], depth: int) -> tuple[list[Steps], list[mx.array]]:
        """And at each depth, what the confidence head may read: [sequences, hidden and rank]."""
        hidden, logits = (x.reshape(len(asking), depth, -1) for x in self._block(asking, depth))
        markov, read, state = self._markov, list[mx.array](), mx.array(0)

        def advance(step: int, ids: mx.array) -> mx.array:
            nonlocal state
            if markov is None:
                read.append(hidden[:, step])
                return self._ends.widen(logits[:, step])
            before = markov.rows(ids).astype(hidden.dtype)
            read.append(mx.concatenate([hidden[:, step], before], axis=1))
            gain, state = markov.step(before, hidden[:, step], state if step else mx.zeros_like(before))
            return self._ends.widen(logits[:, step] + gain)

        return draw(asking, depth, advance), read

    def propose(self, asking: Sequence[Asking], depth: int) -> list[Proposal]:
        made, read = self.steps(asking, depth)
        proposals = [proposal_of(self._backend, own) for own in made]
        if self._judge is None:
            return proposals
        project = self._judge.proj
        width = project.scales.size * project.group_size if "scales" in project else project.weight.size
        chances = mx.sigmoid(project(mx.stack(read, axis=1)[..., :width])[..., 0].astype(mx.float32))
        return [Proposal(one.tokens, chances[index]) for index, one in enumerate(proposals)]


def open_module(source: DrafterSource, ends: Ends) -> Module:
    module, weights = open_block(source, ends)
    hidden, rank = ends.hidden_size, DFlashConfig.parse(source.config, ends.layer_count).markov_rank
    if rank:
        covered = len(module.lm_head.weight) if "lm_head" in module else ends.vocab_size
        module.markov_head = group(
            markov_w1=nn.Embedding(ends.vocab_size, rank), markov_w2=linear(rank, covered)
        )
        for name, inputs, outputs in (("gate_proj", rank, rank), ("joint_proj", 2 * rank, 3 * rank)):
            if f"markov_head.{name}.weight" in weights:
                module.markov_head[name] = nn.Linear(hidden + inputs, outputs)
    if "confidence_head.proj.weight" in weights:
        both = flattened(source.config, "dflash_config").get("confidence_head_with_markov", True)
        biased = "confidence_head.proj.bias" in weights
        both &= weights["confidence_head.proj.weight"].shape[-1] != hidden  # no GGUF key says
        module.confidence_head = group(proj=nn.Linear(hidden + rank * both, 1, biased))
    fill(module, weights, source.config)
    return module


def build(
    name: str,
    identity: str,
    module: Module,
    source: DrafterSource,
    spec: EngineSpec,
    ends: Ends,
    backend: Backend,
) -> DSpark:
    return DSpark(name, identity, module, config_for(source, spec, ends), ends, backend)
