"""Field case 4: a drafter that does not fit is left out at load, with both names and the mismatch."""

import json
import shutil

import mlx.core as mx
import pytest

from paceline.engines.loop.loading import load_engine
from paceline.engines.messages import DrafterSpec, EngineSpec
from tests.engines.harness import Rig, request
from tests.support import checkpoints as made


def assert_refused(target, drafter, words):
    rig = Rig(target, drafter)
    (reason,) = rig.ready.fallbacks
    assert rig.ready.engine == "plain"
    assert target.name in reason and drafter.name in reason and words in reason
    assert len(rig.run(request()).tokens) == 24


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": 2048}, "hidden_size 2048 against 64"),
        ({"vocab_size": 248320}, "vocab_size 248320 against 512"),
        ({"num_target_layers": 40}, "num_target_layers 40 against 4"),
        ({"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 9]}}, "layers [0, 9]"),
        ({"dflash_config": {"mask_token_id": 512}}, "mask token 512"),
        ({"dflash_config": {}}, "mask_token_id"),
        ({"intermediate_size": 96}, "shape"),
        ({"sliding_window": None}, "sliding_window"),
        ({"num_attention_heads": "two"}, "malformed"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"architectures": ["DSparkDraftModel"]}, "lacks tensors: markov_head"),
        ({"dflash_config": {"projector_type": "domino"}}, "Domino"),
        ({"dflash_config": {"use_swa": True}}, "vLLM"),
    ],
)
def test_by_config(tiny, tmp_path, change, words):
    folder = shutil.copytree(tiny.dflash(tiny.llama), tmp_path / "the-drafter")
    (folder / "config.json").write_text(json.dumps(made.read_config(folder) | change))
    assert_refused(tiny.llama, folder, words)


@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_by_tensors(tiny, tmp_path, kind):
    source = getattr(tiny, kind)(tiny.llama)
    config, weights = made.read_config(source), mx.load(str(source / "model.safetensors"))
    assert_refused(
        tiny.llama,
        made.save(tmp_path / "more", config, weights | {"d2t": mx.zeros(3)}),
        "unknown tensors: d2t",
    )
    del weights["fc.weight"]
    assert_refused(
        tiny.llama, folder := made.save(tmp_path / "less", config, weights), "lacks tensors: fc.weight"
    )
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert_refused(tiny.llama, folder, "model.safetensors cannot be read")


def test_by_kind_or_version(tiny, tmp_path):
    encoder = shutil.copytree(tiny.qwen3, tmp_path / "encoder")
    (encoder / "1_Pooling").mkdir()
    assert_refused(tiny.llama, encoder, "it is a qwen3, neither a smaller model, a DFlash drafter")
    later = shutil.copytree(tiny.mtp(tiny.llama), tmp_path / "later")
    (later / "config.json").write_text(json.dumps(made.read_config(later) | {"format_version": 2}))
    assert_refused(tiny.llama, later, "format_version is 2")
    named = DrafterSpec(name="head", path=str(tiny.mtp(tiny.llama)), kind="dflash")
    spec = EngineSpec(model_id="model", path=str(tiny.llama), max_context=64, drafters=(named,))
    assert "draft_kind is dflash" in load_engine(spec, print, print)[1].fallbacks[0]


def test_a_drafter_that_is_never_right_earns_one_warning(tiny):
    rig = Rig(tiny.llama, tiny.dflash(tiny.llama), draft_tokens=2)
    rig.run(request(max_tokens=80))
    (warning,) = rig.notices
    assert "tiny-llama-dflash was right in 0" in warning


@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_quantising_a_drafter_at_load(tiny, kind):
    whole, small = (
        Rig(tiny.hybrid, getattr(tiny, kind)(tiny.hybrid), draft_tokens=2, draft_quantize=bits)
        for bits in (None, 4)
    )
    assert small.engine.drafters[0].weight_bytes < whole.engine.drafters[0].weight_bytes / 2
    assert small.run(request()).drafted(kind)


@pytest.mark.parametrize(
    "setting", [{"draft_quantize": 4}, {"draft_causal": True}, {"draft_min_probability": 0.5}]
)
def test_a_setting_without_a_drafter_is_not_ignored(tiny, setting):
    assert f"{next(iter(setting))} has no effect" in Rig(tiny.llama, **setting).ready.fallbacks[0]
