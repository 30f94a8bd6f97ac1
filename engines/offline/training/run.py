"""A training run from beginning to end, within its time budget."""

import gc
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from paceline.config.checkpoint import read_checkpoint
from paceline.engines.drafters.loading import build_drafter, open_drafter
from paceline.engines.drafters.source import DrafterSource
from paceline.engines.loop.loading import load_engine
from paceline.engines.messages import Request
from paceline.engines.models.base import LoadError
from paceline.engines.models.identity import checkpoint_identity
from paceline.engines.offline.training import batches
from paceline.engines.offline.training.answers import Writer
from paceline.engines.offline.training.estimate import FREED_BYTES, check_room, estimate
from paceline.engines.offline.training.job import (
    Outcome,
    Prompt,
    Prompts,
    RunJob,
    Score,
    Stopped,
    TrainingError,
    Watcher,
)
from paceline.engines.offline.training.learner import Learner, learning_rate, schedule
from paceline.engines.offline.training.ops import choose_ops
from paceline.engines.offline.training.output import Output, write_drafter
from paceline.engines.offline.training.replay import Replay, per_round
from paceline.engines.offline.training.setup import make_learner, make_student, open_start, sizes_of
from paceline.engines.offline.training.store import FORMAT, Example, Store, open_store
from paceline.engines.offline.training.student import Student

# Shares of the time budget. No answer is begun after the first; one unfinished at the second is dropped.
_ASKING, _ANSWERING, _REPLAYING = 0.4, 0.55, 0.1
_SAVE_EVERY_S = 120


def train(job: RunJob, prompts: Prompts, watcher: Watcher, began: float) -> Outcome:
    """`began` is the `time.monotonic()` from which the budget counts. Raises TrainingError or Stopped."""
    path = Path(job.spec.path)
    output, model = Output(job), read_checkpoint(path)
    student, sizes = make_student(job, model), sizes_of(model)
    identity = checkpoint_identity(path, job.spec.quantize, job.spec.kv_bits)
    try:
        with open_store(job.cache / FORMAT / identity, student.taps, sizes.hidden_size) as store:
            need = estimate(job, prompts, store, student, sizes)
            check_room(job, need)
            watcher.say(need.describe())
            outcome = _Run(job, prompts, store, student, output, watcher, began).run()
            output.finish()
            if not job.keep_features:
                store.drop_features()
            return outcome
    except (LoadError, OSError) as error:
        raise TrainingError(str(error)) from error


def _in_turn(prompts: Prompts) -> list[Prompt]:
    """Every fourth is held out, from each group in turn, so that a time budget leaves some of all."""
    groups: dict[object, list[Prompt]] = {}
    for prompt in prompts.by_key.values():
        groups.setdefault(prompt.group, []).append(prompt)
    trained = iter(groups.pop(None, []))
    held_out = [prompt for turn in itertools.zip_longest(*groups.values()) for prompt in turn if prompt]
    return [*(one for prompt in held_out for one in (prompt, *itertools.islice(trained, 3))), *trained]


class _Run:
    def __init__(
        self,
        job: RunJob,
        prompts: Prompts,
        store: Store,
        student: Student,
        output: Output,
        watcher: Watcher,
        began: float,
    ) -> None:
        self._job, self._prompts, self._store, self._student = job, prompts, store, student
        self._output, self._watcher = output, watcher
        self._budget_s = math.inf if job.minutes is None else 60 * job.minutes
        settings = {
            "--model": store.folder.name,
            "--kind": job.kind,
            "--from": checkpoint_identity(job.start) if job.start else "",
            "--block-size": str(student.sight.block),
            "--layers": str(job.layers),
            "--whole-vocabulary": str(job.whole_vocabulary),
            "--seed": str(job.seed),
        }
        self._standing, self._saved = output.resume(settings)
        self._began = began - self._standing.spent_s

    @property
    def _spent_s(self) -> float:
        return time.monotonic() - self._began

    def _advance(self, stage: str, share: float, detail: str = "") -> None:
        if self._watcher.stopping:
            raise Stopped
        self._watcher.advance(stage, share, detail)

    def _example(self, prompt: Prompt) -> Example | None:
        return self._store.example(prompt.key, self._prompts.tree.tokens(prompt.route), prompt.group)

    def _chosen(self) -> list[Prompt]:
        if self._saved is None:
            return _in_turn(self._prompts)
        standing, known = self._standing, self._prompts.by_key
        keys = standing.groups
        if lost := sum(key not in known for key in keys):
            raise TrainingError(
                f"{self._output.folder} holds an unfinished run, and {lost} of its {len(keys)} "
                "requests are not in this data. Give the same data and sampling to resume it, "
                "or remove the folder to start afresh"
            )
        self._watcher.say(
            f"Resuming after step {standing.steps}, with {standing.spent_s / 60:.1f} minutes spent."
        )
        return [replace(known[key], group=group) for key, group in keys.items()]

    def _answer(self, chosen: Sequence[Prompt]) -> None:
        """Of the target, only the embedding and the head outlive this."""
        say, spec = self._watcher.say, self._job.spec
        engine, ready = load_engine(spec, lambda stage: self._advance("Loading the model", 0, stage), say)
        for fallback in ready.fallbacks:
            say(f"Warning: {fallback}")
        if engine.target.ends is None:
            raise TrainingError(
                f"no drafter can be trained for {spec.model_id}: it gives no hidden states, the inner "
                "values from which a drafter guesses"
            )
        self._ends, self._backend = engine.target.ends, engine.target.backend
        missing, writer = (
            [prompt for prompt in chosen if self._example(prompt) is None],
            Writer(engine, self._store),
        )
        budget_s = self._budget_s if self._saved is None else math.inf

        def requests() -> Iterator[Request]:
            for prompt in missing:
                if self._spent_s < _ASKING * budget_s:
                    yield self._prompts.request(prompt)

        def go_on() -> bool:
            share = max(writer.finished / len(missing), self._spent_s / (_ANSWERING * budget_s))
            self._advance("Writing answers", share, f"{writer.finished} of {len(missing)}")
            return self._spent_s < _ANSWERING * budget_s

        if missing:
            writer.write(requests(), go_on)
            self._advance("Writing answers", 1, f"{writer.finished} of {len(missing)}")
        if writer.finished < len(missing):
            say(
                f"The time budget left {len(missing) - writer.finished} of {len(chosen)} requests unanswered."
            )

    def _examples(self, chosen: Sequence[Prompt]) -> tuple[list[Example], list[Example]]:
        found = [example for prompt in chosen if (example := self._example(prompt))]
        trained = [example for example in found if example.group is None and example.anchors]
        held_out = [example for example in found if example.group is not None and example.anchors]
        if not trained or not held_out:
            advice = "Give more --minutes; the answers so far are kept"
            if len(found) == len(chosen):
                advice = "An answer needs two tokens or more, so give other requests or more --max-tokens"
            raise TrainingError(
                f"there are {len(trained)} answers to train on and {len(held_out)} held out. {advice}"
            )
        return trained, held_out

    def _rounds(
        self, stage: str, source: DrafterSource, examples: Sequence[Example], limit_s: float
    ) -> list[int]:
        drafter = build_drafter(stage, source, self._job.spec, self._ends, self._backend, self._watcher.say)
        end = time.monotonic() + limit_s

        def go_on(done: int) -> bool:
            self._advance(stage, done / len(examples))
            return not done or time.monotonic() < end

        rounds = self._replay.drafter(drafter, examples, go_on)
        self._advance(stage, 1)
        return rounds

    def run(self) -> Outcome:
        job, student, standing, output = self._job, self._student, self._standing, self._output
        self._answer(chosen := self._chosen())
        gc.collect()
        mx.clear_cache()
        mx.set_cache_limit(FREED_BYTES)
        trained, held_out = self._examples(chosen)
        ops = choose_ops(self._backend, job.spec.threads)
        learner, shortlist = make_learner(job, student, self._store, trained, self._ends, ops)
        depth = student.sight.block - 1
        self._replay = Replay(
            self._store, lambda one: self._prompts.by_key[one.key].settings.sampling, self._backend, depth
        )

        if self._saved is not None:
            learner.restore(self._saved)
            self._saved = None
        else:
            if job.start is None:
                write_drafter(output.untrained, student, learner.weights, shortlist)
            first = open_start(job, job.start) if job.start else open_drafter(output.untrained)
            began = time.monotonic()
            rounds = self._rounds("Scoring the start", first, held_out, _REPLAYING * self._budget_s)
            if len(rounds) < len(held_out):
                self._watcher.say(
                    f"The time budget allows scoring {len(rounds)} of {len(held_out)} held-out prompts."
                )
            held_out = held_out[: len(rounds)]
            standing.replay_s, standing.before = (
                time.monotonic() - began,
                [*per_round(held_out, rounds).items()],
            )
            standing.groups = {one.key: one.group for one in (*trained, *held_out)}

        foreign = job.start is not None and shortlist is None
        rate = job.learning_rate or learning_rate(student, published=foreign)
        tokens = sum(len(example.anchors) for example in trained)
        self._learn(learner, trained, rate, job.epochs * tokens)
        write_drafter(output.folder, student, learner.weights, shortlist)
        del learner

        after = per_round(
            held_out, self._rounds("Scoring the result", open_drafter(output.folder), held_out, math.inf)
        )
        lookup = per_round(held_out, self._replay.lookup(trained, held_out))
        scores = [
            Score(group, sum(one.group == group for one in held_out), before, after[group], lookup[group])
            for group, before in standing.before
            if group is not None and group in after
        ]
        return Outcome(depth, len(trained), tokens, standing.steps, standing.anchors / tokens, scores)

    def _learn(self, learner: Learner, examples: Sequence[Example], rate: float, anchors: float) -> None:
        """The schedule ends with the anchors or with the time, whichever runs out first."""
        standing, sight = self._standing, self._student.sight
        first, began_s = standing.progress, self._spent_s
        left_s, saved_s, loss = 0.99 * self._budget_s - standing.replay_s - began_s, began_s, None

        def save() -> None:
            standing.spent_s = self._spent_s
            self._output.save(standing, learner.saved())

        for pieces in itertools.islice(batches.steps(examples, sight, self._job.seed), standing.steps, None):
            timed = first + (1 - first) * (self._spent_s - began_s) / left_s if left_s > 0 else 1.0
            standing.progress = min(1.0, max(standing.anchors / anchors, timed))
            if standing.progress == 1 or self._watcher.stopping:
                break
            batch = batches.gather(self._store, pieces, sight)
            latest = learner.step(batch, rate * schedule(standing.progress), standing.steps + 1)
            standing.steps, standing.anchors = standing.steps + 1, standing.anchors + len(batch.anchors)
            loss = latest if loss is None else 0.9 * loss + 0.1 * latest
            self._watcher.advance("Training", standing.progress, f"step {standing.steps}, loss {loss:.3f}")
            if self._spent_s > saved_s + _SAVE_EVERY_S:
                save()
                saved_s = self._spent_s
        if not standing.steps and not self._watcher.stopping:
            raise TrainingError("no time was left to train. Give more --minutes; the answers so far are kept")
        save()
        self._advance("Training", 1, f"step {standing.steps}" + (f", loss {loss:.3f}" if loss else ""))
