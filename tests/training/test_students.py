"""What is trained is what is served: the training passes against the drafters of the decode loop."""

import json
from dataclasses import replace
from functools import cache

import mlx.core as mx
import numpy as np
import pytest

from paceline.config.checkpoint import read_checkpoint
from paceline.engines.drafters.base import Asking
from paceline.engines.drafters.loading import build_drafter, open_drafter
from paceline.engines.loop.sampling import Sampler
from paceline.engines.messages import EngineSpec, Request, Sampling
from paceline.engines.models.base import Feed
from paceline.engines.offline.training import batches, estimate, loss
from paceline.engines.offline.training.answers import Writer
from paceline.engines.offline.training.job import Prompts, RunJob, TrainingError
from paceline.engines.offline.training.ops import StockOps
from paceline.engines.offline.training.output import write_drafter
from paceline.engines.offline.training.setup import make_learner, make_student, sizes_of
from paceline.engines.offline.training.store import Store
from paceline.engines.offline.training.tree import rows
from tests.engines.harness import Rig, prompt, request
from tests.engines.test_eagle3 import VARIANTS
from tests.support.checkpoints import write_dflash
from tests.support.heads import KEPT, weights_of, write_eagle3

rig = cache(lambda model: Rig(model, off=()))


def job_for(spec, kind, folder, **more):
    sizes = {"memory_bytes": 2**34, "serving_bytes": 0}
    return RunJob(spec=spec, kind=kind, output=folder / "output", cache=folder, **sizes | more)


def answered(engine, folder, taps):
    store, asked = Store(folder, taps, 64), [request(prompt(30) + prompt(4, seed), 14) for seed in (1, 2, 3)]
    Writer(engine, store).write(asked, lambda: True)
    return store, [store.example(one.id, np.array(one.prompt, np.int32), None) for one in asked]


def test_stored_features_are_the_targets_and_can_be_made_again_from_the_answers(tiny, tmp_path):
    engine = rig(tiny.hybrid).engine
    store, examples = answered(engine, tmp_path, [2, 0])
    asked = [Request(id=one.key, prompt=store.tokens(one)[:34].tolist(), max_tokens=14) for one in examples]
    for _ in range(2):
        for one in asked:
            example = store.example(one.id, np.array(one.prompt, np.int32), None)
            feed = Feed(engine.target.new_state(), mx.array(store.tokens(example)[:-1]), 0, 0)
            taps = engine.target.forward([feed], frozenset({0, 2})).taps
            found = store.read(rows(example.route)).astype(mx.float32)
            np.testing.assert_allclose(
                found, mx.concatenate([taps[2], taps[0]], axis=1), rtol=0.01, atol=0.01
            )
        store.drop_features()
        store = Store(tmp_path, [2, 0], 64)
        Writer(engine, store).write(asked, lambda: True)


def served_logits(drafter, backend, store, example, anchor, depth):
    """An MTP head is made to draft the answer's own tokens, as it does in training."""
    tokens, session = store.tokens(example).tolist(), drafter.start()
    session.features.add([store.read(rows(example.route)[:anchor])])
    sampler = Sampler(backend, Sampling(), [])
    sampler.pick = lambda logits, step: mx.array([tokens[anchor + 1 + step]], mx.int32)
    asking = [Asking(session, tokens[: anchor + 1], sampler)]
    if drafter.kind == "dflash":
        return drafter.forward(asking, depth)[1]
    return mx.concatenate([logits for logits, _ in drafter.steps(asking, depth)[0]])


@pytest.mark.parametrize(
    ("target", "kind", "new"),
    [("llama", "dflash", new) for new in (True, False)]
    + [("llama", "mtp", True), ("qwen3", "mtp", False), ("hybrid", "mtp", False)]
    + [("moe", "mtp", new) for new in (True, False)]
    + [("llama", "eagle3", True)],
)
def test_the_training_pass_gives_the_logits_of_the_saved_drafter(tiny, tmp_path, target, kind, new):
    model = getattr(tiny, target)
    engine, start = rig(model).engine, None if new else getattr(tiny, kind)(model)
    job, ends = (
        job_for(engine.spec, kind, tmp_path, start=start, whole_vocabulary=kind == "eagle3"),
        engine.target.ends,
    )
    student = make_student(job, read_checkpoint(model))
    store, examples = answered(engine, tmp_path, student.taps)
    learner, _ = make_learner(job, student, store, examples, ends, StockOps())
    pieces = [batches.Piece(example, np.array([34, 39], np.int32)) for example in examples]
    batch = batches.gather(store, pieces, student.sight)
    assert learner.step(batch, 1e-3, 1) > learner.step(batch, 1e-3, 2)

    write_drafter(job.output, student, learner.weights, None)
    drafter = build_drafter("", open_drafter(job.output), engine.spec, ends, engine.target.backend, print)
    trained = iter(student.hidden(learner.weights, batch))
    errors = []
    for example, anchors in pieces:
        for anchor in anchors.tolist():
            wanted = served_logits(
                drafter, engine.target.backend, store, example, anchor, student.sight.block - 1
            )
            errors += (mx.linalg.norm(ends.head(next(trained)) - wanted, axis=1) / wanted.std()).tolist()
    # Rounding the weights can tip a router's choice in the odd row.
    assert np.quantile(errors, 0.9) / ends.vocab_size**0.5 < 0.04


@pytest.mark.parametrize("variant", ["plain", "3.1"])
def test_a_published_eagle3_head_begins_as_it_came_and_keeps_its_own_head(tiny, tmp_path, variant):
    engine, start = rig(tiny.llama).engine, write_eagle3(tmp_path / "published", **VARIANTS[variant])
    job, ends = job_for(engine.spec, "eagle3", tmp_path, start=start), engine.target.ends
    student = make_student(job, read_checkpoint(tiny.llama))
    store, (example, *_) = answered(engine, tmp_path, student.taps)
    learner, shortlist = make_learner(job, student, store, [example], ends, StockOps())
    batch = batches.gather(store, [batches.Piece(example, np.array([36], np.int32))], student.sight)
    write_drafter(job.output, student, learner.weights, shortlist)
    trained = student.hidden(learner.weights, batch)[0] @ weights_of(start)["lm_head.weight"].T
    for folder in (start, job.output):
        drafter = build_drafter("", open_drafter(folder), engine.spec, ends, engine.target.backend, print)
        served = np.array(served_logits(drafter, engine.target.backend, store, example, 36, 3))
        np.testing.assert_allclose(served[:, KEPT], trained, atol=0.1 * float(trained.std()))
    batch = batches.gather(store, next(batches.steps([example], student.sight, 0)), student.sight)
    assert not np.isin(batch.tokens, KEPT).all()
    assert learner.step(batch, 1e-3, 1) > learner.step(batch, 1e-3, 2)


def test_the_chunked_loss_has_the_gradient_of_the_plain_one(tiny, tmp_path, monkeypatch):
    engine = rig(tiny.llama).engine
    start = write_dflash(tmp_path / "capped", tiny.llama, output_multiplier=0.7, final_logit_softcapping=5.0)
    student = make_student(job_for(engine.spec, "dflash", tmp_path, start=start), read_checkpoint(tiny.llama))
    store, examples = answered(engine, tmp_path, student.taps)
    batch = batches.gather(store, next(batches.steps(examples, student.sight, 0)), student.sight)
    tokens = np.arange(engine.target.vocab_size, dtype=np.int32)
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 50 * len(tokens))
    head = loss.head_rows(engine.target.ends, tokens)
    np.testing.assert_array_equal(
        head, mx.load(str(tiny.llama / "model.safetensors"))["lm_head.weight"].astype(mx.float32)
    )

    def plain(hidden):
        logits = mx.tanh(hidden @ head.T * 0.7 / 5) * 5
        right = mx.take_along_axis(logits, mx.array(batch.tokens[:, 1:, None].copy()), axis=2)[..., 0]
        weights = mx.array(batch.valid[:, 1:] * np.exp(-np.arange(7) / 4))
        return mx.sum((mx.logsumexp(logits, axis=2) - right) * weights) / weights.sum()

    hidden = mx.array(np.random.default_rng(0).standard_normal((len(batch.anchors), 7, 64), np.float32))
    (_, value), gradient = mx.value_and_grad(loss.Loss(StockOps(), student, tokens, head))(hidden, batch)
    wanted, wanted_gradient = mx.value_and_grad(plain)(hidden)
    assert float(value) == pytest.approx(float(wanted), rel=1e-4)
    np.testing.assert_allclose(gradient, wanted_gradient, atol=1e-6)


@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_a_new_drafter_for_the_35b_fits_a_32_gb_machine(shared, tiny, tmp_path, kind):
    config = json.loads((shared / "checkpoints/mlx-community_Qwen3.6-35B-A3B-4bit.config.json").read_text())
    model = replace(read_checkpoint(tiny.moe), config=config)
    job = job_for(EngineSpec(model_id="", path="", max_context=32768), kind, tmp_path)
    student, prompts, system = make_student(job, model), Prompts(), prompt(6000)
    for index in range(200):
        prompts.add(request([*system, index], 100), None)
    need = estimate.estimate(job, prompts, Store(tmp_path, student.taps, 2048), student, sizes_of(model))
    assert need.rows == 6000 + 200 * 101
    assert need.training < 14 * 2**30
    with pytest.raises(TrainingError, match=r"to train\..*the memory budget is 4"):
        estimate.check_room(replace(job, memory_bytes=2**32), need)
