"""The tokens that a drafter of ours was trained on, with the target's head rows for them.

It drafts from those alone, which spares reading the whole head. The file lies in a folder of its own, where
other programs that load the drafter do not look.
"""

from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx import nn

from paceline.engines.backends.protocol import Backend
from paceline.engines.drafters.own_ends import widening
from paceline.engines.drafters.source import read_weights
from paceline.engines.models.base import Ends, LoadError

_FILE = "shortlist/v1.safetensors"


class Shortlist(NamedTuple):
    tokens: mx.array  # [S] int32
    rows: mx.array  # [S, H]

    def save(self, drafter: Path) -> None:
        (drafter / _FILE).parent.mkdir(exist_ok=True)
        mx.save_safetensors(
            str(drafter / _FILE), {"tokens": self.tokens, "rows": self.rows.astype(mx.bfloat16)}
        )

    def narrow(self, ends: Ends, backend: Backend) -> Ends:
        """With a head that rules out every other token."""
        module = nn.Linear(ends.hidden_size, self.tokens.size, bias=False)
        module.weight = self.rows
        project, widen = backend.linear(module), widening(self.tokens, ends.vocab_size)
        backend.settle(project)
        return ends._replace(head=lambda x: widen(project(x).astype(mx.float32)))


def read_shortlist(drafter: Path, ends: Ends) -> Shortlist | None:
    if not (drafter / _FILE).is_file():
        return None
    found = read_weights([drafter / _FILE])
    tokens, rows = found.get("tokens"), found.get("rows")
    if (
        tokens is None
        or rows is None
        or tokens.dtype != mx.int32
        or not tokens.size
        or rows.shape != (*tokens.shape, ends.hidden_size)
        or not mx.all((tokens >= 0) & (tokens < ends.vocab_size)).item()
    ):
        raise LoadError(f"its {_FILE} does not fit the model, so it was trained for another one")
    return Shortlist(tokens, rows)
