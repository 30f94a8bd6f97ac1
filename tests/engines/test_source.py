import gzip
import json
import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils as lm
from mlx_vlm import utils as vlm

from paceline.engines.models.base import LoadError
from paceline.engines.models.source import open_source, open_vision_model
from tests.support import architectures
from tests.support import checkpoints as made

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/compare-with-transformers"))
# What transformers saved and computed, from the script's --record.
RECORDED = json.loads(gzip.decompress(Path(__file__).with_name("transformers.json.gz").read_bytes()))
TOKENS = mx.array([SCRIPT["TOKENS"][:21]])


def weights_of(name):
    return {key: mx.array(SCRIPT["seeded"](key, shape)) for key, shape in RECORDED[name]["shapes"].items()}


def write(folder, name, weights=None, **changes):
    return made.save(folder, RECORDED[name]["config"] | changes, weights or weights_of(name))


def logits(folder, warnings=0):
    source = open_source(folder)
    assert len(source.warnings) == warnings, source.warnings
    return np.array(source.forward(TOKENS, source.new_caches())[0].astype(mx.float32))


def distance(ours, name):
    expected = np.array(RECORDED[name]["logits"][:4])
    return abs(ours[2::6, :12] - expected).max() / expected.std()


def close(ours, theirs, share=1e-3):
    theirs = np.array(theirs.astype(mx.float32) if isinstance(theirs, mx.array) else theirs)
    np.testing.assert_allclose(ours, theirs, atol=share * theirs.std())


@pytest.mark.parametrize("name", SCRIPT["CASES"])
def test_the_logits_are_those_of_transformers_in_both_layouts(tmp_path, name):
    weights, saved = weights_of(name), RECORDED[name]["config"]
    for config in (saved, SCRIPT["older"](name)):
        assert distance(logits(made.save(tmp_path, config, weights), warnings=name == "phi3"), name) < 1e-3
    control = made.save(tmp_path, SCRIPT["changed"](saved), weights)
    assert distance(logits(control, warnings=name == "phi3"), name) > 1e-2
    if "vision_config" in saved:
        assert "language_model" in open_vision_model(open_source(control))


@pytest.mark.parametrize("name", ["llama yarn", "phi3", "gemma3_text", "glm4_moe", "dynamic"])
def test_a_rope_turns_each_row_by_its_own_position(tmp_path, name):
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 300.0}}
    source = open_source(write(tmp_path, "llama", **dynamic) if name == "dynamic" else write(tmp_path, name))
    assert name != "dynamic" or "right up to 256 tokens" in source.warnings[0]
    rope, positions = source.language.layers[1].self_attn.rope, [3, 200, 40]
    rows = mx.random.normal((3, 2, 1, 32), key=mx.random.key(0))
    alone = mx.concatenate([rope(rows[at : at + 1], offset=place) for at, place in enumerate(positions)])
    close(rope(rows, offset=mx.array(positions, mx.int32)), alone)


def test_a_window_that_the_class_lacks_is_in_the_caches(tmp_path):
    def windows(name, **changes):
        caches = open_source(write(tmp_path, name, **changes)).new_caches()
        return [getattr(cache, "max_size", None) for cache in caches]

    assert windows("mistral") == windows("phi3") == [7] * 4
    assert windows("qwen2") == [None, None, 7, 7]
    assert windows("qwen2", use_sliding_window=False) == windows("mistral", sliding_window=256) == [None] * 4


def test_a_config_written_for_the_library_keeps_the_librarys_defaults(tmp_path):
    config = SCRIPT["UNTIED"] | {"model_type": "qwen2", "rope_scaling": SCRIPT["RAMP"]}
    del config["rope_theta"]  # a million there, and ten thousand in transformers
    weights = weights_of("qwen2") | {"lm_head.weight": weights_of("llama yarn")["lm_head.weight"]}
    expected = lm.load_model(made.save(tmp_path / "a", config, weights))[0](TOKENS)[0]
    close(logits(tmp_path / "a"), expected)
    expected = lm.load_model(made.save(tmp_path / "b", config | {"rope_theta": 1e4}, weights))[0](TOKENS)[0]
    close(logits(made.save(tmp_path / "c", config | {"transformers_version": "4.57.1"}, weights)), expected)


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("llama", {"hidden_act": "gelu"}, 'does not apply hidden_act = "gelu"'),
        ("granite", {"sliding_window": 8}, "does not apply sliding_window = 8"),
        ("llama", {"partial_rotary_factor": 0.5}, "does not apply partial_rotary_factor"),
        ("llama", {"depth_gain": 3}, "does not know depth_gain = 3"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0, "skew": 2}}, "rope's skew = 2"),
        ("llama", {"final_logit_softcapping": 5.0}, "does not apply final_logit_softcapping"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "the outer rope_scaling"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "does not apply scoring_func"),
        ("llama", {"mlp_bias": 1}, "transformers refuses"),
    ],
)
def test_a_key_that_goes_unused_is_named(tmp_path, name, changes, said):
    (warning,) = open_source(write(tmp_path, name, **changes)).warnings
    assert said in warning


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": 1}}),
        ("qwen2", {"use_mrope": False, "unsloth_fixed": True, "torch_dtype": "bfloat16"}),
        (
            "qwen3_5_text",
            {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "output_gate_type": "swish"},
        ),
        ("gemma3_text", {"cache_implementation": "hybrid"}),
        ("gemma4_text", {"use_bidirectional_attention": "vision", "expert_intermediate_size": None}),
        ("gpt_oss", {"experts_per_token": 3, "initial_context_length": 4096}),
        ("phi3 short", {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "auto_map": {}}),
        ("deepseek_v3", {"scoring_func": "sigmoid", "ep_size": 1, "seq_aux": True, "aux_loss_alpha": 0.001}),
        ("granitemoehybrid", {"normalization_function": "rmsnorm", "init_method": "mup"}),
        ("lfm2", {"block_norm_eps": 0.02, "block_use_swiglu": True, "use_pos_enc": True, "num_heads": 4}),
        ("lfm2", {"block_use_xavier_init": True, "block_out_init_scale": 1.0, "conv_dim_out": 64}),
    ],
)
def test_the_other_keys_of_published_configs_pass(tmp_path, name, published):
    assert open_source(write(tmp_path, name, **published)).warnings == []


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"rope_parameters": {"rope_type": "spiral", "factor": 2.0}}, "spiral"),
        ({"model_type": "unheard_of"}, "unheard_of, is not supported"),
        ({"model_file": "model.py"}, "never runs a checkpoint's code"),
        ({"intermediate_size": 32}, "its weights are not those of the llama model.*Download.*Expected shape"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
        ({"num_hidden_layers": 3}, "model.layers.3"),
    ],
)
def test_what_cannot_be_computed_is_refused(tmp_path, changes, said):
    with pytest.raises(LoadError, match=said):
        open_source(write(tmp_path, "llama", **changes))


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3_5_text"])
def test_a_stored_head_of_a_tied_model_is_named_unless_it_is_a_copy(tmp_path, name):
    weights = weights_of(name)
    table = next(value for key, value in weights.items() if "embed_tokens" in key)
    same, other = (
        open_source(write(tmp_path, name, weights | {"lm_head.weight": head})).warnings
        for head in (table, -table)
    )
    assert other[0].startswith(f"the {name} architecture does not use the stored lm_head.weight.")
    assert other[1:] == same


def test_a_tensor_that_the_class_drops_is_named(tmp_path):
    extra = {"model.layers.0.self_attn.output_max": mx.ones(1), "mtp.fc.weight": mx.ones(1)}
    (warning,) = open_source(write(tmp_path, "gemma4_text", weights_of("gemma4_text") | extra)).warnings
    assert "the stored model.layers.0.self_attn.output_max. " in warning


def test_thousands_of_tensors(tmp_path):
    extra = {f"model.layers.0.self_attn.output_max.{index}": mx.ones(1) for index in range(2000)}
    (warning,) = open_source(write(tmp_path, "gemma4_text", weights_of("gemma4_text") | extra)).warnings
    assert "and 1994 more." in warning


def test_an_mtp_head_stored_as_one_more_layer_is_left_aside(tmp_path):
    weights = weights_of("deepseek_v3") | {"model.layers.4.eh_proj.weight": mx.ones((64, 128))}
    assert distance(logits(write(tmp_path, "deepseek_v3", weights)), "deepseek_v3") < 1e-3


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "glm4_moe"])
def test_fused_experts(tmp_path, name):
    weights = weights_of(name)
    for at in {key.partition(".0.gate_proj")[0] for key in weights if ".experts.0.gate_proj" in key}:
        count = sum(key.startswith(at) for key in weights) // 3
        gate, up, down = (
            mx.stack([weights.pop(f"{at}.{index}.{kind}_proj.weight") for index in range(count)])
            for kind in ("gate", "up", "down")
        )
        weights |= {f"{at}.gate_up_proj": mx.concatenate([gate, up], axis=1), f"{at}.down_proj": down}
    assert any(key.endswith("gate_up_proj") for key in weights)
    assert distance(logits(write(tmp_path, name, weights)), name) < 1e-3


@pytest.mark.parametrize("indexed", [True, False])
def test_which_files_are_read(tmp_path, indexed):
    weights = weights_of("qwen3_5_text")
    write(tmp_path, "qwen3_5_text", mtp_file="head.safetensors").joinpath("model.safetensors").unlink()
    files = {name: f"weights.{at % 2}.safetensors" for at, name in enumerate(weights)}
    for file in set(files.values()):
        mx.save_safetensors(str(tmp_path / file), {k: v for k, v in weights.items() if files[k] == file})
    for file, name in (("consolidated", "tok.weight"), ("mtp", "mtp.fc.weight"), ("head", "fc.weight")):
        mx.save_safetensors(str(tmp_path / file), {name: mx.ones(1)})
    (tmp_path / "._weights.0.safetensors").write_bytes(b"\0\5\26\7")
    if indexed:
        mx.save_safetensors(str(tmp_path / "model"), {name: 0 * value for name, value in weights.items()})
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert distance(logits(tmp_path), "qwen3_5_text") < 1e-3


def test_a_stray_file_is_named(tmp_path):
    mx.save_safetensors(str(write(tmp_path, "llama") / "adapters"), {"q_proj.lora_a": mx.ones(1)})
    [sentence] = open_source(tmp_path).warnings
    assert sentence.startswith("the llama architecture does not use the stored q_proj.lora_a.")


@pytest.mark.parametrize("form", ["whole", "no vision_config", "null vision_config", "flat", "flat_text"])
def test_mlx_conversions_of_qwen3_5(tmp_path, form):
    config = RECORDED["qwen3_5"]["config"]
    hub = open_vision_model(open_source(write(tmp_path / "hub", "qwen3_5")))
    weights = {k: v for k, v in tree_flatten(hub.parameters()) if form == "whole" or "vision" not in k}
    weights["language_model.mtp.norm.weight"] = mx.ones(64)
    config = {
        "whole": config,
        "no vision_config": {key: value for key, value in config.items() if key != "vision_config"},
        "null vision_config": config | {"vision_config": None},
        "flat": config["text_config"] | {"model_type": "qwen3_5"},
        "flat_text": config["text_config"],
    }[form]
    assert distance(logits(made.save(tmp_path / "mlx", config, weights)), "qwen3_5") < 1e-3


def test_quantisation_by_layer(tiny):
    source = open_source(tiny.moe)
    block = source.language.layers[0].mlp
    assert (block.gate.bits, block.switch_mlp.up_proj.bits, source.warnings) == (8, 4, [])
    theirs = dict(tree_flatten(vlm.load_model(tiny.moe).parameters()))
    assert all(
        mx.array_equal(value, theirs[key]) for key, value in tree_flatten(source.language.parameters())
    )


@pytest.mark.parametrize("block", [[128, 128], None])
def test_fp8(tmp_path, block):
    config = made.DENSE | {"model_type": "qwen3", "rope_theta": 300, "hidden_size": 128}
    plain = made.dense_weights(config, mx.float32)
    stored = dict(plain)
    for name in [name for name in plain if "_proj" in name]:
        stored[name] = mx.to_fp8(plain[name] * 64)
        stored[f"{name}_scale_inv"] = mx.full((1, 1) if block else (), 1 / 64)
        plain[name] = mx.from_fp8(stored[name], mx.float32) / 64
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    folder = made.save(tmp_path / "fp8", config | {"quantization_config": method}, stored)
    assert open_source(folder).whole is None
    exact = lm.load_model(made.save(tmp_path / "plain", config, plain))[0]
    expected = (vlm.load_model(folder).language_model(TOKENS).logits if block else exact(TOKENS))[0]
    close(logits(folder), expected)


def test_opening_reads_no_weight(tiny):
    folder, before = tiny.hybrid, mx.get_active_memory()
    source = open_source(folder)
    models = source.language, open_vision_model(source)
    assert mx.get_active_memory() - before < 1000 and source.warnings == []
    mx.eval([model.parameters() for model in models])
    assert mx.get_active_memory() - before > (folder / "model.safetensors").stat().st_size / 2


def test_a_wrapper_that_all_tensors_share(tmp_path):
    folder = architectures.write("gpt2", tmp_path / "gpt2")
    right, stored = logits(folder), mx.load(str(folder / "model.safetensors"))
    wrapped = {
        name.replace("model.", "transformer.", 1): one.T if ".c_" in name else one
        for name, one in stored.items()
    }
    close(logits(made.save(tmp_path / "wrapped", made.read_config(folder), wrapped)), right)


def test_gpt2_without_the_key_that_transformers_dropped(tmp_path):
    folder = architectures.write("gpt2", tmp_path / "gpt2")
    config, stored = made.read_config(folder), mx.load(str(folder / "model.safetensors"))
    del config["n_ctx"]
    close(logits(made.save(tmp_path / "newer", config, stored)), logits(folder))
