"""The worker's keeper and the lessons, in this process."""

import json
import os
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from paceline.engines.learning import lesson
from paceline.engines.learning.answers import read_answers
from paceline.engines.learning.examples import KeptExamples
from paceline.engines.messages import Learn, LearningSpec, Sampling
from paceline.engines.models.base import Feed
from paceline.engines.models.loading import load_ends
from paceline.engines.offline.training import learner as learner_module
from paceline.engines.offline.training.tree import rows
from tests.engines.harness import Rig, prompt, request
from tests.support import architectures
from tests.support.small_gguf import write_gguf

HOUSE = 'start: ("kitchen lamp" | "garage door") " is " ("on" | "off") " now, and all is well"'
SYSTEM = prompt(300)


def learner(model, folder, *drafters, off=("lookup",), kept_bytes=2**30, memory=2**33, **settings):
    learning = LearningSpec(folder=str(folder / "learnt/name"), kept_bytes=kept_bytes, memory_bytes=memory)
    return Rig(model, *drafters, off=off, learning=learning, **settings)


def command(index, grammar=HOUSE, **more):
    sampling = Sampling(temperature=index % 2, seed=index)
    tokens = [*SYSTEM, 50 + index, *prompt(9, index)]
    return request(tokens, 40, grammar=grammar, sampling=sampling, marks=(len(SYSTEM),), **more)


def answer_some(rig, indices=range(48), grammar=HOUSE):
    answers = [rig.submit(command(index, grammar)) for index in indices]
    rig.finish()
    rig.engine.keeper.wait()
    return [answer.tokens for answer in answers]


def teach(rig):
    keeper = rig.engine.keeper
    assert keeper.status().due
    assert lesson.take_lesson(Learn(rig.engine.spec, keeper.status().course), lambda stage: None) is None
    assert keeper.review(rig.engine, lambda: False)
    return keeper.status()


def close(rig):
    rig.engine.keeper._lock.close()


@pytest.fixture(scope="module")
def taught(steady, tmp_path_factory):
    """A home folder after one lesson."""
    rig = learner(steady.llama, folder := tmp_path_factory.mktemp("taught"))
    answer_some(rig)
    teach(rig)
    close(rig)
    return folder


@pytest.fixture
def home(taught, tmp_path):
    return shutil.copytree(taught, tmp_path / "home")


@pytest.mark.parametrize("start", ["nothing", "dflash", "mtp", "eagle3"])
def test_a_new_drafter_serves_with_the_same_answers_and_the_same_cache(steady, tmp_path, monkeypatch, start):
    monkeypatch.setattr(learner_module, "_FINE_TUNING", 5)  # these begin with random weights
    model = steady.hybrid if start in ("nothing", "mtp") else steady.llama
    drafters = [getattr(steady, start)(model)] if start in ("dflash", "mtp") else []
    off = ("lookup", "dflash") if start == "eagle3" else ("lookup",)
    rig = learner(model, tmp_path, *drafters, off=off, draft_tokens=3)
    kind, before = "dflash" if start == "nothing" else start, answer_some(rig)
    untrained = rig.run(command(200))
    status = teach(rig)
    assert (status.course.kind, status.course.start) == (kind, str(drafters[0]) if drafters else None)
    assert status.lessons[0].adopted and status.lessons[0].candidate > 1.2 * status.lessons[0].before
    for index in (200, 1):  # from a finished request's state, and from blocks
        again = rig.run(command(index))
        assert again.tokens == (untrained.tokens if index == 200 else before[index])
        assert again.cached >= len(SYSTEM)
    assert rig.ready.fallbacks == () and rig.notices == []


def test_what_is_kept_is_the_models_own_hidden_states_even_after_a_cache_hit(steady, home):
    rig = learner(steady.llama, home)
    course, target = rig.engine.keeper.status().course, rig.engine.target
    answer = read_answers(Path(course.folder).parent)[-1]
    assert answer.first == 32
    tokens = [*SYSTEM[:32], *answer.tokens[:-1].tolist()]
    taps = target.forward([Feed(target.new_state(), mx.array(tokens), 0, 1)], frozenset(course.taps)).taps
    expected = np.array(mx.concatenate([taps[tap] for tap in course.taps], axis=1).astype(mx.float32))[32:]
    kept = KeptExamples(Path(course.folder).parent, expected.shape[1])
    found = np.array(kept.read(rows(kept.of([answer])[0].route)[32:]).astype(mx.float32))
    assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()


def test_a_drafter_that_is_no_better_stays_out_and_learning_rests(steady, home, monkeypatch):
    rig = learner(steady.llama, home)
    first = rig.engine.keeper.status().drafter
    monkeypatch.setattr(lesson, "learning_rate", lambda student, published: 1e-12)
    assert teach(rig).drafter == first
    status = teach(rig)
    assert (status.drafter, status.due) == (first, False)
    assert [one.adopted for one in status.lessons] == [True, False, False]


def test_new_traffic_is_mixed_with_old_and_the_drafter_before_is_kept(steady, home):
    rig = learner(steady.llama, home)
    old, before = rig.engine.keeper.status(), rig.engine.drafters[0].serving
    answer_some(rig, range(100, 140), 'start: "Quick brown foxes jump over " ("a" | "the") " lazy dog"')
    assert lesson.take_lesson(Learn(rig.engine.spec, old.course), lambda stage: None) is None
    assert not rig.engine.keeper.review(rig.engine, wanted=lambda: True)
    assert rig.engine.drafters[0].serving is before
    assert rig.engine.keeper.review(rig.engine, wanted=lambda: False)
    new = rig.engine.keeper.status()
    assert new.drafter != old.drafter and new.lessons[-1].answers > 55
    close(rig)

    Path(new.drafter, "model.safetensors").write_bytes(b"damaged")
    rig = learner(steady.llama, home)
    assert rig.engine.keeper.status().drafter == old.drafter
    assert "so the one before it serves" in rig.ready.fallbacks[0]


def test_lookup_remembers_across_a_restart(steady, tmp_path):
    rig = learner(steady.llama, tmp_path, off=(), draft_tokens=7)
    first = rig.run(request())
    rig.engine.keeper.wait()
    close(rig)
    again = learner(steady.llama, tmp_path, off=(), draft_tokens=7).run(request())
    assert again.tokens == first.tokens
    assert first.accepted("lookup") < 10 < again.accepted("lookup")


def test_it_belongs_to_the_weights_wherever_they_lie(steady, home, tmp_path):
    copy = shutil.copytree(steady.llama, tmp_path / "copy")
    os.utime(copy / "model.safetensors", (0, 0))
    rig = learner(copy, home)
    assert rig.ready.engine == "dflash"
    second = learner(copy, home)
    assert second.ready.engine == "dflash" and "another server is learning" in second.ready.fallbacks[0]
    close(rig)
    assert learner(copy, home, quantize=8).ready.engine == "plain"

    weights = mx.load(str(steady.llama / "model.safetensors"))
    weights["model.layers.1.self_attn.q_proj.weight"] *= 2
    mx.save_safetensors(str(copy / "model.safetensors"), weights, {"format": "mlx"})
    tuned = learner(copy, home)
    assert (tuned.ready.engine, tuned.engine.keeper.status().answers) == ("plain", 0)


def test_a_record_from_a_later_release_is_left_alone(steady, home):
    [file] = home.rglob("lessons.json")
    file.write_text(later := json.dumps(json.loads(file.read_text()) | {"version": 2}))
    rig = learner(steady.llama, home)
    assert "a later release wrote" in rig.ready.fallbacks[0]
    assert answer_some(rig, [300]) and file.read_text() == later


def test_what_was_learnt_serves_without_its_record_or_memory_to_train(steady, home):
    next(home.rglob("lessons.json")).write_text("")
    rig = learner(steady.llama, home, memory=0)
    assert (rig.ready.engine, rig.engine.keeper.status().due) == ("dflash", False)
    assert "trained no further" in rig.ready.fallbacks[0] and "was damaged" in rig.notices[0]


def test_it_says_when_another_start_sets_aside_what_was_learnt(steady, home):
    assert (
        "drafter-1 was trained from another start"
        in learner(steady.llama, home, steady.dflash(steady.llama)).ready.fallbacks[0]
    )


@pytest.mark.parametrize("lost", ["answers", "blocks"])
def test_it_recovers_when_its_files_are_deleted(steady, home, lost):
    rig = learner(steady.llama, home)
    keeper = rig.engine.keeper
    shutil.rmtree(next(home.rglob(lost)))
    lesson.take_lesson(Learn(rig.engine.spec, keeper.status().course), lambda stage: None)
    keeper.review(rig.engine, lambda: False)
    keeper.wait()
    assert (keeper.status().answers, keeper.status().due) == (0, False)
    answer_some(rig, [1, 2])
    assert len(read_answers(Path(keeper.status().folder))) == 2


def test_it_says_when_the_cap_is_too_small_for_a_lesson(steady, tmp_path):
    rig = learner(steady.llama, tmp_path, kept_bytes=300_000)
    answer_some(rig, range(20))
    assert "learn_bytes holds too few answers" in rig.notices[0]


def test_a_drafter_that_cannot_be_trained_serves_beside_a_new_one(steady, tmp_path):
    rig = learner(steady.llama, tmp_path, steady.qwen3)
    assert (rig.ready.engine, rig.engine.keeper.status().course.kind) == ("draft-model", "dflash")
    assert len(rig.run(request()).tokens) == 24


@pytest.mark.parametrize("name", ["gemma4_text", "gpt_oss", "mamba", "gpt2", "gguf"])
def test_any_family_learns(tmp_path, name):
    if name == "gguf":
        write_gguf(model := tmp_path / "model.gguf")
    else:
        model = architectures.write(name, tmp_path / "model")
    rig, biased = learner(model, tmp_path), Sampling(logit_bias={60: 1e4})
    own, loaded = rig.engine.target.ends, load_ends(model, rig.engine.target.backend)
    rows = own.embed(tokens := mx.array([3, 60, 99]))
    assert mx.array_equal(loaded.embed(tokens), rows) and mx.allclose(loaded.head(rows), own.head(rows))
    for index in range(48):
        rig.submit(request([50 + index, 41, 42], 14, sampling=biased))
    rig.finish()
    rig.engine.keeper.wait()
    assert teach(rig).drafter
    assert rig.run(request([40, 41], 40, sampling=biased)).accepted("dflash")
