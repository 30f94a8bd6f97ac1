"""Any smaller model with the same tokenizer drafts."""

import json
import shutil

import mlx.core as mx
import pytest
from msgspec.structs import replace

from paceline.config.checkpoint import read_checkpoint
from paceline.config.footprint import footprint
from paceline.config.settings import ModelOptions
from paceline.engines.governor import Governor, RequestStats
from paceline.engines.governor.learnt import Learnt
from paceline.engines.messages import Sampling
from tests.engines.harness import Rig, around_image, picture, prompt, request
from tests.engines.test_equality import VARIANTS
from tests.support import architectures
from tests.support import checkpoints as made
from tests.support.rounding import steady_dtype
from tests.support.small_gguf import write_gguf

KIND = "draft-model"


def variant(model, folder, change=lambda name, array: array, **config):
    shutil.copytree(model, folder)
    weights = {name: change(name, array) for name, array in mx.load(str(model / "model.safetensors")).items()}
    return made.save(folder, made.read_config(model) | config, weights)


def blurred(name, array):
    """So that it is right often, and not always."""
    noise = mx.random.normal(array.shape, key=mx.random.key(array.size))
    return (array * (1 + 0.06 * noise)).astype(array.dtype) if array.ndim == 2 else array


def watch(rig):
    """Gives the list of every draft's tokens before it, and its own."""
    (drafter,), seen = rig.engine.drafters, []
    propose = drafter.propose

    def noting(asking, depth):
        proposals = propose(asking, depth)
        seen.extend((one.tokens[:], own.tokens.tolist()) for one, own in zip(asking, proposals, strict=True))
        return proposals

    drafter.propose = noting
    return seen


def tokens_read(rig):
    """Gives the list of the sizes of the draft model's passes."""
    model, sizes = rig.engine.drafters[0].model, []
    forward = model.forward
    model.forward = lambda feeds, **more: (
        sizes.append(sum(one.tokens.size for one in feeds)) or forward(feeds, **more)
    )
    return sizes


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3_text"])
def test_each_draft_is_what_the_small_model_would_say_cold_and_warm(tmp_path, family):
    target = architectures.write(family, tmp_path / "target", steady_dtype())
    small = variant(target, tmp_path / "small", blurred)
    rig, alone = Rig(target, small, draft_tokens=3, off=["lookup"]), Rig(small, off=["lookup"])
    assert rig.ready.engine == KIND
    seen, sizes, one = watch(rig), tokens_read(rig), request(prompt(285), 30, marks=(270,))
    cold = rig.run(one)
    assert sum(sizes) > 285
    sizes.clear()
    warm = rig.run(request(one.prompt[:272] + prompt(9, 1), 8))
    assert warm.drafted(KIND) and sum(sizes) < 60
    assert len({one.accepted for one in cold.rounds if one.drafted == 3}) > 1 and cold.accepted(KIND)
    for before, draft in seen:
        assert alone.run(request(before, 3, marks=(270,))).tokens == draft


def test_no_answer_changes_in_a_batch_or_on_a_resume(steady, tmp_path):
    asked = [request(prompt(30 + 9 * at, at), 24, **more) for at, more in enumerate(VARIANTS.values())][:-1]
    plain = Rig(steady.hybrid, draft_tokens=0)
    rig = Rig(
        steady.hybrid, variant(steady.hybrid, tmp_path / "small", blurred), draft_tokens=4, off=["lookup"]
    )
    expected, answers = [plain.run(one) for one in asked], [rig.submit(one) for one in asked]
    rig.finish()
    for one, answer, right in zip(asked, answers, expected, strict=True):
        assert (answer.tokens, answer.logprobs) == (right.tokens, right.logprobs)
        assert rig.run(replace(one, generated=right.tokens[:7])).tokens == right.tokens[7:]
    assert all(answer.accepted(KIND) for answer in answers[:4])


def test_it_drafts_for_a_request_with_an_image(steady):
    one = request(around_image(prompt(9), prompt(9, 1)), 12, images=[picture()])
    answer = Rig(steady.hybrid, steady.llama, draft_tokens=2, off=["lookup"]).run(one)
    assert answer.drafted(KIND) and answer.tokens == Rig(steady.hybrid, draft_tokens=0).run(one).tokens


@pytest.mark.parametrize("longer", ["target", "drafter"])
def test_a_padded_vocabulary_is_no_mismatch(steady, tmp_path, longer):
    def pad(name, array):
        return mx.concatenate([array, array[:64] * 0]) if len(array) == made.VOCAB_SIZE else array

    padded = variant(steady.llama, tmp_path / "padded", pad, vocab_size=made.VOCAB_SIZE + 64)
    rig = Rig(*((padded, steady.llama) if longer == "target" else (steady.llama, padded)), draft_tokens=3)
    answer = rig.run(request(sampling=Sampling(seed=1, temperature=0.3)))
    assert answer.accepted(KIND) == answer.drafted(KIND) > 12
    beyond = rig.engine.target.vocab_size - 1
    assert rig.run(request([beyond, *prompt(9)], sampling=Sampling(logit_bias={beyond: 99.0}))).drafted(KIND)


def test_a_gguf_file_of_another_family_drafts_and_another_tokenizer_is_refused(tiny, tmp_path):
    rig = Rig(tiny.hybrid, write_gguf(tmp_path / "small.gguf"), draft_tokens=2)
    assert rig.ready.fallbacks == () and rig.run(request()).drafted(KIND)

    other = variant(tiny.llama, tmp_path / "other")
    document = json.loads((other / "tokenizer.json").read_text())
    ids = document["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(document))
    (reason,) = Rig(tiny.llama, other).ready.fallbacks
    assert "its tokenizer is not the model's (2 of 480 tokens differ" in reason and "'b', not 'a'" in reason


def test_a_long_prompt_is_read_after_the_first_token_and_between_rounds(tiny, tmp_path):
    short = variant(tiny.llama, tmp_path / "short", max_position_embeddings=1024)
    rig = Rig(tiny.llama, short, draft_tokens=2, off=["lookup"])
    sizes, answer = tokens_read(rig), rig.submit(request(prompt(1900), 12, reuse=False))
    rig.until(lambda: answer.tokens)
    assert sizes == []
    rig.finish()
    assert sizes[:3] == [256] * 3 and [one.drafted for one in answer.rounds[:5]] == [0, 0, 0, 0, 2]
    assert 850 < sum(sizes) < 1024  # the rest lies before its own context
    assert rig.engine.cached_bytes == 0


def test_the_governor_has_a_long_prompt_read_only_once_the_answer_is_long_enough():
    now = [0.0]
    governor, row = Governor({KIND: 4}, 4, lambda: now[0]), RequestStats(remaining=9000, behind={KIND: 8000})
    governor.resume(Learnt(catching_up={KIND: 0.05}))
    for _ in range(2):
        now[0] += 1
        governor.verified([row], 0)
    assert governor.plan([row]) == []
    row.answered, row.kind = 2000, "tools"
    assert [one.drafter for one in governor.plan([row])] == [KIND]


def test_its_memory_is_planned(tiny, on_kernels):
    engine = Rig(tiny.llama, tiny.hybrid, quantize=4).engine
    plan = footprint(read_checkpoint(tiny.llama), [read_checkpoint(tiny.hybrid)], ModelOptions(quantize=4))
    (small,) = engine.drafters
    assert small.model.vision is None and small.weight_bytes < read_checkpoint(tiny.hybrid).size / 3
    assert small.weight_bytes <= plan.drafters < read_checkpoint(tiny.hybrid).size * 0.7
    assert engine.state_size.request(999) <= plan.state.request(999) < 1.6 * engine.state_size.request(999)
    assert engine.state_size.fixed > engine.target.state_size.fixed == 0
