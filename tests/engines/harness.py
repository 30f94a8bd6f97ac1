"""Drives a real engine and its scheduler inside the test process."""

import itertools
from dataclasses import dataclass, field

from paceline.config.features import Feature
from paceline.engines.loading import load_engine
from paceline.engines.messages import (
    DrafterSpec,
    EngineSpec,
    Failed,
    Finished,
    Notice,
    Request,
    Started,
    Tokens,
)
from paceline.engines.scheduler import Scheduler

_names = itertools.count()


def prompt(size, seed=0):
    return [(seed * 131 + index * index * 7 + index * 13 + index // 5) % 479 for index in range(size)]


def request(tokens=None, max_tokens=24, **more):
    return Request(id=f"r{next(_names)}", prompt=tokens or prompt(20), max_tokens=max_tokens, **more)


@dataclass
class Answer:
    rounds: list = field(default_factory=list)
    started: Started | None = None
    end: Finished | Failed | None = None

    @property
    def tokens(self):
        return [token for one in self.rounds for token in one.tokens]

    @property
    def logprobs(self):
        return [logprob for one in self.rounds for logprob in one.logprobs or ()]

    @property
    def cached(self):
        return self.started.cached_tokens

    def drafted(self, source=None):
        return sum(one.drafted for one in self.rounds if source in (None, one.drafter))

    def accepted(self, source=None):
        return sum(one.accepted for one in self.rounds if source in (None, one.drafter))


class Rig:
    def __init__(self, model, *drafters, off=("lookup", "prefix-cache"), **settings):
        spec = EngineSpec(
            model_id=model.name,
            path=str(model),
            drafters=tuple(DrafterSpec(name=path.name, path=str(path)) for path in drafters),
            disabled=frozenset(map(Feature, off)),
            **{"max_context": 8192} | settings,
        )
        self.notices, self.answers, self.events = [], {}, []
        self.engine, self.ready = load_engine(spec, lambda stage: None, self.notices.append)
        self.restart()

    def restart(self):
        """A new scheduler, which takes up changes made to the engine."""
        self.scheduler = Scheduler(self.engine, self._receive)

    def _receive(self, events):
        self.events += events
        for event in events:
            match event:
                case Started():
                    self.answers[event.id].started = event
                case Tokens():
                    assert self.answers[event.id].end is None
                    self.answers[event.id].rounds.append(event)
                case Finished() | Failed():
                    assert self.answers[event.id].end is None
                    self.answers[event.id].end = event
                case Notice():
                    self.notices.append(event.message)

    def submit(self, one):
        answer = self.answers[one.id] = Answer()
        self.scheduler.submit(one)
        return answer

    def until(self, done):
        while not done():
            assert self.scheduler.busy
            self.scheduler.step()

    def finish(self):
        self.until(lambda: not self.scheduler.busy)

    def run(self, one):
        answer = self.submit(one)
        self.finish()
        return answer
