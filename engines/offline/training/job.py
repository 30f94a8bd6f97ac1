"""What a training run is given, and what it reports. This module imports no MLX."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from paceline.config.drafters import Training, kind_named
from paceline.config.settings import ConfigError
from paceline.engines.messages import EngineSpec, Request
from paceline.engines.offline.training.tree import Route, Tree

_DECIDING = ("prompt", "max_tokens", "sampling", "stop_tokens", "grammar", "thinking")


class TrainingError(ConfigError):
    pass


class Group(NamedTuple):
    """Held-out prompts that are reported together."""

    source: str
    thinking: bool


@dataclass(frozen=True, slots=True)
class Prompt:
    key: str  # of all that decides the answer
    route: Route
    settings: Request  # without its tokens
    group: Group | None  # None for one that is trained on


class Prompts:
    """Rendered requests. Tokens that they begin with in common are held once."""

    def __init__(self) -> None:
        self.tree = Tree()
        self.by_key: dict[str, Prompt] = {}

    def add(self, request: Request, group: Group | None) -> None:
        """A request that was added before stays as it is, so add the held-out ones first."""
        deciding = [getattr(request, name) for name in _DECIDING]
        key = hashlib.blake2b(msgspec.msgpack.encode(deciding), digest_size=16).hexdigest()
        if key not in self.by_key:
            grammar = request.grammar and sys.intern(request.grammar)
            settings = msgspec.structs.replace(
                request, id=key, prompt=[], grammar=grammar, priority=0, reuse=True
            )
            route = self.tree.add(np.array(request.prompt, np.int32))
            self.by_key[key] = Prompt(key, route, settings, group)

    def request(self, prompt: Prompt) -> Request:
        return msgspec.structs.replace(prompt.settings, prompt=self.tree.tokens(prompt.route).tolist())


@dataclass(frozen=True, kw_only=True)
class Job:
    """What is trained, and how."""

    spec: EngineSpec  # the target, as it is served
    kind: str
    start: Path | None = None  # the drafter to begin from
    block_size: int | None = None
    layers: int | None = None
    whole_vocabulary: bool = False
    most_tokens: int | None = None  # of the vocabulary, that the loss covers
    seed: int = 0

    @property
    def training(self) -> Training:
        if (training := kind_named(self.kind).training) is None:
            raise TrainingError(f"{kind_named(self.kind).one} cannot be trained")
        return training


@dataclass(frozen=True, kw_only=True)
class RunJob(Job):
    """All of `paceline train`."""

    output: Path
    cache: Path  # for the answers and features of all models
    memory_bytes: int  # that it may take
    serving_bytes: int  # that the target needs to answer
    minutes: float | None = None
    epochs: float = 6
    learning_rate: float | None = None
    keep_features: bool = False


@dataclass
class Score:
    """Tokens per round on one group."""

    group: Group
    prompts: int
    before: float
    after: float
    lookup: float


@dataclass
class Outcome:
    depth: int  # tokens drafted in a round
    answers: int  # trained on
    tokens: int
    steps: int
    epochs: float
    scores: list[Score]


class Stopped(Exception):
    """The user asked for it. What was done is saved."""


class Watcher(Protocol):
    stopping: bool

    def say(self, message: str) -> None: ...

    def advance(self, stage: str, share: float, detail: str = "") -> None:
        """`share` runs from 0 to 1 in each stage."""
