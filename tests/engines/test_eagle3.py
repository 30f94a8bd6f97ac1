"""EAGLE-3 heads, held to mlx-vlm's on the same weights."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.speculative.drafters.eagle3.config import Eagle3Config
from mlx_vlm.speculative.drafters.eagle3.eagle3 import Eagle3DraftModel

from paceline.config.checkpoint import read_checkpoint
from paceline.config.footprint import footprint
from paceline.config.load import load_settings
from paceline.config.settings import ModelOptions
from paceline.server.pool.catalog import Catalog
from tests.engines.harness import Rig, prompt
from tests.engines.test_pairing import assert_refused
from tests.support import checkpoints as made
from tests.support import heads
from tests.support.small_gguf import write_gguf

TOKENS, FEATURES = prompt(21), 3 * mx.random.normal((20, 192), key=mx.random.key(0))
AUX = "eagle_aux_hidden_state_layer_ids"
VARIANTS = {
    "plain": {},
    "normed": {"norm_before_residual": True, "norm_before_fc": True, "extra": {"input_norm.weight": (192,)}},
    "deeper, with an embedding": {"layers": 2, "extra": {"embed_tokens.weight": (512, 64)}},
    "3.1": {"norm_output": True, "fc_norm": True, "extra": {f"fc_norm.{i}.weight": (64,) for i in range(3)}},
}


def ours(target, head, off=("cpu-kernels",)):
    rig = Rig(target, head, off=off)
    assert (rig.ready.engine, rig.ready.fallbacks) == ("eagle3", ())
    logits = heads.logits_of(rig, TOKENS, FEATURES)
    assert np.isneginf(np.delete(logits, heads.KEPT, axis=1)).all()
    return rig.engine.drafters[0].taps, logits[:, heads.KEPT]


def theirs(target, head):
    """mlx-vlm lacks two variants, which are each one norm around its forward."""
    config, weights, features = made.read_config(head), heads.weights_of(head), FEATURES
    if config.get("fc_norm"):
        parts = enumerate(mx.split(features, 3, axis=1))
        features = mx.concatenate(
            [mx.fast.rms_norm(x, weights.pop(f"fc_norm.{i}.weight"), 1e-6) for i, x in parts], 1
        )
    model, sample = Eagle3DraftModel(Eagle3Config.from_dict(config)), heads.Greedy()
    weights.setdefault("embed_tokens.weight", heads.weights_of(target)["model.embed_tokens.weight"])
    model.load_weights([pair for pair in weights.items() if pair[0] != "t2d"])
    if config.get("norm_output"):
        forward = model._forward_tokens
        model._forward_tokens = lambda *given: model.norm(forward(*given))
        model._logits = lambda hidden: model.lm_head(hidden)
    model.reset(None)
    model.prefill_from_target_hidden(mx.array([TOKENS[:-1]]), features[None], TOKENS[-1], sample)
    model.draft_block(TOKENS[-1], None, None, 4, sample)
    return np.stack(sample.seen)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_mlx_vlm(float32, tmp_path, variant):
    expected = theirs(float32.llama, head := heads.write_eagle3(tmp_path, **VARIANTS[variant]))
    np.testing.assert_allclose(ours(float32.llama, head)[1], expected, atol=2e-3)
    assert np.median(abs(ours(float32.llama, head, ())[1][0] - expected[0])) < 0.05


def test_the_three_layouts_count_layers_and_tokens_in_their_own_ways(float32, tmp_path):
    nested = heads.write_eagle3(tmp_path / "speculators", **VARIANTS["normed"])
    weights = {name.replace("layers.0", "midlayer"): one for name, one in heads.weights_of(nested).items()}
    config = heads.LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "norm_before_residual": True}
    flat = made.save(tmp_path / "specforge", config | {"eagle_config": {AUX: [0, 1, 3]}}, weights)
    metadata = {"target_layers": [1, 2, 4], "target_hidden_size": 64, "norm_before_residual": True}
    file = heads.as_gguf(
        nested, tmp_path / "eagle3-F32.gguf", "eagle3", {"input_norm": "enc.output_norm"}, metadata
    )
    for head in (nested, flat, file):
        taps, logits = ours(float32.llama, head)
        assert taps == (0, 1, 3)
        np.testing.assert_allclose(logits, theirs(float32.llama, nested), atol=2e-3)
        engine = Rig(float32.llama, head).engine
        plan = footprint(read_checkpoint(float32.llama), [read_checkpoint(head)], ModelOptions())
        assert engine.state_size.token <= plan.state.token <= 2 * engine.state_size.token
        assert plan.drafters == pytest.approx(engine.drafters[0].weight_bytes, rel=0.03)
    assert ours(float32.llama, made.save(tmp_path / "default", config, weights))[0] == (1, 1, 0)

    for line in (f"spec-draft-model = {file}", "spec-type = draft-eagle3"):
        model = write_gguf(tmp_path / "model.gguf")
        (tmp_path / "models.ini").write_text(f"[chat]\nmodel = {model}\n{line}")
        entry = Catalog(load_settings(config=tmp_path / "models.ini"), 2**32).entries["chat"]
        assert (entry.drafter_kinds, entry.drafters[0].path, entry.notes) == ({"eagle3"}, str(file), ())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({AUX: [2, 9, 3]}, "reads layers [1, 8, 2], but the model has 4"),
        ({"target_hidden_size": 96}, "hidden_size 96 against 64"),
        ({"speculators_model_type": "peagle"}, "peagle speculator"),
        ({"d2t": mx.full(256, 300)}, "d2t does not map"),
        ({"d2t": None}, "has no d2t"),
    ],
)
def test_one_that_does_not_fit_is_named(tiny, tmp_path, change, words):
    whole = heads.write_eagle3(tmp_path / "whole", **({} if "d2t" in change else change))
    weights = {name: change.get(name, array) for name, array in heads.weights_of(whole).items()}
    weights = {name: array for name, array in weights.items() if array is not None}
    assert_refused(tiny.llama, made.save(tmp_path / "head", made.read_config(whole), weights), words)
